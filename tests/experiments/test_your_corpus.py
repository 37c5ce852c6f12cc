import re
import shlex
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, face, rows_of, write_embeddings
from planted import plant

from insightface_cb.data.sources import open_source
from insightface_cb.experiments.training.work import Work
from insightface_cb.formats import images

RUN = ("run", "your_corpus", "--network", "tiny", "--images", 60, "--epochs", 2, "--batch-size", 8)
ROWS = ["Random", "Balanced, depth 2", "Balanced, depth 4", "Capped at 2", "Diverse, depth 4"]
ROWS += ["Whole corpus", "Even sampler"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """80 people with 2 to 9 images, in a folder whose name a shell would stumble over."""
    folder = tmp_path_factory.mktemp("corpus") / "Ann's $photos"
    for person in range(80):
        name = f"Person {chr(65 + person // 26)}{chr(97 + person % 26)}"
        (folder / name).mkdir(parents=True)
        for shot in range(2 + person % 8):
            (folder / name / f"{shot}.jpg").write_bytes(images.encode(face(person, shot)))
    return folder


@pytest.fixture(scope="module")
def vectors(corpus):
    manifest = open_source(corpus)
    rng = np.random.default_rng(0)
    features = rng.standard_normal((80, 64))[manifest.labels] + 0.5 * rng.standard_normal((len(manifest), 64))
    paths = list(manifest.iter_paths())
    return write_embeddings(corpus.parent / "vectors", features.astype(np.float32), manifest.identities(), paths)


def accuracies(choosing, reporting, untrained=50):
    """Scores that are 70 with some noise, and higher by these amounts in the rows that are named."""

    def scores(task):
        name = task.label.partition(", seed")[0]
        noise = np.random.default_rng(zlib.crc32(task.label.encode())).standard_normal(10)
        items = (untrained if task.models[0].untrained else 70) + noise - noise.mean()
        return {"choosing_half": items + choosing.get(name, 0), "reporting_half": items + reporting.get(name, 0)}

    return scores


@pytest.mark.parametrize("winner", ["Random", "Balanced, depth 4", "Capped at 2", "Diverse, depth 4", "Even sampler"])
def test_the_printed_command_packs_what_the_choice_trained_on(winner, corpus, vectors, cli, monkeypatch):
    plant(monkeypatch, accuracies({winner: 5}, {winner: 5}))
    works = []
    monkeypatch.setattr(Work, "notes", lambda work: works.append(work) or [])
    Path("out.txt").write_text("person_ch\n")
    results = cli(*RUN, "--corpus", corpus, "--embeddings", vectors, "--depths", "2,4", "--exclude", "out.txt")
    assert [row["labels"][0] for row in results["tables"][0]["rows"]] == [*ROWS, "untrained tiny"]
    assert {training.steps for training in works[0].trainings()} == {15}
    assert {claim["verdict"] for claim in results["claims"]} == {"provisionally supported (one seed)"}

    pack, train = (shlex.split(line) for line in results["advice"]["commands"][:2])
    cli(*pack[1:])
    (task,) = works[0].tasks[winner]
    trained_on = rows_of(works[0].packs[task.models[0].key].ensure(task.store) / "manifest.csv")
    assert rows_of("results/your_corpus/pack/manifest.csv") == trained_on
    assert ("--sampler identity" in " ".join(train)) == (winner == "Even sampler")

    first, second = ({row["identity"] for row in rows_of(path)} for path in Path().glob("*/*/held-out/*/test.csv"))
    assert len(first) == len(second) == 20
    assert not first & second
    assert not {*first, *second, "Person Ch"} & {row["identity"] for row in trained_on}


def test_the_reporting_half_plays_no_part_in_the_choice(corpus, cli, monkeypatch):
    plant(monkeypatch, accuracies({"Random": 5}, {"Whole corpus": 9}))
    lines = cli(*RUN, "--corpus", corpus, "--seeds", 3)["advice"]["lines"]
    assert lines[:2] == [
        "Choice: Random, the best on the choosing half.",
        "On the reporting half it loses to: Whole corpus.",
    ]
    assert lines[-2].startswith("Every row is clearly above the untrained network.")


def test_an_unresolved_run_says_what_it_could_have_seen(corpus, cli, monkeypatch):
    plant(monkeypatch, accuracies({}, {}))
    results = cli(*RUN, "--corpus", corpus)
    assert {claim["verdict"] for claim in results["claims"]} == {"not resolved"}
    seen = float(re.search(r"difference of about ([\d.]+) points", " ".join(results["advice"]["lines"]))[1])
    assert seen == pytest.approx(2.262 * np.sqrt(2 / 10), rel=0.3)  # Student's t on ten items of two unit noises


def test_rows_that_have_not_learned_are_no_ground_for_choosing(corpus, cli, monkeypatch):
    plant(monkeypatch, accuracies({"Random": 5}, {"Random": 5}, untrained=80))
    results = cli(*RUN, "--corpus", corpus)
    assert {claim["verdict"] for claim in results["claims"]} == {"no verdict (not above the untrained baseline)"}
    assert "no ground for choosing" in " ".join(results["advice"]["lines"])


def test_what_cannot_be_compared_is_refused(corpus, crops, cli, monkeypatch):
    plant(monkeypatch, None)
    assert "Give --images" in cli.fails("run", "your_corpus", "--corpus", corpus)
    assert "Give --images from 2 to" in cli.fails(*RUN, "--corpus", corpus, "--images", 400)
    assert "at depth 12 need 5 identities, and 0" in cli.fails(*RUN, "--corpus", corpus, "--depths", 12)
    assert "Give --people from 40 to 78" in cli.fails(*RUN, "--corpus", corpus, "--people", 79)
    assert "has 12 identities with at least two images" in cli.fails(*RUN, "--corpus", crops)
    assert "does not take --sampler" in cli.fails(*RUN, "--corpus", corpus, "--sampler", "identity")
    assert not Path("results/store/held-out").exists()


def test_held_out_photos_that_give_no_crop_are_not_paired(corpus, cli, monkeypatch):
    plant(monkeypatch, accuracies({}, {}))
    shutil.copytree(corpus, "photos")
    for photo in Path("photos").glob("*/8.jpg"):
        photo.write_bytes(b"no image")
    cli(*RUN, "--corpus", "photos")
    paired = {
        row[side][-5:] for row in rows_of("results/your_corpus/held_out/pairs.csv") for side in ("image1", "image2")
    }
    assert paired == {f"{shot}.jpg" for shot in range(8)}


def test_the_people_of_a_split_are_left_out_of_the_numbered_pack_that_it_came_from(corpus, cli, monkeypatch):
    handed = plant(monkeypatch, lambda task: {})
    cli("pack", corpus, "numbered")
    Path("numbered/meta.json").unlink()
    shutil.copytree("numbered", "other")
    cli("split", "numbered", "split", "--people", 20)
    table4 = ("run", "table4_breadth", "--network=tiny", "--images=20", "--depths=2", "--min-images=0")
    for source, said in (
        ("numbered", "20 are left out"),
        ("split/train.csv", "0 are left out"),
        ("other", "not checked"),
    ):
        assert said in " ".join(cli(*table4, "--corpus", source, "--benchmarks", "split")["notes"])
    assert {test.name for task in handed for test in task.tests} == {"split"}


@pytest.mark.mxnet
def test_the_guide_runs_as_written(corpus, onnx_model, cli):
    shutil.copytree(corpus, "photos")
    shutil.copy(onnx_model, "reference.onnx")
    script = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs/your-corpus.md").read_text(), re.DOTALL))
    smaller = {"run": ("--images", 40, "--epochs", 0.4, "--batch-size", 8, "--seeds", 1, "--depths", 4)}
    smaller |= {"pack": ("--images", 40), "train": ("--steps", 2, "--batch-size", 8)}
    answers = {}
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["insightface-cb"]:
            answers[words[1]] = cli(*words[1:], *smaller.get(words[1], ()))
    assert {"split", "audit", "run", "pack", "train", "verify"} <= answers.keys()
    assert (answers["verify"]["trained_on"], answers["verify"]["not_checked"]) == (0, None)

    commands = [shlex.split(line)[1:] for line in answers["run"]["advice"]["commands"][:3]]
    shutil.rmtree("results/your_corpus/model", ignore_errors=True)
    verified = [cli(*command) for command in commands][-1]
    rows = answers["run"]["tables"][0]["rows"]
    choice = max(rows[:-2], key=lambda row: row["cells"]["choosing_half"]["value"])
    assert verified["accuracy"] == pytest.approx(choice["cells"]["reporting_half"]["value"])
