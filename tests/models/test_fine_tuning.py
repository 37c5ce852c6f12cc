import shutil
from pathlib import Path

import numpy as np
import pytest
from engine_helpers import ENGINES
from helpers import rows_of

import insightface_cb
from insightface_cb.formats.mxnet_checkpoint import read_params
from insightface_cb.models.fine_tuning import read_pretrained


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


def test_what_cannot_be_fine_tuned_is_refused(trained, pack, cli):
    shutil.copytree(trained, "edited")
    graph = Path("edited/model-symbol.json")
    graph.write_text(graph.read_text().replace("0.0078125", "0.0039"))
    for options, message in (
        (["--init", trained / "model.onnx"], "is ONNX"),
        (["--init", trained, "--network", "r34"], "is tiny. Leave out --network r34"),
        (["--init", "edited"], "other layers"),
        (["--network", "tiny", "--batch-norm", "frozen"], "needs --init"),
    ):
        assert message in cli.fails("train", pack, "out", *options)
        assert not Path("out").exists()


def test_insightfaces_mobilefacenet_is_our_architecture(real):
    assert read_pretrained(real / "models/mobilefacenet/model,0").network == "mobilefacenet"
