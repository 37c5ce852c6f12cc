"""What the training loop asks of an engine. Everything that crosses this seam is a NumPy array."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from insightface_cb.specs import Training
from insightface_cb.training.architectures import Architecture
from insightface_cb.training.batches import Batch
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import State

LARS_EPS = 1e-12  # added to the norm of the mean gradient, which may be 0


class DeviceFull(Exception):
    """A GPU ran out of memory."""


class Learner(Protocol):
    """A network and its class centres, on this worker's devices. Any method may raise DeviceFull."""

    def step(self, batch: Batch, rate: float, margin: float) -> None:
        """Queue one step of SGD, on the gradient of the whole batch. It does not wait for the device."""

    def losses(self) -> np.ndarray:
        """Wait for the steps since the last call. A row for each, with the summed loss of each own micro-batch."""

    def state(self) -> State:
        """The running statistics have a row for each micro-batch of this worker."""


class Engine(Protocol):
    """Makes a learner. `state` has running statistics for this worker's micro-batches, which its devices share.

    The `network` is by default the one that the training names.
    """

    def __call__(
        self,
        training: Training,
        state: State,
        devices: Sequence[str],
        group: ProcessGroup,
        network: Architecture | None = None,
    ) -> Learner: ...
