"""A training folder: its settings, its checkpoint while it runs, and its model when it is done."""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import fingerprint, version_1_fingerprint
from insightface_cb.errors import UserError
from insightface_cb.formats.text import write_csv
from insightface_cb.specs import Training, key_of
from insightface_cb.system import files, outputs
from insightface_cb.training import history
from insightface_cb.training.architectures import Architecture, architecture
from insightface_cb.training.layers import InputScaling, from_record, to_record
from insightface_cb.training.request import TrainingRequest
from insightface_cb.training.state import State

RECORD = "training.json"
CHECKPOINT = "checkpoint.npz"
LOSSES = "loss.csv"
VALIDATION = "validation.csv"
TENSORBOARD = "tensorboard"
CENTRES = "centres.npy"
SYMBOL = "model-symbol.json"
PARAMS = "model-0000.params"
ONNX = "model.onnx"
# A source that is no pack of crops is copied here. People share the folder as their model, so the copy goes at the end.
PACK = "pack"
FAILED = "failed.csv"
_NAMES = (RECORD, CHECKPOINT, LOSSES, VALIDATION, TENSORBOARD, CENTRES, SYMBOL, PARAMS, ONNX, PACK, FAILED)
_UNFINISHED = (CHECKPOINT, f".{CHECKPOINT}.partial")
_STAGED_COPIES = (f".{PACK}.partial", f".{PACK}.replaced")  # what a kill leaves while the copy is written


@dataclass(frozen=True)
class TrainingOutcome:
    steps: int
    loss: float  # the mean over the last 2% of the steps

    @classmethod
    def of(cls, losses: list[float]) -> "TrainingOutcome":
        return cls(len(losses), float(np.mean(losses[-max(1, len(losses) // 50) :])))


def _claim(folder: Path) -> None:
    outputs.claim(folder, "training", [*_NAMES, history.FILE])


def record(folder: Path) -> dict[str, Any]:
    return files.read_record(folder / RECORD, "training")


def _amend(folder: Path, **fields: object) -> None:
    """A field that is given as None goes."""
    amended = {name: value for name, value in {**record(folder), **fields}.items() if value is not None}
    files.write_record(folder / RECORD, "training", amended)


@contextmanager
def _reading_record(folder: Path) -> Iterator[dict[str, Any]]:
    try:
        yield record(folder)
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{folder / RECORD} is damaged, or has a setting of a later release ({error}). Restore it, or upgrade."
        ) from None


def stored_training(folder: Path) -> Training:
    with _reading_record(folder) as stored:
        return Training(**stored["settings"])


def stored_network(folder: Path) -> Architecture:
    """Of an unfinished training: the one that it imported, or else the one that it names."""
    with _reading_record(folder) as stored:
        if "layers" not in stored:
            return architecture(stored["settings"]["network"])
        return Architecture(tuple(map(from_record, stored["layers"])), InputScaling(**stored["scaling"]))


def store_network(folder: Path, network: Architecture) -> None:
    _amend(folder, layers=list(map(to_record, network.layers)), scaling=asdict(network.scaling))


def result(folder: Path) -> TrainingOutcome | None:
    """None until the training has finished."""
    stored = record(folder).get("result")
    return TrainingOutcome(stored["steps"], stored["loss"]) if stored else None


def has_progress(folder: Path) -> bool:
    return bool(result(folder)) or (folder / CHECKPOINT).exists()


def stored_request(folder: Path) -> TrainingRequest:
    """A recipe or an earlier release stores no request, and then the settings stand for it."""
    with _reading_record(folder) as stored:
        return TrainingRequest(**stored.get("request", {"settings": stored.get("settings", {})}))


@contextmanager
def requested(folder: Path, request: TrainingRequest) -> Iterator[None]:
    """Store a request before the block prepares its training. If the block refuses it, the folder forgets it."""
    was_there = folder.exists()
    before = record(folder)
    _claim(folder)
    if has_progress(folder):
        request = stored_request(folder).continued_by(request)
    _amend(folder, request=asdict(request))
    try:
        yield
    except UserError:
        if before:
            files.write_record(folder / RECORD, "training", before)
        else:
            remove_copy(folder)
            for name in (FAILED, history.FILE, RECORD, files.MARKER):
                (folder / name).unlink(missing_ok=True)
        if not was_there:
            with suppress(OSError):
                folder.rmdir()
        raise


def copy_record(folder: Path) -> dict[str, Any]:
    """That of the source's copy. Its "source" is the fingerprint of what was copied."""
    return files.read_record(folder / PACK / "meta.json", "pack")


def names_images(stored: str | None, manifest: Manifest) -> bool:
    """Whether a stored fingerprint, of this release or of 0.1.0, is that of these images."""
    if stored is None:
        return False
    return stored == fingerprint(manifest) or stored == version_1_fingerprint(manifest)


def refuse_other(folder: Path, what: str) -> UserError:
    return UserError(
        f"{folder} holds a training with {what}. Give what it was started with, or choose another output folder."
    )


def check_settings(folder: Path, training: Training) -> None:
    """Refuse settings that differ from the stored ones. An unfinished training may change its engine and precision."""
    stored = stored_training(folder)
    if not result(folder):
        stored = replace(stored, engine=training.engine, precision=training.precision)
    was = asdict(stored)
    changes = [
        "another model to start from" if name == "init" else f"{name.replace('_', ' ')} {was[name]}, not {value}"
        for name, value in asdict(training).items()
        if was[name] != value
    ]
    if changes:
        raise refuse_other(folder, "; ".join(changes))


def check_images(folder: Path, source: Manifest) -> None:
    """Refuse a source that is neither what the folder was trained on, nor what that was copied from."""
    stored = record(folder)
    copy = copy_record(folder)  # release 0.1.0 named the source only there
    candidates = (stored.get("data"), stored.get("source"), copy.get("source"))
    if not any(names_images(candidate, source) for candidate in candidates):
        raise refuse_other(folder, "other images")


def trained_images(folder: Path, source: Manifest) -> int:
    """How many of the source's images could be used."""
    copy = copy_record(folder)
    return int(record(folder).get("images") or copy.get("images") or len(source))


def begin(folder: Path, training: Training, images: Manifest, source: Manifest | None = None) -> None:
    """Note the settings and the images, or refuse if the folder holds work done with others.

    `source` is what the images were copied from, if they were.
    """
    if not has_progress(folder):
        _claim(folder)
        outdated = dict.fromkeys(("source", "images", "trained_on", "layers", "scaling"))
        _amend(folder, settings=key_of(training), data=fingerprint(images), **outdated)
    check_settings(folder, training)
    if not names_images(record(folder).get("data"), images):
        raise refuse_other(folder, "other images")
    if source is not None:
        _amend(folder, source=fingerprint(source), images=len(images))
    _claim(folder)
    stored = stored_training(folder)
    if stored != training:
        stretch = {"until_step": saved_step(folder), "engine": stored.engine, "precision": stored.precision}
        _amend(folder, settings=key_of(training), earlier=[*record(folder).get("earlier", []), stretch])


def overlap(folder: Path) -> dict[str, int | None]:
    """By validation set, how many of its images are trained on. None where that is not known."""
    return dict(record(folder).get("trained_on", {}))


def note_overlap(folder: Path, trained_on: dict[str, int | None]) -> None:
    _amend(folder, trained_on=overlap(folder) | trained_on)


def save_checkpoint(folder: Path, state: State, losses: list[float]) -> None:
    arrays: dict[str, Any] = {**state, "losses": np.array(losses)}
    with files.atomic_file(folder / CHECKPOINT) as file:
        np.savez(file, **arrays)


@contextmanager
def _opened_checkpoint(folder: Path) -> Iterator[Any]:
    try:
        with np.load(folder / CHECKPOINT) as archive:
            yield archive
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError) as error:
        raise UserError(
            f"{folder / CHECKPOINT} is damaged ({error}). Restore it, or remove it to start again."
        ) from None


def load_checkpoint(folder: Path) -> tuple[State, list[float]]:
    """The state, and the loss of each step so far."""
    with _opened_checkpoint(folder) as archive:
        state = dict(archive)
        return state, state.pop("losses").tolist()


def saved_step(folder: Path) -> int:
    if not (folder / CHECKPOINT).exists():
        return 0
    with _opened_checkpoint(folder) as archive:
        return len(archive["losses"])


def write_losses(folder: Path, losses: list[float]) -> None:
    write_csv(folder / LOSSES, ("step", "loss"), ((step, f"{loss:.9g}") for step, loss in enumerate(losses, 1)))


def read_losses(folder: Path) -> np.ndarray:
    return np.array([float(line.partition(",")[2]) for line in (folder / LOSSES).read_text().splitlines()[1:]])


def remove_copy(folder: Path) -> None:
    """A pack that is no copy of ours stays. Stopped at any moment, it can be repeated."""
    for name in _STAGED_COPIES:
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    if _holds_copy(folder):
        outputs.remove_ours(folder / PACK, "pack")


def _holds_copy(folder: Path) -> bool:
    copy = copy_record(folder)  # none, if its removal has begun
    return (folder / PACK).is_dir() and (not copy or "source" in copy)


def has_leftovers(folder: Path) -> bool:
    """Whether a finished training's clean-up was cut short."""
    if "source" in record(folder) and _holds_copy(folder):
        return True
    return any((folder / name).exists() for name in (*_UNFINISHED, *_STAGED_COPIES))


def clean_up(folder: Path) -> None:
    if "source" in record(folder):
        remove_copy(folder)
    for name in _UNFINISHED:
        (folder / name).unlink(missing_ok=True)


def finish(folder: Path, outcome: TrainingOutcome) -> None:
    """The request goes too, as its paths are nothing to share, and so do the layers, which the model has."""
    _amend(folder, result=asdict(outcome), request=None, layers=None, scaling=None)
    clean_up(folder)
