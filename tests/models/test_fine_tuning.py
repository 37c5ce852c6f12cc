from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from engine_helpers import ENGINES, assert_identical, stopped_at
from helpers import face, rows_of

import insightface_cb
from insightface_cb.formats.mxnet_checkpoint import read_params
from insightface_cb.models import fine_tuning
from insightface_cb.specs import ModelSpec
from insightface_cb.training import history

CROPS = np.array([face(person) for person in range(3)])


def folded(model, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = path
    onnxruntime.InferenceSession(model, options)
    return path


@pytest.mark.parametrize("engine", ENGINES)
def test_it_starts_from_the_model_and_from_each_identitys_mean(trained, pack, cli, engine):
    result = cli("train", pack, "out", "--init", trained, "--learning-rate", 1e-9, "--steps", 1, "--engine", engine)
    assert [result["settings"][name] for name in ("network", "weight_decay", "batch_size")] == ["tiny", 0, 64]
    before, after = (read_params(Path(folder, "model-0000.params")) for folder in (trained, "out"))
    for name in (name for name in before if name.startswith("arg:")):
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)
    cli("embed", pack, "vectors", "--model", trained, "--no-mirror")
    features = np.load("vectors/features.npy")
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    names = np.array([row["identity"] for row in rows_of("vectors/manifest.csv")])
    means = np.array([features[names == name].mean(axis=0) for name in np.unique(names)])
    np.testing.assert_allclose(np.load("out/centres.npy"), means / np.linalg.norm(means, axis=1)[:, None], atol=1e-4)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("options", "kept"), [([], True), (["--batch-norm", "updated"], False)])
def test_by_default_the_models_statistics_are_kept(trained, pack, cli, engine, options, kept):
    cli("train", pack, "out", "--init", trained, "--steps", 2, "--device-batch", 32, "--engine", engine, *options)
    before, after = (read_params(Path(folder, "model-0000.params")) for folder in (trained, "out"))
    assert {np.array_equal(before[name], after[name]) for name in before if name.startswith("aux:")} == {kept}
    assert not np.array_equal(before["arg:conv0_weight"], after["arg:conv0_weight"])


def test_by_default_it_takes_two_epochs(trained, crops):
    subset = insightface_cb.sample(insightface_cb.open_source(crops), insightface_cb.Balanced(4, 4))
    tuned = insightface_cb.train(subset, "out", init=trained, batch_size=8)
    assert (tuned.steps, tuned.settings.learning_rate) == (4, 5e-4)
    with pytest.raises(insightface_cb.UserError, match="another model to start from"):
        insightface_cb.train(subset, "out", init=tuned)


def test_what_cannot_be_fine_tuned_is_refused(trained, onnx_model, pack, cli):
    for options, message in (
        (["--init", onnx_model], "cannot be fine-tuned"),
        (["--init", trained / "model.onnx", "--network", "r34"], "is tiny. Leave out --network r34"),
        (["--network", "tiny", "--batch-norm", "frozen"], "needs --init"),
        (["--network", "imported"], "needs --init"),
        (["--network", "tiny", "--channels", "bgr"], "needs --init"),
    ):
        assert message in cli.fails("train", pack, "out", *options)
        assert not Path("out").exists()


def test_an_import_that_gives_other_vectors_is_refused(trained, monkeypatch):
    import_network = fine_tuning.import_network

    def with_other_slopes(*arguments):
        network, weights = import_network(*arguments)
        return network, {**weights, "relu0_gamma": weights["relu0_gamma"] + 0.1}

    monkeypatch.setattr(fine_tuning, "import_network", with_other_slopes)
    with pytest.raises(insightface_cb.UserError, match="other vectors"):
        fine_tuning.read_pretrained(ModelSpec(trained))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_folded_model_resumes_without_its_file_and_is_replaced_by_one_that_takes_the_same(trained, pack, cli, engine):
    given = onnx.load(folded(trained / "model.onnx", "given.onnx"))
    del given.graph.node[:2]  # its own scaling, so that it takes −1…1
    given.graph.node[0].input[0] = "data"
    onnx.save(given, "given.onnx")
    takes = {"input_range": "-1..1", "channels": "bgr"}
    before = insightface_cb.open_model("given.onnx", mirror=False, **takes)(CROPS)
    options = {"init": "given.onnx", "steps": 4, "batch_size": 4, "loss": "adaface", "engine": engine, **takes}
    options["learning_rate"] = 1e-6
    whole = insightface_cb.train(pack, "whole", **options)
    assert (whole.settings.network, whole.settings.optimiser) == ("imported", "lars")
    with stopped_at(2):
        insightface_cb.train(pack, "out", **options)
    cli("export", "out", "early.onnx")
    Path("given.onnx").unlink()
    insightface_cb.train(pack, "out", **options)
    assert_identical("out", "whole")

    as_given = (CROPS[..., ::-1].transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)
    (after,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {"data": as_given})
    assert 0 < np.linalg.norm(after - before) < 0.01 * np.linalg.norm(before[0] - before[1])
    opened = [insightface_cb.open_model(model, mirror=False) for model in ("out", "out/model.onnx")]
    assert opened[0].fingerprint == opened[1].fingerprint
    for model in opened:
        np.testing.assert_allclose(model(CROPS), after, atol=1e-4 * abs(after).max())
    assert "takes RGB" in cli.fails("embed", pack, "vectors", "--model", "out", "--channels", "bgr")


def test_an_onnx_file_passes_on_its_record_of_images(trained, crops):
    few = insightface_cb.sample(insightface_cb.open_source(crops), insightface_cb.Balanced(2, 2))
    insightface_cb.train(few, "out", init=folded(trained / "model.onnx", "given.onnx"), input_range="0..255", steps=1)
    assert history.of_model([Path("out/model.onnx")]).images >= history.of_folder(trained).images > len(few)


def test_insightfaces_mobilefacenet_is_read_folded_or_not(real):
    checkpoint = real / "models/mobilefacenet/model,0"
    models = (checkpoint, folded(insightface_cb.export(checkpoint, "plain.onnx").path, "folded.onnx"))
    found = [fine_tuning.read_pretrained(ModelSpec(model)).settings for model in models]
    assert [(one["network"], one["optimiser"]) for one in found] == [("mobilefacenet", "sgd"), ("imported", "lars")]
