import ast
import os
import subprocess
import sys

import pytest
from fake_gpus import B200, GTX_1080_TI, H100, V100, show_gpus
from helpers import ROOT

from tools import builds, environment

LINUX, MAC, ARM = ("Linux", "x86_64"), ("Darwin", "arm64"), ("Linux", "aarch64")


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The folder and the lock file that a command gets on a pretended machine, and the reason that it is given."""

    def choose(command="", gpus=(), driver="580.65", has=None, system=LINUX, pythons=("mxnet", "torch"), build=""):
        show_gpus(monkeypatch, tmp_path, gpus, driver)
        monkeypatch.setenv("INSIGHTFACE_CB_BUILD", build)
        monkeypatch.delenv("INSIGHTFACE_CB_ENGINE", raising=False)
        monkeypatch.setattr(builds.platform, "system", lambda: system[0])
        monkeypatch.setattr(builds.platform, "machine", lambda: system[1])
        monkeypatch.setattr(builds, "find_python", lambda build: "python" if build.engine in pythons else None)
        for folder, name in (has or {}).items():
            (tmp_path / folder).mkdir()
            (tmp_path / folder / "insightface_cb.stamp").write_text(f"{name} headless 0")
        place, found, reason = environment.choose(command.split(), environment.Environment(tmp_path / ".venv"))
        return place.folder.name, found.name, reason

    return choose


@pytest.mark.parametrize(
    ("machine", "folder", "lock"),
    [
        ({}, ".venv", "cpu"),
        ({"command": "--precision fp32"}, ".venv", "cpu"),
        ({"gpus": [V100], "has": {".venv": "cpu"}}, ".venv", "gpu"),
        ({"gpus": [H100], "build": "cpu"}, ".venv", "cpu"),
        ({"gpus": [H100], "command": "--engine mxnet"}, ".venv-mxnet", "cpu"),
        ({"command": "--engine torch"}, ".venv-torch", "torch"),
        ({"command": "--precision=BF16", "has": {".venv": "cpu"}}, ".venv-torch", "torch"),
        ({"has": {".venv": "cpu", ".venv-torch": "torch"}}, ".venv", "cpu"),
        ({"gpus": [V100], "command": "--precision fp16"}, ".venv-torch", "torch-cuda12"),
        ({"gpus": [H100], "driver": "535.54"}, ".venv", "torch-cuda12"),
        ({"gpus": [H100], "has": {".venv": "torch-cuda12"}}, ".venv", "torch-cuda12"),
        ({"gpus": [H100], "has": {".venv": "gpu"}}, ".venv-torch", "torch-cuda13"),
        ({"gpus": [H100, B200], "has": {".venv": "torch-cuda13"}}, ".venv", "torch-cuda12"),
        ({"gpus": [B200], "system": ARM}, ".venv", "torch-cuda13"),  # the only one for ARM
        ({"command": "embed a b --model m --precision bf16"}, ".venv", "cpu"),
        ({"command": "run a --model m --precision bf16"}, ".venv-torch", "torch"),
        ({"pythons": ()}, ".venv", "cpu"),  # uv may fetch one
        # A cluster's login node.
        ({"build": "gpu"}, ".venv", "gpu"),
        ({"has": {".venv": "gpu"}}, ".venv", "gpu"),
        ({"has": {".venv": "torch-cuda13"}}, ".venv", "torch-cuda13"),
        ({"build": "gpu", "command": "--engine torch"}, ".venv-torch", "torch-cuda12"),
        ({"has": {".venv-torch": "torch-cuda12"}, "command": "--engine torch"}, ".venv-torch", "torch-cuda12"),
    ],
)
def test_the_set_up_picks_its_folder_and_lock_file(chosen, machine, folder, lock):
    assert chosen(**machine)[:2] == (folder, lock)


@pytest.mark.parametrize(
    ("machine", "lock", "reason"),
    [
        ({"gpus": [H100]}, "torch-cuda13", "cannot drive the NVIDIA H100"),
        ({"pythons": ("torch",)}, "torch", "needs Python 3.10 to 3.12"),
        ({"system": MAC}, "torch", "only under Linux on x86-64"),
        ({"system": ARM, "gpus": [H100]}, "torch-cuda13", "only under Linux on x86-64"),
    ],
)
def test_where_mxnet_cannot_run_the_set_up_takes_pytorch_and_says_why(chosen, machine, lock, reason):
    folder, found, said = chosen(**machine)
    assert (folder, found) == (".venv", lock)
    assert reason in said


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpus": [GTX_1080_TI], "command": "--engine torch"}, "GTX 1080 Ti under driver 580"),
        ({"gpus": [V100], "driver": "470.57", "command": "--engine torch"}, "need NVIDIA's driver 525"),
        ({"system": MAC, "command": "--engine mxnet"}, "Use --engine torch"),
        ({"system": ("Darwin", "x86_64")}, "not Darwin on x86_64. Use a Linux container"),
        ({"build": "cuda"}, "Set it to cpu or gpu"),
    ],
)
def test_what_could_not_run_is_not_downloaded(chosen, machine, message):
    with pytest.raises(SystemExit, match=message):
        chosen(**machine)


@pytest.mark.parametrize(
    ("lock", "expected"),
    [
        ("cpu", {"mxnet", "onnxruntime"}),
        ("gpu", {"mxnet-cu112", "onnxruntime-gpu"}),
        ("torch", {"torch", "onnxruntime"}),
        ("torch-cuda12", {"torch", "onnxruntime-gpu"}),
        ("torch-cuda13", {"torch", "onnxruntime-gpu"}),
    ],
)
def test_each_lock_has_one_engine_one_onnxruntime_and_one_opencv(lock, expected):
    pins = environment.requirements(builds.BUILDS[lock], has_display_libraries=False)
    names = {line.partition("==")[0] for line in pins.splitlines()}
    rivals = {name for name in names if name.startswith(("mxnet", "torch", "onnxruntime", "opencv"))}
    assert rivals == {*expected, "opencv-python-headless"}
    assert "/" not in pins  # no address or path


@pytest.mark.parametrize(
    "start",
    [
        "runpy.run_path('tools/environment.py', run_name='__main__')",
        "runpy.run_path('setup.py')",
        "os.name = 'nt'; import insightface_cb",
    ],
)
def test_windows_gets_one_message(start):
    windows = "import os, platform, runpy, sys; sys.modules['fcntl'] = None; platform.system = lambda: 'Windows'"
    ended = subprocess.run([sys.executable, "-c", f"{windows}; {start}"], cwd=ROOT, capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert line.startswith("error: ") and "Use WSL" in line


def test_a_gpu_on_arm_needs_python_3_11(monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -c "import ensurepip, sys; sys.version_info = (3, 10); $2"\n')
    python.chmod(0o755)
    monkeypatch.setattr(builds.shutil, "which", lambda name: str(python) if name == "python3" else None)
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    monkeypatch.setattr(builds.platform, "machine", lambda: "aarch64")
    assert builds.find_python(builds.TORCH_CPU)
    with pytest.raises(SystemExit, match=r"needs Python 3\.11 to 3\.14 here"):
        environment.Environment(tmp_path / ".venv").update(builds.TORCH_CUDA_13, "")
    assert not (tmp_path / ".venv").exists()


def test_the_set_up_needs_no_recent_python_and_no_library():
    listing = (
        "import sys, tools.environment; print(*(getattr(m, '__file__', '') for m in sys.modules.values()), sep='\\n')"
    )
    loaded = subprocess.check_output([sys.executable, "-S", "-E", "-c", listing], cwd=ROOT, text=True).splitlines()
    ours = [file for file in loaded if file.startswith((str(ROOT / "tools"), str(ROOT / "insightface_cb")))]
    assert str(ROOT / "insightface_cb/system/hardware.py") in ours
    for file in ours:
        text = (ROOT / file).read_text()
        ast.parse(text, feature_version=(3, 7))
        assert "def " not in text or "from __future__ import annotations" in text, file


def test_the_set_up_leaves_someone_elses_environment_alone(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "mine").touch()
    variables = {name: value for name, value in os.environ.items() if not name.startswith("INSIGHTFACE_CB_")}
    command = [sys.executable, ROOT / "tools/environment.py"]
    ended = subprocess.run(command, env={**variables, "INSIGHTFACE_CB_VENV": "env"}, capture_output=True, text=True)
    assert "was not made by this script" in ended.stderr
    assert (tmp_path / "env" / "mine").exists()
