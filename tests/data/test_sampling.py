from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.commands import data as api
from insightface_cb.data.longtail import fitted_counts, long_tail_quotas
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.sampling import Shortage, sample, shapes, smallest_cap
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.specs import Balanced, LongTail, RandomImages


def rows_for(counts):
    return [(f"p{person}", f"p{person}/{k}.jpg") for person, count in enumerate(counts) for k in range(count)]


def corpus(counts):
    return Manifest.from_rows(rows_for(counts), Path())


@given(
    st.lists(st.integers(1, 12), min_size=1, max_size=12),
    st.integers(1, 5),
    st.integers(1, 6),
    st.integers(0, 8),
    st.randoms(),
)
def test_a_balanced_subset_is_exact_and_ignores_row_order(counts, breadth, depth, n, random):
    able = {f"p{person}" for person, count in enumerate(counts) if count > n and count >= depth}
    if len(able) < breadth:
        with pytest.raises(Shortage, match=f"only {len(able)} identities"):
            sample(corpus(counts), Balanced(breadth, depth, n))
        return
    chosen, rows = list(sample(corpus(counts), Balanced(breadth, depth, n)).rows()), rows_for(counts)
    per_person = Counter(name for name, _ in chosen)
    assert list(per_person.values()) == [depth] * breadth
    assert per_person.keys() <= able
    assert len(set(chosen) & set(rows)) == breadth * depth
    random.shuffle(rows)
    assert list(sample(Manifest.from_rows(rows, Path()), Balanced(breadth, depth, n)).rows()) == chosen


def test_the_choice_for_a_seed_never_changes():
    assert list(sample(corpus([9] * 9), Balanced(2, 2), seed=0).iter_paths()) == [
        "p1/1.jpg",
        "p1/7.jpg",
        "p8/6.jpg",
        "p8/8.jpg",
    ]


def test_every_image_is_equally_likely():
    manifest = corpus([4, 4, 4])
    drawn = Counter(path for seed in range(600) for path in sample(manifest, Balanced(1, 2), seed).iter_paths())
    assert len(drawn) == 12
    assert all(65 < count < 135 for count in drawn.values())  # 100 ± 9


def test_excluding_someone_replaces_only_them():
    manifest = corpus([5] * 20)
    before = sample(manifest, Balanced(6, 3))
    after = sample(manifest, Balanced(6, 3), exclude=before.names[:1])
    assert before.names[0] not in after.names
    assert len(set(before.rows()) & set(after.rows())) == 15


@given(st.lists(st.integers(1, 900), min_size=1, max_size=30), st.integers(1, 40), st.integers(0, 500))
def test_quotas_sum_exactly_and_leave_nobody_empty(reference, identities, extra):
    quotas = long_tail_quotas(np.array(reference), identities, identities + extra)
    assert (len(quotas), sum(quotas)) == (identities, identities + extra)
    assert list(quotas) == sorted(quotas, reverse=True)
    assert quotas[-1] >= 1


def test_quotas_follow_the_reference():
    assert long_tail_quotas(np.array([10, 40, 20, 30]), 4, 200) == (80, 60, 40, 20)
    assert np.std(long_tail_quotas(fitted_counts(), 10_000, 500_000)) == pytest.approx(65.5, abs=2)


def test_uniform_has_the_long_tails_people():
    manifest, quotas = corpus([40, 30, *[12] * 10, 3]), (35, 10, 2, 1)
    tail, uniform = (sample(manifest, LongTail(quotas, 5, flat), seed=3) for flat in (False, True))
    assert tail.names == uniform.names
    assert sorted(tail.counts(), reverse=True) == list(quotas)
    assert uniform.counts().tolist() == [12] * 4
    with pytest.raises(Shortage, match="the next has 30, 5 too few"):
        sample(manifest, LongTail((35, 35, 1, 1, 1, 1, 1)))


counts_of_people = st.lists(st.integers(1, 12), min_size=1, max_size=12)


@given(counts_of_people)
def test_each_shape_is_the_largest_that_can_be_sampled(counts):
    found = shapes(np.array(counts))
    assert [shape.depth for shape in found] == list(range(1, max(counts) + 1))
    for shape in found:
        assert shape.identities == sum(count >= shape.depth for count in counts)
        assert len(sample(corpus(counts), Balanced(depth=shape.depth))) == shape.images


@given(counts_of_people, st.integers(1, 12))
def test_a_cap_cuts_the_head_and_keeps_the_tail(counts, cap):
    chosen = Counter(sample(corpus(counts), Balanced(max_depth=cap)).identities())
    assert chosen == {f"p{person}": min(count, cap) for person, count in enumerate(counts)}


@given(counts_of_people, st.integers(1, 40), st.none() | st.integers(1, 6), st.integers(0, 3), st.randoms())
def test_a_random_subset_is_exact_and_ignores_row_order(counts, images, cap, n, random):
    offered = {f"p{person}": min(count, cap or count) for person, count in enumerate(counts) if count > n}
    subset = RandomImages(images, cap, n)
    if sum(offered.values()) < images:
        with pytest.raises(Shortage, match=f"only {sum(offered.values())}"):
            sample(corpus(counts), subset)
        return
    chosen = list(sample(corpus(counts), subset).rows())
    assert len(set(chosen)) == images
    assert not Counter(name for name, _ in chosen) - Counter(offered)
    rows = rows_for(counts)
    random.shuffle(rows)
    assert list(sample(Manifest.from_rows(rows, Path()), subset).rows()) == chosen


def test_a_random_subset_favours_no_image():
    manifest = corpus([1, 2, 9])
    drawn = Counter(path for seed in range(400) for path in sample(manifest, RandomImages(3), seed).iter_paths())
    assert len(drawn) == 12
    assert all(65 < count < 135 for count in drawn.values())  # 100 ± 9


@given(counts_of_people, st.integers(1, 100))
def test_the_smallest_cap_just_supplies_the_budget(counts, images):
    images = min(images, sum(counts))
    cap = smallest_cap(np.array(counts), images)
    assert sum(min(count, cap - 1) for count in counts) < images <= sum(min(count, cap) for count in counts)


def test_pack_takes_a_budget(crops, cli):
    def counts(*options):
        cli("pack", crops, "out", *options)
        return open_source("out").counts().tolist()

    assert cli("stats", crops)["shapes"][9] == {"depth": 10, "identities": 6, "images": 60}
    assert counts("--images", 29, "--depth", 6) == [6] * 5
    assert counts("--max-depth", 6) == [4, 5, *[6] * 10]
    assert sum(counts("--images", 29)) == 29
    assert counts("--images", 36, "--max-depth", 3) == [3] * 12
    assert "only 36 with --max-depth 3" in cli.fails("pack", crops, "out", "--images", 37, "--max-depth", 3)
    assert "not both" in cli.fails("pack", crops, "out", "--images", 30, "--breadth", 3)
    with pytest.raises(UserError, match="`depth` or `max_depth`"):
        api.pack(str(crops), "out", depth=2, max_depth=3)
