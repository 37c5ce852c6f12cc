"""What every engine's step must do."""

import importlib
from dataclasses import astuple, replace

import numpy as np
import pytest
from engine_helpers import CLASSES, ENGINES, after_steps, batches_of, in_float64

from insightface_cb.engines.estimates import seconds_per_step
from insightface_cb.specs import LOSSES, Training
from insightface_cb.training.batches import Batch
from insightface_cb.training.state import initial_state
from tools.comparing import disagreement

pytestmark = pytest.mark.parametrize("engine", ENGINES)
TRAINING = Training("tiny", steps=9, batch_size=7, device_batch=7)


def test_it_has_every_loss(engine):
    margins = importlib.import_module(f"insightface_cb.engines.{engine}.losses").MARGINS
    assert {name: margin is None for name, margin in margins.items()} == {
        name: loss.margin is None for name, loss in LOSSES.items()
    }


@pytest.mark.parametrize("network", ["tiny", "tiny-mobile"])
def test_the_update_follows_finite_differences(engine, pack, rng, network):
    training = replace(TRAINING, network=network, batch_size=4, device_batch=2, weight_decay=0.0, scale=8)
    start = in_float64(initial_state(training, CLASSES))
    batch = [batches_of(pack, training)[0]]
    after = after_steps(engine, training, start, batch, rate=1)
    for name in ("conv0_weight", "bn0_gamma", "pre_fc1_weight", "centres", *["relu0_gamma"][: network == "tiny"]):
        nudge = 1e-8 * rng.standard_normal(start[name].shape)
        above, below = (
            after_steps(engine, training, {**start, name: start[name] + sign * nudge}, batch)["losses"][0]
            for sign in (1, -1)
        )
        assert np.sum((start[name] - after[name]) * nudge) == pytest.approx((above - below) / 2, rel=1e-3), name


def test_a_split_step_is_the_weighted_mean_of_its_micro_batches_steps(engine, pack):
    split = replace(TRAINING, device_batch=3)
    assert split.micro_batch_sizes == [3, 2, 2]
    start = in_float64(initial_state(split, CLASSES))
    batch = batches_of(pack, split)[0]
    together = after_steps(engine, split, start, [batch])
    alone = []
    for micro_batch in batch.micro_batches:
        single = replace(TRAINING, batch_size=len(micro_batch.labels))
        own_start = in_float64(initial_state(single, CLASSES))
        alone.append(after_steps(engine, single, own_start, [Batch([micro_batch], None)]))
    expected = {name: np.average([one[name] for one in alone], 0, split.micro_batch_sizes) for name in together}
    expected |= {name: np.concatenate([one[name] for one in alone]) for name in together if "_running_" in name}
    assert together["losses"] == pytest.approx(expected["losses"])
    assert max(astuple(disagreement(start, expected, together))) < 1e-5


def test_only_the_sampled_centres_move_and_as_in_a_head_of_their_own(engine, pack):
    sampling = replace(TRAINING, sample_rate=0.3)
    start = initial_state(sampling, CLASSES)
    batch = batches_of(pack, sampling)[0]
    after = after_steps(engine, sampling, start, [batch])
    assert np.flatnonzero((after["centres"] != start["centres"]).any(1)).tolist() == batch.centres.tolist()
    assert len(batch.centres) < CLASSES
    fewer = {name: array[batch.centres] if name.endswith("centres") else array for name, array in start.items()}
    expected = after_steps(engine, TRAINING, fewer, [Batch(batch.micro_batches, None)])
    for name in ("centres", "momentum:centres"):
        np.testing.assert_allclose(after[name][batch.centres], expected[name], rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(after["conv0_weight"], expected["conv0_weight"], rtol=1e-5)


def test_timing_gives_a_time(engine):
    assert 0 < seconds_per_step(replace(TRAINING, engine=engine, sample_rate=0.5), 30, ["cpu"]) < 60
