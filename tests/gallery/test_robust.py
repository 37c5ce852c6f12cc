"""Our gallery method, its scale, people under two names, and the kinds of noise."""

import brute_force
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from insightface_cb.errors import UserError
from insightface_cb.gallery import duplicates as doubles
from insightface_cb.gallery.duplicates import same_person
from insightface_cb.gallery.evaluation import Trial
from insightface_cb.gallery.methods import robust
from insightface_cb.gallery.methods.robust import Verdict
from insightface_cb.gallery.methods.sampling import Sampling, flagged, sample_identities, sample_one
from insightface_cb.gallery.scale import Scale, measure_scale, still_fits
from insightface_cb.gallery.splits import Noise, Split, split
from insightface_cb.specs import ALL_GALLERY_METHODS

WIDTH = 256
SCALE = Scale(0, 0.0625, 0.67, 0.25, 0.25)  # of `photos`
high_cosines_too = pytest.mark.parametrize("offset", [0, 5])


def photos(rng, owners, offset=0, spread=0.7):
    """A vector for each of `owners`. An offset of 5 puts strangers at a cosine of 0.94."""
    owners = np.asarray(owners)
    centres = rng.standard_normal((owners.max() + 1, WIDTH))
    vectors = centres[owners] + spread * rng.standard_normal((len(owners), WIDTH)) + offset * rng.standard_normal(WIDTH)
    return brute_force.unit(vectors).astype(np.float32)


def sampled(features, labels):
    return list(sample_identities(features, np.arange(len(labels)), np.asarray(labels), Sampling("robust")))


def measured(features, labels):
    return measure_scale(features, np.arange(len(labels)), labels)


def test_the_default_is_ours_unless_a_parameter_of_the_paper_is_given():
    assert Sampling.chosen().method == "robust"
    assert Sampling.chosen(radius=0.5) == Sampling("prungen", radius=0.5)
    with pytest.raises(UserError, match="has no `bandwidth`"):
        Sampling.chosen("robust", bandwidth=0.5)


@pytest.mark.parametrize("strangers", [0, 0.9])
def test_a_fit_is_the_cosine_to_the_other_members_once_the_common_part_is_taken_out(rng, strangers):
    faces = photos(rng, [0] * 6 + [1] * 2)
    vectors = np.column_stack([np.sqrt(1 - strangers) * faces, np.full(8, np.sqrt(strangers))])
    members = np.arange(8) < 4
    expected = [faces[at] @ brute_force.unit([faces[members & (np.arange(8) != at)].sum(0)])[0] for at in range(8)]
    np.testing.assert_allclose(Scale(strangers, 0.1, 0.6, 0.2).fits(vectors, members), expected, atol=1e-4)


@high_cosines_too
def test_the_scale_is_that_of_all_pairs(rng, offset):
    labels = np.repeat(np.arange(60), 6)
    features = photos(rng, labels, offset)
    cosines = features @ features.T
    apart = cosines[labels[:, None] < labels]
    together = cosines[np.triu(labels[:, None] == labels, 1)]
    found = measured(features, labels)
    assert found.strangers == pytest.approx(apart.mean(), abs=0.005)
    assert found.std == pytest.approx(apart.std() / (1 - apart.mean()), rel=0.1)
    assert found.own == pytest.approx((together.mean() - apart.mean()) / (1 - apart.mean()), abs=0.03)


@high_cosines_too
def test_wrong_photos_bursts_and_second_people_move_the_centre_less_than_a_mean(rng, offset):
    labels = np.repeat(np.arange(30), 16)
    owners = labels.copy()
    owners[:4] = [30, 31, 32, 33]
    owners[16:26] = 34
    owners[32:36] = 35
    features = photos(rng, owners, offset)
    features[17:26] = brute_force.unit(features[16] + 0.002 / (1 + offset) * rng.standard_normal((9, WIDTH)))
    assert flagged(features, labels).tolist() == (owners != labels).tolist()
    people = sampled(features, labels)
    for one in people[:3]:
        right = brute_force.unit([features[owners == one.label].sum(0)])
        plain = brute_force.unit([features[labels == one.label].sum(0)])
        assert np.linalg.norm(one.vectors - right) <= 0.01 * np.linalg.norm(plain - right)
    assert set(people[2].clusters[~people[2].kept]) == {Verdict.SECOND_PERSON}


@high_cosines_too
@pytest.mark.parametrize("owners", [[0, 1], [0, 1, 2], [0, 0, 0, 1, 1, 1], [0, 0, 1, 2], [0, 0, 0, 1, 1, 2]])
def test_an_identity_with_no_majority_is_contested_and_searched_by_its_rivals(rng, offset, owners):
    labels = np.concatenate([np.zeros(len(owners), int), np.repeat(np.arange(1, 40), 4)])
    features = photos(rng, np.concatenate([owners, labels[len(owners) :] + 2]), offset)
    first, *others = sampled(features, labels)
    assert first.contested
    assert not any(one.contested for one in others)
    for rival in (0, 1):
        mean = brute_force.unit([features[np.flatnonzero(np.equal(owners, rival))].sum(0)])
        assert np.linalg.norm(first.vectors - mean, axis=1).min() < 0.02


@high_cosines_too
@pytest.mark.parametrize("people", [1, 2, 3])
@pytest.mark.parametrize("each", [1, 2, 6])
def test_a_small_clean_gallery_is_left_whole(rng, offset, people, each):
    labels = np.repeat(np.arange(people), each)
    features = photos(rng, labels, offset)
    assert not flagged(features, labels).any()
    assert same_person(features, labels) == []
    means = brute_force.unit(features.reshape(people, each, -1).sum(1))
    np.testing.assert_allclose(np.concatenate([one.vectors for one in sampled(features, labels)]), means, atol=0.01)


@pytest.mark.parametrize(("people", "offset"), [(1, 0), (2, 0), (3, 0), (2, 5), (3, 5)])
def test_a_small_gallery_loses_its_wrong_photo(rng, people, offset):
    labels = np.repeat(np.arange(people), 6)
    assert np.flatnonzero(flagged(photos(rng, [9, *labels[1:]], offset), labels)).tolist() == [0]


@given(st.integers(0, 10_000), st.sampled_from([1, 2, 8, 64]), st.sampled_from([0, 1e-4, 0.5, 5]), st.booleans())
@example(130, 2, 0.5, False)
def test_any_input_gives_unit_vectors_whatever_its_order(seed, width, spread, coarse):
    rng = np.random.default_rng(seed)
    labels = np.unique(rng.integers(5, size=rng.integers(1, 40)), return_inverse=True)[1]
    features = rng.normal(size=(3, width))[rng.integers(3, size=len(labels))]
    features += spread * rng.normal(size=features.shape)
    features = np.sign(features) if coarse else features
    order = rng.permutation(len(labels))
    with np.errstate(all="raise", under="ignore"):
        people = sampled(features, labels)
        same_person(features, labels)
    for one, shuffled in zip(people, sampled(features[order], labels[order]), strict=True):
        assert one.kept.any()
        assert np.linalg.norm(one.vectors, axis=1) == pytest.approx(1, abs=1e-5)
        np.testing.assert_array_equal(one.vectors, shuffled.vectors)


def test_near_copies_are_those_of_a_plain_loop(rng, monkeypatch):
    monkeypatch.setattr(robust, "_BLOCK", 7)
    vectors = brute_force.unit(rng.normal(size=(60, 3))).astype(np.float32)
    limits = Scale(0, 0.1, 0.6, 0.2)
    expected = []
    for at, vector in enumerate(vectors):
        expected.append(next((k for k in sorted(set(expected)) if vectors[k] @ vector >= limits.copy), at))
    assert len(set(expected)) < 40
    assert robust.judge(vectors, limits).originals.tolist() == expected


def test_a_scale_still_fits_after_a_small_change_and_not_after_a_large_one(rng):
    labels = np.repeat(np.arange(100), 5)
    features = photos(rng, labels)
    stored = measured(features[:-5], labels[:-5])
    assert still_fits(stored, measured(features, labels))
    assert not still_fits(stored, measured(photos(rng, labels, spread=1.2), labels))


def test_the_scale_of_a_large_gallery_does_not_depend_on_the_order_of_its_rows(rng):
    labels = np.repeat(np.arange(700), rng.choice([1, 3, 20], 700))
    features = photos(rng, labels)
    order = rng.permutation(len(labels))
    assert measure_scale(features, order, labels[order]) == measured(features, labels)


@pytest.mark.parametrize(
    ("owners", "confirmed", "kept"),
    [
        ("AB", [1], "B"),
        ("AB", [0, 1], "AB"),
        ("AAABBB", [0], "A"),
        ("AAABBB", [5], "B"),
        ("AAABBB", [0, 5], "AB"),
        ("AAABBBCCC", [0], "A"),
        ("AAABBBCCC", [3], "B"),
        ("AAABBBCCC", [6], "C"),
        ("AABC", [3], "C"),
        ("AAAAABBBB", [8], "B"),
        ("AAAAB", [4], "AB"),
        ("AAAABB", [4], "AB"),
    ],
)
def test_confirmed_photos_say_whose_the_name_is(rng, owners, confirmed, kept):
    features = photos(rng, [ord(owner) for owner in owners])
    one = sample_one(features, Sampling("robust"), SCALE, np.isin(np.arange(len(owners)), confirmed))
    expected = np.array([owner in kept for owner in owners])
    assert not one.contested
    assert sorted(one.rows[one.kept]) == np.flatnonzero(expected).tolist()
    np.testing.assert_allclose(one.vectors, brute_force.unit([features[expected].sum(0)]), atol=0.005)


@given(st.integers(0, 10_000), st.sampled_from(list(ALL_GALLERY_METHODS)))
def test_every_method_keeps_and_counts_what_is_confirmed_in_any_order(seed, method):
    rng = np.random.default_rng(seed)
    features = photos(rng, rng.integers(4, size=10))[rng.integers(10, size=12)]  # with copies
    labels = rng.integers(2, size=12)
    confirmed = rng.random(12) < 0.25
    rows = rng.permutation(12)
    sampling = Sampling(method)
    for one in sample_identities(features, rows, labels[rows], sampling, scale=SCALE, confirmed=confirmed[rows]):
        mine = confirmed[one.rows]
        assert one.kept[mine].all()
        if mine.any():
            assert not one.contested
            in_order = sample_one(features[one.rows], sampling, SCALE, mine)
            np.testing.assert_array_equal(one.vectors, in_order.vectors)
            if method == "prunsgl":
                np.testing.assert_allclose(one.vectors[0], features[one.rows[one.kept]].mean(0), atol=1e-6)


def test_in_an_evaluation_a_contested_match_is_no_name(rng):
    labels = np.repeat(np.arange(30), 10)
    features = photos(rng, labels)
    enrolled = np.flatnonzero((labels < 20) & (np.arange(300) % 10 < 3))
    mates = np.arange(9, 200, 10)
    told = np.append(labels[enrolled], [0] * 3)
    mixed = Split(np.append(enrolled, [200, 201, 202]), told, mates, np.arange(203, 300))
    scores = Trial(features, labels, mixed).run(Sampling("robust"), 0.011)
    assert scores.fnir["0.011"] == pytest.approx(1 / 20)
    assert scores.precision == pytest.approx(19 / 20)  # the one stranger whom that rate allows


@high_cosines_too
@pytest.mark.parametrize(("people", "each"), [(3, 5), (40, 1), (40, 5)])
def test_people_under_two_names_are_found(rng, monkeypatch, offset, people, each):
    monkeypatch.setattr(doubles, "_TILE", 7)
    labels = np.repeat(np.arange(people), each)
    features = photos(rng, np.where(labels == people - 1, 1, labels), offset)
    (found,) = same_person(features, labels)
    centres = brute_force.unit(features.reshape(people, each, -1).sum(1))
    assert (found.first, found.second) == (1, people - 1)
    assert found.cosine == pytest.approx(centres[1] @ centres[-1], abs=1e-5)


def test_many_names_for_one_person_give_pairs_in_proportion(rng):
    labels = np.arange(400)
    found = same_person(photos(rng, np.where(labels < 60, 0, labels), spread=0.1), labels)
    assert {label for double in found for label in (double.first, double.second)} == set(range(60))
    assert len(found) <= 5 * 60


@pytest.mark.parametrize(
    ("noise", "enrolled", "wrong"),
    [
        (Noise(depth=2), 80, 0),
        (Noise("random", 0.25), 480, 120),
        (Noise("look-alikes", 0.1), 480, 48),
        (Noise("bursts"), 520, 40),
        (Noise("mixed", 4 / 9), 468, 16),
    ],
)
def test_noise_changes_what_it_says_and_no_enrolled_photo_is_a_probe(rng, noise, enrolled, wrong):
    labels = np.repeat(np.arange(50), 15)
    features = photos(rng, labels)
    chosen = noise.apply(split(labels, 0), features, labels, 0)
    vectors = features[chosen.gallery[chosen.gallery < len(labels)]]
    if chosen.made is not None:
        vectors = np.concatenate([vectors, brute_force.unit(chosen.made)])
    shown = (vectors @ features.T).argmax(axis=1)
    assert (len(shown), (labels[shown] != chosen.gallery_labels).sum()) == (enrolled, wrong)
    assert not set(shown) & {*chosen.mates, *chosen.non_mates}
    assert set(labels[shown]) <= {*chosen.gallery_labels, *labels[chosen.non_mates]}
    raw = Trial(features, labels, chosen).run(Sampling("raw"))
    assert (raw.fnir["0.05"] > 0.2) == bool(wrong)
