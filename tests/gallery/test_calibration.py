"""Thresholds, checked on strangers whom the gallery has never seen."""

import numpy as np
import pytest
from helpers import clustered_people
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from insightface_cb.errors import UserError
from insightface_cb.gallery import Gallery
from insightface_cb.gallery.thresholds import (
    StrangerDistances,
    distances_of_strangers,
    share_found,
    threshold_from,
)
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import read_embeddings
from tools.thresholds import Design, People, raised, sampled_gallery, trials


def named(gallery, probes, **options):
    return np.mean([answer is not None for answer in gallery.identify(probes, **options)[0]])


@pytest.fixture(scope="module")
def lfw(real):
    return People.of(read_embeddings(real / "lfw-embeddings"), half=1)


@pytest.mark.parametrize("method", ["robust", "prungen", "raw"])
@pytest.mark.parametrize(("size", "count"), [(3, 30), (12, 20), (143, 3)])
def test_the_promise_holds_on_lfw(lfw, method, size, count):
    rates = trials(lfw, Design(size, method), count)
    assert rates.refused <= 0.1
    assert rates.mean_named <= 0.01
    assert rates.high_named <= 0.025
    assert rates.found >= 0.9


def test_it_holds_or_is_refused_where_all_cosines_run_high(lfw):
    high = raised(lfw)
    assert trials(high, Design(5), 10).refused == 1
    rates = trials(high, Design(25), 10)
    assert (rates.refused, rates.mean_named <= 0.01, rates.found >= 0.85) == (0, True, True)


@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize("method", ["robust", "prungen"])
def test_doubled_people_do_not_move_the_threshold(rng, offset, method):
    features, names = clustered_people(rng, people=400, each=6, width=128, spread=0.7)
    features = unit(features) + offset * unit(rng.normal(size=(1, 128)))
    enrolled = np.flatnonzero(np.arange(900) % 6 < 4)
    gallery = Gallery.build(features[enrolled], np.array(names)[enrolled], method)
    before = gallery.calibrate()
    for person in range(8):
        gallery.add(features[6 * person + 4 : 6 * person + 6], f"again {person}")
    assert gallery.calibrate() == pytest.approx(before, rel=0.02)
    assert named(gallery, features[900:]) <= 0.01
    assert named(gallery, features[5:900:6]) > 0.95


def test_a_household_is_stricter_the_less_its_model_looks_like_arcface():
    def threshold(cosine):
        return Gallery.build(np.linalg.cholesky(np.eye(3) * (1 - cosine) + cosine), list("abc")).calibrate()

    assert threshold(0.05) == pytest.approx((2 - 2 * 0.47) ** 0.5)
    assert threshold(0.2) < 0.95 * threshold(0.05)


def test_the_threshold_follows_the_gallery_and_the_target(rng):
    features, names = clustered_people(rng, people=1500, each=2, width=32)
    gallery = Gallery.build(features[:40], names[:40])
    small = gallery.calibrate()
    gallery.add(features[40:1200], names[40:1200])
    assert gallery.calibrate(0.001) < gallery.calibrate() < min(small, gallery.calibrate(0.1))
    assert named(gallery, features[1200:]) <= 0.01
    assert 0.06 < named(gallery, features[1200:], fpir=0.1) < 0.125
    gallery.remove(sorted(set(names[40:1200])))
    assert gallery.calibrate() == small


@pytest.mark.parametrize(
    ("features", "reason"),
    [
        (np.eye(2), "it takes 3 people"),
        (np.ones((20, 8)), "the same vector"),
        (np.eye(5) + 1, "does not set them well apart"),
        (np.eye(3)[[0, 0, 1]] + 0.01 * np.eye(3), "takes some of them for one person"),
    ],
)
def test_without_a_safe_threshold_the_option_is_named(features, reason):
    gallery = Gallery.build(features, list(range(len(features))))
    with pytest.raises(UserError, match=f"No safe threshold.*{reason}.*`strangers`.*`threshold`"):
        gallery.identify(features)
    assert named(gallery, features, threshold=0.5) == 1


def test_real_strangers_find_more_under_dlib_and_keep_to_the_target(real):
    dlib = People.of(read_embeddings(real / "cfp-frontal-dlib"), half=1)
    estimated, counted = (trials(dlib, Design(60, photos=1, strangers=count), 10) for count in (0, 100))
    assert max(estimated.mean_named, counted.mean_named) <= 0.01
    assert counted.found > estimated.found > 0.65


def people_and_gallery(rng, enrolled, people, each=6, spread=0.7, method="robust"):
    features = unit(clustered_people(rng, people=people, each=each, width=64, spread=spread)[0])
    labels = np.repeat(np.arange(people), each)
    inside = labels < enrolled
    return features[~inside], labels[~inside], sampled_gallery(features[inside], labels[inside], method)[0]


@pytest.mark.parametrize("each", [1, 6])
def test_a_count_of_real_strangers_keeps_to_the_target_four_times_in_five(rng, each):
    """A person's photos come about equally near, and a distance is its own true rate."""
    people = np.repeat(np.arange(1000), each)
    draws = (rng.random(1000)[people] + 1e-6 * rng.random(len(people)) for _ in range(200))
    rates = np.array([threshold_from(StrangerDistances(distances, people), 0.01) for distances in draws])
    assert np.mean(rates <= 0.01) >= 0.8
    assert rates.mean() > 0.006


@given(st.integers(0, 10_000), st.sampled_from([0.0503, 0.2003]))
def test_the_count_is_that_of_a_plain_loop(seed, fpir):
    rng = np.random.default_rng(seed)
    people = np.repeat(np.arange(100), rng.integers(1, 5, 100))
    distances = rng.random(len(people))

    def within(distance):
        shares = np.bincount(people, distances <= distance) / np.bincount(people)
        return shares.sum() + np.linalg.norm(shares) <= fpir * 100

    threshold = threshold_from(StrangerDistances(distances, people), fpir)
    assert within(threshold)
    assert not within(distances[distances > threshold].min())


@pytest.mark.parametrize("enrolled", [1, 30])
def test_strangers_who_are_enrolled_are_listed_and_left_out(rng, enrolled):
    features, labels, gallery = people_and_gallery(rng, enrolled, 300)
    alone = distances_of_strangers(gallery, features, labels, 0.01)
    again = gallery.photos_of(0).features + 0.02 * rng.normal(size=(6, 64))
    mixed = distances_of_strangers(gallery, np.concatenate([features, again]), np.append(labels, [999] * 6), 0.01)
    assert (alone.enrolled, mixed.enrolled) == ((), ((len(features), 0),))
    threshold = threshold_from(alone, 0.01)
    assert threshold_from(mixed, 0.01) == pytest.approx(threshold, abs=1e-6)
    assert threshold_from(alone, 0.001) is None
    assert 0.002 < np.mean(cdist(features, gallery.vectors).min(axis=1) < threshold) <= 0.01


def test_strangers_who_cannot_settle_it_are_refused(rng):
    features, labels, gallery = people_and_gallery(rng, 60, 110)
    distances_of_strangers(gallery, features, labels, 0.01)
    with pytest.raises(UserError, match=r"299 photos of 299 strangers are too few.*300 people"):
        distances_of_strangers(gallery, features[1:], None, 0.01)
    with pytest.raises(UserError, match="300 photos of 10 strangers are too few"):
        distances_of_strangers(gallery, features, labels // 5, 0.01)
    with pytest.raises(UserError, match="32 dimensions"):
        distances_of_strangers(gallery, features[:, :32], labels, 0.01)
    own = np.concatenate([gallery.photos_of(label).features for label in range(60)])
    with pytest.raises(UserError, match="besides 60 people who seem to be in the gallery"):
        distances_of_strangers(gallery, own, np.repeat(np.arange(60), 6), 0.01)


@pytest.mark.parametrize("method", ["robust", "sgl", "raw"])
def test_the_share_found_is_close_to_that_of_new_photos(rng, method):
    features = unit(clustered_people(rng, people=100, each=16, width=128, spread=1.0)[0])
    labels = np.repeat(np.arange(100), 16)
    inside = np.arange(1600) % 2 == 0
    gallery = sampled_gallery(features[inside], labels[inside], method)[0]
    distances = cdist(features[~inside], gallery.vectors)
    right = gallery.labels[distances.argmin(axis=1)] == labels[~inside]
    threshold = np.quantile(distances.min(axis=1), 0.8)
    truth = np.mean(right & (distances.min(axis=1) < threshold))
    assert truth - 0.1 < share_found(gallery, threshold) < truth + 0.03  # a person is one photo short


def test_copies_of_one_photo_give_no_share_found(rng):
    features = np.repeat(rng.normal(size=(20, 64)), 2, axis=0)
    assert share_found(sampled_gallery(features, np.repeat(np.arange(20), 2), "robust")[0], 1) is None
