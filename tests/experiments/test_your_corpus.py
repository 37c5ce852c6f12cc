import re
import shlex
import shutil
import zlib
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, face, rows_of, write_embeddings
from hypothesis import given
from hypothesis import strategies as st
from planted import plant

from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.experiments.corpus.candidates import candidates
from insightface_cb.experiments.training.work import Work
from insightface_cb.formats import images
from insightface_cb.report import results_folder
from insightface_cb.training import history
from insightface_cb.training.saved_model import save_untrained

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


@pytest.fixture(autouse=True)
def undrawn(monkeypatch):
    """Drawing takes most of a planted run's time. tests/experiments/test_recipes.py draws this recipe's figure."""
    monkeypatch.setattr(results_folder, "draw", lambda *_: b"")


@pytest.fixture(scope="module")
def data(corpus):
    """With one store for many tests, which hash the corpus and check its pairs once."""
    return "--corpus", corpus, "--store", corpus.parent / "store"


def accuracies(choosing, reporting, untrained=50, given=60):
    """Scores that are 70 with some noise, and higher by these amounts in the rows that are named."""

    def scores(task):
        name = task.label.partition(", seed")[0]
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(10)
        (model,) = task.models
        level = 70 if model.training else untrained if model.untrained else given
        items = level + noise - noise.mean()
        return {"choosing_half": items + choosing.get(name, 0), "reporting_half": items + reporting.get(name, 0)}

    return scores


def longer(name):
    return f"{name} (3× the steps)"


def names(results):
    return [row["labels"][0] for row in results["tables"][0]["rows"]]


def marked(results):
    (label,) = {
        one["label"] for panel in results["figures"][0]["panels"] for one in panel["series"] if one["style"] == "chosen"
    }
    return label


def trained_model(handed, label):
    return next(task.models[0] for task in handed if task.label == label)


@pytest.mark.parametrize("winner", ["Random", "Balanced, depth 4", "Capped at 2", "Diverse, depth 4", "Even sampler"])
def test_the_printed_command_packs_what_the_choice_trained_on(winner, corpus, vectors, cli, monkeypatch):
    gains = {winner: 5, longer(winner): 6}
    plant(monkeypatch, accuracies(gains, gains))
    works = []
    monkeypatch.setattr(Work, "notes", lambda work: works.append(work) or [])
    Path("out.txt").write_text("person_ch\n")
    inputs = ("--corpus", corpus, "--embeddings", vectors, "--exclude", "out.txt")
    results = cli(*RUN, *inputs, "--depths", "2,4", "--extra-rows", "even-sampler", "--first-seed", 4)
    again = [] if winner == "Even sampler" else [longer(winner), longer("Whole corpus")]
    assert names(results) == [*ROWS, *again, "untrained tiny"]
    assert [training.steps for training in works[0].trainings()] == [15] * len(ROWS) + [45] * len(again)
    choice = longer(winner) if again else winner
    assert marked(results) == choice

    pack, train = (shlex.split(line) for line in results["advice"]["commands"][:2])
    cli(*pack[1:])
    (task,) = works[0].tasks[choice]
    assert Path(results["advice"]["model"]).absolute() == task.models[0].place / "model.onnx"
    trained_on = rows_of(works[0].packs[task.models[0].key].ensure(task.store) / "manifest.csv")
    assert rows_of("results/your_corpus/pack/manifest.csv") == trained_on
    for words in (f"--steps {task.models[0].training.steps}", "--augment full", "--seed 4"):
        assert words in " ".join(train)
    assert ("--sampler identity" in " ".join(train)) == (winner == "Even sampler")

    first, second = ({row["identity"] for row in rows_of(path)} for path in Path().glob("*/*/held-out/*/test.csv"))
    assert len(first) == len(second) == 20
    assert not first & second
    assert not {*first, *second, "Person Ch"} & {row["identity"] for row in trained_on}


@pytest.mark.parametrize(
    ("lead", "longer_lead", "verdicts", "choice"),
    [
        (-5, 5, ["contradicted"], "Whole corpus"),
        (0.2, 5, ["not resolved"], "Whole corpus"),
        (5, -5, ["supported", "contradicted"], longer("Whole corpus")),
        (5, 0.2, ["supported", "not resolved"], longer("Whole corpus")),
        (5, 5, ["supported", "supported"], longer("Random")),
    ],
)
def test_photos_are_discarded_only_after_two_clear_wins(lead, longer_lead, verdicts, choice, data, cli, monkeypatch):
    choosing = {"Random": 9, longer("Random"): 12, longer("Whole corpus"): 1}
    reporting = {"Random": lead, longer("Random"): longer_lead, "Capped at 2": 20}  # not the best on the choosing half
    handed = plant(monkeypatch, accuracies(choosing, reporting))
    results = cli(*RUN, *data, "--seeds", 3)
    assert [claim["verdict"] for claim in results["claims"] if claim["primary"]] == verdicts
    assert marked(results) == choice
    assert not {"Even sampler", "Diverse, depth 4"} & set(names(results))
    assert any("3×" in task.label for task in handed) == (len(verdicts) == 2)
    opening = (
        "Train on a subset, Random" if "Random" in choice else "Train on the whole corpus. If you must cut, take Random"
    )
    assert results["summary"][0].startswith(opening)
    assert trained_model(handed, f"{choice}, seed 0").key in results["summary"][1]
    whole = results["tables"][0]["rows"][names(results).index("Whole corpus")]["cells"]["images"]["value"]
    assert (f"gave the whole corpus {45 * 8 / whole:.1f} epochs" in str(results["advice"])) == ("Random" in choice)


def test_the_figure_has_the_intervals_of_the_table(data, cli, monkeypatch):
    plant(monkeypatch, accuracies({}, {}))
    results = cli(*RUN, *data)
    cells = [row["cells"]["reporting_half"] for row in results["tables"][0]["rows"]]
    drawn = results["figures"][0]["panels"][1]["series"]
    assert [one["interval"] for one in drawn] == [[cell["low"], cell["high"]] for cell in cells]
    assert {claim["verdict"] for claim in results["claims"]} == {"not resolved"}
    seen = float(re.search(r"difference of about ([\d.]+) points", " ".join(results["advice"]["lines"]))[1])
    assert seen == pytest.approx(2.262 * np.sqrt(2 / 10), rel=0.3)  # Student's t on ten items of two unit noises


def test_rows_that_have_not_learned_are_no_ground_for_choosing(data, cli, monkeypatch):
    gains = {"Random": 5, longer("Random"): 5}
    plant(monkeypatch, accuracies(gains, gains, untrained=80))
    results = cli(*RUN, *data)
    assert {claim["verdict"] for claim in results["claims"]} == {"no verdict (not above the untrained baseline)"}
    assert results["summary"][0].startswith("Train on the whole corpus")
    assert "no ground for choosing" in results["summary"][1]


def test_a_given_model_that_beats_every_row_comes_first(data, onnx_model, cli, monkeypatch):
    plant(monkeypatch, accuracies({}, {}, given=97))
    results = cli(*RUN, *data, "--model", onnx_model)
    assert re.match(r"The given model, \S+, beats every row: it scores 97.00%, .*--init", results["summary"][0])
    assert not any(name.startswith("Diverse") for name in names(results))
    plant(monkeypatch, accuracies({}, {"Random": 30}, given=97))
    assert cli(*RUN, *data, "--model", onnx_model)["summary"][0].startswith("Train on")


@pytest.fixture
def stranger(tmp_path):
    """A model that has seen nobody."""
    (tmp_path / "start").mkdir()
    save_untrained("tiny", tmp_path / "start")
    return tmp_path / "start"


@pytest.mark.parametrize(
    ("given", "said"), [(60, "It beats the model that"), (69.9, "not clearly above the model"), (80, "Keep the given")]
)
def test_the_model_to_fine_tune_is_the_row_to_beat(given, said, data, stranger, cli, monkeypatch):
    handed = plant(monkeypatch, accuracies({}, {}, given=given))
    results = cli("run", "your_corpus", *data, "--images", 96, "--init", stranger)
    assert names(results)[-2:] == ["Whole corpus", "given: start"]
    assert said in " ".join(results["summary"])
    assert results["summary"][0].startswith("The given model, start, beats every row") == (given == 80)
    assert marked(results) == ("given: start" if given == 80 else "Whole corpus")
    assert (Path(results["advice"]["model"]).absolute() == stranger) == (given == 80)
    training = trained_model(handed, "Whole corpus").training
    assert (training.steps, training.batch_size, training.augment, training.frozen_statistics) == (
        3,
        64,
        "quality",
        True,
    )
    assert f"--init {stranger}" in results["advice"]["commands"][1]


def test_a_model_that_has_seen_the_held_out_people_is_not_fine_tuned(corpus, data, stranger, cli, monkeypatch):
    handed = plant(monkeypatch, accuracies({}, {}))
    tune = ("run", "your_corpus", *data, "--images", 60, "--init", stranger)
    history.UNTRAINED.followed_by(open_source(corpus)).save(stranger)
    assert "images of the held-out people" in cli.fails(*tune)
    assert not handed
    (stranger / history.FILE).unlink()
    cli(*tune, "--dry-run")
    assert "Not checked: whether the given model was trained on the held-out people" in " ".join(cli(*tune)["summary"])


@given(st.lists(st.integers(1, 12), min_size=2, max_size=12), st.integers(1, 80))
def test_a_budget_gives_a_balanced_row_or_names_those_that_do(counts, images):
    corpus = SimpleNamespace(name="photos", counts=np.array(counts), excluded=())

    def has_a_balanced_row(budget):
        return any(row.name.startswith("Balanced") for row in candidates(corpus, budget, (), []))

    try:
        assert has_a_balanced_row(images)
    except UserError as error:
        if named := re.search(r"from (\d+) to (\d+)", str(error)):
            assert all(map(has_a_balanced_row, range(int(named[1]), int(named[2]) + 1)))
        else:
            assert sorted(counts)[-2] < 2 or sum(counts) <= 4


def test_what_cannot_be_compared_is_refused(corpus, crops, cli, monkeypatch):
    plant(monkeypatch, None)
    assert "Give --images" in cli.fails("run", "your_corpus", "--corpus", corpus)
    assert "Give --images from 4 to" in cli.fails(*RUN, "--corpus", corpus, "--images", 400)
    assert "at depth 12 need 5 identities, and 0" in cli.fails(*RUN, "--corpus", corpus, "--depths", 12)
    assert "Give --people from 40 to 78" in cli.fails(*RUN, "--corpus", corpus, "--people", 79)
    assert "has 12 identities with at least two images" in cli.fails(*RUN, "--corpus", crops)
    assert "does not take --sampler" in cli.fails(*RUN, "--corpus", corpus, "--sampler", "identity")
    assert "Leave out --network" in cli.fails(*RUN, "--corpus", corpus, "--init", "model")
    assert "needs one set of embeddings" in cli.fails(*RUN, "--corpus", corpus, "--extra-rows", "diverse")
    assert "does not take --init" in cli.fails("run", "table4_breadth", "--init", "model")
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
def test_the_guide_runs_as_written(corpus, stranger, cli):
    shutil.copytree(corpus, "photos")
    shutil.copy(stranger / "model.onnx", "start.onnx")
    script = "".join(re.findall(r"```bash\n(.*?)```", (ROOT / "docs/your-corpus.md").read_text(), re.DOTALL))
    smaller = {"run": ("--images", 40, "--epochs", 0.4, "--batch-size", 8, "--seeds", 1, "--depths", 4)}
    smaller |= {"train": ("--epochs", 0.05, "--batch-size", 8), "split": ("--people", 20)}
    answers = defaultdict(list)
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["insightface-cb"]:
            answers[words[1]].append(cli(*words[1:], *smaller.get(words[1], ())))
    assert {"split", "audit", "run", "train"} <= answers.keys()
    assert [(one["trained_on"], one["not_checked"]) for one in answers["verify"]] == [(0, None)] * 2

    (results,) = answers["run"]
    commands = [shlex.split(line)[1:] for line in results["advice"]["commands"][:3]]
    repeated = [cli(*command) for command in commands][-1]
    chosen = cli("verify", "results/your_corpus/held_out", "--model", results["advice"]["model"])
    scores = {row["labels"][0]: row["cells"]["reporting_half"]["value"] for row in results["tables"][0]["rows"]}
    assert repeated["accuracy"] == pytest.approx(scores["Whole corpus"])
    assert chosen["accuracy"] == pytest.approx(scores[marked(results)])
