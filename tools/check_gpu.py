"""Check the PyTorch engine on a GPU, with stand-in faces alone: `python -m tools.check_gpu`.

It measures the speed, compares a step with the CPU's, resumes a training and runs Table 4. Each result is printed as it
comes, a check that fails stops no other, and all end within eight minutes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from insightface_cb.data.manifest import Manifest
from insightface_cb.engines.choice import choose_engine
from insightface_cb.engines.torch.devices import can_compile, open_device
from insightface_cb.engines.torch.learner import Learner
from insightface_cb.errors import UserError
from insightface_cb.specs import Training
from insightface_cb.training import folder as runs
from insightface_cb.training.architectures import architecture
from insightface_cb.training.batches import Batches
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import State, initial_state
from tools.comparing import disagreement
from tools.perf.samples import repeating_pack

LIMIT = 8 * 60 - 20  # seconds, less the time to start and to stop
_COMMAND = [sys.executable, "-m", "insightface_cb"]


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Bench:
    device: str
    scratch: Path
    pack: Manifest
    deadline: float

    @property
    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    def run(self, command: list[str]) -> None:
        """Its output goes straight to ours, so what it has printed outlasts a timeout."""
        with subprocess.Popen(command, start_new_session=True) as process:
            try:
                process.wait(self.seconds_left)
            except subprocess.TimeoutExpired:
                raise Failed("the time ran out") from None
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its workers, which hold the GPU
        if process.returncode:
            raise Failed(f"it ended with code {process.returncode}")


def _step(bench: Bench, training: Training, start: State, device: str, compiled: bool) -> State:
    everything = range(len(training.micro_batch_sizes))
    batches = Batches(bench.pack, training, architecture(training.network).features, everything)
    learner = Learner(training, start, [device], ProcessGroup(), compiled=compiled)
    learner.step(batches[0], 1e-3, training.margin)
    return learner.state()


def compare_a_step(bench: Bench) -> str:
    """Against the CPU in fp32. TF32 would blur that comparison."""
    torch.backends.cudnn.allow_tf32 = False
    training = Training("tiny", batch_size=16, device_batch=8, sample_rate=0.5, scale=16, engine="torch")
    start = initial_state(training, len(bench.pack.names))
    expected = _step(bench, training, start, "cpu", compiled=False)
    compiling = can_compile(open_device(bench.device))
    findings = []
    holds = True
    forms = [("fp32", compiling), ("bf16", compiling), ("bf16", False), ("fp16", False)]
    for precision, compiled in dict.fromkeys(forms):
        found = _step(bench, replace(training, precision=precision), start, bench.device, compiled)
        what = f"{'compiled' if compiled else 'eager'} {precision}"
        if precision == "fp32":
            worst = max(astuple(disagreement(start, expected, found)))
            findings.append(f"{what} differs by {worst:.2%} of a step")
            holds &= worst < 0.05
        else:
            updates = [state["momentum:conv0_weight"].ravel() for state in (expected, found)]
            correlation = np.corrcoef(updates)[0, 1]
            findings.append(f"{what}'s first layer correlates at {correlation:.3f}")
            holds &= correlation > 0.9
    if not holds:
        raise Failed(", ".join(findings))
    return ", ".join(findings)


def resume(bench: Bench) -> str:
    """A GPU's sums are not repeatable, so only the first steps after the stop are compared, at a low rate."""
    options = ["--network=tiny", "--steps=120", "--batch-size=16", "--learning-rate=1e-4", "--engine=torch"]
    broken = bench.scratch / "broken"
    whole = bench.scratch / "whole"

    def command(folder: Path) -> list[str]:
        return [*_COMMAND, "train", str(bench.pack.root), str(folder), *options, f"--devices={bench.device}"]

    with subprocess.Popen([*command(broken), "--checkpoint-every=0"]) as process:
        while runs.saved_step(broken) < 20 and process.poll() is None and bench.seconds_left:
            time.sleep(0.01)
        process.terminate()
    stop = runs.saved_step(broken)
    if not stop:
        raise Failed("the stopped training left no checkpoint")
    for folder in (broken, whole):
        bench.run(command(folder))
    resumed, unbroken = (runs.read_losses(folder)[stop : stop + 10] for folder in (broken, whole))
    worst = abs(resumed / unbroken - 1).max()
    finding = f"after step {stop}, the losses differ from an unbroken run's by {worst:.2%}"
    if worst > 0.02:
        raise Failed(finding)
    return finding


def table_4(bench: Bench) -> str:
    out = bench.scratch / "table4"
    options = [f"--out={out}", f"--store={bench.scratch / 'store'}", "--engine=torch", f"--devices={bench.device}"]
    bench.run([*_COMMAND, "run", "table4_breadth", *options])
    rows = json.loads((out / "results.json").read_text())["tables"][0]["rows"]
    *trained, untrained = (row["cells"]["lfw"]["value"] for row in rows)
    if min(trained) < untrained + 20:
        raise Failed("a row is near the untrained network")
    return "on stand-in faces"


def speed(case: str, bench: Bench) -> str:
    bench.run([sys.executable, "-m", "tools.perf.torch_steps", case])
    return "see the lines above"


Check = Callable[[Bench], str]
# What we most need to know comes first, as compiling may use up the time.
CHECKS: dict[str, Check] = {
    "the speed of r34 in bf16": partial(speed, "gpu_r34"),
    "a step": compare_a_step,
    "the speed of r34 by default": partial(speed, "gpu_default"),
    "the speed of r50 in bf16": partial(speed, "gpu_r50"),
    "resuming": resume,
    "Table 4": table_4,
}


def run_checks(bench: Bench, checks: Mapping[str, Check]) -> list[str]:
    """The names of those that failed."""
    failed = []
    for name, check in checks.items():
        try:
            if not bench.seconds_left:
                raise Failed("no time was left for it")
            print(f"{name} holds: {check(bench)}", flush=True)
        except Exception as error:
            print(f"{name} FAILED: {error if isinstance(error, Failed) else traceback.format_exc()}", flush=True)
            failed.append(name)
    return failed


def open_bench(device: str, scratch: Path) -> Bench:
    deadline = time.monotonic() + LIMIT
    return Bench(device, scratch, repeating_pack(argparse.Namespace(scratch=scratch, crops=None), 2000), deadline)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        _engine, (device,) = choose_engine("torch", "gpu:0")
    except UserError as error:
        sys.exit(f"error: {error}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(device, Path(scratch))
        print(f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}", flush=True)
        failed = run_checks(bench, CHECKS)
    if failed:
        sys.exit(f"error: these checks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
