import subprocess
import sys

import brute_force
import numpy as np
import pytest
from helpers import clustered_people
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import MeanShift

from insightface_cb.errors import UserError
from insightface_cb.gallery import (
    METHODS,
    Gallery,
    Sampling,
    evaluate,
    generate,
    mean_shift,
    prune,
    search,
    tune,
)
from insightface_cb.gallery.evaluation import Trial, halves
from insightface_cb.gallery.methods import pruning, sampling
from insightface_cb.gallery.splits import Noise, split


@st.composite
def identities(draw):
    """A few looks of one person, with outliers."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    width, count = draw(st.sampled_from([3, 16, 128])), draw(st.integers(1, 30))
    looks = rng.normal(size=width) + rng.normal(size=(3, width)) * draw(st.sampled_from([0.3, 1, 3]))
    noise = rng.normal(size=(count, width)) * rng.choice([0.3, 0.8, 5], (count, 1), p=[0.5, 0.4, 0.1])
    return brute_force.unit(looks[rng.integers(3, size=count)] + noise)


@given(identities(), st.sampled_from([0.6, 0.9, 1.1]), st.sampled_from([0, 0.4, 1]))
def test_pruning_agrees_with_scikit_learn(vectors, bandwidth, ratio):
    theirs = MeanShift(bandwidth=bandwidth).fit(vectors).labels_
    assert mean_shift(vectors, bandwidth).tolist() == theirs.tolist()
    sizes = np.bincount(theirs)
    expected = theirs == sizes.argmax() if ratio == 1 else sizes[theirs] >= ratio * sizes.max()
    assert prune(vectors, bandwidth, ratio).tolist() == expected.tolist()


@given(identities(), st.sampled_from([0.01, 0.3, 0.7, 1.2]))
def test_every_vector_lies_within_r_of_a_generated_one(vectors, radius):
    made = generate(vectors, radius)
    assert len(made) <= len(vectors)
    assert cdist(vectors, made).min(axis=1).max() < radius
    assert np.linalg.norm(made, axis=1).max() <= 1 + 1e-6


@given(identities().filter(lambda vectors: len(vectors) > 2))
def test_generating_follows_algorithm_1(vectors):
    np.testing.assert_allclose(generate(vectors, 0.7), brute_force.algorithm_1(vectors, 0.7), atol=2e-3)


@pytest.mark.parametrize(
    ("vectors", "count"), [([[1, 0]], 1), ([[1, 0]] * 50, 1), ([[1, 0], [-1, 0]], 2), (np.eye(9), 9)]
)
def test_generation_ends_on_awkward_input(vectors, count):
    made = generate(np.array(vectors, float), 0.7)
    assert len(made) == count
    assert cdist(vectors, made).min(axis=1).max() < 0.7


def test_blocks_and_processes_change_nothing(rng, monkeypatch):
    features, names = clustered_people(rng, people=6, each=40, spread=0.9)
    whole = Gallery.build(features, names)
    monkeypatch.setattr(sampling, "_WORTH_PROCESSES", 1)
    monkeypatch.setattr(sampling, "_ROWS_PER_JOB", 50)
    np.testing.assert_array_equal(Gallery.build(features, names).vectors, whole.vectors)
    vectors = brute_force.unit(features)
    clusters = mean_shift(vectors, 0.9)
    monkeypatch.setattr(pruning, "_AT_ONCE", 1000)
    assert mean_shift(vectors, 0.9).tolist() == clusters.tolist()


def test_search_is_by_true_distance_across_blocks(rng, monkeypatch):
    monkeypatch.setattr(search, "_PROBES_AT_ONCE", 7)
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", 70)
    vectors, probes = rng.normal(size=(95, 4)) * rng.random((95, 1)), rng.normal(size=(30, 4))
    skip, distances = np.sort(rng.integers(0, 90, (30, 2))), cdist(probes, vectors)
    assert search.nearest(vectors, probes)[0].tolist() == distances.argmin(1).tolist()
    for row, (start, stop) in zip(distances, skip, strict=True):
        row[start:stop] = np.inf
    np.testing.assert_allclose(search.nearest(vectors, probes, skip=skip)[1], distances.min(1), rtol=1e-6)


@pytest.mark.parametrize("count", [1, 3, 50])
def test_the_nearest_people_across_blocks(rng, monkeypatch, count):
    monkeypatch.setattr(search, "_PROBES_AT_ONCE", 7)
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", 70)
    edges = np.cumsum([0, *rng.choice([1, 1, 3, 14], 20)])
    vectors, probes = rng.normal(size=(edges[-1], 4)), rng.normal(size=(30, 4))
    expected = np.minimum.reduceat(cdist(probes, vectors), edges[:-1], axis=1)
    rows, distances = search.nearest_people(vectors, search.half_squares(vectors), edges, probes, count)
    assert (edges.searchsorted(rows, side="right") - 1).tolist() == expected.argsort(1)[:, :count].tolist()
    np.testing.assert_allclose(np.linalg.norm(vectors[rows] - probes[:, None], axis=2), distances, rtol=1e-6)
    np.testing.assert_allclose(distances, np.sort(expected)[:, :count], rtol=1e-6)


@pytest.mark.parametrize("count", [1, 9, 300])
def test_every_way_of_searching_a_large_gallery_agrees(rng, monkeypatch, count):
    monkeypatch.setattr(search, "_LARGE", 100)
    vectors, probes = (rng.normal(size=(rows, 6)).astype(np.float32) for rows in (500, count))
    assert search.nearest(vectors, probes)[0].tolist() == cdist(probes, vectors).argmin(1).tolist()


def test_the_six_methods(rng):
    features, names = clustered_people(rng, people=3, width=128)
    features[0] = features[29] * 5  # a wrong label
    units, built = brute_force.unit(features), {method: Gallery.build(features, names, method) for method in METHODS}
    assert [len(built[method].vectors) for method in METHODS] == [30, 29, 3, 3, 4, 3]
    np.testing.assert_allclose(built["sgl"].vectors[0], units[:10].mean(0), atol=1e-6)
    np.testing.assert_allclose(built["prunsgl"].vectors[0], units[1:10].mean(0), atol=1e-6)
    assert np.flatnonzero(~built["prungen"].kept).tolist() == [0]
    np.testing.assert_allclose(
        np.linalg.norm(Gallery.build(features, names, "prungen", renormalise=True).vectors, axis=1), 1, rtol=1e-6
    )


@pytest.mark.parametrize("method", ["prungen", "sgl"])
def test_a_calibrated_threshold_admits_the_promised_share_of_new_strangers(rng, method):
    features, names = clustered_people(rng, people=1200, each=8, width=64)
    enrolled = features[:4800].copy()
    enrolled[::40] = enrolled[rng.integers(4800, size=120)]  # wrong labels, of people who are enrolled
    gallery = Gallery.build(enrolled, names[:4800], method)
    assert 0.02 < np.mean([answer is not None for answer in gallery.identify(features[4800:], fpir=0.05)[0]]) <= 0.05
    assert gallery.identify(features[1:4800:8])[0] == names[1:4800:8]


def test_splits_follow_the_paper(rng):
    labels = rng.permutation(np.repeat(np.arange(50), np.arange(50) % 10 + 1))
    chosen = split(labels, 0)
    assert sorted(np.concatenate([chosen.gallery, chosen.mates, chosen.non_mates])) == list(range(len(labels)))
    assert len(set(labels[chosen.gallery])) == 40
    assert not set(labels[chosen.gallery]) & set(labels[chosen.non_mates])
    deep = split(labels, 0, min_images=9)
    assert (len(deep.gallery), len(deep.mates)) == (40, 10)
    noisy = Noise("random", 0.25).apply(deep, np.ones((len(labels), 2)), labels, 0)
    wrong = noisy.gallery[labels[noisy.gallery] != noisy.gallery_labels]
    assert len(wrong) == 10
    assert set(labels[wrong]) <= set(labels[noisy.non_mates])
    assert not set(wrong) & set(noisy.non_mates)
    assert not set(halves(labels)[0]) & set(halves(labels)[1])


def test_evaluation_equals_a_count_by_hand(rng):
    features, names = clustered_people(rng, people=60, width=8, spread=0.5)
    labels, units = np.unique(names, return_inverse=True)[1], brute_force.unit(features)
    chosen = split(labels, 0)
    mates, strangers = (cdist(units[rows], units[chosen.gallery]) for rows in (chosen.mates, chosen.non_mates))
    found = (mates.min(1) < np.sort(strangers.min(1))[12]) & (
        labels[chosen.gallery][mates.argmin(1)] == labels[chosen.mates]
    )
    result = evaluate(features, names, [Sampling("raw")], fpir=0.1, splits=1)[0]
    assert 0 < result["fnir"] == pytest.approx(1 - found.mean())
    assert (result["vectors_per_identity"], result["fnir_at_fpir"]["0.001"]) == (8, None)


def test_a_sweep_prunes_once_for_each_bandwidth(rng, monkeypatch):
    features, names = clustered_people(rng, people=30, width=16, spread=0.9)
    order = rng.permutation(300)
    features, labels = features[order], np.unique(names, return_inverse=True)[1][order]
    chosen = Noise("random", 0.3).apply(split(labels, 0), features, labels, 0)
    fresh, trial = Trial(features, labels, chosen).run(Sampling(radius=0.5)), Trial(features, labels, chosen)
    trial.run(Sampling("prunraw", prune_ratio=0.3))
    monkeypatch.setattr(sampling, "mean_shift", None)
    again = trial.run(Sampling(radius=0.5))
    assert (again.curve, again.vectors_per_identity) == (fresh.curve, fresh.vectors_per_identity)


def test_tuning_finds_that_the_default_is_enough_for_clean_data(rng):
    result = tune(*clustered_people(rng, people=40, each=8, width=64), fpir=0.05)
    assert (result["method"], result["fnir"], result["tuning_identities"], result["reporting_identities"]) == (
        "robust",
        0,
        20,
        20,
    )


def test_bad_arrays_are_refused(rng):
    features, names = clustered_people(rng, people=3)
    with pytest.raises(UserError, match="30 vectors and 29 identities"):
        Gallery.build(features, names[1:])
    for function in (evaluate, tune):
        with pytest.raises(UserError, match="`fpir=5` is not a number above 0"):
            function(features, names, fpir=5)
    with pytest.raises(UserError, match="`top=0`"):
        Gallery.build(features, names).rank(features, 0)


def test_the_library_imports_no_engine():
    code = "import sys, insightface_cb.gallery; print(*{'mxnet', 'cv2', 'onnxruntime', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
