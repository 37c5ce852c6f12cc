"""A model's preprocessing, and what its fingerprint covers."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import face, project, projection, write_onnx
from onnx import TensorProto, helper, numpy_helper

from insightface_cb.commands.models import embed, export
from insightface_cb.errors import UserError
from insightface_cb.models.embedder import open_model
from insightface_cb.system.digests import same_model

CROPS = np.array([face(person) for person in range(5)])
SPANS = {"0..255": (0, 255), "0..1": (0, 1), "-1..1": (-1, 1)}


def vectors(model, **options):
    return open_model(model, mirror=False, **options)(CROPS)


def fingerprint(model, **options):
    return open_model(model, mirror=False, **options).fingerprint


def released_fingerprint(*files):
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:20]


def taking(wanted, source, has, path):
    """The ONNX model `source`, which takes the range `has`, behind a BatchNorm that makes it take `wanted`."""
    model = onnx.load(source)
    (low, high), (to_low, to_high) = SPANS[wanted], SPANS[has]
    values = {"gamma": (to_high - to_low) / (high - low), "beta": to_low, "mean": low, "var": 1}
    model.graph.initializer.extend(numpy_helper.from_array(np.full(3, v, np.float32), k) for k, v in values.items())
    first = helper.make_node("BatchNormalization", ["image", *values], [model.graph.input[0].name], epsilon=0.0)
    model.graph.node.insert(0, first)
    model.graph.input[0].name = "image"
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("wanted", SPANS)
def test_the_range_is_found_and_said(onnx_model, wanted, capsys):
    model = taking(wanted, onnx_model, "-1..1", "m.onnx")
    np.testing.assert_allclose(vectors(model), project(CROPS), atol=1e-3)
    assert f"RGB in {wanted}" in capsys.readouterr().err
    assert fingerprint(model) == fingerprint(model, input_range=wanted, channels="rgb")
    assert (fingerprint(model) == released_fingerprint(model)) == (wanted == "-1..1")


@pytest.mark.parametrize("wanted", SPANS)
def test_the_range_of_a_real_model_is_found(real, wanted):
    checkpoint = real / "models/mobilefacenet/model,0"
    model = taking(wanted, export(checkpoint, "export.onnx").path, "0..255", "m.onnx")
    np.testing.assert_allclose(vectors(model), vectors(checkpoint), atol=2e-3)


def test_a_model_whose_cosines_all_run_high_needs_the_option(onnx_model, crops, cli):
    model = onnx.load(onnx_model)
    model.graph.node[-1].output[0] = "plain"
    model.graph.node.append(helper.make_node("Add", ["plain", "bias"], ["y"]))
    model.graph.initializer.append(numpy_helper.from_array(np.full(16, 300, np.float32), "bias"))
    onnx.save(model, "weak.onnx")
    assert "--input-range" in cli.fails("embed", crops, "out", "--model", "weak.onnx")
    assert cli("embed", crops, "out", "--model", "weak.onnx", "--input-range", "-1..1")["images"] == 114
    with pytest.raises(UserError, match="`input_range`"):
        open_model("weak.onnx")


def test_the_options_decide_the_vectors_and_the_fingerprint(onnx_model):
    np.testing.assert_allclose(vectors(onnx_model, channels="bgr"), project(CROPS[..., ::-1]), atol=1e-3)
    np.testing.assert_allclose(vectors(onnx_model, input_range="0..1"), project(127.5 + CROPS / 2), atol=1e-3)
    found = {fingerprint(onnx_model, input_range=span, channels=order) for span in SPANS for order in ("rgb", "bgr")}
    assert len(found) == 6
    with pytest.raises(UserError, match="Choose from"):
        vectors(onnx_model, input_range="0-1")


def test_a_model_that_scales_its_input_keeps_its_released_fingerprint():
    assert fingerprint(write_onnx("m.onnx", scales_input=True)) == released_fingerprint("m.onnx")


def test_a_model_like_adaface_needs_its_channels(onnx_model):
    model = onnx.load(onnx_model)
    model.graph.node.append(helper.make_node("ReduceL2", ["y"], ["norm"], axes=[1]))
    model.graph.output.append(helper.make_tensor_value_info("norm", TensorProto.FLOAT, ["n", 1]))
    onnx.save(model, "ada.onnx")
    with pytest.raises(UserError, match="channels='bgr'"):
        vectors("ada.onnx")
    np.testing.assert_allclose(vectors("ada.onnx", channels="bgr"), project(CROPS[..., ::-1]), atol=1e-3)


def test_external_weights_are_part_of_the_fingerprint():
    for seed in (0, 1):
        Path(str(seed)).mkdir()
        model = onnx.load(write_onnx("whole.onnx", seed, scales_input=True))
        onnx.save(model, f"{seed}/m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
        np.testing.assert_allclose(vectors(f"{seed}/m.onnx"), project(CROPS, seed), atol=1e-3)
    released = released_fingerprint("0/m.onnx")
    assert released == released_fingerprint("1/m.onnx")
    assert not same_model(fingerprint("0/m.onnx"), fingerprint("1/m.onnx"))
    assert same_model(f"{released}+mirror", open_model("0/m.onnx").fingerprint)
    assert not same_model(released, fingerprint("0/m.onnx", channels="bgr"))
    Path("0/weights").unlink()
    with pytest.raises(UserError, match="keeps weights in weights"):
        vectors("0/m.onnx")


def test_a_model_in_the_form_of_the_zoos_arcface(rng):
    """Opset 8, weights among the inputs, a batch of 1, and `spatial=0`."""
    norms = {f"{name}{size}": rng.uniform(0.5, 1.5, size) for size in (3, 16) for name in "gbmv"}
    weights = {"half": [127.5], "step": [1 / 128], "slope": np.full((1, 3, 1, 1), 0.25), "w": projection(), **norms}
    nodes = [
        helper.make_node("Identity", ["data"], ["id"]),
        helper.make_node("Sub", ["id", "half"], ["a"]),
        helper.make_node("Mul", ["a", "step"], ["b"]),
        helper.make_node("BatchNormalization", ["b", "g3", "b3", "m3", "v3"], ["c"], epsilon=2e-5, spatial=0),
        helper.make_node("PRelu", ["c", "slope"], ["d"]),
        helper.make_node("AveragePool", ["d"], ["e"], kernel_shape=[16, 16], strides=[16, 16]),
        helper.make_node("Flatten", ["e"], ["f"]),
        helper.make_node("MatMul", ["f", "w"], ["h"]),
        helper.make_node("BatchNormalization", ["h", "g16", "b16", "m16", "v16"], ["fc1"], epsilon=2e-5, spatial=0),
    ]
    tensors = [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()]
    shapes = [("data", [1, 3, 112, 112]), *((tensor.name, tensor.dims) for tensor in tensors), ("fc1", [1, 16])]
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes)
    graph = helper.make_graph(nodes, "zoo", inputs, [output], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 8)], ir_version=3), "zoo.onnx")

    def normalised(values):
        gamma, beta, mean, variance = (norms[f"{name}{values.shape[-1]}"] for name in "gbmv")
        return gamma * (values - mean) / np.sqrt(variance + 2e-5) + beta

    hidden = normalised((CROPS - 127.5) / 128)
    expected = normalised(project(127.5 + 127.5 * np.maximum(hidden, hidden / 4)))
    np.testing.assert_allclose(vectors("zoo.onnx"), expected, atol=1e-3)


@pytest.mark.mxnet
def test_a_checkpoint_that_scales_with_bn_data_and_its_export_get_pixels():
    from insightface_cb.engines.mxnet.framework import mxnet

    flow = mxnet.sym.BatchNorm(mxnet.sym.var("data"), fix_gamma=True, eps=2e-5, name="bn_data")
    flow = mxnet.sym.Pooling(flow, kernel=(16, 16), stride=(16, 16), pool_type="avg")
    mxnet.sym.FullyConnected(flow, num_hidden=16, name="fc1").save("m-symbol.json")
    weights = {"arg:bn_data_gamma": [7] * 3, "arg:bn_data_beta": [0] * 3, "arg:fc1_weight": projection().T}
    weights |= {"arg:fc1_bias": [0] * 16, "aux:bn_data_moving_mean": [127.5] * 3}
    weights |= {"aux:bn_data_moving_var": [127.5**2] * 3}
    mxnet.nd.save("m-0000.params", {name: mxnet.nd.array(value) for name, value in weights.items()})
    for model in ("m,0", export("m,0", "m.onnx").path):
        np.testing.assert_allclose(vectors(model), project(CROPS), atol=1e-3)
    # What the release stored for it came from the wrong range, and must not pass for this model's.
    assert fingerprint("m.onnx") == fingerprint("m,0") != released_fingerprint("m-symbol.json", "m-0000.params")
    with pytest.raises(UserError, match="Leave out `input_range"):
        vectors("m,0", input_range="-1..1")


def test_a_released_training_keeps_its_fingerprint():
    folder = Path(__file__).parents[1] / "release/v1"
    stored = json.loads((folder / "embeddings/meta.json").read_text())["model"]
    assert open_model(folder / "finished").fingerprint == stored


def test_the_library_takes_strings_and_gives_the_vectors(crops, onnx_model):
    shutil.copytree(crops / "Person_A", "set/Person_A")
    done = embed("set", "out", str(onnx_model))
    assert (done.images, done.dimensions, done.failed) == (4, 16, 0)
    np.testing.assert_array_equal(done.embeddings.features, np.load("out/features.npy"))
    with pytest.raises(UserError, match="ONNX already"):
        export(onnx_model, "again.onnx")
