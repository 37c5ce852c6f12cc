"""The samplers, the batches and the schedules."""

import numpy as np
import pytest
from engine_helpers import batches_of
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.errors import UserError
from insightface_cb.formats import images
from insightface_cb.specs import Training, key_of, steps_for
from insightface_cb.training import schedule
from insightface_cb.training.batches import IdentitySampler, sample_centres


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30), st.integers(0, 9), st.integers(1, 20))
def test_the_identity_sampler_is_even_discards_nothing_and_has_no_memory(labels, seed, start):
    labels = np.array(labels)
    people, counts = np.unique(labels, return_counts=True)
    rows = IdentitySampler(labels, seed).rows(np.arange(30 * len(people)))
    assert (np.sort(labels[rows].reshape(30, -1)) == people).all()
    for person, count in zip(people, counts, strict=True):
        assert sorted(rows[labels[rows] == person][:count]) == np.flatnonzero(labels == person).tolist()
    assert IdentitySampler(labels, seed).rows(np.arange(start, 30)).tolist() == rows[start:30].tolist()


def test_the_identity_sampler_reaches_the_batches(pack):
    batches = batches_of(pack, Training("tiny", batch_size=24, device_batch=24, sampler="identity"))
    assert np.bincount(batches[3].micro_batches[0].labels).tolist() == [2] * 12
    assert (batches[3].micro_batches[0].labels != batches[4].micro_batches[0].labels).any()


def test_batches_show_every_image_each_epoch_mirrored_half_the_time(pack):
    batches = batches_of(pack, Training("tiny", batch_size=76, device_batch=76))
    epochs = np.concatenate([batches.rows(step) for step in range(3)]).reshape(2, 114)
    assert (np.sort(epochs) == np.arange(114)).all()
    assert (epochs[0] != epochs[1]).any()
    micro_batch, mirrored = batches[1].micro_batches[0], 0
    for row, planes in zip(batches.rows(1), micro_batch.images, strict=True):
        pixels = images.decode(batches.reader.read(row)).transpose(2, 0, 1)
        mirrored += (planes == pixels[:, :, ::-1]).all()
        assert (planes == pixels).all() or (planes == pixels[:, :, ::-1]).all()
    assert 22 < mirrored < 54
    assert micro_batch.keep.mean() == pytest.approx(0.6, abs=0.01)


def test_sampled_centres_hold_the_batchs_classes(pack):
    batches = batches_of(pack, Training("tiny", batch_size=7, sample_rate=0.3))
    batch = batches[0]
    assert batch.centres[batch.micro_batches[0].labels].tolist() == batches.manifest.labels[batches.rows(0)].tolist()
    assert len(sample_centres(np.array([5, 5, 900]), 1003, 0.1, np.random.default_rng(0))) == 103


def test_the_schedules():
    assert steps_for(500_000, 256) == 68_000
    rates = [schedule.learning_rate(Training(), step, []) for step in (39_999, 40_000, 56_000, 63_999, 64_000)]
    assert rates == pytest.approx([0.1, 0.01, 0.001, 0.001, 0.0001])
    losses = [9, 9, 5, 5, 5, 5, 5, 5, 5, 5]
    rates = [schedule.learning_rate(Training(plateau=2), step, losses) for step in (5, 6, 8, 10)]
    assert rates == pytest.approx([0.1, 0.01, 0.01, 0.001])
    assert [schedule.margin(Training(steps=100, margin_warmup=0.2), step) for step in (0, 10, 50)] == [0, 0.25, 0.5]


def test_the_cosine_and_the_warm_up():
    cosine = Training(steps=6, learning_rate=4, schedule="cosine")
    assert [schedule.learning_rate(cosine, step, []) for step in (0, 2, 3, 4)] == pytest.approx([4, 3, 2, 1])
    warmed = Training(steps=8, learning_rate=4, warmup=0.5, plateau=8)
    assert list(schedule.learning_rates(warmed, 0, [])) == [1, 2, 3, 4, 4, 4, 4, 4]
    assert list(schedule.learning_rates(warmed, 2, [9, 9])) == [3, 4, 4, 4, 4, 4]
    assert warmed.differences()["warmup"] == "warmup 0.5 (not in the paper)"
    assert not {"schedule", "warmup"} & key_of(Training()).keys()
    with pytest.raises(UserError, match="not both"):
        Training(plateau=5, schedule="cosine")
