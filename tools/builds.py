"""Which engine, lock file and Python suit this machine. It runs under Python 3.7, with nothing installed."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NoReturn

ROOT = Path(__file__).resolve().parent.parent
# An empty stand-in for the package's __init__.py, which needs Python 3.10.
_package = ModuleType("insightface_cb")
_package.__path__ = [str(ROOT / "insightface_cb")]
sys.modules.setdefault("insightface_cb", _package)
from insightface_cb.engines.mxnet.gpus import can_drive, complaint  # noqa: E402
from insightface_cb.system import hardware  # noqa: E402


@dataclass(frozen=True)
class Build:
    name: str  # of its lock file
    engine: str
    for_gpus: bool
    title: str


MXNET_CPU = Build("cpu", "mxnet", False, "MXNet's CPU build")
MXNET_GPU = Build("gpu", "mxnet", True, "MXNet's GPU build")
TORCH_CPU = Build("torch", "torch", False, "PyTorch")
TORCH_CUDA_12 = Build("torch-cuda12", "torch", True, "PyTorch for CUDA 12")
TORCH_CUDA_13 = Build("torch-cuda13", "torch", True, "PyTorch for GPUs")
BUILDS = {build.name: build for build in (MXNET_CPU, MXNET_GPU, TORCH_CPU, TORCH_CUDA_12, TORCH_CUDA_13)}

# The oldest driver and the lowest compute capability that each of PyTorch's builds runs on, the newest build first.
_TORCH_NEEDS = {TORCH_CUDA_13: (580, 7.5), TORCH_CUDA_12: (525, 7.0)}
_NEWEST_PYTHON = {"mxnet": 12, "torch": 14}
_PLATFORMS = {
    ("Linux", "x86_64"): ("mxnet", "torch"),
    ("Linux", "aarch64"): ("torch",),  # MXNet's wheel links to Arm's own libraries, and does not bring them
    ("Darwin", "arm64"): ("torch",),
}
# Prints its real path, and not a virtual environment's link, which may be about to go.
_PROBE = """
import ensurepip, os, sys, venv
if (3, {oldest}) <= sys.version_info[:2] <= (3, {newest}):
    print(os.path.realpath(getattr(sys, "_base_executable", sys.executable)))
"""


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def engines_here() -> tuple[str, ...]:
    """Those that this system and processor allow. If there are none, it ends the program."""
    system, machine = platform.system(), platform.machine()
    if (system, machine) not in _PLATFORMS:
        fail(
            f"insightface_cb runs under Linux on x86-64 or ARM, and macOS on Apple silicon, not {system} on {machine}. "
            f"Use {'WSL' if system == 'Windows' else 'a Linux container'}."
        )
    return _PLATFORMS[system, machine]


def _setting(name: str, *values: str) -> str | None:
    value = os.environ.get(name) or None
    if value and value not in values:
        fail(f"{name} is {value!r}. Set it to {' or '.join(values)}.")
    return value


def _option(arguments: list[str], flag: str) -> str | None:
    """The last value that the command line gives it."""
    value = None
    for at, argument in enumerate(arguments):
        if argument.startswith(f"{flag}="):
            value = argument.partition("=")[2].lower()
        elif at and arguments[at - 1] == flag:
            value = argument.lower()
    return value


def asked_engine(arguments: list[str]) -> str | None:
    """A value that is wrong is left for the command itself to refuse."""
    engine = _option(arguments, "--engine")
    if engine in _NEWEST_PYTHON:
        return engine
    trains = "run" in arguments or not _option(arguments, "--model")  # or else the precision is that model's
    if engine is None and trains and _option(arguments, "--precision") in ("bf16", "fp16"):
        return "torch"
    return _setting("INSIGHTFACE_CB_ENGINE", *_NEWEST_PYTHON)


def oldest_python(build: Build) -> int:
    """Its minor version. For ARM, onnxruntime has no GPU build under Python 3.10."""
    return 11 if build.for_gpus and platform.machine() == "aarch64" else 10


def find_python(build: Build) -> str | None:
    """A Python that the build supports, with its venv module."""
    names = [sys.executable, *(f"python3.{minor}" for minor in (12, 11, 10, 13, 14)), "python3", "python"]
    pyenv = Path(os.environ.get("PYENV_ROOT") or os.path.expanduser("~/.pyenv"))
    probe = _PROBE.format(oldest=oldest_python(build), newest=_NEWEST_PYTHON[build.engine])
    for candidate in [*filter(None, map(shutil.which, names)), *sorted(pyenv.glob("versions/3.1*/bin/python"))]:
        answer = subprocess.run([str(candidate), "-c", probe], capture_output=True, text=True, check=False)
        if answer.returncode == 0 and answer.stdout.strip():
            return answer.stdout.strip()
    return None


def no_python(build: Build) -> str:
    return (
        f"{build.title} needs Python 3.{oldest_python(build)} to 3.{_NEWEST_PYTHON[build.engine]} here, "
        "with its venv module, and none was found"
    )


@dataclass(frozen=True)
class Machine:
    """What the choice depends on."""

    engines: tuple[str, ...]  # those that its system and processor allow
    gpus: list[hardware.Gpu]
    wanted: str | None  # "cpu" or "gpu", whatever GPUs there are

    @classmethod
    def here(cls) -> Machine:
        engines = engines_here()
        wanted = _setting("INSIGHTFACE_CB_BUILD", "cpu", "gpu")
        if wanted == "gpu" and platform.system() != "Linux":
            fail("INSIGHTFACE_CB_BUILD=gpu is for NVIDIA GPUs under Linux. Unset it.")
        return cls(engines, [] if wanted == "cpu" else hardware.gpus(), wanted)

    def why_not_mxnet(self, *, installed: bool) -> str:
        """Empty where MXNet is the engine to use."""
        if "mxnet" not in self.engines:
            return "MXNet runs only under Linux on x86-64"
        if self.gpus and not any(map(can_drive, self.gpus)):
            return complaint(self.gpus[0])
        if not installed and not find_python(MXNET_CPU) and find_python(TORCH_CPU):
            return no_python(MXNET_CPU)
        return ""

    def build(self, engine: str, installed: Build | None) -> Build:
        """A build for GPUs stays where there is none, as a login node shares it with the nodes that have them."""
        if engine not in self.engines:
            fail("MXNet runs only under Linux on x86-64. Use --engine torch.")
        had_gpus = installed is not None and installed.for_gpus
        if self.wanted == "cpu":
            return MXNET_CPU if engine == "mxnet" else TORCH_CPU
        if engine == "mxnet":
            return MXNET_GPU if self.wanted or had_gpus or any(map(can_drive, self.gpus)) else MXNET_CPU
        if self.gpus:
            suitable = self._torch_builds()
            # onnxruntime for CUDA 13 has no code for the B200 and B300. That for CUDA 12 has PTX.
            if TORCH_CUDA_12 in suitable and any(gpu.capability.startswith("10.") for gpu in self.gpus):
                return TORCH_CUDA_12
            return installed if installed and installed in suitable else suitable[0]
        if installed and had_gpus:
            return installed
        # The nodes' driver is unknown here, so the build that runs on the most.
        return self._torch_choices()[-1] if self.wanted else TORCH_CPU

    def _torch_choices(self) -> list[Build]:
        """PyPI has CUDA 12 builds for x86-64 only."""
        return list(_TORCH_NEEDS) if platform.machine() == "x86_64" else [TORCH_CUDA_13]

    def _torch_builds(self) -> list[Build]:
        """Those that run on all of these GPUs, or else on the newest."""
        driver = hardware.driver_version()
        by_age = sorted(self.gpus, key=lambda gpu: float(gpu.capability or 0))
        for gpu in by_age:
            suitable = [build for build in self._torch_choices() if _runs(build, driver, gpu)]
            if suitable:
                return suitable
        oldest_driver, lowest = _TORCH_NEEDS[self._torch_choices()[-1]]
        fail(
            f"PyTorch's builds on PyPI need NVIDIA's driver {oldest_driver} and compute capability {lowest}, or later. "
            f"Here is a {by_age[-1].name} under driver {driver}. Use MXNet (--engine mxnet) or the CPU "
            "(INSIGHTFACE_CB_BUILD=cpu), or see docs/installing.md for an environment of your own."
        )


def _runs(build: Build, driver: int | None, gpu: hardware.Gpu) -> bool:
    oldest_driver, lowest = _TORCH_NEEDS[build]
    return (driver is None or driver >= oldest_driver) and float(gpu.capability or 0) >= lowest
