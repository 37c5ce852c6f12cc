"""What the system lacks or refuses ends in one message, and our own faults keep their traceback."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import insightface_cb
from insightface_cb.errors import UserError, exit_code_of

# Leaves the process 300 MB more than it has after its imports.
CAPPED = """
import resource, sys, cv2, insightface_cb.data.crops, insightface_cb.data.sources
from insightface_cb.cli import main
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
sys.exit(main(sys.argv[1:]))
"""


def message_of(work, capsys):
    assert exit_code_of(work) == 1
    return capsys.readouterr().err


def lacking(library):
    def load():
        raise ImportError(f"{library}: cannot open shared object file: No such file or directory", path="/x/module.so")

    return load


@pytest.mark.parametrize("library", ["libGL.so.1", "libgthread-2.0.so.0", "libglib-2.0.so.0"])
def test_opencvs_libraries_get_its_remedy(library, capsys):
    assert "opencv-python-headless" in message_of(lacking(library), capsys)


@pytest.mark.parametrize("library", ["libgomp.so.1", "libgfortran.so.5", "libgcc_s.so.1", "libcudnn.so.9"])
def test_any_other_missing_library_is_named_with_what_needs_it(library, capsys):
    message = message_of(lacking(library), capsys)
    assert message.startswith(f"error: /x/module.so needs {library},")
    assert "OpenCV" not in message


@pytest.mark.skipif(sys.platform != "linux", reason="the loader's words differ")
def test_the_loaders_own_words_are_understood(capsys):
    assert "needs libgone.so.1," in message_of(lambda: ctypes.CDLL("libgone.so.1"), capsys)


def test_our_own_faults_keep_their_traceback():
    with pytest.raises(ImportError):
        exit_code_of(lambda: __import__("libgone"))


def test_a_lack_of_memory_in_opencv_is_said(capsys):
    pixel = np.zeros((1, 1, 3))
    assert "not enough memory" in message_of(lambda: cv2.resize(pixel, (1 << 24, 1 << 24)), capsys)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_photo_that_does_not_fit_in_memory_is_named():
    Path("photos/Ann").mkdir(parents=True)
    cv2.imwrite("photos/Ann/blank.png", np.zeros((12_000, 12_000), np.uint8))
    done = subprocess.run([sys.executable, "-c", CAPPED, "align", "photos", "out"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "blank.png: there is not enough memory for its 12,000×12,000 pixels" in done.stderr


@pytest.mark.parametrize("path", ["loop", "loop/inside"])
def test_a_loop_of_links_is_refused_wherever_a_path_is_given(path, crops, onnx_model, cli, capsys):
    os.symlink("other", "loop")
    os.symlink("loop", "other")
    for command in (
        ("align", crops, path),
        ("pack", crops, path),
        ("pack", path, "out"),
        ("train", crops, path),
        ("embed", crops, path, "--model", onnx_model),
        ("embed", crops, "out", "--model", path),
        ("gallery", "build", crops, path, "--model", onnx_model),
        ("audit", crops, path, "--model", onnx_model),
    ):
        with pytest.raises(SystemExit):
            cli.text(*command)
        assert capsys.readouterr().err.startswith(f"error: {path} leads into a loop of symbolic links")
    with pytest.raises(UserError, match="loop of symbolic links"):
        insightface_cb.align(crops, path)
    assert sorted(os.listdir()) == ["loop", "other"]


def test_a_loop_that_is_met_later_is_said_too(capsys):
    os.symlink("loop", "loop")
    assert "loop" in message_of(lambda: Path("loop").resolve(strict=True), capsys)


def test_the_home_of_nobody_is_a_path_that_does_not_exist():
    with pytest.raises(UserError, match="does not exist"):
        insightface_cb.stats("~no-such-user/photos")
