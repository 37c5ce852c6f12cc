"""What IJB-C and MegaFace share: one check of all their images, and embedding that resumes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from insightface_cb.data import image_hashes
from insightface_cb.data.crops import NO_FACE, Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import fingerprint
from insightface_cb.faces.alignment import ALIGNMENT_VERSION, BAD_LANDMARKS
from insightface_cb.faces.detection import Detector
from insightface_cb.models.embeddings import Embedder, embed_rows
from insightface_cb.system.files import atomic_file, digest, locked
from insightface_cb.system.progress import Progress


def _refuse_broken(cropper: Cropper) -> None:
    """A set this large has a few images without a usable face. Anything else is a damaged copy."""
    broken = [row for row, why in cropper.failed.items() if why not in (NO_FACE, BAD_LANDMARKS)]
    if broken:
        raise cropper.error(f"{len(broken):,} of the test set's images cannot be used", broken[0])
    misplaced = [row for row, why in cropper.failed.items() if why == BAD_LANDMARKS]
    if len(misplaced) > max(3, len(cropper.manifest) // 100):
        raise cropper.error(f"The landmarks do not fit {len(misplaced):,} of the test set's images", misplaced[0])


def _faces_file(cache: Path, images: str) -> Path:
    return cache / f"faces-{digest([ALIGNMENT_VERSION, image_hashes.VERSION, images])}.npz"


@dataclass(frozen=True)
class CheckedImages:
    faceless: int  # how many have no usable face
    hashes: np.ndarray


def check_images(manifest: Manifest, detector: Detector, cache: Path) -> CheckedImages:
    """Crop every image once, and keep what the detector found in `cache`."""
    path = _faces_file(cache, fingerprint(manifest, cache))
    with locked(path):
        if not path.exists():
            cropper = image_hashes.HashingCropper(manifest, detector)
            progress = Progress("checking", len(manifest))
            detected = np.full((len(manifest), 5, 2), np.nan)
            for crops in cropper.batches(np.arange(len(manifest))):
                for crop in crops:
                    if crop.face:
                        detected[crop.row] = crop.face.landmarks
                progress.advance(len(crops))
            _refuse_broken(cropper)
            with atomic_file(path) as file:
                np.savez_compressed(file, detected=detected, faceless=len(cropper.failed), hashes=cropper.hashes)
    with np.load(path) as archive:
        return CheckedImages(int(archive["faceless"]), archive["hashes"])


def cached_features(
    manifest: Manifest, embedder: Embedder, detector: Detector, cache: Path
) -> tuple[np.ndarray, list[int]]:
    """Memory-mapped vectors for every row, and the rows without a usable face, whose vectors are zero."""
    images = fingerprint(manifest, cache)
    if manifest.landmarks is None and _faces_file(cache, images).exists():
        with np.load(_faces_file(cache, images)) as archive:
            manifest = replace(manifest, landmarks=archive["detected"])
    key = [ALIGNMENT_VERSION, embedder.fingerprint, images]
    if getattr(embedder, "precision", None) == "bf16":  # recipes share this cache, and score in fp32
        key.append("bf16")
    path = cache / f"{digest(key)}.npy"
    cropper = Cropper(manifest, detector)
    with locked(path):
        features = embed_rows(cropper, embedder, path)
    _refuse_broken(cropper)
    return features, sorted(cropper.failed)
