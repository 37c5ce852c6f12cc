"""The process that runs one task: `python -m insightface_cb.system.worker`, with the task on its standard input."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Protocol

from insightface_cb.errors import (
    INTERRUPTED,
    PEER_STOPPED,
    Interrupted,
    PeerStopped,
    UserError,
    exit_code_of,
    naming_flags,
    on_command_line,
)


class Runnable(Protocol):
    """Work that can be pickled."""

    @property
    def label(self) -> str: ...

    def run(self, devices: list[str]) -> object: ...


class Worker:
    """A task in a process of its own, which saves and stops when this one ends, however it ends."""

    def __init__(self, task: Runnable, devices: list[str], threads: int | None = None) -> None:
        environment = dict(os.environ)
        if threads:
            environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        pipe = subprocess.PIPE
        self._label = task.label
        self._process = subprocess.Popen([sys.executable, "-m", __name__], stdin=pipe, stderr=pipe, env=environment)
        assert self._process.stdin
        pickle.dump((task, devices, on_command_line()), self._process.stdin)
        self._process.stdin.flush()

    def stop(self) -> None:
        self._process.terminate()

    def join(self) -> None:
        self._process.wait()

    def wait(self, show: Callable[[str], None]) -> None:
        """Pass on what it prints, and raise what it ended with."""
        error: list[str] = []
        for raw in self._process.stderr or ():
            line = raw.decode(errors="replace").rstrip()
            if error or line.startswith("error: "):
                error.append(line.removeprefix("error: "))
            else:
                show(line)
        code = self._process.wait()
        if code in (INTERRUPTED, -signal.SIGTERM, -signal.SIGINT):
            raise Interrupted("Stopped. Repeat the command to go on from here.")
        if code:
            why = "\n".join(error) or f"its process ended with code {code} (-9 is often a lack of memory)."
            kind = PeerStopped if code == PEER_STOPPED else UserError
            raise kind(f"{self._label}: {why}")


def _work() -> None:
    # Slurm's warning before a time limit reaches the whole job. It would kill us unsaved; the parent stops us instead.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    task, devices, flags = pickle.load(sys.stdin.buffer)

    def stop_with_parent() -> None:
        os.read(0, 1)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # nobody reads it now, and a broken pipe must not end the save
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    with naming_flags(flags):
        task.run(devices)


if __name__ == "__main__":
    sys.exit(exit_code_of(_work))
