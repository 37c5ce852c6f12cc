"""Graphs as exporters write them, read into our layers. onnxruntime's run of the file is the reference."""

import json
from dataclasses import astuple

import numpy as np
import onnx
import onnxruntime
import pytest
from engine_helpers import CLASSES, after_steps, batches_of, in_float64, run_in_mxnet
from helpers import face
from onnx import TensorProto, helper, numpy_helper

from insightface_cb.errors import UserError
from insightface_cb.models.graphs import read_onnx_graph
from insightface_cb.models.onnx_import import import_network
from insightface_cb.models.preprocessing import Preprocessing
from insightface_cb.specs import Training
from insightface_cb.training.layers import from_record, to_record
from insightface_cb.training.saved_model import save_model
from insightface_cb.training.state import starting_from
from tools.comparing import disagreement

CROPS = np.array([face(person) for person in range(3)])
TAKES = Preprocessing("-1..1", "bgr")


class Exporter:
    def __init__(self):
        self.nodes, self.constants = [], []
        self.rng = np.random.default_rng(0)

    def __call__(self, op, *inputs, **attributes):
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op, names, [f"/{op}_{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value):
        array = np.asarray(value)
        name = f"onnx::{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array if array.dtype == int else np.float32(array), name))
        return name

    def random(self, *shape):
        return self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def conv(self, x, inputs, width, kernel, bias=True, **attributes):
        weight = self.random(width, inputs // attributes.get("group", 1), kernel, kernel)
        return self("Conv", x, weight, *([self.random(width)] if bias else []), **attributes)

    def norm(self, x, width):
        return self("BatchNormalization", x, *self.rng.uniform(0.5, 1, (4, width)), epsilon=1e-3)

    def stem(self, x="input.1"):
        """Eight maps of 7×7."""
        return self.conv(x, 3, 8, 16, strides=[16, 16])

    def save(self, path, **options):
        image = helper.make_tensor_value_info("input.1", TensorProto.FLOAT, ["batch", 3, 112, 112])
        output = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "test", [image], [output], self.constants)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path, **options)
        return path


def resnet(e):
    x = e("PRelu", e.norm(e.stem(e.norm(e("Div", e("Sub", "input.1", 0.1), 0.5), 3)), 8), e.random(8, 1, 1))
    body = e.conv(e("Relu", e.norm(x, 8)), 8, 8, 3, bias=False, pads=[1] * 4)
    x = e("Add", x, body)
    body = e("PRelu", e.conv(x, 8, 6, 3, pads=[1] * 4, strides=[2, 2]), e("Reshape", e.random(6), [1, -1, 1, 1]))
    x = e("Sum", body, e.conv(x, 8, 6, 1, strides=[2, 2]))
    x = e("Flatten", e("Dropout", e.norm(x, 6)))
    e.norm(e("Gemm", x, e.random(16, 96), e.random(16), transB=1, alpha=2.0), 16)


def without_batch_norm(e):
    x = e("Clip", e("Add", e.conv("input.1", 3, 8, 16, False, strides=[16, 16]), 5 * e.random(8, 1, 1)), 0.0, 6.0)
    x = e("Add", e("PRelu", e.conv(x, 8, 8, 3, group=8, pads=[1] * 4), [0.25]), x)
    e.conv(e.conv(x, 8, 8, 7, group=8), 8, 16, 1)


def viewed(e):
    """x.view(x.size(0), -1), and a Linear with no bias."""
    x = e.conv(e.stem(), 8, 8, 7, group=8)
    shape = e("Concat", e("Gather", e("Shape", x), [0]), [-1], axis=0)
    e.norm(e("MatMul", e("Reshape", x, shape), e("Identity", e.random(8, 16))), 16)


GRAPHS = [resnet, without_batch_norm, viewed]


def imported(build, path, **options):
    exporter = Exporter()
    build(exporter)
    return import_network(read_onnx_graph([exporter.save(path, **options)]), TAKES)


def run(path):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: TAKES(CROPS).transpose(0, 3, 1, 2)})[0].reshape(3, -1)


@pytest.mark.mxnet
@pytest.mark.parametrize("build", GRAPHS)
def test_the_engine_and_both_saved_models_give_the_files_vectors(build, tmp_path):
    from insightface_cb.engines.mxnet.learner import Learner, nd
    from insightface_cb.training.process_group import ProcessGroup

    given = tmp_path / "given.onnx"
    network, weights = imported(build, given, save_as_external_data=build is resnet)
    expected = run(given)
    assert network.size == 16
    assert tuple(from_record(json.loads(json.dumps(to_record(layer)))) for layer in network.layers) == network.layers
    save_model(network, weights, tmp_path)
    np.testing.assert_allclose(run(tmp_path / "model.onnx"), expected, atol=1e-4)
    saved = run_in_mxnet(tmp_path / "model-symbol.json", tmp_path / "model-0000.params", CROPS)
    np.testing.assert_allclose(saved, expected, atol=1e-4)
    training = Training(batch_size=2)
    state = starting_from(training, network, weights, np.ones((2, 16), np.float32))
    learner = Learner(training, state, ["cpu"], ProcessGroup(), network)
    for name, (row,) in learner.statistics.items():
        learner.parameters[name].set_data(row)
    np.testing.assert_allclose(learner.network(nd.array(CROPS.transpose(0, 3, 1, 2))).asnumpy(), expected, atol=1e-4)


def lars_step(engine, build, pack, path):
    network, weights = imported(build, path)
    training = Training.with_defaults(network="imported", init="a model", optimiser="lars", batch_size=6, scale=8)
    start = in_float64(starting_from(training, network, weights, np.random.default_rng(0).normal(size=(CLASSES, 16))))
    return (
        network,
        start,
        after_steps(engine, training, start, [batches_of(pack, training, network)[0]], network=network),
    )


@pytest.mark.mxnet
def test_lars_moves_each_array_by_the_rate_times_its_norm(pack, tmp_path):
    network, start, after = lars_step("mxnet", resnet, pack, tmp_path / "given.onnx")
    for name in [*network.learned, "centres"]:
        assert np.linalg.norm(after[name] - start[name]) == pytest.approx(1e-3 * np.linalg.norm(start[name])), name


@pytest.mark.mxnet
@pytest.mark.torch
@pytest.mark.parametrize("build", GRAPHS)
def test_a_step_is_the_same_in_both_engines(build, pack, tmp_path):
    _, start, theirs = lars_step("mxnet", build, pack, tmp_path / "given.onnx")
    _, _, ours = lars_step("torch", build, pack, tmp_path / "given.onnx")
    assert ours["losses"] == pytest.approx(theirs["losses"])
    assert max(astuple(disagreement(start, theirs, ours))) < 1e-5


def crossing(e):
    first = e.stem()
    second = e("Relu", first)
    e("Add", e("Add", e("Relu", second), first), second)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda e: e("GlobalAveragePool", e.stem()), "layer /GlobalAveragePool_1 uses the operator GlobalAveragePool"),
        (lambda e: e("Mul", x := e.stem(), e("Relu", x)), "operator Mul"),
        (lambda e: e("Clip", e.stem(), 0.0, 1.0), "Clip with other limits"),
        (lambda e: e.conv(e.stem(), 8, 8, 3, dilations=[2, 2]), "Conv with dilation"),
        (lambda e: e.conv(e.stem(), 8, 8, 3, pads=[0, 0, 1, 1]), "Conv with padding"),
        (lambda e: e("PRelu", e.stem(), e.random(7)), "PRelu with values that are not one for each channel"),
        (lambda e: e.stem(e("Sub", "input.1", e.random(3, 1, 1))), "Sub with another number for each colour"),
        (crossing, "Add with a shortcut that crosses another"),
        (lambda e: e("Flatten", "input.1"), "no convolution"),
    ],
)
def test_any_other_operator_is_named(build, message, tmp_path):
    with pytest.raises(UserError, match=message):
        imported(build, tmp_path / "given.onnx")
