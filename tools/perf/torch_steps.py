"""The PyTorch engine against a plain eager NCHW loop, with the same network on the same device."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from insightface_cb.data.manifest import Manifest
from insightface_cb.engines.estimates import random_batch
from insightface_cb.engines.torch.devices import can_compile, open_device
from insightface_cb.engines.torch.learner import Learner
from insightface_cb.specs import Training
from insightface_cb.system.devices import CPU
from insightface_cb.system.hardware import cores
from insightface_cb.training.architectures import architecture
from insightface_cb.training.batches import Batch, Batches
from insightface_cb.training.loop import MOST_READERS
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import initial_state
from insightface_cb.training.supervisor import LOG_EVERY_ON_GPU
from tools.perf.measuring import cpu_times, run, show, skip, tell
from tools.perf.plain_torch import PlainLoop
from tools.perf.samples import add_crops, repeating_pack

_PAPER_CLASSES = 41_667


def _cpu_step(network: str, size: int, rounds: int, target: float) -> None:
    torch.set_num_threads(1)
    training = Training(network, batch_size=size, device_batch=size, engine="torch")
    batch = random_batch(training, 1000, np.random.default_rng(0))
    learner = Learner(training, initial_state(training, 1000), ["cpu"], ProcessGroup())
    plain = PlainLoop(network, 1000, torch.device("cpu"), None)
    images = torch.from_numpy(batch.micro_batches[0].images)
    labels = torch.from_numpy(batch.micro_batches[0].labels)
    seconds = cpu_times(lambda: learner.step(batch, 1e-3, 0.5), lambda: plain.step(images, labels), rounds=rounds)
    ours, theirs = (size / each for each in seconds)
    show(
        f"`{network}` step at batch {size}, on a CPU",
        f"{ours:.1f} against {theirs:.1f} images/s",
        ours / theirs,
        target,
    )


def tiny_step(args: argparse.Namespace) -> None:
    _cpu_step("tiny", 32, 20, 1.25)


def resnet_step(args: argparse.Namespace) -> None:
    _cpu_step("r18", 32, 3, 1.1)


def _timed(batches: Batches, step: Callable[[Batch], object], wait: Callable[[], object]) -> tuple[float, float]:
    """Images a second, and the share of the time spent waiting for data, after the first quarter of the steps.

    It waits for the device as often as the training loop does.
    """
    steps = batches.training.steps
    warm_up = steps // 4
    waited = 0.0
    start = asked = time.perf_counter()
    for done, batch in enumerate(batches.stream(0, min(cores(), MOST_READERS)), 1):
        waited += time.perf_counter() - asked
        step(batch)
        if done in (warm_up, steps) or done % LOG_EVERY_ON_GPU == 0:
            wait()
        asked = time.perf_counter()
        if done == warm_up:
            start = asked
            waited = 0.0
    return (steps - warm_up) * batches.training.batch_size / (asked - start), waited / (asked - start)


def _our_rate(pack: Manifest, training: Training, classes: int, device: str, compiled: bool) -> tuple[float, float]:
    learner = Learner(training, initial_state(training, classes), [device], ProcessGroup(), compiled=compiled)
    everything = range(len(training.micro_batch_sizes))
    batches = Batches(pack, training, architecture(training.network).features, everything)
    return _timed(batches, lambda batch: learner.step(batch, 1e-3, 0.5), learner.losses)


def _plain_rate(pack: Manifest, training: Training, classes: int, device: str) -> float:
    """In fp16, as arcface_torch trains. It reads with our reader, which makes no dropout masks for it."""
    plain = PlainLoop(training.network, classes, open_device(device), torch.float16)

    def step(batch: Batch) -> None:
        (whole,) = batch.micro_batches
        plain.step(torch.from_numpy(whole.images), torch.from_numpy(whole.labels).long())

    at_once = replace(training, device_batch=training.batch_size)
    return _timed(Batches(pack, at_once, 0, [0]), step, lambda: plain.centres[0, 0].item())[0]


def from_a_pack(pack: Manifest, training: Training, classes: int, device: str, target: float | None = None) -> None:
    """Eager first, so that its line is printed however long compiling takes. Both are channels-last."""
    theirs = _plain_rate(pack, training, classes, device)
    sizes = " + ".join(map(str, training.micro_batch_sizes))
    what = f"`{training.network}` in {training.precision} at batch {sizes}, {classes:,} classes, on {device}"
    ours, waiting = _our_rate(pack, training, classes, device, compiled=False)
    tell(f"{what}, eager", f"{ours:,.0f} against {theirs:,.0f} images/s", ours / theirs)
    if device != CPU and can_compile(open_device(device)):
        ours, waiting = _our_rate(pack, training, classes, device, compiled=True)
    measured = f"{ours:,.0f} against {theirs:,.0f} images/s"
    if target:
        show(f"{what}, as `train` runs it", measured, ours / theirs, target)
    else:
        tell(f"{what}, as `train` runs it", measured, ours / theirs)
    show("Its wait for data", f"{cores()} cores", 100 * waiting, 3, "%", at_most=True)


def _gpu_lines(args: argparse.Namespace, network: str, precision: str, target: float | None) -> None:
    if not torch.cuda.is_available():
        skip(f"`{network}` on a GPU", "PyTorch sees no GPU")
        return
    training = Training(network, steps=80, engine="torch", precision=precision)
    from_a_pack(repeating_pack(args, 20_000), training, _PAPER_CLASSES, "gpu:0", target)


def gpu_r34(args: argparse.Namespace) -> None:
    _gpu_lines(args, "r34", "bf16", 2.5)


def gpu_r50(args: argparse.Namespace) -> None:
    _gpu_lines(args, "r50", "bf16", 2.5)


def gpu_default(args: argparse.Namespace) -> None:
    _gpu_lines(args, "r34", "fp32", None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_crops(parser)
    run([tiny_step, resnet_step, gpu_r34, gpu_default, gpu_r50], parser)
