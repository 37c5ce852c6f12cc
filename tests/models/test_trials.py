"""Other models than for recognition are refused, weak ones are not, and batches are used only where they work."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import face, project, projection, write_bin
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from insightface_cb.errors import UserError
from insightface_cb.faces.mtcnn import mtcnn
from insightface_cb.formats.mxnet_checkpoint import VARIABLE, Checkpoint, Node, read_graph, write_graph
from insightface_cb.models.embedder import open_model
from insightface_cb.models.trials import find_defect
from insightface_cb.specs import SMALL_NETWORKS
from insightface_cb.training.saved_model import save_untrained

CROPS = np.array([face(person) for person in range(7)])
BLAME = "does not tell faces apart"
SEEDS = st.integers(0, 2**32 - 1)


def node(op, *inputs, out="y", **attributes):
    return helper.make_node(op, inputs, [out], **attributes)


def write_model(*nodes, outputs="y", **constants):
    """`nodes` start from "pooled", (n, 3, 7, 7) in −1…1, and have the test model's matrix as "w"."""
    start = [
        node("Sub", "x", "half", out="a"),
        node("Div", "a", "half", out="b"),
        node("AveragePool", "b", out="pooled", kernel_shape=[16, 16], strides=[16, 16]),
    ]
    arrays = {name: np.asarray(value) for name, value in {"half": 127.5, "w": projection(), **constants}.items()}
    arrays = {name: array.astype(np.float32) if array.dtype.kind == "f" else array for name, array in arrays.items()}
    graph = helper.make_graph(
        [*start, *nodes],
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, 112, 112])],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7), "m.onnx")
    return "m.onnx"


def gender_age(rng):
    """The weights and biases of InsightFace's head, on 16 features: no and yes for "male", and "older than" 0…99."""
    male, age = rng.standard_normal((2, 16))
    yes = np.column_stack([male, *[age] * 100]) + 0.5 * rng.standard_normal((16, 101))
    bias = np.linspace(8, -8, 101)
    return np.stack([-yes, yes], axis=2).reshape(16, 202), np.stack([-bias, bias], axis=1).ravel()


FLAT = node("Flatten", "pooled", out="flat")
FEATURES = [FLAT, node("MatMul", "flat", "w", out="f")]
HEAD = [*FEATURES, node("Gemm", "f", "head", "bias")]
RANDOM = np.random.default_rng(0).standard_normal


@pytest.mark.parametrize(
    ("nodes", "options", "defect"),
    [
        (HEAD, {"head": RANDOM((16, 3)), "bias": np.zeros(3)}, "length of only 3"),
        (HEAD, {"head": RANDOM((16, 2)) @ RANDOM((2, 202)), "bias": RANDOM(202)}, "202 numbers measure at most 3"),
        (HEAD, {"head": np.zeros((16, 128)), "bias": RANDOM(128)}, "same vector for every face"),
        (HEAD, {"head": np.zeros((16, 128)), "bias": np.zeros(128)}, "only zeros"),
        (HEAD, {"head": np.full((16, 128), np.nan), "bias": np.zeros(128)}, "NaN"),
        ([*FEATURES, node("Softmax", "f")], {}, "probabilities"),
        ([*FEATURES, node("LogSoftmax", "f")], {}, "probabilities"),
        ([node("Relu", "pooled")], {}, r"shape \(1, 3, 7, 7\)"),
        ([*FEATURES, *(node("Relu", "f", out=name) for name in "yzv")], {"outputs": "yzv"}, "3 outputs"),
    ],
)
def test_other_models_than_for_recognition_are_blamed(nodes, options, defect):
    with pytest.raises(UserError, match=f"m.onnx {BLAME}: .*{defect}"):
        open_model(write_model(*nodes, **options))


def test_a_constant_model_is_blamed_although_its_range_does_not_show():
    model = onnx.load(write_model(*HEAD, head=np.zeros((16, 32)), bias=np.ones(32)))
    del model.graph.node[:2]
    model.graph.input[0].name = "b"
    onnx.save(model, "m.onnx")
    with pytest.raises(UserError, match=BLAME):
        open_model("m.onnx")


@given(SEEDS)
def test_any_head_for_gender_and_age_is_found(seed):
    head, bias = gender_age(np.random.default_rng(seed))
    assert find_defect(lambda crops: project(crops) @ head + bias)


def test_mtcnns_landmarks_are_found():
    assert "where a face is" in find_defect(lambda crops: mtcnn().inspect(crops)[1].reshape(-1, 10) / 56 - 1)


@given(SEEDS, st.sampled_from([16, 32, 128, 512]), st.sampled_from([0, 3, 30]), st.booleans())
def test_no_random_projection_is_refused(seed, width, offset, rectified):
    rng = np.random.default_rng(seed)
    weights = rng.standard_normal((147, width))
    bias = offset * rng.standard_normal(width)

    def embed(crops):
        vectors = (crops / 127.5 - 1).reshape(-1, 7, 16, 7, 16, 3).mean(axis=(2, 4)).reshape(-1, 147) @ weights + bias
        return np.maximum(vectors, vectors / 4) if rectified else vectors

    assert find_defect(embed) is None


def test_pooled_pixels_pass_for_a_weak_model():
    assert open_model(write_model(node("Flatten", "pooled")))(CROPS).shape == (7, 147)


@pytest.mark.parametrize("network", SMALL_NETWORKS)
def test_an_untrained_network_opens(network):
    save_untrained(network, Path())
    assert open_model("model.onnx")(CROPS[:1]).shape == (1, 128)


def test_a_weak_training_opens_wherever_it_is_and_a_dead_one_only_in_its_folder(trained, capsys):
    open_model(shutil.copy(trained / "model.onnx", "copy.onnx"))
    assert capsys.readouterr().err == ""
    dead = Path(shutil.copytree(trained, "dead"))
    files = dead / "model-symbol.json", dead / "model-0000.params"
    graph = read_graph(*files)
    write_graph(
        Checkpoint(graph.nodes, {**graph.weights, "pre_fc1_weight": 0 * graph.weights["pre_fc1_weight"]}), *files
    )
    open_model(dead)
    assert "has not learned to tell faces apart" in capsys.readouterr().err
    (dead / "training.json").unlink()
    with pytest.raises(UserError, match=BLAME):
        open_model(dead)


def test_every_command_stops_at_a_gender_age_checkpoint(crops, cli, rng):
    head, bias = gender_age(rng)
    nodes = [
        Node(VARIABLE, "data"),
        Node("_minus_scalar", "centred", (0,), {"scalar": "127.5"}),
        Node("Pooling", "pool", (1,), {"kernel": "(16, 16)", "stride": "(16, 16)", "pool_type": "avg"}),
        Node(VARIABLE, "weight"),
        Node(VARIABLE, "bias"),
        Node("FullyConnected", "fc1", (2, 3, 4)),
    ]
    weights = {"weight": (projection() @ head).T / 127.5, "bias": bias}
    write_graph(Checkpoint(nodes, weights), Path("ga-symbol.json"), Path("ga-0000.params"))
    pairs = write_bin(Path("sets/lfw.bin"))
    for command in (
        ("embed", crops, "out", "--model", "ga,0"),
        ("gallery", "build", crops, "out", "--model", "ga,0"),
        ("audit", crops, "out", "--model", "ga,0"),
        ("verify", pairs, "--model", "ga,0"),
        ("export", "ga,0", "out.onnx"),
    ):
        assert f"ga-0000.params {BLAME}: its 202 numbers come in pairs" in cli.fails(*command)
    assert not list(Path().glob("out*"))


def test_a_classifiers_checkpoint_is_blamed():
    nodes = [Node(VARIABLE, "data"), Node(VARIABLE, "softmax_label"), Node("SoftmaxOutput", "softmax", (0, 1))]
    write_graph(Checkpoint(nodes, {}), Path("c-symbol.json"), Path("c-0000.params"))
    with pytest.raises(UserError, match=BLAME):
        open_model("c,0")


PRODUCT = node("MatMul", "flat", "w")
RESHAPED = [node("Reshape", "pooled", "shape", out="flat"), PRODUCT]
INTERLEAVED = [node("Transpose", "pooled", out="t", perm=[1, 0, 2, 3]), node("Reshape", "t", "shape", out="flat")]
ONLY_ONE_BATCH = {
    "fails": (RESHAPED, {"shape": [1, -1]}),
    "runs only two": (RESHAPED, {"shape": [2, 147]}),
    "mixes the rows": ([*INTERLEAVED, PRODUCT], {"shape": [-1, 147]}),
    "gives the first": ([*FEATURES, node("Gather", "f", "first")], {"first": [0]}),
    "gives the mean": ([*FEATURES, node("ReduceMean", "f", axes=[0], keepdims=0)], {}),
    "gives columns": ([*FEATURES, node("Transpose", "f")], {}),
}


@pytest.mark.parametrize("fault", ONLY_ONE_BATCH)
def test_a_model_that_declares_any_batch_and_runs_only_one(fault):
    nodes, constants = ONLY_ONE_BATCH[fault]
    vectors = open_model(write_model(*nodes, **constants), mirror=False)(CROPS)
    np.testing.assert_allclose(vectors, project(CROPS), atol=1e-3)


def test_a_sound_model_is_given_batches(onnx_model, monkeypatch):
    model = open_model(onnx_model, mirror=False)
    sizes = []
    outputs = model.network._outputs
    monkeypatch.setattr(model.network, "_outputs", lambda batch: sizes.append(len(batch)) or outputs(batch))
    model(CROPS)
    assert sizes == [4, 3]
