"""Check the PyTorch engine on a GPU, with stand-in faces alone: `python -m tools.check_gpu`.

It compares a step with the CPU's, resumes a training, runs Table 4 and measures the speed.
It ends within eight minutes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from insightface_cb.data.manifest import Manifest
from insightface_cb.engines.choice import choose_engine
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

    def output_of(self, command: list[str]) -> str:
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                output, _ = process.communicate(timeout=self.seconds_left)
            except subprocess.TimeoutExpired:
                process.terminate()
                raise Failed("the time ran out") from None
        if process.returncode:
            raise Failed(f"it ended with code {process.returncode}\n{output}")
        return output


def _step(bench: Bench, training: Training, start: State, device: str, compiled: bool) -> State:
    everything = range(len(training.micro_batch_sizes))
    batches = Batches(bench.pack, training, architecture(training.network).features, everything)
    learner = Learner(training, start, [device], ProcessGroup(), compiled=compiled)
    learner.step(batches[0], 1e-3, training.margin)
    return learner.state()


def compare_a_step(bench: Bench) -> str:
    """Compiled in fp32, and eager in the reduced precisions, against the CPU. TF32 would blur the first."""
    torch.backends.cudnn.allow_tf32 = False
    training = Training("tiny", batch_size=16, device_batch=8, sample_rate=0.5, scale=16, engine="torch")
    start = initial_state(training, len(bench.pack.names))
    expected = _step(bench, training, start, "cpu", compiled=False)
    worst = max(astuple(disagreement(start, expected, _step(bench, training, start, bench.device, compiled=True))))
    findings = [f"fp32 differs by {worst:.2%} of a step"]
    holds = worst < 0.05
    for precision in ("bf16", "fp16"):
        found = _step(bench, replace(training, precision=precision), start, bench.device, compiled=False)
        updates = [state["momentum:conv0_weight"].ravel() for state in (expected, found)]
        correlation = np.corrcoef(updates)[0, 1]
        findings.append(f"{precision}'s first layer correlates at {correlation:.3f}")
        holds = holds and correlation > 0.9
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
        bench.output_of(command(folder))
    resumed, unbroken = (runs.read_losses(folder)[stop : stop + 10] for folder in (broken, whole))
    worst = abs(resumed / unbroken - 1).max()
    finding = f"after step {stop}, the losses differ from an unbroken run's by {worst:.2%}"
    if worst > 0.02:
        raise Failed(finding)
    return finding


def table_4(bench: Bench) -> str:
    out = bench.scratch / "table4"
    options = [f"--out={out}", f"--store={bench.scratch / 'store'}", "--engine=torch", f"--devices={bench.device}"]
    printed = bench.output_of([*_COMMAND, "run", "table4_breadth", *options])
    rows = json.loads((out / "results.json").read_text())["tables"][0]["rows"]
    *trained, untrained = (row["cells"]["lfw"]["value"] for row in rows)
    if min(trained) < untrained + 20:
        raise Failed(f"a row is near the untrained network\n{printed}")
    return f"on stand-in faces\n{printed}"


def speed(bench: Bench) -> str:
    return "\n" + bench.output_of([sys.executable, "-m", "tools.perf.torch_steps", "gpu_r34", "gpu_r50"])


CHECKS: list[Callable[[Bench], str]] = [compare_a_step, resume, table_4, speed]


def open_bench(device: str, scratch: Path) -> Bench:
    deadline = time.monotonic() + LIMIT
    return Bench(device, scratch, repeating_pack(argparse.Namespace(scratch=scratch, crops=None), 2000), deadline)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    try:
        _engine, (device,) = choose_engine("torch", "gpu:0")
    except UserError as error:
        sys.exit(f"error: {error}")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = open_bench(device, Path(scratch))
        print(f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}")
        for check in CHECKS:
            try:
                print(f"{check.__name__} holds: {check(bench)}", flush=True)
            except Failed as failure:
                print(f"{check.__name__} FAILED: {failure}", flush=True)
                failed.append(check.__name__)
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed")


if __name__ == "__main__":
    main()
