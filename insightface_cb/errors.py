"""The errors that users see without a traceback."""

import errno
import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

INTERRUPTED = 130
PEER_STOPPED = 75  # the exit code of a worker that ends only because another has
# OpenCV, onnxruntime, the loader and `threading` have no class for it.
_OUT_OF_MEMORY = re.compile("Insufficient memory|Failed to allocate|bad_alloc|failed to map segment|start new thread")
_MISSING_LIBRARY = re.compile(r"(\S+): cannot open shared object file")
_OPENCVS_LIBRARIES = ("libGL.so", "libglib-2.0.so", "libgthread-2.0.so")
_on_command_line = False


class UserError(ValueError):
    """A mistake in the input. The message names the file, the place and the remedy."""


class PeerStopped(UserError):
    """A worker ended only because another one had."""


class Interrupted(Exception):
    """Work stopped on a signal, with its progress saved."""


def option(name: str, value: object = None, *, flag: str | None = None) -> str:
    """How a message names an argument: `min_images=5` for a Python caller, and --min-images 5 on the command line.

    `flag` is the option's spelling where that is not the argument's name.
    """
    if not _on_command_line:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = flag or f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value))
    return f"{flag}={value}" if str(value).startswith("-") else f"{flag} {value}"


def on_command_line() -> bool:
    return _on_command_line


@contextmanager
def naming_flags(flags: bool = True) -> Iterator[None]:
    """Within the block, `option` spells arguments as the command line's flags."""
    global _on_command_line
    earlier = _on_command_line
    _on_command_line = flags
    try:
        yield
    finally:
        _on_command_line = earlier


def some(items: Iterable[object], most: int = 3) -> str:
    """Name the first few of `items` for a message, and count the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def first_line(error: BaseException) -> str:
    """Of a library's error, to quote in one of our messages."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _missing_library(library: str, needed_by: str | None) -> str:
    if library.startswith(_OPENCVS_LIBRARIES):
        return (
            f"OpenCV needs {library}, which this system lacks. Install libgl1 and libglib2.0-0, or run "
            "`pip uninstall -y opencv-python && pip install 'opencv-python-headless<4.12'`."
        )
    return f"{needed_by or 'A Python package'} needs {library}, which this system lacks. Install that library."


def _message(error: Exception) -> str | None:
    """What to tell the user, or None if the fault is ours."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if is_out_of_memory(error):
        return "There is not enough memory for this job."
    missing = _MISSING_LIBRARY.search(str(error))
    if missing:
        return _missing_library(missing[1], getattr(error, "path", None))
    if isinstance(error, OSError):
        return f"{error.strerror or error}."
    if isinstance(error, RuntimeError) and getattr(error.__context__, "errno", None) == errno.ELOOP:
        return f"{error}. Remove that link."  # from `Path.resolve`, before Python 3.13
    return None


def exit_code_of(work: Callable[[], object]) -> int:
    """Run a process's work, and turn what its user can fix into one `error:` message."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written output is cleared away
    try:
        work()
    except (Interrupted, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        return 1
    except Exception as error:
        message = _message(error)
        if message is None:
            raise
    else:
        return 0
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(f"error: {message}", file=sys.stderr)
    return 1
