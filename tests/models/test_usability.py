import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from insightface_cb.errors import UserError
from insightface_cb.formats import images
from insightface_cb.metrics import usability as usability_metric
from insightface_cb.metrics.usability import Usability
from insightface_cb.metrics.vectors import unit
from insightface_cb.models import usability as measuring
from insightface_cb.models.embedder import open_model
from insightface_cb.models.embeddings import USABILITY, read_embeddings
from insightface_cb.models.usability import COLUMNS, FAULTS, measure_usability
from tools import degradations, reference_crops, unusable_faces

WIDTH = 128
PLACES = unit(np.random.default_rng(0).normal(size=(3, 8)))
CHECK = Usability(PLACES, np.float32([0.3, 0.5, 0.7]), ("a", "b", "c"), np.eye(2, 8))


class Planted:
    """A model that puts each row of the reference crops near a place of its own, and other faces anywhere."""

    def __init__(self, common=0.0):
        self.rng = np.random.default_rng(0)
        self.places = unit(self.rng.normal(size=(len(FAULTS), WIDTH)))
        self.common = common * unit(self.rng.normal(size=(1, WIDTH)))
        self.calls = 0

    def faces(self, count):
        return unit(self.rng.normal(size=(count, WIDTH))) + self.common

    def unreadable(self, each):
        places = self.places.repeat(each, axis=0)
        return unit(places + 0.4 * unit(self.rng.normal(size=places.shape))) + self.common

    def __call__(self, crops):
        self.calls += 1
        return np.concatenate([self.unreadable(COLUMNS), self.faces(len(crops) - len(FAULTS) * COLUMNS)])


def test_the_reasons_agree_with_plain_cosines_across_blocks_and_lengths(rng, monkeypatch):
    monkeypatch.setattr(usability_metric, "_BLOCK", 7)
    np.save("features.npy", rng.normal(size=(100, 8)) * rng.uniform(0.01, 100, (100, 1)))
    features = np.load("features.npy", mmap_mode="r")
    excess = cosine_similarity(features, CHECK.places) - CHECK.cuts
    reasons = CHECK.reasons(features)
    assert 10 < len(reasons) < 90
    assert list(reasons) == [row for row in range(100) if (excess[row] > 0).any()]
    assert all(f"perhaps {'abc'[excess[row].argmax()]})" in reason for row, reason in reasons.items())


@given(st.data())
def test_damaged_bytes_are_refused_or_mean_the_same(data):
    content = bytearray(CHECK.to_bytes())
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[at:]
    else:
        content[at] ^= data.draw(st.integers(1, 255))
    try:
        read = Usability.from_bytes(bytes(content), "the file")
    except UserError as error:
        refusal = str(error)
    else:
        assert read.to_bytes() == CHECK.to_bytes()
        return
    assert refusal.startswith("the file is damaged")


def test_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(usability_metric, "_VERSION", 3)
        content = CHECK.to_bytes()
    with pytest.raises(UserError, match="version 3"):
        Usability.from_bytes(content)


def test_the_first_format_opens_with_no_directions():
    np.savez("check.npz", version=1, places=CHECK.places, cuts=CHECK.cuts, faults=CHECK.faults)
    read = Usability.from_bytes(Path("check.npz").read_bytes())
    assert (read.faults, read.directions.shape) == (CHECK.faults, (0, 8))


def test_the_directions_hold_the_one_along_which_distortions_move_a_face():
    model = Planted()
    moved_along = unit(model.rng.normal(size=(1, WIDTH)))
    clean = model.faces(measuring.CLEAN_ROWS * COLUMNS)
    bent = [clean + model.rng.normal(0, 0.5, (len(clean), 1)) * moved_along for _ in range(measuring.DISTORTIONS)]
    directions = measure_usability(lambda crops: np.vstack([model.unreadable(COLUMNS), clean, *bent])).directions
    np.testing.assert_allclose(directions @ directions.T, np.eye(len(directions)), atol=1e-5)
    assert np.linalg.norm(directions @ moved_along.T) > 0.99


def test_using_a_check_needs_no_opencv():
    code = "import sys, insightface_cb.metrics.usability; sys.exit('cv2' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.parametrize("common", [0, 0.5, 1, 3])
def test_planted_places_are_found_however_high_the_cosines_run(common):
    model = Planted(common)
    usability = Usability.from_bytes(measure_usability(model).to_bytes())
    reasons = usability.reasons(model.unreadable(1))
    assert all(fault in reasons[row] for row, fault in enumerate(FAULTS))
    assert len(usability.reasons(model.faces(2000))) <= 10


def test_a_model_is_measured_once_and_forgotten_with_it():
    model = Planted()
    with ThreadPoolExecutor(4) as threads:
        checks = list(threads.map(measure_usability, [model] * 8))
    assert (model.calls, len(set(map(id, checks)))) == (1, 1)
    key = id(model)
    del model
    gc.collect()
    assert key not in measuring._measured


@pytest.mark.parametrize("folder", ["v1/finished", "v2/tuned"])
def test_a_weak_model_refuses_no_face(folder):
    assert measure_usability(open_model(ROOT / "tests/release" / folder)).faults == ()


def test_a_model_that_uses_few_dimensions_refuses_no_face_though_the_drawn_faces_vary_little():
    model = Planted()
    drawn_look = 1.5 * np.eye(WIDTH)[-1]
    model.faces = lambda count: unit(model.rng.normal(size=(count, 6))) @ np.eye(6, WIDTH) + drawn_look
    assert measure_usability(model).faults == ()


@pytest.mark.parametrize("value", [0, 1, np.nan, np.inf])
def test_a_model_that_sees_nothing_refuses_no_face(value):
    usability = measure_usability(lambda crops: np.full((len(crops), WIDTH), value, np.float32))
    assert Usability.from_bytes(usability.to_bytes()).reasons(np.ones((2, WIDTH))) == {}


def test_the_shipped_crops_are_what_the_tool_draws():
    shipped, drawn = images.decode(measuring.REFERENCE_CROPS.read_bytes()), images.decode(reference_crops.sheet())
    difference = np.abs(shipped.astype(int) - drawn).reshape(len(FAULTS) + measuring.CLEAN_ROWS, -1)
    assert difference.mean(axis=1).max() < 3  # OpenCV's versions round differently


def test_an_embeddings_folder_carries_its_models_check(crops, cli, onnx_model):
    cli("embed", crops, "out", "--model", onnx_model)
    assert read_embeddings("out").usability.to_bytes() == measure_usability(open_model(onnx_model)).to_bytes()
    Path("out", USABILITY).write_bytes(CHECK.to_bytes())
    with pytest.raises(UserError, match="vectors of 8 numbers"):
        read_embeddings("out")


def test_real_blurred_or_distorted_strangers_get_no_name_and_good_faces_are_usable(real):
    embedder = open_model(real / "models/mobilefacenet/model,0")
    usability = measure_usability(embedder)
    lfw, cfp = read_embeddings(real / "lfw-embeddings"), read_embeddings(real / "cfp-embeddings")
    profiles = ["profile" in path for path in cfp.manifest.iter_paths()]
    assert unusable_faces.usable(usability, lfw.features).mean() >= 0.995
    assert unusable_faces.usable(usability, cfp.features[profiles]).mean() >= 0.95

    people, paths = unusable_faces.people_of(lfw, 1), list(lfw.manifest.iter_paths())
    clean = np.stack([lfw.features[rows[:3]] for rows in people if len(rows) >= 3])
    single = [rows[0] for rows in people if len(rows) == 1][:65]
    faces = np.stack([images.decode((real / "lfw/images" / paths[row]).read_bytes()) for row in single])
    rates = unusable_faces.trials(clean, embedder(degradations.degrade(faces, degradations.blur, 5)), usability, 2)
    assert rates.named <= 0.02 < 0.8 <= rates.named_without
    rates = unusable_faces.trials(clean, embedder(degradations.degrade(faces, degradations.waves, 3)), usability, 16)
    assert rates.named <= 0.04 < 0.1 <= rates.named_without
