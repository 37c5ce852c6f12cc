"""A training folder: its settings, its checkpoint while it runs, and its model when it is done."""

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
PACK = "pack"  # a source that is no pack of crops is copied here, until the training ends
FAILED = "failed.csv"
_NAMES = (RECORD, CHECKPOINT, LOSSES, VALIDATION, TENSORBOARD, CENTRES, SYMBOL, PARAMS, ONNX, PACK, FAILED)


@dataclass(frozen=True)
class Outcome:
    steps: int
    loss: float  # the mean over the last 2% of the steps

    @classmethod
    def of(cls, losses: list[float]) -> "Outcome":
        return cls(len(losses), float(np.mean(losses[-max(1, len(losses) // 50) :])))


def claim(folder: Path) -> None:
    outputs.claim(folder, "training", _NAMES)


def record(folder: Path) -> dict[str, Any]:
    return files.read_record(folder / RECORD, "training")


def _amend(folder: Path, **fields: object) -> None:
    files.write_record(folder / RECORD, "training", {**record(folder), **fields})


def stored_training(folder: Path) -> Training:
    try:
        return Training(**record(folder)["settings"])
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{folder / RECORD} is damaged, or has a setting of a later release ({error}). Restore it, or upgrade."
        ) from None


def result(folder: Path) -> Outcome | None:
    """None until the training has finished."""
    stored = record(folder).get("result")
    return Outcome(stored["steps"], stored["loss"]) if stored else None


def has_progress(folder: Path) -> bool:
    return bool(result(folder)) or (folder / CHECKPOINT).exists()


@contextmanager
def cleared_if_idle(folder: Path) -> Iterator[None]:
    """If the block fails on its input with nothing worth keeping, leave no new folder behind."""
    new = not folder.exists()
    try:
        yield
    except UserError:
        if new and not (has_progress(folder) or (folder / PACK).exists()):
            for name in (RECORD, files.MARKER):
                (folder / name).unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()
        raise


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
    copy = files.read_record(folder / PACK / "meta.json", "pack")  # release 0.1.0 named the source only there
    candidates = (stored.get("data"), stored.get("source"), copy.get("source"))
    if not any(names_images(candidate, source) for candidate in candidates):
        raise refuse_other(folder, "other images")


def trained_images(folder: Path, source: Manifest) -> int:
    """How many of the source's images could be used."""
    copy = files.read_record(folder / PACK / "meta.json", "pack")
    return int(record(folder).get("images") or copy.get("images") or len(source))


def begin(folder: Path, training: Training, images: Manifest, source: Manifest | None = None) -> None:
    """Note the settings and the images, or refuse if the folder holds work done with others.

    `source` is what the images were copied from, if they were.
    """
    if not has_progress(folder):
        claim(folder)
        files.write_record(folder / RECORD, "training", {"settings": key_of(training), "data": fingerprint(images)})
    check_settings(folder, training)
    if not names_images(record(folder).get("data"), images):
        raise refuse_other(folder, "other images")
    if result(folder):
        return
    if source is not None:
        _amend(folder, source=fingerprint(source), images=len(images))
    claim(folder)
    stored = stored_training(folder)
    if stored != training:
        stretch = {"until_step": saved_step(folder), "engine": stored.engine, "precision": stored.precision}
        _amend(folder, settings=key_of(training), earlier=[*record(folder).get("earlier", []), stretch])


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


def finish(folder: Path, outcome: Outcome) -> None:
    _amend(folder, result=asdict(outcome))
    (folder / CHECKPOINT).unlink(missing_ok=True)
