"""What imports what, and how little a short command loads. `lint-imports` checks the layers."""

import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

SLOW = {"cv2", "faiss", "joblib", "matplotlib", "mxnet", "onnx", "onnxruntime", "pandas", "scipy", "sklearn", "torch"}
ARRAYS = {"numpy", "pyarrow"}


def test_no_import_runs_in_a_circle():
    """Imports inside functions, and those for annotations, count too."""
    graph = grimp.build_graph("insightface_cb", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "insightface_cb.data.sources" in imports["insightface_cb.commands.data"]  # which is inside a function
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def loaded_by(*arguments):
    script = "import sys; from insightface_cb.cli import main\ntry: sys.exit(main())\nfinally: print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    return done.returncode, set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("typed", "code"),
    [
        ("--help", 0),
        ("train --help", 0),
        ("list", 0),
        ("pack absent out", 1),
        ("run absent", 1),
        ("train absent out", 1),
        ("pack a b --seed x", 2),
    ],
)
def test_help_and_a_refusal_load_no_library(typed, code):
    ended, loaded = loaded_by(*typed.split())
    assert (ended, loaded & (SLOW | ARRAYS)) == (code, set())


def test_stats_loads_only_arrays():
    Path("list.csv").write_text("identity,path\nAda,a.jpg\nAda,b.jpg\nBo,c.jpg\n")
    ended, loaded = loaded_by("stats", "list.csv")
    assert (ended, loaded & (SLOW | ARRAYS)) == (0, ARRAYS)


@pytest.mark.mxnet
def test_a_training_loads_nothing_that_only_other_commands_need(pack):
    ended, loaded = loaded_by("train", str(pack), "out", "--network=tiny", "--steps=1", "--batch-size=8")
    assert (ended, "mxnet" in loaded) == (0, True)
    assert not loaded & {"faiss", "matplotlib", "pandas", "scipy.stats", "sklearn", "torch"}


def test_the_library_imports_quickly_and_has_every_name():
    script = (
        "import sys, insightface_cb as cb; assert 'numpy' not in sys.modules;"
        "[getattr(cb, name) for name in cb.__all__]; assert not {'mxnet', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
