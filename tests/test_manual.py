"""What the README and the docs tell people to type."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, clustered_people, face, rows_of, write_bin
from planted import plant

import insightface_cb.cli
from insightface_cb import Gallery, UserError, open_source, sample
from insightface_cb.cli import COMMANDS
from insightface_cb.commands import data
from insightface_cb.commands.parser import build_parser, parse
from insightface_cb.data.catalogue import catalogue
from insightface_cb.experiments.recipe import load_recipe
from insightface_cb.formats import images
from insightface_cb.models.embeddings import read_embeddings
from insightface_cb.options import NATURAL
from insightface_cb.pipeline.recipe_files import recipe_folders

PAGES = sorted(
    [
        ROOT / "README.md",
        ROOT / "CHANGELOG.md",
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("recipes/*/README.md"),
        ROOT / "data_manifests/README.md",
    ]
)
PHOTOS = 10 * 6 + 20 * 3  # of `many_people`


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """Each typed line that reaches our command, as its arguments."""
    for line in "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for at, word in enumerate(words):
            if word.startswith(("tools/", ".ci/")) or word.endswith("run.sh"):
                assert (ROOT / word).is_file(), line
            start = {"insightface-cb": [], "im2rec_balanced.py": ["pack"], "run.sh": ["run", Path(word).parent.name]}
            if Path(word).name in start:
                yield start[Path(word).name] + words[at + 1 :]


def every(parser):
    for action in parser._subparsers._group_actions if parser._subparsers else ():
        for child in action.choices.values():
            yield child
            yield from every(child)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_parse_and_links_lead_somewhere(page):
    for arguments in commands(page):
        assert parse(COMMANDS, arguments).command
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_gallery_page_runs_as_written(own_crops, cli):
    shutil.copytree(ROOT / "tests/release/v2/tuned", "model")  # trained long enough to name somebody
    for name in ("photos", "probes"):
        shutil.copytree(own_crops, name)
    shutil.copytree(own_crops / "Person_A", "newcomers/Ada")
    Path("decisions.csv").write_text("action,identity,path,to\nmerge,Person_B,,Person_C\n")
    results = {" ".join(arguments[:2]): cli(*arguments) for arguments in commands(ROOT / "docs/gallery.md")}
    assert [results[f"gallery {step}"]["identities"] for step in ("build", "add", "remove")] == [12, 13, 12]
    named = [answer for answer in results["gallery identify"] if answer["identity"]]
    assert len(results["gallery identify"]) == 114
    assert named
    assert all(answer["path"].startswith(answer["identity"]) for answer in named)
    people = {folder.name for folder in own_crops.iterdir()}
    assert {row["identity"] for row in rows_of("gallery-faiss/identities.csv")} == people - {"Person_B"}


@pytest.fixture(scope="module")
def many_people(tmp_path_factory):
    """Nobody whom `trained` has seen."""
    folder = tmp_path_factory.mktemp("people")
    for person in range(30):
        (folder / f"person {person}").mkdir()
        for shot in range(6 if person < 10 else 3):
            (folder / f"person {person}/{shot}.jpg").write_bytes(images.encode(face(50 + person, shot)))
    return folder


@pytest.fixture
def examples(many_people, trained, capsys):
    """Runs a page's Python examples, beside `photos`, `model` and `bench`. Returns their variables."""
    shutil.copytree(many_people, "photos")
    shutil.copytree(trained, "model")
    write_bin(Path("bench/lfw.bin"))

    def run(page):
        scopes = []
        for example in blocks(ROOT / f"docs/{page}.md", "python"):
            scopes.append({})
            exec(example, scopes[-1])
            scopes[-1]["printed"] = capsys.readouterr().out
        return [SimpleNamespace(**scope) for scope in scopes]

    return run


def depths(rows):
    """Of (identity, path) rows or of a CSV: how many images each identity has, in rising order."""
    if isinstance(rows, str):
        rows = [(row["identity"], row["path"]) for row in rows_of(rows)]
    assert all(path.startswith((f"{name}/", "train.rec")) or f"/{name}/" in path for name, path in rows)
    return sorted(Counter(name for name, _ in set(rows)).values())


def test_every_page_with_python_has_its_results_checked():
    pages = {page.stem for page in ROOT.glob("docs/*.md") if blocks(page, "python")}
    checked = set(re.findall(r'examples\("([\w-]+)"\)', Path(__file__).read_text()))
    assert pages - checked == {"adding-a-recipe"}  # which has a test of its own below


def test_the_examples_of_alignment(examples):
    (example,) = examples("alignment")
    assert len(list(Path("crops").glob("*/*.jpg"))) == PHOTOS
    assert not hasattr(example, "face")  # its photo is black


def test_the_examples_of_audit(examples):
    shutil.copy("photos/person 0/0.jpg", "photos/person 0/copy.jpg")
    (example,) = examples("audit")
    result = example.result
    assert (result.images + result.failed, result.kept) == (PHOTOS + 1, len(rows_of("audit/kept.csv")))
    kept = {Path(row["path"]).parts[-2:] for row in rows_of("audit/kept.csv")}
    assert not {("person 0", "0.jpg"), ("person 0", "copy.jpg")} <= kept


def test_the_examples_of_balancing(examples):
    packing, sampling = examples("balancing")
    assert depths("largest/manifest.csv") == [3] * 30  # more images than 10 × 6
    assert (packing.packed.stats.identities, packing.packed.stats.images) == (30, 90)
    assert depths(list(sampling.balanced.rows())) == [5] * 4
    capped = depths(list(sampling.capped.rows()))
    assert (sum(capped), max(capped) <= 3) == (30, True)


def test_the_examples_of_commands(examples, cli, monkeypatch):
    plant(monkeypatch, None)  # so that the dry run times no network
    tour, _own_model = examples("commands")
    accuracy, *plan = tour.printed.splitlines()
    assert depths(list(tour.subset.rows())) == [5] * 4
    assert depths("balanced/manifest.csv") == [6] * 8
    assert tour.trained.steps == 48 / 16
    assert np.array_equal(tour.vectors, np.load("vectors/features.npy"))
    assert len(tour.vectors) == PHOTOS
    assert float(accuracy) == cli("verify", "bench/lfw.bin", "--model", "trained")["accuracy"]
    assert sum(line.startswith("to do") for line in plan) >= 7  # Table 4's depths
    assert list(read_embeddings("mine").manifest.rows()) == [("Ada", "ada/1.jpg"), ("Bo", "bo/1.jpg")]


def test_the_examples_of_gallery(examples, cli):
    cli("gallery", "build", "photos", "gallery", "--model", "model")
    shutil.copy("photos/person 0/0.jpg", "photo.jpg")
    Path("grace.jpg").write_bytes(images.encode(face(77)))
    arrays, serving = examples("gallery")
    assert "Grace" in Gallery.open("gallery").names
    assert arrays.answers == ["person 0"] * 5
    assert set(Gallery.load("people").names) == {f"person {number}" for number in range(60)} - {"person 3"}
    (answer,) = cli("gallery", "identify", "gallery", "photo.jpg", "--model", "model")
    assert (serving.face.identity, serving.face.distance) == (answer["identity"], pytest.approx(answer["distance"]))


def test_the_examples_of_gallery_methods(examples):
    (example,) = examples("gallery-methods")
    for gallery in (example.ours, example.theirs):
        assert gallery.identify(example.features[::10])[0] == list(example.names[::10])
    assert len(example.dropped) == 0  # no label is wrong
    assert np.linalg.norm(example.one[:, None] - example.vectors, axis=2).min(axis=1).max() <= 0.7  # Algorithm 1 covers


def test_the_examples_of_models(examples):
    (example,) = examples("models")
    assert len(np.load("vectors/features.npy")) == PHOTOS
    (expected,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": np.zeros((2, 3, 112, 112), np.float32)})
    assert example.vectors == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_the_examples_of_scoring(examples):
    for photo in Path("photos").glob("*/*.jpg"):  # other shots than the model's
        photo.write_bytes(images.encode(face(int(photo.parent.name.split()[1]), 50 + int(photo.stem))))
    (example,) = examples("scoring")
    assert example.result.trained_on == 0
    test, train = ({row["identity"] for row in rows_of(f"held-out/{name}.csv")} for name in ("test", "train"))
    assert (len(test), len(train - test)) == (20, 10)
    assert example.result.pairs == len(rows_of("held-out/pairs.csv"))
    assert Path("roc.png").read_bytes().startswith(b"\x89PNG")


def test_the_examples_of_training(examples):
    (example,) = examples("training")
    assert (example.trained.settings.network, example.trained.steps) == ("tiny", round(PHOTOS / 16))
    assert example.trained.loss == pytest.approx(float(rows_of("small/loss.csv")[-1]["loss"]), rel=1e-4)


def test_the_examples_of_recipes(examples, monkeypatch):
    """With planted scores, and a corpus that has the paper's 60 images and more of enough people."""
    for person in range(240):
        Path(f"photos/{person}").mkdir()
        Path(f"photos/{person}/0.jpg").write_bytes(images.encode(face(200 + person, 0)))
        for shot in range(1, 61):
            Path(f"photos/{person}/{shot}.jpg").hardlink_to(f"photos/{person}/0.jpg")
    plant(monkeypatch, lambda task: {test.name: np.full(20, 90.0) for test in task.tests})
    (example,) = examples("recipes")
    assert example.hours == pytest.approx(sum(step.images_seen or 0 for step in example.plan.steps) / 32 * 36 / 3600)
    assert example.done.tables[0]["rows"][0]["cells"]["lfw"]["value"] == 90
    assert example.verdicts
    assert example.done.results["title"] in Path("results/report.html").read_text()


def test_the_examples_for_maintainers(examples, monkeypatch, cli):
    (example,) = examples("adding-an-option")
    monkeypatch.setattr(insightface_cb.cli, "COMMANDS", [example._largest])
    Path("photos/person 0/0.jpg").unlink()
    assert cli("largest", "photos", "--top", 2) == example.largest("photos", top=2) == ["person 1", "person 2"]

    (diff,) = blocks(ROOT / "docs/adding-an-option.md", "diff")
    scope = vars(data) | {"open_source": open_source, "sample": sample, "NATURAL": NATURAL}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[0] != "-"), scope)
    monkeypatch.setattr(insightface_cb.cli, "COMMANDS", [replace(data._stats, operation=scope["stats"])])
    assert cli("stats", "photos", "--min-images", 5)["identities"] == 9
    with pytest.raises(UserError, match="`min_images=-1` is not a whole number from 0"):
        scope["stats"]("photos", min_images=-1)


def test_the_readmes_example_runs():
    features, names = clustered_people(np.random.default_rng(0))
    for name, array in {"features": features, "names": names, "probes": features[:3]}.items():
        np.save(name, array)
    scope = {}
    exec(blocks(ROOT / "README.md", "python")[0], scope)
    assert scope["answers"] == names[:3]


def test_the_architecture_page_lists_the_tree_in_the_enforced_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("## Ideas")[0]
    listed = [name for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)]
    assert set(listed) == {path.stem for path in (ROOT / "insightface_cb").iterdir() if path.name[0] != "_"} - {"py"}
    enforced = re.findall(r"\w+", (ROOT / "pyproject.toml").read_text().partition("layers = [")[2].partition("]")[0])
    assert listed[2:] == enforced[::-1][2:]


def test_only_the_command_line_spells_our_flags():
    """Elsewhere `errors.option` does, so that a Python caller reads an argument's name."""
    flags = {
        flag for parser in every(build_parser(COMMANDS)) for flag in parser._option_string_actions if len(flag) > 2
    }
    spelled = []
    for path in (ROOT / "insightface_cb").rglob("*.py"):
        tree = ast.parse(path.read_text())
        nodes = list(ast.walk(tree))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings]
        sentences = [text for text in texts if isinstance(text, str) and " " in text]
        if "commands" not in path.parts[-2:]:
            spelled += [(path.name, text) for text in sentences if flags & set(re.findall(r"--[\w-]+", text))]
    assert not spelled


def test_the_example_recipe_runs(crops, cli):
    Path("losses").mkdir()
    Path("losses/recipe.py").write_text(blocks(ROOT / "docs/adding-a-recipe.md", "python")[0])
    write_bin(Path("bench/lfw.bin"))
    sizes = ("--network=tiny", "--images=36", "--min-images=0", "--epochs=1", "--batch-size=12")
    assert cli("run", "losses", "--corpus", crops, "--benchmarks", "bench", *sizes)["claims"][0]["low"] is not None


def test_the_readme_lists_every_recipe_and_check_knows_every_set(cli):
    loaded = {name: load_recipe(name)[1] for name in recipe_folders()}
    assert cli("list") == [{"recipe": name, "title": one.title, "needs": one.needs} for name, one in loaded.items()]
    assert all(name in (ROOT / "README.md").read_text() for name in recipe_folders())
    assert all("terms: " in cli.text("check", name) for name in catalogue())


def test_help_has_an_example_that_parses():
    for parser in every(build_parser(COMMANDS)):
        example = parser.epilog.splitlines()[1].strip()
        assert example.startswith(parser.prog)
        assert parse(COMMANDS, shlex.split(example)[1:]).command
    assert "examples:" in build_parser(COMMANDS).format_help()


def test_im2rec_balanced_is_pack(crops):
    script = [sys.executable, ROOT / "tools/im2rec_balanced.py", crops, "out", "--breadth=3", "--depth=4"]
    assert "3 identities, 12 images" in subprocess.check_output(script, text=True)


def test_the_manual_names_every_flag():
    manual = "".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    options = [one for command in COMMANDS for one in command.options + command.bundled if not one.positional]
    assert {flag for one in options for flag in one.flags} - set(re.findall(r"--[\w-]+", manual)) == set()


def test_the_papers_table_names_code_that_exists():
    found = re.findall(r"`([\w/]+\.py)`: ((?:`\w+`(?:, )?)+)", (ROOT / "docs/papers.md").read_text())
    assert len(found) > 30
    for file, names in found:
        code = (ROOT / ("tests" if "/test_" in file else "insightface_cb") / file).read_text()
        for name in re.findall(r"\w+", names):
            assert re.search(rf"(def|class) {name}\b", code), (file, name)
