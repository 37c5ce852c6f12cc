"""What a training will take: the time of a step, from a few on random pixels, and about how much GPU memory.

A `network` is by default the one that the training names.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from insightface_cb.engines.choice import open_engine
from insightface_cb.errors import UserError, option
from insightface_cb.specs import CROP, Training
from insightface_cb.system import hardware
from insightface_cb.system.devices import CPU
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.batches import DROPOUT, Batch, MicroBatch, sample_centres
from insightface_cb.training.engine import DeviceFull
from insightface_cb.training.layers import Block, Conv, Dense, Flatten, Layer
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import initial_state

_MOST_IMAGES_ON_A_CPU = 4  # of a full-size network, where a whole batch takes a minute
_STEPS_ON_A_CPU = 2
_STEPS_ON_A_GPU = 10
GIB = 2**30
_RESERVED = 1.5 * GIB  # for CUDA itself, and cuDNN's workspace
_COPIES_OF_A_WEIGHT = 4  # itself, its momentum, its gradient, and the sum over micro-batches
_COPIES_OF_A_LOGIT = 6
_FOR_GRADIENTS = 1.25  # the backward pass needs buffers beside the kept outputs


def random_batch(
    training: Training, classes: int, rng: np.random.Generator, network: Architecture | None = None
) -> Batch:
    network = network or architecture(training.network)
    labels = rng.integers(classes, size=training.batch_size)
    centres = None
    if training.sample_rate < 1:
        centres = sample_centres(labels, classes, training.sample_rate, rng)
        labels = np.searchsorted(centres, labels)
    micro_batches = []
    for own_labels in np.split(labels, np.cumsum(training.micro_batch_sizes)[:-1]):
        images = rng.integers(256, size=(len(own_labels), 3, CROP, CROP), dtype=np.uint8)
        keep = rng.random((len(own_labels), network.features)) >= DROPOUT
        micro_batches.append(MicroBatch(images, own_labels, keep.astype(np.uint8)))
    return Batch(micro_batches, centres)


def seconds_per_step(
    training: Training, classes: int, devices: list[str], network: Architecture | None = None
) -> float:
    """An estimate: a micro-batch is timed on the first device, and the devices are taken to share the work evenly."""
    on_cpu = devices[0] == CPU
    images = max(training.micro_batch_sizes)
    if on_cpu and not training.small:
        images = min(images, _MOST_IMAGES_ON_A_CPU)
    trial = replace(training, batch_size=images, device_batch=images)
    batch = random_batch(trial, classes, np.random.default_rng(0), network)
    steps = _STEPS_ON_A_CPU if on_cpu else _STEPS_ON_A_GPU
    try:
        state = initial_state(trial, classes, network)
        learner = open_engine(trial.engine)(trial, state, devices[:1], ProcessGroup(), network)
        for count in (1 if on_cpu else 3, steps):  # the first steps allocate and compile
            start = time.perf_counter()
            for _ in range(count):
                learner.step(batch, 1e-6, trial.margin)
            learner.losses()
    except DeviceFull:
        raise UserError(f"{images} images at once do not fit on the GPU. Lower {option('device_batch')}.") from None
    sharing = 1 if on_cpu else min(len(devices), len(training.micro_batch_sizes))
    return (time.perf_counter() - start) / steps * training.batch_size / images / sharing


def _outputs(layers: Iterable[Layer], width: int, side: int) -> tuple[int, int, int]:
    """How many values the layers put out for one image, and the width and the side of their last maps."""
    total = 0
    for layer in layers:
        if isinstance(layer, Block):  # its sum takes the place of the body's last output
            total += _outputs(layer.shortcut or (), width, side)[0]
            inner, width, side = _outputs(layer.body, width, side)
            total += inner
            continue
        if isinstance(layer, Conv):
            width = layer.width
            side = (side + 2 * layer.padding - layer.kernel) // layer.stride + 1
        elif isinstance(layer, Dense):
            width = layer.width
            side = 1
        if not isinstance(layer, Flatten):
            total += width * side * side
    return total, width, side


def activation_bytes(training: Training, network: Architecture | None = None) -> float:
    """For one image, in the backbone."""
    network = network or architecture(training.network)
    values = _outputs(network.layers, 3, CROP)[0]
    return values * _FOR_GRADIENTS * (4 if training.precision == "fp32" else 2)


def bytes_needed(training: Training, classes: int, images: int, network: Architecture) -> float:
    """On a device that takes `images` at once."""
    seen = classes * training.sample_rate
    weights = sum(map(math.prod, network.shapes.values())) + seen * network.size
    unseen = 2 * classes * network.size if training.sample_rate < 1 else 0
    fixed = _RESERVED + 4 * (_COPIES_OF_A_WEIGHT * weights + unseen)
    return fixed + images * (activation_bytes(training, network) + 4 * _COPIES_OF_A_LOGIT * seen)


def largest_micro_batch(training: Training, classes: int, memory: int, network: Architecture) -> int | None:
    """The largest power of two of images that should fit in `memory` bytes, if any does."""
    fitting = [2**power for power in range(1, 13) if bytes_needed(training, classes, 2**power, network) <= memory]
    return max(fitting, default=None)


def memory_advice(training: Training, classes: int, gpu: hardware.Gpu, network: Architecture | None = None) -> str:
    """Whether a micro-batch should fit on this GPU, and if not, what should."""
    images = max(training.micro_batch_sizes)
    network = network or architecture(training.network)
    needed = bytes_needed(training, classes, images, network)
    estimate = (
        f"{images} images at once need about {needed / GIB:.1f} GiB, by our estimate, "
        f"and the {gpu.name} has {gpu.memory / GIB:.1f}."
    )
    if needed <= gpu.memory:
        return estimate
    fitting = largest_micro_batch(training, classes, gpu.memory, network)
    remedy = f"{option('device_batch', fitting)} should" if fitting else f"Lower {option('sample_rate')}, and they may"
    return f"{estimate} They will probably not fit. {remedy}."
