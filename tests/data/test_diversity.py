import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, rows_of, write_embeddings
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.data import diversity
from insightface_cb.data.diversity import Diverse, cover, matching_rows
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.sampling import sample
from insightface_cb.data.sources import open_source
from insightface_cb.gallery.selection import diverse_selection
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import read_embeddings
from insightface_cb.specs import Balanced


@given(st.integers(2, 12), st.integers(0, 1000))
def test_each_pick_raises_the_cover_most(count, seed):
    vectors = unit(np.random.default_rng(seed).normal(0.7, 1, (count, 6)))
    cosines = vectors @ vectors.T
    weights = [max(0, *np.delete(row, at)) for at, row in enumerate(cosines)]
    picks = cover(vectors, count).tolist()
    assert sorted(picks) == list(range(count))
    for turn, pick in enumerate(picks):
        sums = [cosines[[*picks[:turn], other]].max(axis=0) @ weights for other in range(count)]
        assert sums[pick] > max(sums) - 0.01


@pytest.mark.parametrize("count", [1, 4, 10, 11])
def test_a_large_identity_is_chosen_from_in_parts(rng, monkeypatch, count):
    monkeypatch.setattr(diversity, "_AT_ONCE", 4)
    choice = Diverse(rng.normal(size=(11, 5)), np.arange(11), np.ones(11, bool))
    assert len(set(choice.choose(np.arange(11), count))) == count


def test_images_match_by_place_or_by_path_but_never_across_packs():
    def listed(root, *rows):
        return Manifest.from_rows(rows, Path(root))

    embedded = listed("a", ("Ann", "x.rec#1"), ("Bo", "x.rec#2"))
    assert matching_rows(listed("b", ("B", "../a/x.rec#2"), ("C", "y.jpg")), embedded).tolist() == [1, -1]
    assert matching_rows(listed("moved", ("Bo", "x.rec#2")), embedded).tolist() == [1]
    assert matching_rows(listed("other", ("Cy", "x.rec#2")), embedded).tolist() == [-1]


def test_pack_covers_each_persons_looks_and_skips_a_wrong_photo(own_crops, cli, rng):
    """Each person has one common look, two rare ones of two photos each and, as their first, a stranger's photo."""
    for letter in "ABCD":
        shutil.rmtree(own_crops / f"Person_{letter}")
    manifest = open_source(own_crops)
    places = np.arange(len(manifest)) - np.searchsorted(manifest.labels, manifest.labels)
    looks = np.minimum((places + 1) // 2, 3)
    features = rng.normal(size=(8, 256))[manifest.labels] * (looks > 0)[:, None]
    features += 0.7 * rng.normal(size=(8, 4, 256))[manifest.labels, looks] + 0.6 * rng.normal(size=features.shape)
    names, paths = zip(*manifest.rows(), strict=True)
    write_embeddings(Path("vectors"), features[::-1], names[::-1], paths[::-1])
    options = ("--depth", 3, "--select", "diverse", "--embeddings", "vectors")
    assert cli("pack", own_crops, "out", *options)["images"] == 24
    chosen = [paths.index(row["path"]) for row in rows_of("out/manifest.csv")]
    assert looks[chosen].tolist() == [1, 2, 3] * 8

    shutil.copy(own_crops / paths[0], own_crops / "Person_E/new.jpg")
    assert "no vector for 1 of" in cli.fails("pack", own_crops, "out", *options)
    Path("vectors/failed.csv").write_text("identity,path,reason\nPerson_E,Person_E/new.jpg,no face found\n")
    assert cli("pack", own_crops, "out", *options)["images"] == 24
    assert "needs --embeddings" in cli.fails("pack", own_crops, "out", "--select", "diverse")


def test_a_diverse_choice_of_real_faces_takes_few_copies_and_wrong_photos(real, rng):
    source = read_embeddings(real / "cfp-embeddings")
    people = unit(source.features[: 14 * 100]).reshape(100, 14, -1)
    own = people[:60]
    copies = own[:, :4] + rng.normal(0, 0.02, (60, 4, 128))
    wrong = rng.permutation(people[60:].reshape(-1, 128))[:120].reshape(60, 2, -1)
    shown = [*range(14), *range(4), "wrong", "wrong"]
    paths = [f"{person}/{shown[at]}/{at}.jpg" for person in range(60) for at in range(20)]
    features = np.concatenate([own, copies, wrong], axis=1).reshape(-1, 128)
    folder = write_embeddings(Path("planted"), features, [path.split("/")[0] for path in paths], paths)
    manifest = read_embeddings(folder).manifest

    def taken(diverse):
        photos = [Path(path).parent for path in sample(manifest, Balanced(depth=8), diverse=diverse).iter_paths()]
        right = [photo for photo in photos if photo.name != "wrong"]
        return np.array([len(right) - len(set(right)), len(photos) - len(right)])

    at_random = taken(None)
    assert at_random.min() > 20
    assert (taken(diverse_selection(manifest, folder)) <= at_random / 4).all()


def test_the_balancing_page_runs_as_written(crops, cli, onnx_model):
    Path("photos").symlink_to(crops)
    page = (ROOT / "docs/balancing.md").read_text()
    for line in re.findall(r"^insightface-cb (.*)", page, re.MULTILINE):
        assert cli.text(*line.replace("--model model", f"--model {onnx_model}").split())
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, {})
    assert len(open_source("largest")) == 64
