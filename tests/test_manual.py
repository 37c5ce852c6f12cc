"""What the README and the docs tell people to type."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, clustered_people, face, write_bin

from insightface_cb.cli import COMMANDS
from insightface_cb.commands.parser import build_parser, parse
from insightface_cb.data.catalogue import catalogue
from insightface_cb.experiments.recipe import load_recipe
from insightface_cb.formats import images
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


def test_the_gallery_page_runs_as_written(own_crops, trained, cli):
    shutil.copytree(trained, "model")
    for name in ("photos", "probes"):
        shutil.copytree(own_crops, name)
    shutil.copytree(own_crops / "Person_A", "newcomers/Ada")
    features, names = clustered_people(np.random.default_rng(0), people=60, each=10)
    keep = np.arange(600) % 10 < np.where(np.arange(600) < 100, 10, 9)
    Path("vectors").mkdir()
    np.save("vectors/features.npy", features[keep])
    Path("vectors/manifest.csv").write_text(
        "".join(f"{name},{row}.jpg\n" for row, name in enumerate(np.array(names)[keep]))
    )
    for arguments in commands(ROOT / "docs/gallery.md"):
        assert cli.text(*arguments)


@pytest.fixture(scope="module")
def many_people(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    for person in range(30):
        (folder / f"person {person}").mkdir()
        for shot in range(6 if person < 10 else 3):
            (folder / f"person {person}/{shot}.jpg").write_bytes(images.encode(face(person, shot)))
    return folder


@pytest.mark.parametrize(
    "page",
    ["alignment", "audit", "balancing", "commands", "gallery", "gallery-methods", "models", "scoring", "training"],
)
def test_the_python_examples_run(many_people, trained, cli, page):
    shutil.copytree(many_people, "photos")
    shutil.copytree(trained, "model")
    write_bin(Path("bench/lfw.bin"))
    if page == "gallery":
        cli("gallery", "build", "photos", "gallery", "--model", "model")
        shutil.copy("photos/person 0/0.jpg", "photo.jpg")
    examples = blocks(ROOT / f"docs/{page}.md", "python")
    assert examples
    for example in examples:
        exec(example, {})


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
