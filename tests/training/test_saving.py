import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from engine_helpers import run_in_mxnet
from helpers import face

from insightface_cb.models.embedder import open_model
from insightface_cb.specs import NETWORKS, Training
from insightface_cb.training.architectures import architecture
from insightface_cb.training.layers import is_statistic
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.saved_model import save_model
from insightface_cb.training.state import initial_state, weights_of


@pytest.mark.parametrize(
    ("name", "count"), [("r18", 24_025_600), ("r34", 34_139_328), ("r50", 43_590_848), ("r100", 65_156_160)]
)
def test_the_resnets_are_insightfaces_size(name, count):
    assert sum(math.prod(shape) for key, shape in architecture(name).shapes.items() if not is_statistic(key)) == count


def test_every_network_is_described():
    assert {architecture(name).size for name in NETWORKS} == {128, 512}


@pytest.mark.mxnet
@pytest.mark.parametrize("name", ["tiny", "tiny-mobile", "mobilefacenet"])
def test_the_trained_the_saved_and_the_exported_network_agree(rng, name):
    from insightface_cb.engines.mxnet.learner import Learner, nd

    training = Training(name, batch_size=2)
    state = initial_state(training, 2)
    state = {key: value + rng.uniform(0, 0.01, value.shape).astype(np.float32) for key, value in state.items()}
    state["fc1_running_var"] *= 1000
    weights = weights_of(architecture(name), state)
    save_model(architecture(name), weights, Path())
    learner = Learner(training, state, ["cpu"], ProcessGroup())
    for key in filter(is_statistic, weights):
        learner.parameters[key].set_data(nd.array(weights[key]))
    crops = np.array([face(person) for person in range(3)])
    batch = crops.transpose(0, 3, 1, 2).astype(np.float32)
    expected = learner.network(nd.array(batch)).asnumpy()
    tolerance = {"atol": 1e-4 * abs(expected).max()}
    np.testing.assert_allclose(run_in_mxnet("model-symbol.json", "model-0000.params", crops), expected, **tolerance)
    for count in (1, 3):
        found = onnxruntime.InferenceSession("model.onnx").run(None, {"data": batch[:count]})[0]
        np.testing.assert_allclose(found, expected[:count], **tolerance)


def test_a_folders_onnx_is_its_export_and_tells_insightfaces_loader_to_feed_it_pixels(trained, cli):
    cli("export", trained, "model.onnx")
    assert Path("model.onnx").read_bytes() == (trained / "model.onnx").read_bytes()
    model = onnx.load("model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {"Sub", "Mul"} <= {node.name[:3] for node in model.graph.node[:8]}
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["data", "fc1"]
    assert open_model("model.onnx").fingerprint == open_model(trained).fingerprint
    assert open_model("model.onnx", mirror=False).fingerprint != open_model(trained).fingerprint


def test_an_edited_export_is_another_model(trained):
    model = onnx.load(trained / "model.onnx")
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[4:] + bytes(4)
    onnx.save(model, "edited.onnx")
    assert open_model("edited.onnx").fingerprint != open_model(trained).fingerprint
