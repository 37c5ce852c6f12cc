"""What imports what, and how little a short command loads. `lint-imports` checks the layers."""

import subprocess
import sys

import pytest

SLOW = {"cv2", "faiss", "joblib", "matplotlib", "mxnet", "onnx", "onnxruntime", "pandas", "scipy", "sklearn", "torch"}
ARRAYS = {"numpy", "pyarrow"}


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
        ("pack a b --seed x", 2),
    ],
)
def test_help_and_a_refusal_load_no_library(typed, code):
    ended, loaded = loaded_by(*typed.split())
    assert (ended, loaded & (SLOW | ARRAYS)) == (code, set())


def test_the_library_imports_quickly_and_has_every_name():
    script = (
        "import sys, insightface_cb as cb; assert 'numpy' not in sys.modules;"
        "[getattr(cb, name) for name in cb.__all__]; assert not {'mxnet', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
