"""A training remembers its images, and does not validate on them."""

import shutil
from pathlib import Path

import pytest
from engine_helpers import stopped_at
from helpers import contents, face

import insightface_cb as cb
from insightface_cb.formats import images

QUICK = ("--network", "tiny", "--batch-size", 4, "--steps", 2, "--validate-every", 2)


@pytest.fixture(autouse=True)
def _split(_elsewhere):
    for person in range(24):
        folder = Path("photos", f"Somebody {chr(65 + person)}")
        folder.mkdir(parents=True)
        for shot in range(2):
            (folder / f"{shot}.jpg").write_bytes(images.encode(face(500 + person, shot)))
    cb.split("photos", "held", people=20)


def test_validating_on_trained_images_is_refused_and_leaves_nothing(cli):
    error = cli.fails("train", "photos", "out", *QUICK, "--validate", "held")
    assert "40 of the 40 images" in error and "--allow-overlap" in error
    assert not Path("out").exists()
    assert cli("train", "held/train.csv", "out", *QUICK, "--validate", "held")["trained_on"] == 0
    assert ": 0 of its 20 people" in cli.err
    assert not any(b"Somebody" in content for content in contents("out").values())


def test_it_can_be_allowed_and_then_every_score_says_so(cli):
    with stopped_at(1):
        cb.train("photos", "out", network="tiny", batch_size=4, steps=2, validate="held", allow_overlap=True)
    shutil.copytree("held", "other")
    assert "--allow-overlap" in cli.fails("train", "photos", "out", "--validate", "other")  # it was for those pairs
    assert "% (trained on 40 of its images)" in cli.text("train", "photos", "out")
    assert cli.err.count("(trained on 40 of its images)") == 2
    assert "20 of its 20 people are in the training set too" in cli.err
    assert cli("train", "photos", "out")["trained_on"] == 40


def test_a_fine_tuning_remembers_the_images_of_the_model_that_it_started_from(cli):
    cb.train("photos", "base", network="tiny", batch_size=4, steps=1)
    tuning = ("train", "held/train.csv", "tuned", "--init", "base", "--steps", 1, "--batch-size", 4)
    assert "40 of the 40 images" in cli.fails(*tuning, "--validate", "held")
    assert cli(*tuning)["trained_on"] is None
    shutil.rmtree("base")
    shutil.copy("tuned/model.onnx", "alone.onnx")
    for model in ("tuned", "alone.onnx"):
        assert "40 of the 40 images" in cli.fails("verify", "held", "--model", model)
