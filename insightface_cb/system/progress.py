"""Notes and progress. They go to standard error, which leaves standard output to results."""

import sys
import threading
from functools import cache
from typing import Any

_WORDS = "{n:,}/{total:,}{postfix}, {rate_noinv_fmt}, {remaining} left"


@cache
def _tqdm() -> Any:
    from tqdm.auto import tqdm  # slow to load, and `--help` has no use for it

    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a killed process would leave behind
    tqdm.monitor_interval = 0
    return tqdm


def note(message: str) -> None:
    _tqdm().write(message, file=sys.stderr)
    sys.stderr.flush()


class _Log:
    """Gives each state of a bar a line of its own."""

    def write(self, text: str) -> None:
        if text.strip():
            sys.stderr.write(f"{text.strip()}\n")
            sys.stderr.flush()


class Progress:
    """A bar on a terminal or in a notebook, and a line every ten seconds in a log. Short jobs stay silent."""

    def __init__(self, label: str, total: int, done: int = 0, unit: str = "images") -> None:
        live = sys.stderr.isatty() or "ipykernel" in sys.modules
        seconds = 0.5 if live else 10
        self._bar = _tqdm()(
            desc=label,
            total=max(total, 1),
            initial=done,
            unit=f" {unit}",
            unit_scale=True,
            file=sys.stderr if live else _Log(),
            bar_format=f"{{desc}}: {{bar:15}} {_WORDS}" if live else f"{{desc}}: {_WORDS}",
            delay=seconds,
            mininterval=seconds,
            miniters=0,
        )

    def advance(self, count: int, detail: str = "") -> None:
        self._bar.set_postfix_str(detail, refresh=False)
        self._bar.update(min(count, self._bar.total - self._bar.n))
        if self._bar.n == self._bar.total:
            self._bar.close()
