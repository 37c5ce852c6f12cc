"""A training folder remembers what was asked for, and its clean-up can be stopped at any moment."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
from engine_helpers import assert_identical, stopped_at
from helpers import contents, write_bin

import insightface_cb as cb
from insightface_cb.training import folder as runs

QUICK = {"network": "tiny", "batch_size": 4, "steps": 4}


class Killed(BaseException):
    """Nothing handles it."""


@contextmanager
def killed_in(function):
    with mock.patch(f"insightface_cb.{function}", side_effect=Killed), pytest.raises(Killed):
        yield


def steps_scored(trained):
    return [score.step for score in trained.validation]


@pytest.fixture(scope="module")
def fine_tuning(crops, trained, tmp_path_factory):
    """Its source and options, and its folder after an unbroken run."""
    place = tmp_path_factory.mktemp("fine-tuning")
    photos = sorted(crops.glob("Person_[A-C]/*.jpg"))
    lines = [f"{photo.parent.name},p{row % 2},{photo}\n" for row, photo in enumerate(photos)]
    (place / "list.csv").write_text("".join(["person,identity,path\n", *lines]))
    options = {"init": trained, "epochs": 0.5, "batch_size": 4, "devices": "cpu,cpu", "identity_column": "person"}
    options |= {"validate": write_bin(place / "pairs.bin"), "validate_every": 2, "engine": "mxnet"}
    return place / "list.csv", options, cb.train(place / "list.csv", place / "whole", **options)


@pytest.mark.mxnet
@pytest.mark.parametrize(
    "work",
    [
        "pipeline.training.read_pretrained",
        "pipeline.training.pack_subset",
        "engines.job.mean_embeddings",
        "training.schedule.margin",
    ],
)
def test_killed_before_its_first_step_it_resumes_as_it_was_asked(fine_tuning, work):
    source, options, whole = fine_tuning
    with killed_in(work):
        cb.train(source, "out", **options)
    resumed = cb.train(source, "out")
    assert (resumed.settings, resumed.validation) == (whole.settings, whole.validation)
    assert_identical("out", whole.path)
    assert str(source.parent).encode() not in b"".join(contents("out").values())


def test_before_the_first_checkpoint_a_setting_may_change_and_the_others_stay(pack, cli):
    with killed_in("training.schedule.margin"):
        cb.train(pack, "out", network="tiny", batch_size=4, epochs=9, seed=3)
    settings = cli("train", pack, "out", "--steps", 1, "--loss", "cosface")["settings"]
    assert [settings[name] for name in ("network", "seed", "steps", "margin")] == ["tiny", 3, 1, 0.35]
    assert "as asked before for out: --network tiny --batch-size 4 --seed 3" in cli.err


def test_a_fine_tuning_takes_over_no_setting_of_a_training_from_scratch(pack, trained):
    with killed_in("training.schedule.margin"):
        cb.train(pack, "out", **QUICK, learning_rate=0.2)
    assert cb.train(pack, "out", init=trained, steps=1, batch_size=2).settings.learning_rate == 5e-4


def test_a_refused_or_killed_call_with_other_settings_leaves_no_trace(pack, cli):
    with stopped_at(2):
        cb.train(pack, "out", **QUICK)
    before = contents("out")
    assert "seed 0, not 1" in cli.fails("train", pack, "out", "--seed", 1, "--checkpoint-every", 7)
    assert contents("out") == before
    with killed_in("pipeline.training.open_source"):
        cb.train(pack, "out", seed=1)
    Path("out", runs.CHECKPOINT).unlink()  # as the message on a damaged one advises
    settings = cb.train(pack, "out").settings
    assert (settings.network, settings.steps, settings.seed) == ("tiny", 4, 0)


def test_an_earlier_releases_folder_with_no_checkpoint_keeps_its_settings(cli):
    release = Path(__file__).parents[1] / "release"
    shutil.copytree(release / "v2/interrupted-tuning", "out", ignore=shutil.ignore_patterns(runs.CHECKPOINT))
    assert "Give --init again" in cli.fails("train", release / "v1/crops", "out")
    result = cli("train", release / "v1/crops", "out", "--init", release / "v2/tuned", "--steps", 1)
    assert (result["settings"]["network"], result["settings"]["batch_size"]) == ("tiny-mobile", 8)


def test_resuming_keeps_validating_from_any_folder_and_makes_up_a_missed_score(pack, cli, monkeypatch):
    write_bin(Path("pairs.bin"))
    with stopped_at(2):
        cb.train(pack, "out", **QUICK, validate="pairs.bin", validate_every=2)
    shutil.copytree("out", "other")
    monkeypatch.chdir("other")
    assert steps_scored(cb.train(pack, "../out")) == [2, 4]
    monkeypatch.chdir("..")
    Path("pairs.bin").unlink()
    assert "pairs.bin does not exist. Give --validate" in cli.fails("train", pack, "other")
    assert steps_scored(cb.train(pack, "other", validate_every=0)) == []


@pytest.mark.parametrize("options", [["--validate-every", 2], ["--allow-overlap"]])
def test_an_option_of_the_validation_needs_one(pack, cli, options):
    assert f"{options[0]} needs --validate" in cli.fails("train", pack, "out", *options)
    assert not Path("out").exists()


def test_stopped_at_any_moment_of_the_clean_up_a_rerun_leaves_no_face(crops, monkeypatch):
    source = cb.sample(cb.open_source(crops), cb.Balanced(3, 3))
    moments = []

    def after_a_snapshot(remove):
        def removing(*arguments, **options):
            if runs.result(Path("out")):
                moments.append(shutil.copytree("out", f"moment {len(moments)}"))
            return remove(*arguments, **options)

        return removing

    with monkeypatch.context() as patch:
        for name in ("unlink", "rmdir"):
            patch.setattr(Path, name, after_a_snapshot(getattr(Path, name)))
        cb.train(source, "out", **QUICK, checkpoint_every=0)
    assert b"JFIF" in Path(moments[0], "pack/train.rec").read_bytes()
    assert len(moments) > 7
    for moment in moments:
        cb.train(source, moment)
        assert contents(moment) == contents("out")
        assert sorted(os.listdir(moment)) == sorted(os.listdir("out"))
    assert not any(b"JFIF" in content for content in contents("out").values())

    cb.pack(crops, "out/pack", depth=2)  # the user's own
    cb.train(source, "out")
    assert Path("out/pack/train.rec").exists()


def test_the_copy_of_a_source_that_was_given_up_goes_too(crops, pack):
    with killed_in("training.schedule.margin"):
        cb.train(crops, "out", **QUICK)
    shutil.copytree("out/pack", "out/.pack.partial/pack")  # what a kill during a second copy leaves
    cb.train(pack, "out")
    assert not any(b"JFIF" in content for content in contents("out").values())
    assert "request" not in json.loads(Path("out", runs.RECORD).read_text())
