"""One step of SGD in PyTorch, on one device. Only `losses` and `state` wait for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, distributed

from insightface_cb.engines.torch.devices import Uploader, can_compile, join_group, open_device
from insightface_cb.engines.torch.losses import image_quality, summed_loss
from insightface_cb.engines.torch.networks import embed
from insightface_cb.engines.torch.optimiser import LOSS_SCALE, LossScale, Parameters
from insightface_cb.specs import Training
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.batches import Batch, centres_per_step
from insightface_cb.training.engine import DeviceFull
from insightface_cb.training.layers import NORM_MOMENTUM, is_statistic
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import CENTRES, NORMS, State, momentum_of

_REDUCED = {"bf16": torch.bfloat16, "fp16": torch.float16}


@contextmanager
def _memory_watched() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DeviceFull from None


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy().copy()


def _embed(
    network: Architecture, weights: dict[str, Tensor], images: Tensor, keep: Tensor, reduced: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    pixels = images.contiguous(memory_format=torch.channels_last).to(next(iter(weights.values())).dtype)
    with torch.autocast(images.device.type, reduced, enabled=reduced is not None):
        return embed(network, weights, pixels, keep)


class Learner:
    """It computes in the type of the state's arrays.

    By default it is `compiled` on a GPU, unless the network is small: compiling would outlast its training.
    """

    @_memory_watched()
    def __init__(
        self,
        training: Training,
        state: State,
        devices: Sequence[str],
        group: ProcessGroup,
        network: Architecture | None = None,
        *,
        compiled: bool | None = None,
    ) -> None:
        (device,) = devices
        self.training = training
        self.group = group
        self.device = open_device(device)
        self.architecture = network or architecture(training.network)
        self._upload = Uploader(self.device)
        self._load(state)
        self._scale = None
        if training.precision == "fp16":
            self._scale = LossScale(state.get(LOSS_SCALE), self.device)
        if compiled is None:
            compiled = self.device.type == "cuda" and not training.small and can_compile(self.device)
        # In two graphs, so that trainings with other numbers of classes find the backbone's in the cache.
        self._embed = torch.compile(_embed, dynamic=False) if compiled else _embed
        self._loss = torch.compile(summed_loss, dynamic=False) if compiled else summed_loss
        self._losses: list[Tensor] = []
        if group.size > 1:
            join_group(group, self.device)

    def _load(self, state: State) -> None:
        def tensor(name: str) -> Tensor:
            return torch.tensor(state[name], device=self.device)

        centres = tensor(CENTRES)
        self.dtype = centres.dtype
        shapes = self.architecture.shapes
        learned = {name: shapes[name] for name in self.architecture.learned}
        seen = centres_per_step(len(centres), self.training.batch_size, self.training.sample_rate)
        self.parameters = Parameters({**learned, CENTRES: (seen, centres.shape[1])}, self.device, self.dtype)
        # Under Partial FC the centres and their momentum live here, and a step works on a copy of some.
        self._all_centres = (centres, tensor(momentum_of(CENTRES))) if self.training.sample_rate < 1 else None
        for name in learned if self._all_centres else [*learned, CENTRES]:
            self.parameters.weights[name].copy_(tensor(name))
            self.parameters.momentum[name].copy_(tensor(momentum_of(name)))
        self._fixed = {name: tensor(name) for name in shapes if name not in learned and not is_statistic(name)}
        if self.training.frozen_statistics:  # every micro-batch has the same
            self._fixed |= {name: tensor(name)[0] for name in filter(is_statistic, shapes)}
        self._statistic_widths = {name: shape[0] for name, shape in shapes.items() if is_statistic(name)}
        # A row for each micro-batch, which is empty if the network has no BatchNorm.
        rows = [tensor(name) for name in self._statistic_widths] or [
            centres.new_zeros(len(self.training.micro_batch_sizes), 0)
        ]
        self._statistics = torch.cat(rows, dim=1)
        self._norms = tensor(NORMS) if NORMS in state else None

    def _differentiate(self, batch: Batch, margin: float) -> None:
        """Leave the gradient of the batch's mean loss in the parameters."""
        weights = {**self.parameters.leaves, **self._fixed}
        centres = weights.pop(CENTRES)
        reduced = _REDUCED.get(self.training.precision)
        margins = torch.full((), margin, dtype=self.dtype, device=self.device)
        factor = (self._scale.factor if self._scale else 1) / self.training.batch_size
        losses = []
        for index, micro_batch in enumerate(batch.micro_batches):
            images = self._upload(micro_batch.images)
            keep = self._upload(micro_batch.keep)
            labels = self._upload(micro_batch.labels.astype(np.int64))
            embeddings, statistics = self._embed(self.architecture, weights, images, keep, reduced)
            quality = [] if self._norms is None else [image_quality(embeddings, self._norms[index])]
            loss = self._loss(self.training, embeddings, centres, labels, margins, *quality)
            self.parameters.differentiate(loss * factor, add=index > 0)
            self._statistics[index].lerp_(statistics, 1 - NORM_MOMENTUM)
            losses.append(loss.detach())
        self._losses.append(torch.stack(losses))
        if self.group.size > 1:
            self._sum_over_workers()
        if self._scale:
            self._scale.unscale(self.parameters.gradient)

    def _sum_over_workers(self) -> None:
        try:
            distributed.all_reduce(self.parameters.gradient)
        except RuntimeError as error:
            self.group.abort(f"Another worker ({str(error).splitlines()[0][-100:]})")

    @contextmanager
    def _seeing(self, chosen: np.ndarray | None) -> Iterator[None]:
        """Within the block, the parameters hold the `chosen` centres."""
        if chosen is None or self._all_centres is None:
            yield
            return
        rows = self._upload(chosen.astype(np.int64))
        seen = (self.parameters.weights[CENTRES], self.parameters.momentum[CENTRES])
        for whole, some in zip(self._all_centres, seen, strict=True):
            torch.index_select(whole, 0, rows, out=some)
        yield
        for whole, some in zip(self._all_centres, seen, strict=True):
            whole.index_copy_(0, rows, some)

    @_memory_watched()
    def step(self, batch: Batch, rate: float, margin: float) -> None:
        with self._seeing(batch.centres):
            self._differentiate(batch, margin)
            self.parameters.descend(self.training, rate)

    def losses(self) -> np.ndarray:
        losses = _array(torch.stack(self._losses))
        self._losses = []
        return losses

    def state(self) -> State:
        tensors = {**self._fixed, **self.parameters.weights}
        tensors |= {momentum_of(name): view for name, view in self.parameters.momentum.items()}
        statistics = self._statistics.split_with_sizes(list(self._statistic_widths.values()), dim=1)
        tensors |= dict(zip(self._statistic_widths, statistics, strict=True))
        if self._all_centres:
            tensors[CENTRES], tensors[momentum_of(CENTRES)] = self._all_centres
        if self._norms is not None:
            tensors[NORMS] = self._norms
        state = {name: _array(tensor) for name, tensor in tensors.items()}
        if self._scale:
            state[LOSS_SCALE] = self._scale.state()
        return state
