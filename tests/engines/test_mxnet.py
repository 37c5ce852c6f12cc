import os
import pickle
import re
import subprocess
import sys
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from engine_helpers import CLASSES, after_steps, batches_of
from helpers import free_ports

from insightface_cb.engines.estimates import activation_bytes
from insightface_cb.specs import Training
from insightface_cb.training.architectures import architecture
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import initial_state
from tools.comparing import disagreement

pytest.importorskip("insightface_cb.engines.mxnet.framework", reason="needs mxnet")
from insightface_cb.engines.mxnet import learner, networks
from insightface_cb.engines.mxnet.framework import mxnet
from insightface_cb.engines.mxnet.networks import Backbone, CpuPReLU, Forms, GpuPReLU
from tools.perf.mxnet_steps import BuiltinPReLU, inference_mode

pytestmark = pytest.mark.mxnet
TRAINING = Training("tiny", "softmax", batch_size=7, device_batch=7)


def two_steps(pack, training, devices=1):
    batches = batches_of(pack, training)
    return after_steps("mxnet", training, initial_state(training, CLASSES), [batches[0], batches[1]], devices=devices)


@pytest.mark.parametrize("sample_rate", [1, 0.5])
def test_the_number_of_devices_changes_nothing_batchnorm_included(pack, sample_rate):
    training = Training("tiny", batch_size=7, device_batch=3, sample_rate=sample_rate)
    alone = two_steps(pack, training)
    for devices in (2, 3):
        shared = two_steps(pack, training, devices)
        assert max(astuple(disagreement(initial_state(training, CLASSES), alone, shared))) < 0.01


def test_a_step_is_gluons_sgd(pack):
    start = initial_state(TRAINING, CLASSES)
    theirs = learner.Learner(TRAINING, start, ["cpu"], ProcessGroup())
    head = mxnet.gluon.nn.Dense(CLASSES, use_bias=False, in_units=128)
    head.initialize(mxnet.init.Constant(start["centres"]))
    options = {"learning_rate": 1e-3, "momentum": 0.9, "wd": 5e-4}
    trainer = mxnet.gluon.Trainer([*theirs.learned, head.weight], "sgd", options)
    for step in range(2):
        micro_batch = batches_of(pack, TRAINING)[step].micro_batches[0]
        pixels, keep, labels = map(mxnet.nd.array, (micro_batch.images, micro_batch.keep, micro_batch.labels))
        with mxnet.autograd.record():
            loss = mxnet.gluon.loss.SoftmaxCrossEntropyLoss()(head(theirs.network(pixels, keep)), labels)
        loss.backward()
        trainer.step(7)
    ours = two_steps(pack, TRAINING)
    np.testing.assert_allclose(ours["centres"], head.weight.data().asnumpy(), atol=1e-7)
    for parameter in theirs.learned:
        np.testing.assert_allclose(ours[parameter.name], parameter.data().asnumpy(), atol=1e-6)


def test_the_prelu_for_gpus_gives_the_same_steps(pack, monkeypatch):
    expected = two_steps(pack, TRAINING)
    monkeypatch.setattr(networks, "CpuPReLU", GpuPReLU)
    found = two_steps(pack, TRAINING)
    assert 0 < max(astuple(disagreement(initial_state(TRAINING, CLASSES), expected, found))) < 0.01


@pytest.mark.parametrize("network", ["tiny", "tiny-mobile"])
@pytest.mark.parametrize("form", [networks.CpuFrozenNorm, networks.GpuFrozenNorm])
def test_frozen_statistics_give_the_losses_and_gradients_of_inference_mode(pack, monkeypatch, network, form):
    training = Training(network, batch_size=3, device_batch=3)
    start = two_steps(pack, training)  # so that the statistics are not 0 and 1
    batch = [batches_of(pack, training)[2]]
    monkeypatch.setattr(networks, "CpuFrozenNorm", form)
    found = after_steps("mxnet", replace(training, init="a model", batch_norm="frozen"), start, batch)
    with inference_mode():
        expected = after_steps("mxnet", training, start, batch)
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    assert max(astuple(disagreement(start, expected, found))) < 0.01
    assert disagreement(start, after_steps("mxnet", training, start, batch), found).weights > 0.1


def planned_bytes(network, prelu, images=2):
    """What MXNet's memory plan sets aside for an image's activations and their gradients."""
    symbol = Backbone(architecture(network), Forms(prelu))(mxnet.sym.var("data"))
    wanted = {name: "write" if name in architecture(network).learned else "null" for name in symbol.list_arguments()}
    sizes = []
    for count in (images, 2 * images):
        plan = symbol.simple_bind(mxnet.cpu(), wanted, data=(count, 3, 112, 112)).debug_str()
        sizes.append(int(re.search(r"Total (\d+) MB allocated", plan)[1]) * 2**20)
    return (sizes[1] - sizes[0]) / images


def test_the_prelu_for_gpus_takes_about_the_built_in_ones_memory():
    gpu, builtin, cpu = (planned_bytes("r34", form) for form in (GpuPReLU, BuiltinPReLU, CpuPReLU))
    assert gpu < 1.1 * builtin < cpu


@pytest.mark.parametrize("network", ["r34", "r100", "mobilenetv2", "mobilefacenet"])
def test_our_memory_estimate_is_near_mxnets_plan(network):
    assert activation_bytes(Training(network)) == pytest.approx(planned_bytes(network, GpuPReLU), rel=0.2)


_SENDING_A_COMMAND = """
import os, sys
from insightface_cb.engines.mxnet import kvstore
from insightface_cb.training.process_group import Ranks
from insightface_cb.training.process_group import ProcessGroup
group = ProcessGroup.join(Ranks(int(sys.argv[1]), 2, port=int(sys.argv[2])))
store = kvstore.create(group, 1)
store._send_command_to_servers(0, sys.argv[3])
store.init(0, kvstore.mxnet.nd.ones(1))
group.leave(0)
"""


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_the_server_does_not_unpickle_a_command():
    arguments = [str(free_ports()), pickle.dumps(MakesAFolder(), 0).decode()]
    workers = [subprocess.Popen([sys.executable, "-c", _SENDING_A_COMMAND, rank, *arguments]) for rank in "01"]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    assert not Path("unpickled").exists()
