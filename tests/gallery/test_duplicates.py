import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.errors import UserError
from insightface_cb.gallery import duplicates
from insightface_cb.gallery.duplicates import Centres, DuplicatePair, alike, check_file_names, duplicate_pairs
from insightface_cb.gallery.scale import measure_scale


@given(st.integers(0, 1000), st.sampled_from([1, 7, 30, 64]), st.sampled_from([0, 2]))
def test_tiles_find_the_pairs_of_the_whole_matrix(monkeypatch, seed, tile, offset):
    monkeypatch.setattr(duplicates, "_TILE", tile)
    rng = np.random.default_rng(seed)
    people = rng.permutation(np.r_[0:26, 0, 0, 1, 2])  # whom each of 30 names shows
    labels = np.repeat(np.arange(30), rng.integers(1, 5, 30))
    features = offset + rng.normal(size=(26, 256))[people[labels]] + 0.6 * rng.normal(size=(len(labels), 256))
    scale = measure_scale(features, np.arange(len(labels)), labels)
    centres = Centres.of(features, labels, people[labels] != 2)  # so that two names have no photo
    planted = np.triu((people[:, None] == people) & (people != 2), 1)
    found = [[pair.first, pair.second] for pair in duplicate_pairs(centres, scale)]
    assert sorted(found) == np.argwhere(planted).tolist()
    np.testing.assert_array_equal(np.triu(alike(centres, centres, scale, 435), 1), planted)


def test_file_names_that_repeat_many_people_are_refused():
    pairs = [DuplicatePair(0, 1, 0.9), DuplicatePair(2, 3, 0.9)]
    check_file_names(pairs, 12, "photos")
    check_file_names(pairs[:1], 3, "photos")
    with pytest.raises(UserError, match="4 of its 11 photos"):
        check_file_names(pairs, 11, "photos")
