"""The `train` command on one machine."""

import errno
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from engine_helpers import ENGINES, SMALL, assert_identical, stopped_at
from helpers import contents, rows_of, wait_for, write_bin

import insightface_cb
from insightface_cb.training import folder as runs
from insightface_cb.training import schedule

QUICK = ("--network", "tiny", "--batch-size", 4, "--steps", 4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("loss", "share"), [("softmax", 0.4), ("arcface", 0.6)])
def test_training_learns(pack, cli, engine, loss, share):
    options = ("--network", "tiny", "--loss", loss, "--epochs", 5, "--batch-size", 16, "--learning-rate", 0.02)
    result = cli("train", pack, "out", *options, "--engine", engine)
    losses = runs.read_losses(Path("out"))
    assert result["steps"] == len(losses) == 36
    assert losses[-5:].mean() < share * losses[:3].mean()
    assert ("scale 16 (paper: 64)" in cli.err) == (loss == "arcface")


@pytest.mark.parametrize("engine", ENGINES)
def test_killed_stopped_and_interrupted_it_ends_bit_identical(pack, cli, spawn, engine):
    broken = Path("broken")
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        reached = runs.saved_step(broken)
        process = spawn("train", pack, broken, *SMALL, "--engine", engine, "--checkpoint-every", 0)
        wait_for(lambda: runs.saved_step(broken) >= reached + 3)  # noqa: B023
        if number == signal.SIGKILL:  # in the middle of a save
            wait_for(lambda: Path("broken/.checkpoint.npz.partial").exists() or runs.result(broken))
        process.send_signal(number)
        error = process.communicate(timeout=60)[1]
        assert number == signal.SIGKILL or f"Saved step {runs.saved_step(broken)} " in error
    cli("train", pack, broken)
    cli("train", pack, "whole", *SMALL, "--engine", engine)
    assert_identical(broken, "whole")
    assert not (broken / runs.CHECKPOINT).exists()


@pytest.mark.mxnet
def test_it_resumes_on_fewer_devices_with_the_stored_settings(pack, cli):
    options = ("--network", "tiny", "--batch-size", 8, "--steps", 6, "--sampler", "identity")
    with stopped_at(3):
        insightface_cb.train(pack, "out", network="tiny", batch_size=8, steps=6, sampler="identity", devices="cpu,cpu")
    assert cli("train", pack, "out", *options, "--devices", "cpu")["settings"]["device_batch"] == 4
    cli("train", pack, "two", *options, "--devices", "0,1")
    cli("train", pack, "one", *options, "--devices", "cpu", "--device-batch", 4)
    assert_identical("out", "two")
    assert_identical("one", "two")


@pytest.mark.torch
def test_fp16_resumes_exactly(pack):
    settings = {"network": "tiny", "batch_size": 2, "steps": 4, "precision": "fp16"}
    with stopped_at(2):
        insightface_cb.train(pack, "out", **settings)
    assert insightface_cb.train(pack, "out").settings.engine == "torch"
    insightface_cb.train(pack, "whole", **settings)
    assert_identical("out", "whole")


@pytest.mark.mxnet
@pytest.mark.torch
@pytest.mark.parametrize(("first", "second"), [("mxnet", "torch"), ("torch", "mxnet")])
def test_the_other_engine_resumes_only_when_asked(pack, first, second):
    with stopped_at(2):
        insightface_cb.train(pack, "out", network="tiny", batch_size=8, steps=4, learning_rate=1e-3, engine=first)
    shutil.copytree("out", "same")
    assert insightface_cb.train(pack, "same").settings.engine == first
    assert insightface_cb.train(pack, "out", engine=second).settings.engine == second
    assert runs.read_losses(Path("out")) == pytest.approx(runs.read_losses(Path("same")), rel=1e-3)
    assert runs.record(Path("out"))["earlier"] == [{"until_step": 2, "engine": first, "precision": "fp32"}]


def test_a_finished_folder_is_left_alone_and_other_settings_are_refused(trained, pack, cli, crops):
    before = contents(trained)
    assert cli("train", pack, trained, "--network", "tiny", "--steps", 12, "--batch-size", 8)["steps"] == 12
    assert "seed 0, not 1" in cli.fails("train", pack, trained, "--seed", 1)
    assert "steps 12, not 14" in cli.fails("train", pack, trained, "--epochs", 1)
    cli("pack", crops, "other", "--depth", 4)
    assert "other images" in cli.fails("train", "other", trained)
    assert "other images" in cli.fails("train", crops, trained)
    assert contents(trained) == before


def test_no_face_stays_in_the_folder_and_the_command_can_be_repeated(own_crops, cli):
    (own_crops / "Person_A/broken.jpg").write_bytes(b"no image")
    command = ("train", own_crops, "out", "--network", "tiny", "--batch-size", 19, "--epochs", 0.251)
    result = cli(*command)
    kept = contents("out")
    assert not any(b"JFIF" in content for content in kept.values())
    assert not Path("out/pack").exists()
    assert [Path(row["path"]).name for row in rows_of("out/failed.csv")] == ["broken.jpg"]
    assert cli(*command) == result
    assert contents("out") == kept
    shutil.copy(own_crops / "Person_B/Person_B_0001.jpg", own_crops / "Person_A/Person_A_0001.jpg")
    assert "other images" in cli.fails(*command)


def test_validation_changes_no_weight_and_writes_its_curves(pack, cli):
    from tensorboardX.proto.event_pb2 import Event

    write_bin(Path("pairs.bin"))
    with stopped_at(3):
        insightface_cb.train(pack, "out", network="tiny", batch_size=4, steps=4, validate="pairs.bin", validate_every=2)
    assert "has not finished" in cli.fails("embed", pack, "vectors", "--model", "out")
    cli("export", "out", "early.onnx")
    assert "checkpoint of step 3" in cli.err
    assert cli("verify", "pairs.bin", "--model", "out") == cli("verify", "pairs.bin", "--model", "early.onnx")
    result = cli("train", pack, "out")
    cli("train", pack, "plain", *QUICK)
    assert_identical("out", "plain")
    scores = [(int(row["step"]), float(row["accuracy"])) for row in rows_of("out/validation.csv")]
    assert scores == [(score["step"], score["accuracy"]) for score in result["validation"]]
    assert [step for step, _ in scores] == [2, 4]
    assert f'"accuracy": {scores[1][1]}' in json.dumps(cli("verify", "pairs.bin", "--model", "out"))

    logged = {}
    for path in sorted(Path("out/tensorboard").iterdir()):
        rest = path.read_bytes()
        while rest:  # a length and its checksum, then an event and its checksum
            size = int.from_bytes(rest[:8], "little")
            event = Event.FromString(rest[12 : 12 + size])
            logged |= {(value.tag, event.step): value.simple_value for value in event.summary.value}
            rest = rest[16 + size :]
    assert [logged["loss", step] for step in (1, 2, 3, 4)] == pytest.approx(runs.read_losses(Path("out")))
    assert [logged[f"accuracy/{result['validation'][0]['name']}", step] for step in (2, 4)] == [s for _, s in scores]


def test_bad_pairs_stop_it_before_any_work(pack, cli):
    Path("pairs.bin").write_bytes(b"no pickle")
    assert "pairs.bin" in cli.fails("train", pack, "out", *QUICK, "--validate", "pairs.bin")
    assert not Path("out").exists()


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(pack, cli, monkeypatch):
    monkeypatch.setattr(schedule, "margin", lambda _, step: np.nan if step == 3 else 0.5)
    error = cli.fails("train", pack, "out", *SMALL, "--checkpoint-every", 0)
    assert "not finite at step 4. The checkpoint of step 3 is kept. Try a lower --learning-rate" in error
    assert runs.saved_step(Path("out")) == 3


def test_a_full_disk_keeps_the_last_good_checkpoint(pack, cli, spawn, monkeypatch):
    resource = pytest.importorskip("resource")
    save = np.savez

    def filling(file, **arrays):
        save(file, **arrays)
        if len(arrays.get("losses", ())) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", filling)
    command = ("train", pack, "out", *SMALL, "--checkpoint-every", 0)
    assert "No space left on device). The checkpoint of step 2 is kept" in cli.fails(*command)
    before = Path("out", runs.CHECKPOINT).read_bytes()
    capped = spawn(*command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))
    assert "step 2 is kept" in capped.communicate(timeout=120)[1]
    assert Path("out", runs.CHECKPOINT).read_bytes() == before
