"""What format version 1 wrote still opens, and that release's documented examples still run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, contents, rows_of, write_bin

from insightface_cb.data.sources import open_source

V1 = Path(__file__).parent / "v1"


@pytest.fixture(autouse=True)
def _copied(_elsewhere):
    shutil.copytree(V1, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)


def losses(path):
    return [float(row["loss"]) for row in rows_of(path)]


def test_the_pack_opens_and_the_same_seed_gives_it_again(cli):
    assert open_source(Path("pack")).identities().tolist() == [row["identity"] for row in rows_of("pack/manifest.csv")]
    before = Path("pack/train.rec").read_bytes()
    cli("pack", "crops", "pack", "--breadth", 10, "--depth", 4, "--seed", 1)
    assert Path("pack/train.rec").read_bytes() == before


def test_the_finished_training_gives_its_embeddings(cli):
    assert cli("embed", "crops", "again", "--model", "finished")["images"] == 60
    expected = np.load("embeddings/features.npy")
    np.testing.assert_allclose(np.load("again/features.npy"), expected, atol=1e-4 * abs(expected).max())
    assert cli("overlap", "embeddings", "again", "--threshold", 0.999)["shared"] == 12


def test_the_finished_training_is_left_alone_by_its_command(cli):
    before = contents("finished")
    options = ("--network", "tiny", "--steps", 30, "--batch-size", 8, "--learning-rate", 0.01)
    assert cli("train", "pack", "finished", *options)["loss"] == pytest.approx(25.981, abs=1e-3)
    assert contents("finished") == before


@pytest.mark.mxnet
def test_the_interrupted_training_resumes(cli):
    options = ("--network", "tiny-mobile", "--steps", 12, "--batch-size", 8, "--learning-rate", 0.001)
    assert cli("train", "crops", "interrupted", *options, "--devices", "cpu,cpu")["steps"] == 12
    assert "step 6" in cli.err
    assert losses("interrupted/loss.csv") == pytest.approx(losses("uninterrupted_loss.csv"), rel=0.01)


def test_the_gallery_gives_its_answers_and_can_be_changed(cli):
    expected = json.loads(Path("identified.json").read_text())
    threshold = json.loads(Path("gallery/calibration.json").read_text())["thresholds"]["0.1"]
    for probes in (["embeddings"], ["crops", "--model", "finished"]):
        answers = cli("gallery", "identify", "gallery", *probes, "--threshold", threshold)
        assert [answer["identity"] for answer in answers] == [answer["identity"] for answer in expected]
        assert [answer["distance"] for answer in answers] == pytest.approx([a["distance"] for a in expected], abs=1e-3)
    assert len(cli("gallery", "identify", "gallery", "embeddings", "--fpir", 0.1)) == 60
    assert cli("gallery", "remove", "gallery", "Zoë")["sources"] == 55
    shutil.copytree("crops/Zoë", "back/Zoë")
    changed = cli("gallery", "add", "gallery", "back", "--model", "finished")
    assert (changed["identities"], changed["vectors"], changed["sources"], changed["pruned"]) == (12, 12, 60, 11)


def test_the_results_make_a_report(cli):
    page = Path(cli("report", "results")["path"]).read_text()
    assert "Table 1: the data sets" in page
    assert "40 (494,400)" in page
    assert page.count("data:image/png") == len(json.loads(Path("results/results.json").read_text())["figures"]) > 0


def test_the_python_examples_run():
    Path("finished").rename("model")
    scopes = {name: {} for name in ("gallery", "data", "embeddings", "readme")}
    features, names = clustered_people(np.random.default_rng(0))
    for name, array in {"features": features, "names": names, "probes": features[:3]}.items():
        np.save(name, array)
    for name, scope in scopes.items():
        exec(Path(f"examples/{name}.txt").read_text(), scope)
    assert scopes["gallery"]["answers"] == ["person 0"] * 5
    assert scopes["data"]["vectors"].shape == (2, 128)
    assert scopes["readme"]["answers"] == names[:3]


def test_the_example_recipe_runs(cli):
    Path("losses").mkdir()
    shutil.copy("examples/recipe.txt", "losses/recipe.py")
    write_bin(Path("bench/lfw.bin"))
    shutil.copytree("crops", "corpus")
    for folder in Path("corpus").iterdir():
        for at in range(6, 13):
            shutil.copy(folder / "1.jpg", folder / f"{at}.jpg")
    sizes = ("--network=tiny", "--images=24", "--min-images=0", "--epochs=1", "--batch-size=12")
    results = cli("run", "losses", "--corpus", "corpus", "--benchmarks", "bench", "--out", "out", *sizes)
    assert [row["labels"][0] for row in results["tables"][0]["rows"]][:2] == ["Softmax", "ArcFace"]
    assert results["claims"][0]["low"] is not None
