"""Write a source's aligned crops as files, under the same relative paths."""

import os
from itertools import starmap
from pathlib import Path, PurePosixPath

import numpy as np

from insightface_cb.data.crops import Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.names import canonical_name
from insightface_cb.data.reader import sampled_files
from insightface_cb.errors import UserError, option
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import images
from insightface_cb.formats.text import is_housekeeping, is_image, write_csv
from insightface_cb.system.outputs import output_folder
from insightface_cb.system.progress import Progress


def _targets(manifest: Manifest) -> list[str]:
    """Where each crop goes. Absolute paths lose the folders above their identity's."""
    paths = list(manifest.iter_paths())
    parents = [os.path.dirname(os.path.dirname(os.path.normpath(path))) for path in paths if os.path.isabs(path)]
    shared = os.path.commonpath(parents) if len(parents) == len(paths) else None
    targets: dict[str, str] = {}
    for path in paths:
        target = os.path.relpath(path, shared) if shared else os.path.normpath(path)
        if os.path.isabs(target) or ".." in PurePosixPath(target).parts:
            raise UserError(
                f"The listed path {path} would be written outside the output folder. "
                f"Make the paths relative to one folder that holds all the images, and pass it as {option('root')}."
            )
        target = target if is_image(target) else f"{target}.jpg"
        if targets.setdefault(target, path) != path:
            raise UserError(f"{path} and {targets[target]} would both be written as {target}. List only one.")
    return list(targets)


def _folders_say_who(name: str, target: str) -> bool:
    """Whether a listing of the output folder would find this crop, and give it this name."""
    parts = target.split("/")
    if any(part.startswith(".") or is_housekeeping(part) for part in parts):
        return not name
    return not name or (len(parts) > 1 and canonical_name(parts[0]) == name)


def align_source(manifest: Manifest, out: Path, detector: Detector) -> int:
    """Returns how many images gave a crop. If none does, what `out` held is kept."""
    targets = _targets(manifest)
    cropper = Cropper(manifest, detector)
    with output_folder(out, "crops", sampled_files(manifest)) as stage:
        progress = Progress("aligning", len(manifest))
        for crops in cropper.batches(np.arange(len(manifest))):
            for crop in crops:
                file = stage / targets[crop.row]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(crop.original or images.encode(crop.pixels, file.suffix))
            progress.advance(len(crops))
        if len(cropper.failed) == len(manifest):
            raise cropper.error("No image gave a crop")
        cropper.report(stage, out)
        rows = [
            row for at, row in enumerate(zip(manifest.identities(), targets, strict=True)) if at not in cropper.failed
        ]
        if not all(starmap(_folders_say_who, rows)):
            write_csv(stage / "manifest.csv", ("identity", "path"), rows)
    return len(rows)
