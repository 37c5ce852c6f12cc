"""Class-balanced training and gallery sampling for face recognition.

The library's names are imported when they are first used, so that importing the package is quick and loads no engine.
"""

# ruff: noqa: F401
import importlib
import os
from typing import TYPE_CHECKING

from insightface_cb.version import __version__

if TYPE_CHECKING:
    from insightface_cb.commands.audit import audit
    from insightface_cb.commands.data import align, check, pack, stats
    from insightface_cb.commands.gallery import (
        add_to_gallery,
        apply_to_gallery,
        build_gallery,
        calibrate_gallery,
        export_gallery,
        identify,
        merge_in_gallery,
        remove_from_gallery,
        rename_in_gallery,
        resample_gallery,
    )
    from insightface_cb.commands.gallery_methods import evaluate_gallery, tune_gallery
    from insightface_cb.commands.models import embed, export
    from insightface_cb.commands.recipes import list_recipes, run_recipe, write_report
    from insightface_cb.commands.scoring import ijbc, megaface, overlap, split, verify
    from insightface_cb.commands.training import train
    from insightface_cb.data.sampling import sample
    from insightface_cb.data.sources import open_source
    from insightface_cb.errors import Interrupted, UserError
    from insightface_cb.faces.detection import find_faces
    from insightface_cb.gallery import Gallery
    from insightface_cb.models.embedder import open_model
    from insightface_cb.specs import Balanced, ModelSpec, RandomImages

if os.name == "nt":
    raise SystemExit("error: insightface_cb does not run under Windows itself. Use WSL.")
# onnxruntime's wheels report to Microsoft, unless this is set before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_NAMES = {
    "commands.audit": ("audit",),
    "commands.data": ("align", "check", "pack", "stats"),
    "commands.gallery": (
        "add_to_gallery",
        "apply_to_gallery",
        "build_gallery",
        "calibrate_gallery",
        "export_gallery",
        "identify",
        "merge_in_gallery",
        "remove_from_gallery",
        "rename_in_gallery",
        "resample_gallery",
    ),
    "commands.gallery_methods": ("evaluate_gallery", "tune_gallery"),
    "commands.models": ("embed", "export"),
    "commands.recipes": ("list_recipes", "run_recipe", "write_report"),
    "commands.scoring": ("ijbc", "megaface", "overlap", "split", "verify"),
    "commands.training": ("train",),
    "data.sampling": ("sample",),
    "data.sources": ("open_source",),
    "errors": ("Interrupted", "UserError"),
    "faces.detection": ("find_faces",),
    "gallery": ("Gallery",),
    "models.embedder": ("open_model",),
    "specs": ("Balanced", "ModelSpec", "RandomImages"),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
