"""Real faces in the forms in which test sets are downloaded."""

import pickle
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from insightface_cb.commands.scoring import verify
from insightface_cb.errors import UserError
from insightface_cb.evaluation.pair_lists import read_pair_list
from insightface_cb.formats import images
from insightface_cb.models.embedder import open_model


@pytest.fixture(scope="module")
def model(real):
    return open_model(real / "models/mobilefacenet/model,0")


def test_cfp_is_aligned_by_its_fiducials(real, model):
    Path("cfp/Protocol").mkdir(parents=True)
    Path("cfp/Data").symlink_to(real / "cfp-originals/Data")
    for letter in "FP":
        shutil.copy(real / f"cfp/Protocol/Pair_list_{letter}.txt", "cfp/Protocol")
    for kind in ("same", "diff"):  # the photos at hand are those of the first fold
        lines = (real / f"cfp/Protocol/Split/FP/01/{kind}.txt").read_text().splitlines()
        for fold in range(10):
            file = Path(f"cfp/Protocol/Split/FP/{fold + 1:02d}/{kind}.txt")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("\n".join(lines[35 * fold : 35 * fold + 2]))
    expected = verify("cfp", embeddings=real / "cfp-embeddings").main.cosines
    assert np.median(abs(verify("cfp", model).main.cosines - expected)) < 0.02


@pytest.fixture
def twenty(real):
    """A list of twenty pairs of LFW's first fold, and their cosines on the reference crops."""
    lines = (real / "lfw/pairs.txt").read_text().splitlines()[1:]
    Path("pairs.txt").write_text("\n".join(line for at in range(0, 70, 7) for line in (lines[at], lines[300 + at])))
    return read_pair_list(Path("pairs.txt")), verify("pairs.txt", embeddings=real / "lfw-embeddings").main.cosines


@pytest.mark.parametrize(
    ("folder", "side", "tolerance"), [("lfw", 160, 0.01), ("lfw", 224, 0.01), ("photos", 224, 0.04)]
)
def test_a_bin_of_larger_crops_is_resized_and_one_of_photos_aligned(real, model, twenty, folder, side, tolerance):
    listed, expected = twenty
    pictures = [images.decode((real / folder / f"images/{image}.jpg").read_bytes()) for image in listed.images]
    encoded = [images.encode(cv2.resize(pixels, (side, side), interpolation=cv2.INTER_CUBIC)) for pixels in pictures]
    Path("x.bin").write_bytes(pickle.dumps((encoded, listed.same.tolist())))
    assert np.median(abs(verify("x.bin", model).main.cosines - expected)) < tolerance


def test_landmarks_of_another_copy_are_refused(real, model, twenty):
    listed, expected = twenty
    landmarks = real / "photos/landmarks.txt"
    cosines = verify("pairs.txt", model, images=real / "photos", landmarks=landmarks).main.cosines
    assert np.median(abs(cosines - expected)) < 0.01
    for image in listed.images:
        file = Path("other", f"{image}.jpg")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(images.encode(images.decode((real / f"photos/images/{image}.jpg").read_bytes())[26:, 26:]))
    with pytest.raises(UserError, match="do not lie on the faces"):
        verify("pairs.txt", model, landmarks=landmarks)
