"""Create `.venv` from a lock file on first use, and run its Python: `python3 tools/environment.py ARGUMENTS`.

It runs under any Python from 3.7, with nothing installed. docs/installing.md describes its choices and its variables.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tools.builds import (
    BUILDS,
    ROOT,
    Build,
    Machine,
    asked_engine,
    engines_here,
    fail,
    find_python,
    hardware,
    no_python,
)

VENV = Path(os.environ.get("INSIGHTFACE_CB_VENV") or ROOT / ".venv").absolute()
_TORCH_AND_ITS_CUDA = ("torch==", "triton==", "nvidia-", "cuda-")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def lock_file(build: Build) -> Path:
    return ROOT / "tools" / "locks" / f"{build.name}.txt"


def requirements(build: Build, has_display_libraries: bool) -> str:
    """The lock file's pins. Installed without their dependencies, so that one OpenCV can take the other's place."""
    pins = lock_file(build).read_text()
    return pins if has_display_libraries else pins.replace("opencv-python==", "opencv-python-headless==")


@dataclass(frozen=True)
class Environment:
    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def command(self) -> Path:
        return self.folder / "bin" / "insightface-cb"

    @property
    def stamp_file(self) -> Path:
        return self.folder / "insightface_cb.stamp"

    @property
    def stamp(self) -> list[str]:
        """The build, the kind of OpenCV, and a digest of what was installed."""
        return self.stamp_file.read_text().split() if self.stamp_file.exists() else []

    @property
    def build(self) -> Build | None:
        stamp = self.stamp
        return BUILDS.get(stamp[0]) if stamp else None

    def _commands(self, build: Build) -> list[list[str]]:
        base, uv = find_python(build), shutil.which("uv")
        if not (base or uv):
            fail(
                f"{no_python(build)}. Install one (`apt install python3-venv`, or "
                "`conda create -n cb python=3.11`), or install uv, which fetches one."
            )
        pip = [str(self.python), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if uv:
            create = [uv, "venv", "--quiet", "--allow-existing", "--python", base or "3.11", str(self.folder)]
            install = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", str(self.python)]
        else:
            create = [str(base), "-m", "venv", str(self.folder)]
            install = pip
        if uv and build.engine == "torch":
            create.append("--seed")
        commands = [create, [*install, "--no-deps", "-r", str(self.folder / "requirements.txt")]]
        if build.engine == "torch":
            # Through pip and with its dependencies: where pip's settings offer the CPU build, that needs no CUDA.
            commands.append([*pip, "--constraint", str(lock_file(build)), "torch"])
        return [*commands, [*install, "--no-deps", "--no-build-isolation", "-e", str(ROOT)]]

    def _install(self, build: Build, pins: str) -> None:
        commands = self._commands(build)
        if self.folder.exists() and not self.stamp_file.exists() and any(self.folder.iterdir()):
            fail(
                f"{self.folder} was not made by this script. Move it away, or set INSIGHTFACE_CB_VENV to another place."
            )
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.stamp_file.write_text("unfinished")
        lines = pins.splitlines(keepends=True)
        if build.engine == "torch":
            lines = [line for line in lines if not line.startswith(_TORCH_AND_ITS_CUDA)]
        (self.folder / "requirements.txt").write_text("".join(lines))
        for command in commands:
            if subprocess.run(command, stdout=sys.stderr, check=False).returncode:
                fail(f"Setting up {self.folder} failed, for the reason above. Fix that, and repeat the command.")

    def _opencv(self, build: Build) -> str:
        """The headless one works everywhere, so it stays. Nodes of a cluster often lack what its login node has."""
        if build.for_gpus or "headless" in self.stamp or not hardware.loads("libGL.so.1", "libgthread-2.0.so.0"):
            return "headless"
        return "display"

    def update(self, build: Build, reason: str) -> None:
        opencv = self._opencv(build)
        pins = requirements(build, opencv == "display")
        stamp = [build.name, opencv, hashlib.sha256(f"{ROOT}{self.folder}{pins}".encode()).hexdigest()]
        if self.stamp == stamp and self.python.exists():
            return
        if reason:
            say(f"{reason}.")
        cost = "a minute or two" if build.engine == "mxnet" else "some minutes and up to 6 GB"
        say(f"Setting up {self.folder} with {build.title}. This takes {cost}, once.")
        self._install(build, pins)
        self.stamp_file.write_text(" ".join(stamp))


def choose(arguments: list[str], main: Environment) -> tuple[Environment, Build, str]:
    """Where to run, with which build, and why not with MXNet.

    The two engines' CUDA libraries overwrite each other. So `main` keeps the engine that was this machine's default
    when it was made, and the other engine has an environment beside it.
    """
    machine, installed = Machine.here(), main.build
    if installed and not machine.gpus:
        default, reason = installed.engine, ""
    else:
        reason = machine.why_not_mxnet(installed=installed is not None and installed.engine == "mxnet")
        default = "torch" if reason else "mxnet"
    engine = asked_engine(arguments) or default
    environment = main
    if engine != (installed.engine if installed else default):
        environment = Environment(Path(f"{main.folder}-{engine}"))
    return environment, machine.build(engine, environment.build), reason if engine == "torch" else ""


def prepare(arguments: list[str]) -> Environment:
    engines_here()
    import fcntl  # Windows has none, and was just refused

    main = Environment(VENV)
    try:
        if not main.stamp_file.exists() and main.command.exists():
            return main  # the user's own installation
        VENV.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{VENV}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            environment, build, reason = choose(arguments, main)
            environment.update(build, reason)
    except OSError as error:
        fail(f"{VENV} cannot be set up ({error}). Set INSIGHTFACE_CB_VENV to a place that you can write to.")
    return environment


def run(arguments: list[str]) -> NoReturn:
    python = str(prepare(arguments).python)
    os.execv(python, [python, *arguments])


def run_command(arguments: list[str]) -> NoReturn:
    """Run `insightface-cb`."""
    environment = prepare(arguments)
    os.execv(environment.python, [str(environment.python), str(environment.command), *arguments])


if __name__ == "__main__":
    run(sys.argv[1:])
