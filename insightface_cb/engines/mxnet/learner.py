"""One step of SGD in MXNet, over several devices and machines. Only `losses` and `state` wait for a device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from insightface_cb.engines.mxnet import kvstore
from insightface_cb.engines.mxnet.framework import array_on, contexts, mxnet
from insightface_cb.engines.mxnet.losses import CrossEntropy, image_quality
from insightface_cb.engines.mxnet.networks import Backbone, Forms
from insightface_cb.specs import Training
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.batches import Batch, MicroBatch
from insightface_cb.training.engine import LARS_EPS, DeviceFull
from insightface_cb.training.layers import is_statistic
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import CENTRES, NORMS, State, momentum_of

nd = mxnet.nd


def _length(array: Any) -> Any:
    return array.square().sum().sqrt()


def descend(training: Training, rate: float, weight: Any, gradient: Any, momentum: Any) -> None:
    """One update of SGD, from the gradient's sum over the batch. LARS first gives it the weight's norm."""
    options = {"momentum": training.momentum, "wd": training.weight_decay}
    if training.optimiser == "lars":
        gradient = gradient * (_length(weight) / (_length(gradient) + LARS_EPS * training.batch_size))
    else:
        options["rescale_grad"] = 1 / training.batch_size
    nd.sgd_mom_update(weight, gradient, momentum, lr=rate, out=weight, **options)


class Head:
    """The class centres and the loss, with a copy on each device. A step may see only some centres (Partial FC)."""

    def __init__(self, training: Training, centres: np.ndarray, momentum: np.ndarray, contexts: list[Any]) -> None:
        self.training = training
        self.contexts = contexts
        self.centres = [array_on(centres, context) for context in contexts]
        self.momentum = [array_on(momentum, context) for context in contexts]
        self.seen: list[Any] = []
        self._chosen: list[Any] = []
        self._loss: Any = None

    def _prepare(self, chosen: np.ndarray | None) -> None:
        if chosen is None:
            self.seen = self.centres
        else:
            self.seen = [nd.zeros((len(chosen), copy.shape[1]), copy.context, copy.dtype) for copy in self.centres]
        for copy in self.seen:
            copy.attach_grad()
        self._loss = CrossEntropy(self.training.loss, len(self.seen[0]), self.training.scale, self.centres[0].dtype)
        self._loss.hybridize(static_alloc=True)

    def select(self, chosen: np.ndarray | None) -> None:
        """Set the classes that the next step sees: the ascending `chosen`, or all."""
        if not self.seen:
            self._prepare(chosen)
        if chosen is not None:
            self._chosen = [nd.array(chosen, dtype=np.int32).as_in_context(context) for context in self.contexts]
        for device, rows in enumerate(self._chosen):
            nd.take(self.centres[device], rows, out=self.seen[device])

    def loss(self, device: int, embeddings: Any, labels: Any, margin: float, norms: Any = None) -> Any:
        """`norms` are AdaFace's running statistics."""
        inputs = [embeddings, self.seen[device], labels]
        if self._loss.with_margin:
            inputs.append(nd.full(labels.shape, margin, labels.context, labels.dtype))
        if norms is not None:
            inputs.append(image_quality(embeddings, norms))
        return self._loss(*inputs)

    def update(self, device: int, gradient: Any, rate: float) -> None:
        centres = self.centres[device]
        momentum = self.momentum[device]
        if not self._chosen:
            descend(self.training, rate, centres, gradient, momentum)
            return
        # MXNet's sparse update would wait for the device, and its indexing would spell out every element's place.
        rows = self._chosen[device]
        seen_momentum = nd.take(momentum, rows)
        descend(self.training, rate, self.seen[device], gradient, seen_momentum)
        for whole, seen in ((centres, self.seen[device]), (momentum, seen_momentum)):
            nd._internal._scatter_set_nd(lhs=whole, rhs=seen, indices=rows.expand_dims(0), shape=whole.shape, out=whole)


@contextmanager
def _memory_watched() -> Iterator[None]:
    try:
        yield
    except mxnet.MXNetError as error:
        if "out of memory" in str(error):
            raise DeviceFull from None
        raise


def _upload(values: np.ndarray, context: Any, dtype: np.dtype) -> Any:
    """Send values to a device as they are, and convert them there."""
    return array_on(values).as_in_context(context).astype(dtype, copy=False)


class Learner:
    """The network and the head on each of this process's devices. A kvstore sums their gradients.

    It computes in the type of the state's arrays.
    """

    @_memory_watched()
    def __init__(
        self,
        training: Training,
        state: State,
        devices: Sequence[str],
        group: ProcessGroup,
        network: Architecture | None = None,
    ) -> None:
        self.training = training
        self.contexts = contexts(devices)
        self.dtype = state[CENTRES].dtype
        described = network or architecture(training.network)
        self.network = Backbone(described, Forms.on(devices[0], frozen_statistics=training.frozen_statistics))
        parameters = self.network.collect_params()
        self.parameters = {name: parameters[name] for name in described.shapes}
        for name, parameter in self.parameters.items():
            parameter.shape = described.shapes[name]
        self.network.cast(self.dtype)
        self.network.initialize(mxnet.init.Zero(), self.contexts)
        self.network.hybridize(static_alloc=True, static_shape=len(set(training.micro_batch_sizes)) == 1)
        for name, parameter in self.parameters.items():
            if not is_statistic(name):
                parameter.set_data(array_on(state[name]))
        self.learned = [self.parameters[name] for name in described.learned]
        self.momentum = {name: self._copies(state[momentum_of(name)]) for name in described.learned}
        self.head = Head(training, state[CENTRES], state[momentum_of(CENTRES)], self.contexts)
        # For each running statistic, an array for each micro-batch, on the device that takes it.
        self.statistics = {name: self._spread(state[name]) for name in filter(is_statistic, described.shapes)}
        self._norms = self._spread(state[NORMS]) if NORMS in state else []
        self._kvstore = kvstore.create(group, len(devices))
        self._registered = False
        self._losses: list[list[Any]] = []

    def _context(self, index: int) -> Any:
        return self.contexts[index % len(self.contexts)]

    def _copies(self, array: np.ndarray) -> list[Any]:
        return [array_on(array, context) for context in self.contexts]

    def _spread(self, rows: np.ndarray) -> list[Any]:
        return [array_on(row, self._context(index)) for index, row in enumerate(rows)]

    @contextmanager
    def _statistics_of(self, index: int) -> Iterator[None]:
        """Within the block, the network updates the running statistics of micro-batch `index`."""
        context = self._context(index)
        pairs = [(rows[index], self.parameters[name].data(context)) for name, rows in self.statistics.items()]
        for own, networks in pairs:
            own.copyto(networks)
        yield
        for own, networks in pairs:
            # On a CPU the backward pass updates them, but declares that it only reads them. A write waits for it.
            networks *= 1
            networks.copyto(own)

    def _backward(self, index: int, micro_batch: MicroBatch, margin: float) -> tuple[Any, list[Any]]:
        """The summed loss, and the gradients of the centres and of the network."""
        device = index % len(self.contexts)
        context = self.contexts[device]
        inputs = [_upload(micro_batch.images, context, self.dtype)]
        if micro_batch.keep.size:
            inputs.append(_upload(micro_batch.keep, context, self.dtype))
        labels = _upload(micro_batch.labels, context, self.dtype)
        norms = self._norms[index] if self._norms else None
        with self._statistics_of(index):
            with mxnet.autograd.record():
                losses = self.head.loss(device, self.network(*inputs), labels, margin, norms)
            losses.backward()
        return losses.sum(), [self.head.seen[device].grad, *(parameter.grad(context) for parameter in self.learned)]

    def _gradients(self, batch: Batch, margin: float) -> list[list[Any]]:
        """For each device, the sum over its micro-batches."""
        devices = len(self.contexts)
        sums: list[list[Any]] = []
        self._losses.append([])
        for index, micro_batch in enumerate(batch.micro_batches):
            loss, gradients = self._backward(index, micro_batch, margin)
            self._losses[-1].append(loss.as_in_context(self.contexts[0]))
            if index >= devices:
                for total, gradient in zip(sums[index % devices], gradients, strict=True):
                    total += gradient
            elif index + devices < len(batch.micro_batches):  # the device's next pass will overwrite them
                sums.append([gradient.copy() for gradient in gradients])
            else:
                sums.append(gradients)
        return sums

    def _share(self, sums: list[list[Any]]) -> None:
        """Give every device the sum over all devices of all workers."""
        keys = list(range(len(sums[0])))
        if not self._registered:
            self._kvstore.init(keys, [nd.zeros(array.shape, dtype=self.dtype) for array in sums[0]])
            self._registered = True
        for key in reversed(keys):  # the order in which the gradients are ready
            copies = [arrays[key] for arrays in sums]
            self._kvstore.push(key, copies)
            self._kvstore.pull(key, copies)

    @_memory_watched()
    def step(self, batch: Batch, rate: float, margin: float) -> None:
        self.head.select(batch.centres)
        sums = self._gradients(batch, margin)
        if self._kvstore is not None:
            self._share(sums)
        for device, (of_centres, *gradients) in enumerate(sums):
            self.head.update(device, of_centres, rate)
            for parameter, gradient in zip(self.learned, gradients, strict=True):
                weight = parameter.data(self.contexts[device])
                descend(self.training, rate, weight, gradient, self.momentum[parameter.name][device])

    @_memory_watched()
    def losses(self) -> np.ndarray:
        rows = [nd.concat(*sums, dim=0) for sums in self._losses]
        self._losses = []
        nd.waitall()
        return nd.stack(*rows).asnumpy()

    @_memory_watched()
    def state(self) -> State:
        state = {name: parameter.list_data()[0].asnumpy() for name, parameter in self.parameters.items()}
        state |= {name: np.stack([row.asnumpy() for row in rows]) for name, rows in self.statistics.items()}
        state |= {momentum_of(name): copies[0].asnumpy() for name, copies in self.momentum.items()}
        state[CENTRES] = self.head.centres[0].asnumpy()
        state[momentum_of(CENTRES)] = self.head.momentum[0].asnumpy()
        if self._norms:
            state[NORMS] = np.stack([row.asnumpy() for row in self._norms])
        return state
