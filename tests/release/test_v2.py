"""What commit f5f0ad2 wrote still opens, and its documented examples still run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, contents, rows_of, write_bin

import insightface_cb as cb

HERE = Path(__file__).parent
# Python's example in docs/recipes.md trains for minutes at its own sizes.
SMALLER = {"images=1200, depths=[10, 5]": "images=24, depths=[6, 3], min_images=0, epochs=1, batch_size=12"}


@pytest.fixture(autouse=True)
def _copied(_elsewhere):
    shutil.copytree(HERE / "v2", ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    for name in ("crops", "pack"):
        shutil.copytree(HERE / "v1" / name, name)
    for name in ("crops", "newcomers"):
        shutil.copytree(name, "probes", dirs_exist_ok=True)


def recorded(name):
    return json.loads(Path(f"{name}.json").read_text())


def losses(path):
    return [float(row["loss"]) for row in rows_of(path)]


def threshold_of(gallery):
    return json.loads((HERE / "v2" / gallery / "calibration.json").read_text())["thresholds"]["0.01"]


def assert_same_answers(answers, expected):
    assert [answer["identity"] for answer in answers] == [answer["identity"] for answer in expected]
    assert [answer["distance"] for answer in answers] == pytest.approx([a["distance"] for a in expected], abs=1e-3)


def names_found(cli, gallery, threshold):
    answers = cli("gallery", "identify", gallery, "embeddings", "--threshold", threshold)
    return {answer["identity"] for answer in answers} - {None}


@pytest.mark.parametrize("gallery", ["gallery", "edited-gallery"])
def test_a_gallery_gives_its_answers(cli, gallery):
    for probes in (["embeddings"], ["probes", "--model", "tuned"]):
        answers = cli("gallery", "identify", gallery, *probes, "--threshold", threshold_of(gallery))
        assert_same_answers(answers, recorded(gallery))
    names, _ = cb.Gallery.load(gallery).identify(np.load("embeddings/features.npy"), threshold=threshold_of(gallery))
    assert list(names) == [answer["identity"] for answer in recorded(gallery)]
    assert cli("gallery", "identify", gallery, "embeddings")[0]["identity"] == "Ada"  # at a threshold of its own


def test_the_built_gallery_can_be_changed_and_exported(cli):
    before = names_found(cli, "gallery", 0.7)
    added = cli("gallery", "add", "gallery", "newcomers", "--model", "tuned")
    assert (added["identities"], added["sources"], added["method"]) == (14, 68, "robust")
    assert cli("gallery", "remove", "gallery", "Bo")["sources"] == 63
    assert names_found(cli, "gallery", 0.7) == (before - {"Bo"}) | {"Lee", "Mo"}
    assert cli("gallery", "export", "gallery", "exported")["identities"] == 13


def test_the_edited_gallery_keeps_its_changes(cli):
    before = contents("edited-gallery")
    assert "--discard-changes" in cli.fails("gallery", "build", "crops", "edited-gallery", "--model", "tuned")
    assert contents("edited-gallery") == before
    assert cli("gallery", "remove", "edited-gallery", "Lee")["sources"] == 58
    assert cli("gallery", "resample", "edited-gallery", "--method", "raw")["vectors"] == 58
    assert names_found(cli, "edited-gallery", 0.01) == {path.name for path in Path("probes").iterdir()} - {"Bo", "Lee"}


def test_the_gallery_with_integer_names_keeps_them():
    features = np.load("embeddings/features.npy")
    people = cb.Gallery.load("numbered-gallery")
    names, distances = people.identify(features, threshold=0.7)
    answers = [{"identity": name, "distance": distance} for name, distance in zip(names, distances, strict=True)]
    assert_same_answers(answers, recorded("numbered-gallery"))
    people.add(features[55:59], 7)
    people.remove(100)
    people.save("numbered-gallery")
    names, _ = cb.Gallery.load("numbered-gallery").identify(features[[0, 5, 55]], threshold=0.7)
    assert list(names) == [None, 101, 7]


@pytest.mark.parametrize("model", ["tuned", "tuned/model.onnx", "tuned/model,0"])
def test_the_finished_fine_tuning_gives_its_embeddings(cli, model):
    cli("embed", "probes", "again", "--model", model)
    expected = np.load("embeddings/features.npy")
    np.testing.assert_allclose(np.load("again/features.npy"), expected, atol=1e-4 * abs(expected).max())


def test_the_finished_fine_tuning_is_left_alone_by_its_command(cli):
    before = contents("tuned")
    result = cli("train", "pack", "tuned", "--steps", 6, "--batch-size", 8)
    assert (result["loss"], result["settings"]["batch_norm"]) == (pytest.approx(0.718, abs=1e-3), "frozen")
    assert [(score["step"], score["accuracy"]) for score in result["validation"]] == [(3, 97.5), (6, 97.5)]
    assert contents("tuned") == before


@pytest.mark.mxnet
@pytest.mark.parametrize("options", ["", "--init tuned --steps 8 --batch-size 8"])
def test_the_interrupted_fine_tuning_resumes(cli, options):
    result = cli("train", "crops", "interrupted-tuning", *options.split())
    assert "step 4" in cli.err
    assert losses("interrupted-tuning/loss.csv") == pytest.approx(losses("uninterrupted-tuning.csv"), rel=0.01)
    assert result["validation"][0]["step"] == 2
    assert not Path("interrupted-tuning/pack").exists()


@pytest.mark.parametrize(
    ("options", "engine"),
    [
        pytest.param("", "torch", marks=pytest.mark.torch),
        pytest.param("--engine mxnet", "mxnet", marks=pytest.mark.mxnet),
    ],
)
def test_the_pytorch_checkpoint_resumes(cli, options, engine):
    assert cli("train", "pack", "interrupted-torch", *options.split())["settings"]["engine"] == engine
    found = losses("interrupted-torch/loss.csv")
    assert len(found) == 4
    # The last loss follows an update in half precision, whose rounding depends on the processor.
    assert found[:3] == pytest.approx(losses("uninterrupted-torch.csv")[:3], rel=0.01)


def test_the_pytorch_checkpoint_is_a_model(cli):
    cli("export", "interrupted-torch", "early.onnx")
    assert "step 2" in cli.err
    assert Path("early.onnx").stat().st_size > 1_000_000


def test_the_split_gives_its_score_after_a_move(cli):
    result = cli("verify", "held-out", "--model", "tuned", "--images", "people")
    for name in ("pairs", "accuracy", "eer"):
        assert result[name] == pytest.approx(recorded("held-out")[name])
    assert cli("stats", "held-out/train.csv")["images"] == 39


def test_the_results_make_a_report(cli):
    page = Path(cli("report", "results")["path"]).read_text()
    stored = [json.loads(path.read_text()) for path in Path("results").glob("*/results.json")]
    claims = [claim for results in stored for claim in results["claims"]]
    assert len(claims) == 10
    assert all(claim["claim"] in page and claim["verdict"] in page for claim in claims)
    assert "73.75" in page
    assert page.count("data:image/png") == sum(len(results["figures"]) for results in stored) == 3


def run_example(name):
    """In a folder that has what the docs take for granted."""
    Path("people").rename("photos")
    Path("tuned").rename("model")
    shutil.copy("probes/Ada/1.jpg", "photo.jpg")
    write_bin(Path("bench/lfw.bin"))
    code = Path(f"examples/{name}.txt").read_text()
    for sizes, smaller in SMALLER.items():
        code = code.replace(sizes, smaller)
    scope = {}
    exec(code, scope)
    return scope


CHECKS = {
    "alignment": lambda s: s["photo"].shape == (480, 640, 3) and len(list(Path("crops").glob("*/*.jpg"))) == 120,
    "audit": lambda s: s["result"].images == 120,
    "balancing-1": lambda s: s["packed"].stats.images == s["shape"].images,
    "balancing-2": lambda s: (len(s["balanced"]), len(s["capped"])) == (20, 30),
    "commands-1": lambda s: s["vectors"].shape == (120, 128),
    "commands-2": lambda s: cb.build_gallery("mine", "of-mine", method="raw").identities == 2,
    "gallery-1": lambda s: s["answers"] == ["person 0"] * 5 and s["best"][0].identity == "person 0",
    "gallery-2": lambda s: s["face"].identity == "Ada" and len(s["face"].candidates) == 3,
    "gallery-methods": lambda s: len(s["scores"]) == 2 and s["vectors"].shape[1] == 64,
    "models": lambda s: s["vectors"].shape == (2, 128),
    "recipes": lambda s: s["hours"] > 0 and s["verdicts"] and Path("results/report.html").exists(),
    "scoring": lambda s: s["result"].accuracy > 90,
    "training": lambda s: s["trained"].steps == 8,
}


@pytest.mark.parametrize("name", CHECKS)
def test_the_python_examples_run(name):
    if name == "alignment":
        shutil.rmtree("crops")
    assert CHECKS[name](run_example(name))


def test_the_readmes_example_runs():
    features, names = clustered_people(np.random.default_rng(0))
    for name, array in {"features": features, "names": names, "probes": features[:3]}.items():
        np.save(name, array)
    assert run_example("readme")["answers"] == names[:3]
