"""What a folder holds. Each file is an image, is housekeeping by a known name, or is left out and reported."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from insightface_cb.formats import text
from insightface_cb.system.files import MARKER, read_record
from insightface_cb.system.progress import note

NO_IMAGE = "not an image"
_NAMED = 3


class LeftOut:
    """The files of a source that are not used, by the reason. There may be millions, so only a few are named."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._named: dict[str, list[str]] = {}

    def add(self, path: str, reason: str) -> None:
        self._counts[reason] += 1
        if self._counts[reason] <= _NAMED:
            self._named.setdefault(reason, []).append(path if path.isprintable() else ascii(path))

    def remove(self, path: str, reason: str) -> None:
        """For a file that is used after all."""
        self._counts -= Counter([reason])
        self._named[reason] = [named for named in self._named.get(reason, []) if named != path]

    def count(self, reason: str) -> int:
        return self._counts[reason]

    def report(self, source: Path) -> None:
        for reason, count in self._counts.items():
            more = ", …" if count > len(self._named[reason]) else ""
            note(f"{source}: left out {count:,} ({reason}): {', '.join(self._named[reason])}{more}")


def entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without housekeeping."""
    with os.scandir(folder) as found:
        return sorted((entry for entry in found if not text.is_housekeeping(entry.name)), key=lambda entry: entry.name)


def visible(folder: Path | str) -> list[os.DirEntry[str]]:
    return [entry for entry in entries(folder) if not entry.name.startswith(".")]


def is_other_output(folder: Path | str) -> bool:
    """A model or a gallery that was written among the identity folders is no identity."""
    return read_record(Path(folder, MARKER)).get("format") not in (None, "insightface_cb/crops")


def walk(
    folder: Path | str, used: Collection[str] = (), prefix: str = "", above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, str | None]]:
    """The relative path of everything below `folder`, and why it is left out, or None for an image.

    `used` has the paths that the caller reads itself. Links are followed.
    """
    above |= {os.path.realpath(folder)}
    found = entries(folder)
    if prefix and not found:
        yield prefix, "an empty folder"
    for entry in found:
        path = prefix + entry.name
        if path in used:
            continue
        if entry.name.startswith("."):
            yield path, "hidden"
        elif not entry.is_dir():
            yield path, None if text.is_image(path) else NO_IMAGE
        elif is_other_output(entry.path):
            yield path, "an output of ours"
        elif entry.is_symlink() and os.path.realpath(entry.path) in above:
            yield path, "a link to a folder above it"
        else:
            yield from walk(entry.path, used, f"{path}/", above)


def walk_images(folder: Path | str) -> Iterator[str]:
    return (path for path, reason in walk(folder) if reason is None)
