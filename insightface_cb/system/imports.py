"""Importing a library that loads another, such as PyTorch or pandas, merely because it is installed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class _Absent:
    """A finder for `sys.meta_path`. None in `sys.modules` would not do: compiled code takes that for the module."""

    module: str

    def find_spec(self, name: str, *_: object) -> None:
        if name == self.module:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


@contextmanager
def hidden(module: str) -> Iterator[None]:
    """Within the block, importing the module fails as if it were not installed."""
    loaded = sys.modules.pop(module, None)
    finder = _Absent(module)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if loaded is not None:
            sys.modules[module] = loaded
