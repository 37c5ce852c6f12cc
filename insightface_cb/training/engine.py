"""What the training loop asks of an engine. Everything that crosses this seam is a NumPy array."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from insightface_cb.specs import Training
from insightface_cb.training.batches import Batch
from insightface_cb.training.process_group import Team
from insightface_cb.training.state import State


class DeviceFull(Exception):
    """A GPU ran out of memory."""


class Learner(Protocol):
    """A network and its class centres, on this worker's devices. Any method may raise DeviceFull."""

    def step(self, batch: Batch, rate: float, margin: float) -> None:
        """Queue one step of SGD, on the gradient of all workers' parts. It does not wait for the device."""

    def losses(self) -> np.ndarray:
        """Wait for the steps since the last call. A row for each, with the summed loss of each part of this worker."""

    def state(self) -> State:
        """The running statistics have a row for each part of this worker."""


class Engine(Protocol):
    """Makes a learner. The `state` has running statistics for this worker's parts, which its devices take in turn."""

    def __call__(self, training: Training, state: State, devices: Sequence[str], team: Team) -> Learner: ...
