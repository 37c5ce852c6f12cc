"""The errors that users see without a traceback."""

import signal
import sys
from collections.abc import Callable, Iterable

INTERRUPTED = 130


class UserError(ValueError):
    """A mistake in the input. The message names the file, the place and the remedy."""


class Interrupted(Exception):
    """Work stopped on a signal, with its progress saved."""


def some(items: Iterable[object], most: int = 3) -> str:
    """Name the first few of `items` for a message, and count the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def exit_code_of(work: Callable[[], object]) -> int:
    """Run a process's work, and turn what its user can mend into one `error:` message."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written output is cleared away
    try:
        work()
    except (Interrupted, KeyboardInterrupt) as stop:
        print(str(stop) or "Stopped.", file=sys.stderr)
        return INTERRUPTED
    except UserError as error:
        message = str(error)
    except BrokenPipeError:
        return 1
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}."
    except MemoryError:
        message = "There is not enough memory for this job."
    except ImportError as error:
        if "libGL" not in str(error) and "libg" not in str(error):
            raise
        message = (
            f"OpenCV cannot be loaded ({error}). Install the system's libgl1 and libglib2.0-0, or run "
            "`pip uninstall -y opencv-python && pip install 'opencv-python-headless<4.12'`."
        )
    else:
        return 0
    finally:
        signal.signal(signal.SIGTERM, earlier)
    print(f"error: {message}", file=sys.stderr)
    return 1
