import brute_force
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from insightface_cb.errors import UserError
from insightface_cb.metrics import identification, intervals
from insightface_cb.metrics.open_set import OpenSet
from insightface_cb.metrics.verification import Roc, assign_folds, ten_fold

seeds = st.integers(0, 10_000)


@pytest.mark.parametrize("count", [10, 97, 600])
def test_ten_fold_equals_the_loop_even_on_ties(rng, count):
    same = np.arange(count) % 3 == 0
    distances = np.round(rng.normal(1.6 - 0.6 * same, 0.4).clip(0, 4), 1)
    np.testing.assert_allclose(ten_fold(distances, same).by_fold, brute_force.ten_fold(distances, same))


def test_a_list_with_one_kind_first_equals_its_interleaved_form(rng):
    same = np.arange(200) < 100
    distances, order = rng.normal(1.5 - 0.5 * same, 0.4), np.arange(200).reshape(2, 10, 10).transpose(1, 0, 2).ravel()
    np.testing.assert_allclose(ten_fold(distances, same).by_fold, brute_force.ten_fold(distances[order], same[order]))
    with pytest.raises(UserError, match="only one kind"):
        ten_fold(distances[:100], same[:100])


@given(
    st.lists(st.integers(0, 6), min_size=1, max_size=9),
    st.lists(st.integers(0, 6), min_size=1, max_size=30),
    st.sampled_from([0.05, 0.1, 0.5]),
)
def test_tar_equals_trying_every_threshold(genuine, impostor, far):
    assert Roc.from_scores(np.array(genuine), np.array(impostor)).tar(far) == pytest.approx(
        brute_force.tar(genuine, impostor, far)
    )


def test_scores_that_separate_or_tie():
    assert Roc.from_scores(np.ones(5), np.zeros(100)).tar(0.01) == 100
    assert Roc.from_scores(np.ones(5), np.ones(100)).tar(0.01) == 0
    assert Roc.from_scores(np.ones(5), np.zeros(100)).tar(0.001) is None


def test_open_set_by_hand():
    scores = OpenSet(
        np.array([0.1, 0.2, 0.5, 0.9]), np.array([True, False, True, True]), np.array([0.3, 0.5, 0.5, 1.0])
    )
    assert scores.at(0.25) == {"threshold": 0.5, "fpir": 0.25, "fnir": 0.75, "recall": 0.25, "precision": 1 / 3}
    assert scores.at(0.5)["fpir"] == 0.25  # the tie cannot be split
    assert scores.at(0.1) is None


@given(seeds, st.sampled_from([3, 1000]), st.sampled_from([40, 10**6]))
def test_streaming_megaface_equals_the_whole_matrix(seed, max_rank, exact):
    rng = np.random.default_rng(seed)
    people, keep = rng.permutation(np.arange(14) % 4), rng.random(900) < 0.9
    probes, distractors = rng.normal(size=(4, 6))[people] + 0.5 * rng.normal(size=(14, 6)), rng.normal(size=(900, 6))
    found = identification.among_distractors(
        probes, people, distractors, keep, max_rank=max_rank, exact_false_accepts=exact
    )
    ranks, genuine, impostor = brute_force.megaface(probes, people, distractors[keep])
    assert sorted(found.rank.clip(max=max_rank + 1)) == sorted(ranks.clip(max=max_rank + 1))
    for far in (1e-5, 1e-3, 3e-3):
        assert found.roc.tar(far) == pytest.approx(brute_force.tar(genuine, impostor, far))


def test_pair_scores_across_blocks(rng, monkeypatch):
    monkeypatch.setattr(identification, "_SCORES_AT_ONCE", 100)
    monkeypatch.setattr(identification, "_PAIRS_AT_ONCE", 64)
    vectors, (first, second) = rng.normal(size=(40, 5)).astype(np.float32), rng.integers(3, 38, (2, 500))
    np.testing.assert_allclose(
        identification.pair_scores(vectors, first, second), (vectors[first] * vectors[second]).sum(1), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(1, 50), (6, 1)], ids=["items", "seeds"])
def test_one_source_of_noise_gives_the_paired_t_interval(rng, shape):
    first, second = rng.normal(size=(2, *shape))
    interval = intervals.paired([first], [second])
    assert (interval.low, interval.high) == pytest.approx(
        stats.ttest_rel(first.ravel(), second.ravel()).confidence_interval()
    )


@pytest.mark.parametrize(("trainings", "training_noise"), [(1, 0), (3, 0), (3, 0.1), (5, 0.3)])
def test_intervals_cover_the_truth_95_times_in_100(rng, trainings, training_noise):
    """Pairs differ in difficulty and in which model they suit; trainings differ in skill."""

    def correct(skill, difficulty):
        suits, luck = rng.normal(0, 0.5, difficulty.shape), rng.normal(0, 0.5, (trainings, *difficulty.shape))
        hits = skill + rng.normal(0, training_noise, (trainings, 1, 1)) + suits + luck > difficulty
        return intervals.average([[hits[:, test_set]] for test_set in range(2)])

    scale = np.sqrt(1.5 + training_noise**2)
    truth, covered = stats.norm.cdf(1.1 / scale) - stats.norm.cdf(1.0 / scale), 0
    for _ in range(1500):
        difficulty = rng.normal(size=(2, 300))
        interval = intervals.paired(correct(1.1, difficulty), correct(1.0, difficulty))
        covered += interval.low <= truth <= interval.high
    print(f"coverage {covered / 1500:.3f}")
    assert 0.93 <= covered / 1500 <= 0.985


@given(seeds, st.integers(2, 3), st.integers(1, 12), st.sampled_from([0.02, 0.5, 0.98]))
def test_an_interval_of_a_share_is_students_within_what_a_share_can_be(seed, trainings, items, share):
    first, second = 100.0 * (np.random.default_rng(seed).random((2, trainings, items)) < share)
    alone = intervals.of_measure([first], 100)
    assert 0 <= alone.low <= alone.estimate <= alone.high <= 100
    difference = intervals.paired([first], [second], 100)
    assert -100 <= difference.low <= difference.estimate <= difference.high <= 100
    if items > 1 and first[0].std():
        expected = stats.ttest_1samp(first[0], 0).confidence_interval()
        one_seed = intervals.of_measure([first[:1]], 100)
        assert [one_seed.low, one_seed.high] == pytest.approx(np.clip(expected, 0, 100))


def test_intervals_of_a_spread_and_of_clusters_cover_too(rng):
    rates, clusters, covered = (
        np.array([[0.9, 0.8, 0.85, 0.7], [0.9, 0.86, 0.88, 0.8]]),
        np.repeat(range(60), range(5, 65)),
        np.zeros(2),
    )
    for _ in range(800):
        hits = rng.random((4, 1, 600)) < rates[:, :, None, None]
        spreads = [intervals.spread([[group] for group in model]) for model in hits]
        assert intervals.by_seed(spreads[0])[0] == pytest.approx(hits[0].mean(axis=(1, 2)).std())
        of_spread = intervals.paired(*spreads)
        models = rng.random((2, len(clusters))) < rng.uniform(0.3, 0.9, (2, 60))[:, clusters]
        of_clusters = intervals.paired(*([intervals.clustered(model, clusters)[None]] for model in models))
        covered += [
            of_spread.low <= rates[0].std() - rates[1].std() <= of_spread.high,
            of_clusters.low <= 0 <= of_clusters.high,
        ]
    assert ((covered / 800 >= 0.92) & (covered / 800 <= 0.98)).all()


@pytest.mark.parametrize("blocks", [1, 2, 5, 10])
def test_every_fold_of_a_list_in_blocks_has_both_kinds(blocks):
    same = np.tile(np.repeat([True, False], 300 // blocks), blocks)
    assert np.bincount(2 * assign_folds(same) + same).tolist() == [30] * 20
