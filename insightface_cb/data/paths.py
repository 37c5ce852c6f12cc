"""Where a manifest's images are: absolute paths for a list that may be put anywhere, and a new root after a move."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from insightface_cb.data.manifest import Manifest, path_array
from insightface_cb.data.reader import on_disk
from insightface_cb.errors import UserError

_SAMPLE = 64


def _sample(manifest: Manifest) -> list[str]:
    paths: list[str] = manifest.paths_at(np.arange(0, len(manifest), len(manifest) // _SAMPLE + 1)).to_pylist()
    return paths


def _exists(root: Path, path: str) -> bool:
    """Whether the image is there, or the pack or shard that holds it."""
    containers = [path[:at] for at, sign in enumerate(path) if sign == "#"]
    return any(os.path.isfile(on_disk(root, file)) for file in (path, *containers))


def at_hand(manifest: Manifest) -> bool:
    """Whether any of a sample of its images is where it says."""
    return any(_exists(manifest.root, path) for path in _sample(manifest))


def anchored(manifest: Manifest) -> Manifest:
    """The manifest with absolute paths, if its images are at hand."""
    if not at_hand(manifest):
        return manifest
    prefix = os.path.join(manifest.root.resolve(), "")
    paths = (path if not path or os.path.isabs(path) else prefix + path for path in manifest.iter_paths())
    return replace(manifest, paths=path_array(paths, manifest.root))


def _old_root(manifest: Manifest, root: Path) -> str:
    """The start of the absolute paths that `root` now stands for, or "" if they lead to nothing under it.

    Only folders that all of them share are cut, or Bo/1.jpg might be found as Ann's 1.jpg.
    """
    sample = list(filter(os.path.isabs, _sample(manifest)))
    if not sample:
        return ""
    extremes = [pick(filter(os.path.isabs, manifest.iter_paths())) for pick in (min, max)]
    starts = [extremes[0][: at + 1] for at, sign in enumerate(extremes[0]) if sign == "/"]
    starts = [start for start in starts if extremes[1].startswith(start)]
    found = [sum(_exists(root, path.removeprefix(start)) for path in sample) for start in starts]
    return starts[found.index(max(found))] if any(found) else ""


def with_root(manifest: Manifest, root: Path | None) -> Manifest:
    """The manifest of images that now lie in `root`, which is what `--root` and `--images` give.

    Relative paths start there. Absolute ones lose the folders that `root` replaces, so it may be the photos' folder
    or one above it that moved with them.
    """
    if root is None:
        return manifest
    moved = replace(manifest, root=root)
    old_root = _old_root(manifest, root)
    if old_root:
        moved = replace(moved, paths=path_array((path.removeprefix(old_root) for path in manifest.iter_paths()), root))
    if not at_hand(moved):
        raise UserError(
            f"{root} does not hold the photos that are listed, such as {manifest.paths[0].as_py()!r}. "
            "Give the folder where those paths start, or the one that they were moved to."
        )
    return moved
