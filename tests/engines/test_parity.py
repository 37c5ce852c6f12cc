"""From a common state, one step is the same in both engines.

A disagreement is a share of what the step changed. In float64 it is MXNet's own rounding of its scalars to float32.
"""

from dataclasses import astuple, replace
from functools import cache

import numpy as np
import pytest
from engine_helpers import CLASSES, after_steps, batches_of, in_float64

from insightface_cb.specs import ENGINES, LOSSES, Training
from insightface_cb.training.layers import is_statistic
from insightface_cb.training.state import initial_state
from tools.comparing import disagreement

pytestmark = [pytest.mark.mxnet, pytest.mark.torch]
IN_FLOAT64, IN_FLOAT32 = 1e-5, 0.05
TINY = Training("tiny", batch_size=8, device_batch=8)


@cache
def mxnets_step(pack, training, float64):
    """The state after a step at the rate 0.01, and after one more at a tenth of it."""
    batches = batches_of(pack, training)
    start = after_steps("mxnet", training, initial_state(training, CLASSES), [batches[0]], 0.01)
    del start["losses"]
    if float64:
        start = in_float64(start)
    return start, after_steps("mxnet", training, start, [batches[1]], 0.001)


def compare(pack, training, float64=True, planted=None):
    start, theirs = mxnets_step(pack, training, float64)
    ours = after_steps("torch", planted or training, start, [batches_of(pack, training)[1]], 0.001)
    assert ours.keys() == theirs.keys()
    return abs(ours["losses"][0] / theirs["losses"][0] - 1), disagreement(start, theirs, ours)


CASES = {
    **{
        f"{network} {loss}": replace(TINY, network=network, loss=loss)
        for network in ("tiny", "tiny-mobile")
        for loss in LOSSES
    },
    "uneven micro-batches": replace(TINY, device_batch=3),
    "AdaFace in micro-batches": replace(TINY, loss="adaface", device_batch=3),
    "Partial FC": replace(TINY, batch_size=4, device_batch=2, sample_rate=0.3),
}


@pytest.mark.parametrize(("float64", "of_loss", "tolerance"), [(True, 1e-7, IN_FLOAT64), (False, 1e-4, IN_FLOAT32)])
@pytest.mark.parametrize("case", CASES)
def test_a_step_across_a_drop_of_the_rate(pack, case, float64, of_loss, tolerance):
    loss, arrays = compare(pack, CASES[case], float64)
    assert loss < of_loss
    assert max(astuple(arrays)) < tolerance


@pytest.mark.parametrize("network", ["r18", "mobilenetv2", "mobilefacenet"])
def test_a_step_of_a_full_size_network(pack, network):
    loss, arrays = compare(pack, Training(network, batch_size=3, device_batch=3))
    assert loss < 1e-7
    assert max(astuple(arrays)) < IN_FLOAT64


@pytest.mark.parametrize("network", ["tiny", "tiny-mobile"])
@pytest.mark.parametrize(("float64", "tolerance"), [(True, IN_FLOAT64), (False, IN_FLOAT32)])
def test_a_step_with_frozen_statistics(pack, network, float64, tolerance):
    training = replace(TINY, network=network)
    start, updated = mxnets_step(pack, training, float64)
    frozen = replace(training, init="a model", batch_norm="frozen")
    theirs, ours = (after_steps(engine, frozen, start, [batches_of(pack, frozen)[1]], 0.001) for engine in ENGINES)
    for name in filter(is_statistic, start):
        assert (theirs[name] == start[name]).all() and (ours[name] == start[name]).all()
    assert max(astuple(disagreement(start, theirs, ours))) < tolerance
    assert disagreement(start, updated, ours).weights > 0.1


@pytest.mark.parametrize("change", [{"weight_decay": 4.9e-4}, {"momentum": 0.899}, {"margin": 0.499}, {"scale": 63.9}])
def test_a_planted_setting_is_caught(pack, change):
    assert max(astuple(compare(pack, TINY, planted=replace(TINY, **change))[1])) > IN_FLOAT64


def test_pytorchs_own_kind_of_momentum_is_caught(pack, monkeypatch):
    from insightface_cb.engines.torch.optimiser import Parameters

    descend = Parameters.descend

    def without_the_rate(self, training, rate):
        self._momentum.mul_(rate / 0.01)
        descend(self, training, rate)

    monkeypatch.setattr(Parameters, "descend", without_the_rate)
    assert compare(pack, TINY, float64=False)[1].momentum > IN_FLOAT32


def test_pytorchs_own_running_variance_is_caught(pack, monkeypatch):
    from insightface_cb.engines.torch.networks import _Pass

    norm = _Pass._norm

    def with_bessels_correction(self, layer, x):
        result = norm(self, layer, x)
        count = x.numel() // layer.width
        self.statistics[-1] = self.statistics[-1] * count / (count - 1)
        return result

    monkeypatch.setattr(_Pass, "_norm", with_bessels_correction)
    assert compare(pack, TINY, float64=False)[1].statistics > IN_FLOAT32


def test_both_engines_follow_the_cosine_and_the_warm_up(pack, cli):
    options = ("--network", "tiny", "--batch-size", 4, "--steps", 2, "--learning-rate", 0.004)
    for engine in ENGINES:
        cli("train", pack, engine, *options, "--engine", engine, "--schedule", "cosine", "--warmup", 1)
    # The warm-up halves the first step's rate, and the cosine the second's.
    training = Training.with_defaults(network="tiny", batch_size=4, steps=2)
    start = initial_state(training, CLASSES)
    batches = batches_of(pack, training)
    moved = after_steps("mxnet", training, start, [batches[0], batches[1]], 0.002)["centres"] - start["centres"]
    for engine in ENGINES:
        found = np.load(f"{engine}/centres.npy") - start["centres"]
        assert np.linalg.norm(found - moved) < IN_FLOAT32 * np.linalg.norm(moved)
