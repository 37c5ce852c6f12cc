"""Steps in either engine, and MXNet's own reading of a checkpoint."""

import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from insightface_cb.data.sources import open_source
from insightface_cb.engines.choice import open_engine
from insightface_cb.errors import Interrupted
from insightface_cb.training import folder as runs
from insightface_cb.training import schedule
from insightface_cb.training.architectures import architecture
from insightface_cb.training.batches import Batches
from insightface_cb.training.process_group import ProcessGroup

ENGINES = [pytest.param("mxnet", marks=pytest.mark.mxnet), pytest.param("torch", marks=pytest.mark.torch)]
SMALL = ("--network=tiny", "--batch-size=8", "--device-batch=4", "--sample-rate=0.5", "--plateau=6", "--steps=30")
CLASSES = 12  # in the `pack` fixture


def batches_of(pack, training, network=None):
    features = (network or architecture(training.network)).features
    return Batches(open_source(pack), training, features, range(len(training.micro_batch_sizes)))


def after_steps(engine, training, state, batches, rate=1e-3, devices=1, **options):
    """The state, with each step's mean loss under "losses"."""
    learner = open_engine(engine)(training, state, ["cpu"] * devices, ProcessGroup(), **options)
    for batch in batches:
        learner.step(batch, rate, training.margin)
    return {"losses": learner.losses().sum(axis=1) / training.batch_size, **learner.state()}


def in_float64(state):
    return {name: array.astype(np.float64) for name, array in state.items()}


def run_in_mxnet(symbol_file, params_file, crops):
    from insightface_cb.engines.mxnet.framework import mxnet

    weights = {name.partition(":")[2]: array for name, array in mxnet.nd.load(str(params_file)).items()}
    symbol = mxnet.sym.load(str(symbol_file)).get_internals()["fc1_output"]
    executor = symbol.simple_bind(mxnet.cpu(), "null", data=(len(crops), 3, 112, 112))
    executor.copy_params_from(weights, weights, allow_extra_params=True)
    return executor.forward(data=np.float32(crops).transpose(0, 3, 1, 2))[0].asnumpy()


def assert_identical(one, other):
    for name in (runs.LOSSES, runs.CENTRES, runs.PARAMS):
        assert Path(one, name).read_bytes() == Path(other, name).read_bytes(), name


@contextmanager
def stopped_at(step):
    """The training within gets a SIGTERM during that step."""
    margin = schedule.margin

    def signalling(training, at):
        if at + 1 == step:
            signal.raise_signal(signal.SIGTERM)
        return margin(training, at)

    with mock.patch.object(schedule, "margin", signalling), pytest.raises(Interrupted, match=f"step {step} "):
        yield
