"""The arrays that a step changes, under the names that every engine uses, and their initial values.

- A network's arrays have the names of its architecture. `centres` holds the class centres.
- `momentum:NAME` is the last change to NAME, learning rate included, as MXNet keeps it.
- BatchNorm's running statistics have a row for each micro-batch, whichever device takes it. So have AdaFace's.
"""

from collections.abc import Sequence

import numpy as np

from insightface_cb.specs import Training
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.layers import Conv, PReLU, is_statistic, leaves, shapes_of

Weights = dict[str, np.ndarray]  # a network's arrays, as a saved model has them
State = dict[str, np.ndarray]

CENTRES = "centres"
# AdaFace's running means of 1, of the embeddings' mean norm, and of the norms' STD. They start at 0, and dividing by
# the first makes up for that, so that they hold from a short training's first step.
NORMS = "embedding_norms_running_mean"
NORMS_RATE = 0.01  # the weight of a new micro-batch
ADAFACE_H = 0.333
_INITIAL_WEIGHTS = 100  # a stream of the seed that the batches do not use


def momentum_of(name: str) -> str:
    return f"momentum:{name}"


def _initial_weights(network: Architecture, rng: np.random.Generator) -> Weights:
    """InsightFace's. Convolutions and dense layers are Gaussian, with variance 2 / fan-out."""
    weights = {}
    for layer in leaves(network.layers):
        for name, shape in shapes_of(layer).items():
            if name.endswith("_weight"):
                deviation = np.float32(np.sqrt(2 * shape[1] / np.prod(shape)))
                weights[name] = rng.standard_normal(shape, np.float32) * deviation
            elif isinstance(layer, PReLU):
                weights[name] = np.full(shape, 0.25, np.float32)
            elif name.endswith(("_gamma", "_running_var")):
                weights[name] = np.ones(shape, np.float32)
            else:
                weights[name] = np.zeros(shape, np.float32)
    return weights


def starting_from(training: Training, network: Architecture, weights: Weights, centres: np.ndarray) -> State:
    """The state before the first step, with these weights and centres."""
    count = len(training.micro_batch_sizes)
    state = {name: np.tile(array, (count, 1)) if is_statistic(name) else array for name, array in weights.items()}
    state[CENTRES] = centres
    if training.loss == "adaface":
        state[NORMS] = np.zeros((count, 3), np.float32)
    for name in [*network.learned, CENTRES]:
        state[momentum_of(name)] = np.zeros(state[name].shape, np.float32)
    return state


def initial_state(training: Training, classes: int, network: Architecture | None = None) -> State:
    """A function of the seed and the network, which is by default the one that the training names."""
    network = network or architecture(training.network)
    rng = np.random.default_rng([training.seed, _INITIAL_WEIGHTS])
    weights = _initial_weights(network, rng)
    centres = rng.standard_normal((classes, network.size), np.float32) * 0.01
    return starting_from(training, network, weights, centres)


def for_micro_batches(state: State, indices: Sequence[int]) -> State:
    """The state with the running statistics of these micro-batches only.

    A checkpoint of release 0.1.0 has a row for each device, which may be fewer. The devices took turns.
    """
    return {name: array[np.mod(indices, len(array))] if is_statistic(name) else array for name, array in state.items()}


def weights_of(network: Architecture, state: State) -> Weights:
    """The model that a state holds. Its running statistics are the mean of the micro-batches'."""
    return {name: state[name].mean(axis=0) if is_statistic(name) else state[name] for name in network.shapes}


def with_colours_reversed(network: Architecture, weights: Weights) -> Weights:
    """The weights for BGR from those for RGB, or the other way round. They differ up to the first convolution."""
    changed = {}
    for layer in leaves(network.layers):
        if isinstance(layer, Conv):
            changed[f"{layer.name}_weight"] = weights[f"{layer.name}_weight"][:, ::-1].copy()
            break
        changed |= {name: weights[name][::-1].copy() for name in shapes_of(layer)}
    return weights | changed
