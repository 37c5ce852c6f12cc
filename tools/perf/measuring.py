"""Clocks, a memory gauge and the command line that the benchmarks share."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from joblib.externals.loky import get_reusable_executor

from insightface_cb.formats.npy import map_features, write_features

Case = Callable[[argparse.Namespace], None]
_MISSED = 3  # the exit code of a case that ran to its end, and missed a target
_missed: list[str] = []


def best_times(
    *works: Callable[[], object], rounds: int = 3, clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    """Each work's shortest time. They take turns, so that a slow spell of the machine strikes all alike."""
    best = [np.inf] * len(works)
    for _ in range(rounds):
        for at, work in enumerate(works):
            start = clock()
            work()
            best[at] = min(best[at], clock() - start)
    return best


def cpu_times(*works: Callable[[], object], rounds: int = 3) -> list[float]:
    return best_times(*works, rounds=rounds, clock=time.process_time)


def children_time() -> float:
    """A clock for commands: the CPU time of the child processes that have ended."""
    times = os.times()
    return times.children_user + times.children_system


def run_python(folder: Path, *arguments: object) -> None:
    command = [sys.executable, *map(str, arguments)]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if ended.returncode:
        sys.exit(ended.stderr)


def show(what: str, measured: str, value: float, target: float, unit: str = "×", *, at_most: bool = False) -> None:
    """Print a line of the table. If it misses its target, `run` ends with an error after the last case."""
    holds = value <= target if at_most else value >= target
    if not holds:
        _missed.append(what)
    wanted = f"{'≤' if at_most else '≥'} {target:g}{unit}"
    print(f"| {what} | {measured} | {value:.2f}{unit} | {wanted} | {'holds' if holds else 'MISSED'} |", flush=True)


def tell(what: str, measured: str, value: float, unit: str = "×") -> None:
    """Print a line that has no target."""
    print(f"| {what} | {measured} | {value:.2f}{unit} | | |", flush=True)


def skip(what: str, why: str) -> None:
    print(f"| {what} | {why} | | | skipped |", flush=True)


def private_gigabytes(process: int) -> float:
    """The memory of a process and its descendants, without mapped files."""
    total = 0.0
    with suppress(OSError):
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
        total = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) * 1024 / 1e9
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            total += sum(private_gigabytes(int(child)) for child in listing.read_text().split())
    return total


@contextmanager
def watched() -> Iterator[dict[str, float]]:
    """Gives the block's "seconds" and its peak "gigabytes", sampled every 50 ms."""
    seen, done, start = {"gigabytes": 0.0}, threading.Event(), time.perf_counter()

    def watch() -> None:
        while not done.wait(0.05):
            seen["gigabytes"] = max(seen["gigabytes"], private_gigabytes(os.getpid()))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        seen["seconds"] = time.perf_counter() - start
        done.set()
        thread.join()


def mapped(path: Path, blocks: Iterator[np.ndarray]) -> np.ndarray:
    write_features(path, 512, blocks)
    os.sync()  # or the writing would run on under the measurement
    return map_features(path)


def _alone(case: Case, args: argparse.Namespace) -> None:
    case(args)
    get_reusable_executor().shutdown()  # or the process would wait five minutes for joblib's idle workers
    if _missed:
        sys.exit(_MISSED)


def run(cases: Sequence[Case], parser: argparse.ArgumentParser) -> None:
    """Each case runs in a fresh process, with a scratch folder as `args.scratch`."""
    named = {case.__name__: case for case in cases}
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(named)} (default: all)")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(named):
        parser.error(f"there is no case {unknown.pop()}")
    print("| Work | Measured | Result | Target | |\n|---|---|--:|--:|---|", flush=True)
    missed = []
    for name in args.cases or named:
        with tempfile.TemporaryDirectory() as scratch:
            args.scratch = Path(scratch)
            process = multiprocessing.get_context("spawn").Process(target=_alone, args=(named[name], args))
            process.start()
            process.join()
        if process.exitcode == _MISSED:
            missed.append(name)
        elif process.exitcode:
            sys.exit(f"error: the case {name} failed")
    if missed:
        sys.exit(f"error: a target was missed in {', '.join(missed)}")
