import re
import shutil
from pathlib import Path

import brute_force
import faiss
import numpy as np
import pytest
from helpers import ROOT, clustered_people, contents, face, rows_of, write_embeddings, write_onnx
from scipy.spatial.distance import cdist

from insightface_cb.data.sources import open_source
from insightface_cb.formats import images
from insightface_cb.gallery import Gallery
from insightface_cb.specs import ALL_GALLERY_METHODS


@pytest.fixture
def people(rng):
    features, names = clustered_people(rng, people=30, width=128)
    features[3], features[57] = features[299], features[120]  # wrong labels
    return features, np.array(names), np.array([f"{name}/{row}.jpg" for row, name in enumerate(names)])


def part(people, name, rows):
    return write_embeddings(Path(name), *(column[rows] for column in people))


def test_build_says_what_it_pruned_and_identify_names_or_declines(people, cli):
    built = cli("gallery", "build", part(people, "known", slice(0, 200)), "g", "--prune-ratio", 1)
    assert (built["identities"], built["vectors"], built["pruned"]) == (20, 20, 2)
    assert {(row["path"], row["reason"]) for row in rows_of("g/pruned.csv")} == {
        (path, "in a cluster of 1; the largest has 9") for path in ("p000/3.jpg", "p005/57.jpg")
    }
    assert len(rows_of("g/kept.csv")) == 198
    assert not Gallery.open("g").header.thresholds
    answers = cli("gallery", "identify", "g", part(people, "probes", [290, 11, 57]))
    assert [(a["path"], a["identity"]) for a in answers] == [
        ("p029/290.jpg", None),
        ("p001/11.jpg", "p001"),
        ("p005/57.jpg", "p012"),
    ]
    assert "calibrated" in cli.err
    assert cli.text("gallery", "identify", "g", "probes").startswith("p029/290.jpg\tunknown\t1.")
    assert "calibrated" not in cli.err
    cli("gallery", "remove", "g", "p019")
    assert not Gallery.open("g").header.thresholds
    assert cli("gallery", "identify", "g", "probes", "--threshold", 2)[0]["identity"]


@pytest.mark.parametrize("method", ALL_GALLERY_METHODS)
def test_add_and_remove_give_the_vectors_of_a_rebuild(people, cli, rng, method):
    late = np.r_[55:60, 100:103, 250:300]
    early = np.setdiff1d(np.arange(300), late)
    cli("gallery", "build", part(people, "early", early), "g", "--method", method)
    resampled = [cli("gallery", "add", "g", part(people, "late", late))["resampled_identities"]]
    assert not Path("g/kept.csv").exists()
    assert cli("gallery", "add", "g", "late")["replaced"] == len(late)
    resampled.append(cli("gallery", "remove", "g", "p007", "--photo", "p002/20.jpg")["resampled_identities"])
    assert resampled == ([30, 29] if method == "robust" else [7, 1])  # a small gallery's scale moves with each change
    rest = rng.permutation(np.setdiff1d(np.arange(300), np.r_[20, 70:80]))
    cli("gallery", "build", part(people, "rest", rest), "again", "--method", method)
    cli("gallery", "export", "g")
    for name in ("features.npy", "manifest.csv", "pruned.csv"):
        assert Path("g", name).read_bytes() == Path("again", name).read_bytes()
    everything = b"".join(contents("g").values())
    assert b"p007" not in everything
    assert people[0][70].tobytes() not in everything
    assert not [path for path in Path().iterdir() if path.name.startswith(".")]


def test_from_photos_with_a_model(own_crops, cli, onnx_model, tmp_path):
    model = ("--model", onnx_model)
    built = cli("gallery", "build", own_crops, "g", *model)
    assert cli("pack", "g/kept.csv", "clean")["images"] == 114 - built["pruned"]
    assert cli("gallery", "add", "g", own_crops, *model)["added"] == 0
    (own_crops / "Person_A/Person_A_0001.jpg").write_bytes(images.encode(face(0, 50)))
    changed = cli("gallery", "add", "g", own_crops, *model)
    assert (changed["added"], changed["replaced"], changed["sources"]) == (1, 1, 114)
    cli("gallery", "build", own_crops, "again", *model)
    np.testing.assert_allclose(Gallery.open("g").vectors, np.load("again/features.npy"), atol=1e-5)
    probe = own_crops / "Person_A/Person_A_0002.jpg"
    assert len(cli("gallery", "identify", "g", probe, *model, "--threshold", 1)) == 1
    assert "--threshold" in cli.fails("gallery", "identify", "g", probe, *model, "--fpir", 1e-6)

    other = write_onnx(tmp_path / "other.onnx", seed=1)
    cli("embed", own_crops, "foreign", "--model", other)
    for arguments in (
        ("identify", "g", "foreign"),
        ("add", "g", "foreign"),
        ("identify", "g", probe, "--model", other),
    ):
        assert "the gallery's from" in cli.fails("gallery", *arguments)
    Path("foreign/meta.json").unlink()
    assert len(cli("gallery", "identify", "g", "foreign", "--threshold", 1)) == 114


def test_faiss_gives_our_answers(people, cli):
    cli("gallery", "build", part(people, "all", slice(None)), "g", "--method", "gen")
    ours = cli("gallery", "identify", "g", "all", "--threshold", 2)
    squares, ids = faiss.read_index(cli("gallery", "export", "g", "served")["index"]).search(
        brute_force.unit(people[0]), 1
    )
    names = rows_of("served/identities.csv")
    assert [names[at]["identity"] for at in ids[:, 0]] == [answer["identity"] for answer in ours]
    np.testing.assert_allclose(squares[:, 0], [answer["distance"] ** 2 for answer in ours], atol=1e-5)


def test_evaluate_and_tune_print_their_tables(people, cli):
    part(people, "all", slice(0, 200))
    assert list(cli("gallery", "evaluate", "all")) == list(ALL_GALLERY_METHODS)
    assert "unresolved" in cli.text("gallery", "evaluate", "all", "--method", "raw")
    assert re.search(r"--method \w+\nOn 10 other", cli.text("gallery", "tune", "all", "--fpir", 0.1))
    assert "too few for an FPIR of 0.01" in cli.fails("gallery", "tune", "all")


def test_bad_vectors_are_refused_by_row_or_file(people, cli):
    features, names, _ = people
    cli("gallery", "build", part(people, "good", slice(None)), "g")
    before = contents("g")
    for name, value in (("nan", np.nan), ("zero", 0)):
        write_embeddings(Path(name), np.where(np.arange(300)[:, None] == 17, value, features), names)
    write_embeddings(Path("narrow"), features[:, :64], names)
    write_embeddings(Path("short"), features, names[1:])
    for name, message in (
        ("nan", "row 17"),
        ("zero", "row 17"),
        ("narrow", "64 dimensions"),
        ("short", "manifest.csv has 299 rows"),
    ):
        for command in ("add", "identify"):
            assert message in cli.fails("gallery", command, "g", name)
    assert "has no Nobody" in cli.fails("gallery", "remove", "g", "p000", "Nobody")
    assert contents("g") == before


def test_a_gallery_that_an_earlier_release_left_between_two_renames_is_put_back(cli):
    shutil.copytree(ROOT / "tests/release/v1/gallery", ".g.replaced", copy_function=shutil.copyfile)
    assert cli("gallery", "remove", "g", "Bo")["identities"] == 11


def test_odd_names_and_missing_photos_cost_no_one_their_place(own_crops, cli, onnx_model):
    for old, new in (("Person_K", " zed"), ("Person_L", "#007")):
        (own_crops / old).rename(own_crops / new)
    open_source(own_crops).write(own_crops / "list.csv")
    cli("gallery", "build", own_crops, "g", "--model", onnx_model)
    shutil.rmtree(own_crops / "Person_B")
    (own_crops / "list.csv").write_text("".join((own_crops / "list.csv").read_text().splitlines(True)[:25]))
    assert cli("gallery", "add", "g", own_crops / "list.csv", "--model", onnx_model)["sources"] == 114
    cli("gallery", "remove", "g", "Person_A")
    assert Gallery.open("g").names == ["#007", *(f"Person_{k}" for k in "BCDEFGHIJ"), "zed"]


def test_a_path_that_several_people_share_is_not_removed(people, cli):
    write_embeddings(Path("all"), *people[:2], paths=[f"{row % 10}.jpg" for row in range(300)])
    cli("gallery", "build", "all", "g")
    assert "30 people" in cli.fails("gallery", "remove", "g", "--photo", "0.jpg")
    assert cli("gallery", "remove", "g", "--photo", "0.jpg", "--of", "p004")["removed"] == 1
    cli("gallery", "export", "g")
    assert {"identity": "p004", "path": "0.jpg"} not in rows_of("g/source/manifest.csv")


@pytest.mark.parametrize("method", ["robust", "raw", "gen"])
def test_top_lists_the_nearest_different_people(people, cli, method):
    cli("gallery", "build", part(people, "all", slice(None)), "g", "--method", method)
    probes = [3, 57, 200]
    answers = cli("gallery", "identify", "g", part(people, "probes", probes), "--top", 4)
    owners = np.array([row["identity"] for row in rows_of("g/manifest.csv")])
    for answer, distances in zip(
        answers, cdist(brute_force.unit(people[0][probes]), np.load("g/features.npy")), strict=True
    ):
        expected = sorted((distances[owners == name].min(), name) for name in set(owners))[:4]
        assert [one["identity"] for one in answer["candidates"]] == [name for _, name in expected]
        assert [one["distance"] for one in answer["candidates"]] == pytest.approx([d for d, _ in expected], abs=1e-5)
    assert len(cli("gallery", "identify", "g", "probes", "--top", 99)[0]["candidates"]) == 30
    assert cli.text("gallery", "identify", "g", "probes", "--top", 2).splitlines()[0].count("\t") == 4


@pytest.mark.parametrize(
    ("options", "method"),
    [((), "robust"), (("--bandwidth", 0.9), "prungen"), (("--radius", 0.7), "prungen"), (("--method", "Sgl"), "sgl")],
)
def test_the_method_is_ours_unless_the_papers_is_meant_and_then_stays(people, cli, options, method):
    assert cli("gallery", "build", part(people, "early", slice(0, 200)), "g", *options)["method"] == method
    assert cli("gallery", "add", "g", part(people, "late", slice(200, 300)))["method"] == method


def test_build_mentions_doubled_people(people, cli):
    features, names, _ = people
    names[[10, 11, 12, 13]] = "twin"
    write_embeddings(Path("all"), features, names)
    assert cli("gallery", "build", "all", "g")["same_person"] == [["p001", "twin"]]
    assert "p001 = twin" in cli.text("gallery", "build", "all", "g")
    assert len(rows_of("g/kept.csv")) == 298


def test_the_identity_column_can_be_named(people, cli):
    lines = [f"{name},x{row % 2},{path}" for row, (name, path) in enumerate(zip(*people[1:], strict=True))]
    (part(people, "all", slice(None)) / "manifest.csv").write_text("\n".join(["who,label,path", *lines]))
    assert cli("gallery", "build", "all", "g", "--identity-column", "who")["identities"] == 30
    assert cli("gallery", "add", "g", "all", "--identity-column", "who")["identities"] == 30
