"""Refuse to replace a gallery with one that would undo its changes, or lose its people."""

import posixpath
from collections import Counter
from collections.abc import Iterable

import numpy as np

from insightface_cb.errors import UserError, on_command_line, option, some
from insightface_cb.gallery.contents import View, salted


def _refusal(problem: str) -> UserError:
    add, resample = ("gallery add", "gallery resample") if on_command_line() else ("add", "resample")
    return UserError(
        f"{problem}. To enrol more photos, use `{add}`; to change the method, `{resample}`. "
        f"To start afresh, choose another folder, or give {option('discard_changes', True)}."
    )


def _losing_photos(old: Iterable[tuple[str, str]], new: Iterable[tuple[str, str]]) -> set[str]:
    """Photos go by their files' names, as their folder may have moved. One without a path may be any."""
    had = Counter((identity, posixpath.basename(path)) for identity, path in old)
    coming = Counter((identity, posixpath.basename(path)) for identity, path in new)
    missing: Counter[tuple[str, bool]] = Counter()
    spare: Counter[tuple[str, bool]] = Counter()
    for counts, photos in ((missing, had - coming), (spare, coming - had)):
        for (identity, file), count in photos.items():
            counts[identity, bool(file)] += count
    return {
        name
        for name, _ in missing
        if missing[name, True] > spare[name, False]
        or missing[name, True] + missing[name, False] > spare[name, True] + spare[name, False]
    }


def check_nothing_lost(
    folder: object, old: View, source: str | None, names: Iterable[str], photos: Iterable[tuple[str, str]]
) -> None:
    """Before `old` is replaced by a gallery of these `names` and (identity, path) rows, read from `source`.

    Its own source may have lost photos and people since, but not most people.
    """
    if old.header.edited:
        raise _refusal(f"{folder} may have been changed since it was built, and replacing it would undo that")
    register = old.register()
    losing = set(register.names).difference(names)
    if source and salted(old.header.salt, source) == old.header.source and 2 * len(losing) <= len(register.names):
        return
    losing = losing or _losing_photos(register.rows(np.arange(len(register.states))), photos)
    if losing:
        raise _refusal(f"{folder} has photos of {some(sorted(losing))} that the new gallery would lack")
