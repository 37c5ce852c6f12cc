"""MXNet's training step, each part beside its baseline, on one thread."""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np

from insightface_cb.engines.estimates import random_batch
from insightface_cb.engines.mxnet import learner, networks
from insightface_cb.engines.mxnet.framework import Tensor, mxnet
from insightface_cb.engines.mxnet.learner import Head
from insightface_cb.engines.mxnet.networks import GpuPReLU
from insightface_cb.specs import Training
from insightface_cb.training.architectures import architecture
from insightface_cb.training.batches import Batches, sample_centres
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import initial_state
from tools.perf.measuring import cpu_times, private_gigabytes, run, show, tell
from tools.perf.samples import add_crops, repeating_pack

nd = mxnet.nd
_CLASSES = 1000


class BuiltinPReLU(GpuPReLU):
    """MXNet's own, whose slope gets a wrong gradient."""

    def hybrid_forward(self, F: Any, x: Tensor, gamma: Tensor) -> Tensor:
        return F.LeakyReLU(x, gamma, act_type="prelu")


@contextmanager
def inference_mode() -> Iterator[None]:
    """Steps within the block leave training mode, which is the other way to freeze BatchNorm."""
    with (
        mock.patch.object(mxnet.autograd, "record", partial(mxnet.autograd.record, train_mode=False)),
        mock.patch.object(nd.NDArray, "backward", partialmethod(nd.NDArray.backward, train_mode=False)),
    ):
        yield


def _learner(training: Training) -> learner.Learner:
    return learner.Learner(training, initial_state(training, _CLASSES), ["cpu"], ProcessGroup())


def training_loop(args: argparse.Namespace) -> None:
    """The wait for data, and memory against steps."""
    training = Training("tiny", steps=160, batch_size=32, device_batch=32)
    stepping = _learner(training)
    batches = Batches(repeating_pack(args, 5000), training, architecture("tiny").features, [0])
    waited = 0.0
    megabytes = []
    start = asked = time.perf_counter()
    for batch in batches.stream(0, 1):
        waited += time.perf_counter() - asked
        stepping.step(batch, 0.01, 0.5)
        stepping.losses()
        megabytes.append(1000 * private_gigabytes(os.getpid()))
        asked = time.perf_counter()
    total = time.perf_counter() - start
    show("Waiting for data, `tiny`", f"{waited:.2f} s of {total:.0f} s", 100 * waited / total, 3, "%", at_most=True)
    early = max(megabytes[20:60])
    late = max(megabytes[-40:])
    show("Memory after 160 steps, against 60", f"{late:.0f} against {early:.0f} MB", late / early, 1.02, at_most=True)


def _stepping(training: Training) -> Callable[[], None]:
    one = _learner(training)
    batch = random_batch(training, _CLASSES, np.random.default_rng(0))

    def work() -> None:
        one.step(batch, 1e-5, 0.5)
        one.losses()

    return work


def _step(network: str, size: int, rounds: int, target: float) -> None:
    training = Training(network, batch_size=size, device_batch=size)
    with mock.patch.object(networks, "CpuPReLU", BuiltinPReLU):
        theirs = _stepping(training)
    seconds = cpu_times(_stepping(training), theirs, rounds=rounds)
    ours, builtin = (size / each for each in seconds)
    what = f"`{network}` step at batch {size}, against the built-in PReLU"
    show(what, f"{ours:.1f} against {builtin:.1f} images/s", ours / builtin, target)


def resnet_step(args: argparse.Namespace) -> None:
    _step("r18", 32, 2, 1.4)


def tiny_step(args: argparse.Namespace) -> None:
    _step("tiny", 32, 12, 2.5)


def fine_tuning_step(args: argparse.Namespace) -> None:
    updated = Training("mobilefacenet", batch_size=64, device_batch=64, init="a model")
    frozen = replace(updated, batch_norm="frozen")
    ours, theirs = cpu_times(_stepping(frozen), _stepping(updated), rounds=5)
    what = "`mobilefacenet` step at batch 64 with frozen statistics"
    # The 5% are for the clock's noise: the two do almost the same arithmetic.
    show(f"{what}, against updated ones", f"{ours:.2f} against {theirs:.2f} s", ours / theirs, 1.05, at_most=True)
    with inference_mode():
        (theirs,) = cpu_times(_stepping(updated), rounds=2)
    tell(f"{what}, against leaving training mode", f"{ours:.2f} against {theirs:.2f} s", ours / theirs)


def head(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    classes = 360_000
    centres = rng.standard_normal((classes, 512), np.float32)
    labels = rng.integers(classes, size=128)
    embeddings = nd.array(rng.standard_normal((len(labels), 512)))
    embeddings.attach_grad()

    def stepping(rate: float) -> Callable[[], None]:
        one = Head(Training(batch_size=len(labels)), centres, np.zeros_like(centres), [mxnet.cpu()])

        def work() -> None:
            chosen = sample_centres(labels, classes, rate, rng) if rate < 1 else None
            one.select(chosen)
            places = labels if chosen is None else np.searchsorted(chosen, labels)
            with mxnet.autograd.record():
                loss = one.loss(0, embeddings, nd.array(places), 0.5)
            loss.backward()
            one.update(0, one.seen[0].grad, 0.1)
            nd.waitall()

        return work

    sampled, full = cpu_times(stepping(0.1), stepping(1), rounds=2)
    show("Head of 360,000 classes at 10%, against all", f"{sampled:.2f} against {full:.2f} s a step", full / sampled, 5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_crops(parser)
    run([training_loop, resnet_step, tiny_step, fine_tuning_step, head], parser)
