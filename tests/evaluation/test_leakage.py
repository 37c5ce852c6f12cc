"""No score is reported on images that the model was trained on, and every verdict carries what was not checked."""

import json
import pickle
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, face, rows_of, write_bin, write_onnx
from planted import plant

from insightface_cb.experiments.training.work import Work
from insightface_cb.faces.alignment import TEMPLATE
from insightface_cb.formats import images
from insightface_cb.pipeline import steps
from insightface_cb.training import history

PEOPLE, SHOTS = 24, 3
QUICK = ("--steps", 1, "--batch-size", 4)
TABLE4 = ("run", "table4_breadth", "--network=tiny", "--images=4", "--depths=2,1", "--min-images=0", "--batch-size=4")
drawn = cache(face)


def encoded(image, rng):
    suffix, quality = [(".png", 0), (".jpg", 95), (".jpg", 80)][rng.integers(3)]
    return images.encode(drawn(*image), suffix, quality), suffix


def some_images(rng, people):
    """Two or three shots each of some people of a small world, so that two choices overlap by chance."""
    chosen = rng.choice(PEOPLE, people, replace=False).tolist()
    return [(who, shot) for who in chosen for shot in rng.permutation(SHOTS)[: rng.integers(2, 4)].tolist()]


def write_corpus(folder, chosen, rng):
    """Under numbers of its own. Returns each identity's images."""
    identities = {}
    for image in chosen:
        name = str(1000 + 7 * image[0])
        identities.setdefault(name, []).append(image)
        data, suffix = encoded(image, rng)
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        Path(folder, name, f"{image[1]}{suffix}").write_bytes(data)
    return identities


def write_test_set(chosen, rng):
    """Twenty pairs, as bench/lfw.bin and as list/pairs.csv. Returns the images that are in them."""
    every = [(one, other) for one in chosen for other in chosen if one < other]
    same = [pair for pair in every if pair[0][0] == pair[1][0]]
    different = [pair for pair in every if pair not in same]
    pairs = [kind[rng.integers(len(kind))] for _ in range(10) for kind in (same, different)]
    files = {image: encoded(image, rng) for pair in pairs for image in pair}
    names = {image: f"{image[0]}_{image[1]}{suffix}" for image, (_, suffix) in files.items()}
    for folder in ("bench", "list/images"):
        Path(folder).mkdir(parents=True)
    for image, (data, _) in files.items():
        Path("list/images", names[image]).write_bytes(data)
    lines = [f"{names[one]},{names[other]},{int(one[0] == other[0])}\n" for one, other in pairs]
    Path("list/pairs.csv").write_text("image1,image2,same\n" + "".join(lines))
    in_order = [files[image][0] for pair in pairs for image in pair]
    Path("bench/lfw.bin").write_bytes(pickle.dumps((in_order, [True, False] * 10)))
    return set(files)


@pytest.mark.mxnet
@pytest.mark.parametrize("seed", range(4))
def test_a_model_in_any_form_is_refused_just_where_it_has_seen_a_test_image(seed, cli):
    rng = np.random.default_rng(seed)
    tested = write_test_set(some_images(rng, 5), rng)
    seen = set()
    for generation in range(1 + seed % 3):
        chosen = some_images(rng, 3)
        write_corpus(f"corpus{generation}", chosen, rng)
        start = ("--init", f"model{generation - 1}") if generation else ("--network", "tiny")
        model = f"model{generation}"
        cli("train", f"corpus{generation}", model, *start, *QUICK)
        seen.update(chosen)
    shutil.copy(f"{model}/model.onnx", "copy.onnx")
    cli("export", model, "export.onnx")
    cli("embed", "list/images", "vectors", "--model", model)
    expected = len(seen & tested)
    for command in (
        ("verify", "bench/lfw.bin", "--model", model),
        ("verify", "list/pairs.csv", "--model", "copy.onnx"),
        ("verify", "bench", "--model", "export.onnx"),
        ("verify", "list/pairs.csv", "--embeddings", "vectors"),
    ):
        if expected:
            assert f"{expected} of the {len(tested)} images" in cli.fails(*command)
            command = (*command, "--allow-overlap")
        result = cli(*command)
        assert (result["trained_on"], result["not_checked"]) == (expected, None)


@pytest.mark.parametrize("seed", range(6))
def test_a_recipe_trains_on_no_identity_with_a_test_image(seed, cli, monkeypatch):
    rng = np.random.default_rng(seed)
    tested = write_test_set(some_images(rng, 5), rng)
    identities = write_corpus("corpus", some_images(rng, 12), rng)
    if seed % 2:
        cli("pack", "corpus", "pack")
    plant(monkeypatch, lambda task: {"lfw": np.full(20, 50.0 + len(task.label))})
    works = []
    monkeypatch.setattr(Work, "notes", lambda work: works.append(work) or [])
    results = cli(*TABLE4, "--corpus", "pack" if seed % 2 else "corpus", "--benchmarks", "bench")
    expected = {name for name, theirs in identities.items() if tested.intersection(theirs)}
    assert {packed.corpus.excluded for packed in works[0].packs.values()} == {frozenset(expected)}
    assert results["claims"]
    assert all(claim["verdict"].endswith("; overlap not checked with lfw") for claim in results["claims"])


@pytest.fixture
def few(rng):
    write_corpus("few", [(who, shot) for who in range(20, 24) for shot in range(2)], rng)
    return "few"


@pytest.fixture
def scored(monkeypatch):
    def scores(task):
        return {test.name: np.arange(20.0) + (70 if task.models[0].training else 50) for test in task.tests}

    return plant(monkeypatch, scores)


def test_unchecked_people_are_said_before_training_and_in_every_verdict(few, cli, scored, monkeypatch, capsys):
    write_bin(Path("bench/lfw.bin"), 10)
    said = []
    run = Work.run
    monkeypatch.setattr(Work, "run", lambda work: said.append(capsys.readouterr().err) or run(work))
    terminal = cli.text(*TABLE4, "--corpus", few, "--benchmarks", "bench")
    assert "overlap not checked with lfw" in said[0]
    cli("report")
    folder = Path("results/table4_breadth")
    claims = json.loads((folder / "results.json").read_text())["claims"]
    assert {tuple(claim["overlap_not_checked"]) for claim in claims} == {("lfw",)}
    files = [folder / "table.md", folder / "table.tex", folder / "claims.csv", Path("results/report.html")]
    for shown in (terminal, *(file.read_text() for file in files)):
        assert shown.count("not resolved; overlap not checked with lfw") >= len(claims)


def test_a_list_of_overlap_clears_only_the_set_that_it_is_about(few, cli, scored, onnx_model):
    write_bin(Path("bench/lfw.bin"), 10)
    write_bin(Path("bench/calfw.bin"), 10, 200)

    def unchecked(*arguments):
        return cli(*TABLE4, "--corpus", few, *arguments)["claims"][0]["overlap_not_checked"]

    for name in ("lfw", "calfw"):
        cli("overlap", few, f"bench/{name}.bin", "--model", onnx_model, "--threshold", 1, "--out", f"{name}.csv")
    Path("mine.txt").write_text("9999\n")
    assert unchecked("--benchmarks=bench", "--exclude=mine.txt") == ["lfw", "calfw"]
    assert unchecked("--benchmarks=bench", "--exclude=lfw.csv") == ["calfw"]
    assert unchecked("--benchmarks=bench", "--exclude=lfw.csv", "--exclude=calfw.csv") == []
    Path("lfw.csv.json").unlink()
    assert unchecked("--benchmarks=bench", "--exclude=lfw.csv") == ["lfw", "calfw"]
    assert unchecked("--benchmarks=bench/lfw.bin", "--exclude=lfw.csv") == []


def test_a_verdict_of_an_earlier_release_gets_its_caveat_in_the_report(cli):
    shutil.copytree(ROOT / "tests/release/v1/results", "results/old")
    path = Path("results/old/results.json")
    stored = json.loads(path.read_text())
    stored["notes"].append("corpus: overlap not checked with lfw, as names are missing.")
    path.write_text(json.dumps(stored))
    cli("report")
    assert f"{stored['claims'][0]['verdict']}; overlap not checked" in Path("results/report.html").read_text()


def write_seen_bin(path):
    """Of people whom the `trained` model has seen, with 4 of their very images."""
    seen = [images.encode(face(person, 1), ".png") for person in range(4)]
    others = [images.encode(face(person, 50)) for person in range(16)]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(pickle.dumps(((seen + others) * 2, [True, False] * 10)))


@pytest.mark.mxnet
def test_a_given_model_is_no_row_on_a_set_that_it_has_seen(few, trained, onnx_model, cli, scored):
    write_seen_bin(Path("bench/lfw.bin"))
    write_bin(Path("bench/calfw.bin"), 10)
    results = cli(*TABLE4, "--corpus", few, "--benchmarks", "bench", "--model", trained, "--model", onnx_model)
    ours, theirs = (row["cells"] for row in results["tables"][0]["rows"][-2:])
    assert ours["lfw"] == ours["avg"] == {"status": "trained on"}
    assert "value" in ours["calfw"].keys() & theirs["lfw"].keys()
    assert "model.onnx may have been trained on test images" in " ".join(results["notes"])


@pytest.mark.mxnet
def test_what_cannot_be_checked_is_said(pack, cli, monkeypatch):
    write_seen_bin(Path("seen.bin"))
    old = ROOT / "tests/release/v1/finished"
    for model in (old, write_onnx(Path("theirs.onnx"))):
        assert cli("verify", "seen.bin", "--model", model)["trained_on"] is None
    assert "overlap with training not checked" in cli.text("verify", "seen.bin", "--model", old)

    monkeypatch.setattr(history, "MOST_IN_ONNX", 50)
    cli("train", pack, "tuned", "--init", old, *QUICK)
    shutil.copy("tuned/model.onnx", "copy.onnx")
    at_home, copied = (
        cli("verify", "seen.bin", "--model", m, "--allow-overlap") for m in ("tuned/model.onnx", "copy.onnx")
    )
    assert at_home["trained_on"] == 4
    assert at_home["not_checked"].startswith("the model was fine-tuned from one that has no record")
    assert "records 50 of its 114 training images" in copied["not_checked"]
    assert b"Person" not in Path("tuned", history.FILE).read_bytes()

    Path("tuned", history.FILE).write_bytes(b"cut")
    assert "trained_on.npz: the record of the training images is damaged" in cli.fails(
        "verify", "seen.bin", "--model", "tuned"
    )


@pytest.mark.mxnet
def test_a_photo_is_recognised_in_the_crop_that_was_packed_of_it(cli):
    lines = []
    for person in range(22):
        for shot in range(2):
            photo = Path("photos", f"p{person}", f"{shot}.png")
            photo.parent.mkdir(parents=True, exist_ok=True)
            photo.write_bytes(images.encode(np.pad(drawn(person, shot), ((9, 9), (9, 9), (0, 0))), ".png"))
            lines.append(f"p{person}/{shot}.png {' '.join(map(str, TEMPLATE.ravel() + 9.3))}\n")
    Path("points.txt").write_text("".join(lines))
    cli("split", "photos", "held", "--people", 20, "--landmarks", "points.txt")
    cli("pack", "photos", "everyone", "--landmarks", "points.txt")
    validating = ("--network", "tiny", *QUICK, "--validate", "held")
    assert "40 of the 40 images" in cli.fails("train", "everyone", "model", *validating)
    assert cli("train", "everyone", "model", *validating, "--allow-overlap")["trained_on"] == 40
    assert "20 of its 20 people are in the training set too" in cli.err
    assert "trained on 40 of these 40 images" in cli.text("verify", "held", "--model", "model", "--allow-overlap")
    cli("pack", "held/train.csv", "rest")
    assert cli("train", "rest", "honest", *validating)["trained_on"] == 0
    assert "0 of its 20 people" in cli.err
    assert len(rows_of("honest/validation.csv")) == 1


def test_the_version_of_the_alignment_is_in_the_keys_of_photos_only(few, cli, scored, monkeypatch):
    write_bin(Path("bench/lfw.bin"), 10)
    lines = [f"0\t{file}\t{at // 2}\t0\t0\t112\t112\t" for at, file in enumerate(sorted(Path(few).glob("*/*")))]
    points = "\t".join(map(str, TEMPLATE.T.ravel()))
    Path("photos.lst").write_text("".join(f"{line}{points}\n" for line in lines))

    def keys(corpus):
        scored.clear()
        cli(*TABLE4, "--corpus", corpus, "--benchmarks", "bench", "--images", 3, "--depths", 1)
        return scored[0].models[0].key, scored[0].tests[0].key

    before = keys(few), keys("photos.lst")
    photos = steps.Test("ijbc", "content", needs_alignment=True).key
    monkeypatch.setattr(steps, "ALIGNMENT_VERSION", 99)
    assert keys(few) == before[0]
    assert keys("photos.lst")[0] != before[1][0]
    assert steps.Test("ijbc", "content", needs_alignment=True).key != photos
