import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # runs are bit-identical only at one thread count

import numpy as np
import pytest
from helpers import face, write_onnx
from hypothesis import HealthCheck, settings

from insightface_cb.cli import main
from insightface_cb.formats import images

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_runtest_setup(item):
    for package in ("mxnet", "torch", "openvino"):
        if item.get_closest_marker(package) and not find_spec(package):
            pytest.skip(f"needs {package}")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def real():
    """Real faces and a real model, which are not ours to distribute. docs/architecture.md gives the layout."""
    folder = Path(os.environ.get("INSIGHTFACE_CB_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")
    if not (folder / "lfw").is_dir():
        pytest.skip("needs real faces: set INSIGHTFACE_CB_TEST_DATA")
    return folder


class Cli:
    def __init__(self, capture):
        self.capture = capture

    def text(self, *arguments):
        code = main(list(map(str, arguments)))
        out, self.err = self.capture.readouterr()
        assert code == 0, self.err
        return out

    def __call__(self, *arguments):
        return json.loads(self.text(*arguments, "--json"))

    def fails(self, *arguments):
        """The one error message."""
        code = main(list(map(str, arguments)))
        out, err = self.capture.readouterr()
        assert (code, out, f"\n{err}".count("\nerror: ")) == (1, "", 1), err
        return f"\n{err}".partition("\nerror: ")[2]


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture
def spawn():
    """Start the command in a process of its own, which ends with the test."""
    started = []

    def start(*arguments, env=None, **options):
        command = [sys.executable, "-m", "insightface_cb", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env={**os.environ, **(env or {})}, **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def crops(tmp_path_factory):
    """Twelve people, with 4 to 15 aligned images each."""
    folder = tmp_path_factory.mktemp("crops")
    for person in range(12):
        name = f"Person_{'ABCDEFGHIJKL'[person]}"
        (folder / name).mkdir()
        for shot in range(1, 5 + person):
            (folder / name / f"{name}_{shot:04d}.jpg").write_bytes(images.encode(face(person, shot)))
    return folder


@pytest.fixture
def own_crops(crops, tmp_path):
    return shutil.copytree(crops, tmp_path / "crops")


@pytest.fixture(scope="session")
def pack(crops, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packs") / "pack"
    assert main(["pack", str(crops), str(folder)]) == 0
    return folder


@pytest.fixture(scope="session")
def onnx_model(tmp_path_factory):
    return write_onnx(tmp_path_factory.mktemp("models") / "model.onnx")


@pytest.fixture(scope="session")
def trained(pack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    assert main(["train", str(pack), str(folder), "--network", "tiny", "--steps", "12", "--batch-size", "8"]) == 0
    return folder


@pytest.fixture
def rng():
    return np.random.default_rng(0)
