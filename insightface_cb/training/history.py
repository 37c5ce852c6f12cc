"""What a model was trained on: short hashes of the images, and no names.

A training folder keeps them all. Its ONNX files, which travel alone, carry them too, or a sample of a large set.
"""

import base64
import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from insightface_cb.data import image_hashes
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.errors import UserError
from insightface_cb.system.files import atomic_file

FILE = "trained_on.npz"
MOST_IN_ONNX = 1 << 16  # hashes, which take 1.4 MB there
_PROPERTY = "insightface_cb.trained_on"


@dataclass(frozen=True, eq=False)
class History:
    """The images of a training, and of every training that it fine-tunes."""

    hashes: np.ndarray
    images: int  # more than there are hashes, if those are a sample
    from_scratch: bool  # whether it reaches back to the initial weights

    @property
    def is_known(self) -> bool:
        return self.from_scratch or self.images > 0

    @property
    def gap(self) -> str | None:
        """Why the model may have been trained on images that `hashes` lacks."""
        if not self.is_known:
            return "the model has no record of its training images"
        gaps = []
        if not self.from_scratch:
            gaps.append("the model was fine-tuned from one that has no record of its training images")
        if len(self.hashes) < self.images:
            gaps.append(f"this copy of the model records {len(self.hashes):,} of its {self.images:,} training images")
        return ", and ".join(gaps) or None

    def followed_by(self, crops: Manifest) -> "History":
        """The history after a training on a pack of crops."""
        hashes = np.concatenate([self.hashes, image_hashes.hash_images(ImageReader(crops), crops_only=True)])
        distinct = np.unique(hashes.view(f"V{image_hashes.BYTES}"))  # sorted, so the order tells nothing of who is who
        return History(distinct.view(np.uint8).reshape(-1, image_hashes.BYTES), len(distinct), self.from_scratch)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(
            buffer, version=image_hashes.VERSION, hashes=self.hashes, images=self.images, from_scratch=self.from_scratch
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, source: Path) -> "History":
        try:
            with np.load(io.BytesIO(content)) as stored:
                version = int(stored["version"])
                history = cls(stored["hashes"], int(stored["images"]), bool(stored["from_scratch"]))
        except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
            raise UserError(f"{source}: the record of the training images is damaged. Restore the file.") from None
        if version != image_hashes.VERSION:
            raise UserError(f"{source} has format version {version}, which this release cannot read. Upgrade.")
        return history

    def save(self, folder: Path) -> None:
        with atomic_file(folder / FILE) as file:
            file.write(self.to_bytes())


UNTRAINED = History(image_hashes.blank_hashes(0), 0, from_scratch=True)
UNKNOWN = History(image_hashes.blank_hashes(0), 0, from_scratch=False)


def of_folder(folder: Path) -> History:
    """`UNKNOWN` for a training of a release that kept no record."""
    path = folder / FILE
    return History.from_bytes(path.read_bytes(), path) if path.is_file() else UNKNOWN


def _in_onnx(path: Path) -> History:
    try:
        properties = {item.key: item.value for item in onnx.load_model_from_string(path.read_bytes()).metadata_props}
    except DecodeError:  # opening the model reports it
        return UNKNOWN
    return History.from_bytes(base64.b64decode(properties[_PROPERTY]), path) if _PROPERTY in properties else UNKNOWN


def of_model(files: Sequence[Path]) -> History:
    """`files` are a MODEL's."""
    path = files[-1].resolve()
    if path.suffix.lower() != ".onnx":
        return of_folder(path.parent)
    carried = _in_onnx(path)
    if len(carried.hashes) < carried.images:
        whole = of_folder(path.parent)
        if np.array_equal(_sample(whole).hashes, carried.hashes):
            return whole
    return carried


def _sample(history: History) -> History:
    count = len(history.hashes)
    if count <= MOST_IN_ONNX:
        return history
    return replace(history, hashes=history.hashes[np.arange(MOST_IN_ONNX) * count // MOST_IN_ONNX])


def with_history(content: bytes, history: History) -> bytes:
    """An ONNX model that carries its history among its properties."""
    if not history.is_known:
        return content
    model = onnx.load_model_from_string(content)
    model.metadata_props.add(key=_PROPERTY, value=base64.b64encode(_sample(history).to_bytes()).decode())
    return model.SerializeToString()
