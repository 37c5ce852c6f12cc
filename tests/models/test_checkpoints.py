"""Checkpoints open without their framework. The frameworks write them here, and say what they compute."""

import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from engine_helpers import run_in_mxnet
from helpers import face
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.errors import UserError
from insightface_cb.formats.mxnet_checkpoint import read_params, write_params
from insightface_cb.formats.torch_weights import read_state_dict
from insightface_cb.models.checkpoints import model_files
from insightface_cb.models.embedder import open_model

CROPS = np.array([face(person) for person in range(2)])


def save_in_mxnet(symbol, rng):
    from insightface_cb.engines.mxnet.framework import mxnet

    arguments, _, statistics = symbol.infer_shape(data=(1, 3, 112, 112))

    def arrays(names, shapes, low):
        return {n: mxnet.nd.array(rng.uniform(low, 1, s)) for n, s in zip(names, shapes, strict=True) if n != "data"}

    weights = arrays(symbol.list_arguments(), arguments, -1)
    mxnet.model.save_checkpoint("m", 7, symbol, weights, arrays(symbol.list_auxiliary_states(), statistics, 0.5))


@pytest.mark.mxnet
def test_the_operators_of_insightfaces_other_networks(rng):
    from insightface_cb.engines.mxnet.framework import mxnet

    s = mxnet.sym
    x = s.BatchNorm(s.identity(s.var("data")) / 255, fix_gamma=True, name="bn_data")
    x = s.Activation(s.Convolution(x, kernel=(3, 3), stride=(2, 2), dilate=(2, 2), num_filter=4), act_type="relu")
    x = s.Pooling(x, kernel=(3, 3), stride=(2, 2), pool_type="max", pooling_convention="full")
    squeezed = s.Pooling(x, global_pool=True, kernel=(7, 7), pool_type="avg")
    excited = s.Activation(s.Convolution(squeezed, kernel=(1, 1), num_filter=4), act_type="sigmoid")
    x = s.Concat(s.broadcast_mul(x, excited) + x, s.LeakyReLU(x - 1, slope=0.1))
    x = s.Pooling(s.clip(x, -1, 2), kernel=(3, 3), stride=(3, 3), pad=(1, 1), pool_type="avg")
    x = s.LeakyReLU(s.FullyConnected(s.Dropout(x, p=0.4), num_hidden=16, no_bias=True), act_type="prelu")
    embedding = s.BatchNorm(s.L2Normalization(s.Reshape(x, shape=(0, -1))), fix_gamma=False, eps=2e-5, name="fc1")
    save_in_mxnet(s.FullyConnected(embedding, num_hidden=3, name="fc7"), rng)
    expected = run_in_mxnet("m-symbol.json", "m-0007.params", CROPS)
    np.testing.assert_allclose(open_model("m,7", mirror=False)(CROPS), expected, atol=1e-4)
    save_in_mxnet(s.FullyConnected(s.erf(s.var("data"), name="odd"), num_hidden=3), rng)
    with pytest.raises(UserError, match=r"odd \(erf\).*\.onnx file"):
        open_model("m,7")


@pytest.mark.mxnet
def test_arithmetic_with_scalars_and_between_layers(rng):
    from insightface_cb.engines.mxnet.framework import mxnet

    s = mxnet.sym
    x = s.Pooling(s.var("data") / 64 - 2, kernel=(16, 16), stride=(16, 16), pool_type="avg")
    clipped = s.minimum(s.maximum(x, -0.5), 0.75)
    x = s.maximum(clipped, 1 - x) + s.minimum(clipped, x**2) + 2 / (1 + s.sqrt(s.abs(x)))
    save_in_mxnet(s.FullyConnected(x, num_hidden=32, name="fc1"), rng)
    assert all(op in Path("m-symbol.json").read_text() for op in ("_maximum_scalar", "_minimum_scalar"))
    expected = run_in_mxnet("m-symbol.json", "m-0007.params", CROPS)
    np.testing.assert_allclose(open_model("m,7", mirror=False)(CROPS), expected, atol=1e-3)


@pytest.mark.mxnet
@given(
    st.dictionaries(
        st.text(st.characters(categories=["L", "N"]), min_size=1),
        st.lists(st.integers(1, 4), min_size=1, max_size=4),
        min_size=1,
    )
)
def test_params_files_agree_with_mxnets_own(shapes):
    from insightface_cb.engines.mxnet.framework import mxnet

    arrays = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}
    with open("ours", "wb") as file:
        write_params(file, arrays)
    mxnet.nd.save("theirs", {name: mxnet.nd.array(array) for name, array in arrays.items()})
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()
    np.testing.assert_equal(read_params(Path("theirs")), arrays)


def test_what_is_no_model_is_refused(crops, cli, trained):
    Path("cut.onnx").write_bytes(b"\x08\x07\x12\xff")
    Path("cut.pt").write_bytes(b"PK\x03\x04")
    Path("m-symbol.json").write_bytes((trained / "model-symbol.json").read_bytes())
    Path("m-0000.params").write_bytes((trained / "model-0000.params").read_bytes()[:5000])
    Path("n-symbol.json").write_text('{"nodes": 3}')
    Path("n-0000.params").touch()
    for model, message in (
        ("cut.onnx", "not an ONNX model"),
        ("cut.pt", "not a PyTorch state_dict"),
        ("m,0", "m-0000.params is damaged"),
        ("n,0", "n-symbol.json is damaged"),
        ("m,3", "m-0003.params does not exist"),
    ):
        assert message in cli.fails("embed", crops, "out", "--model", model)
    assert "did not write it" in cli.fails("export", trained, "cut.onnx")


def test_opening_a_checkpoint_imports_no_framework(trained):
    script = (
        "import sys, insightface_cb; insightface_cb.open_model(sys.argv[1]);"
        "assert not {'mxnet', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, trained], check=True)


@pytest.mark.torch
def test_arcface_torchs_model_gives_its_own_embeddings_and_can_be_fine_tuned():
    import torch

    from insightface_cb.models.fine_tuning import read_pretrained
    from insightface_cb.specs import ModelSpec
    from tools.perf.plain_torch import SIZES, ResNet

    torch.manual_seed(0)
    network = ResNet(*SIZES["r18"]).to(memory_format=torch.channels_last).eval()
    for name, tensor in network.state_dict().items():
        if tensor.ndim == 1 and name != "features.weight":
            tensor.uniform_(0.2, 0.6)
    network.bn1.running_var.fill_(1e-5)  # where its eps differs from ours
    Path("run").mkdir()
    torch.save({f"module.{name}": tensor for name, tensor in network.state_dict().items()}, "run/model.pt")
    expected = network(torch.tensor(CROPS).permute(0, 3, 1, 2) / 127.5 - 1).detach().numpy()
    np.testing.assert_allclose(open_model("run", mirror=False)(CROPS), expected, atol=1e-4 * abs(expected).max())
    assert read_pretrained(ModelSpec("run/model.pt")).name == "r18"
    torch.save(ResNet(*SIZES["tiny"]).state_dict(), "other.pt")
    with pytest.raises(UserError, match="none of arcface_torch's"):
        open_model("other.pt")


@pytest.mark.torch
def test_tensors_of_each_type_and_layout_are_read():
    import torch

    whole = torch.arange(24.0).view(2, 3, 4)
    tensors = {"view": whole[1, :, 1::2].T, "half": whole.half(), "brain": whole.bfloat16(), "count": torch.tensor(3)}
    torch.save(tensors, "model.pt")
    np.testing.assert_equal(read_state_dict(Path("model.pt")), {k: v.float().numpy() for k, v in tensors.items()})


@pytest.mark.torch
def test_the_backbone_is_read_out_of_a_whole_checkpoint():
    import torch

    backbone = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimiser = torch.optim.SGD(backbone.parameters(), lr=np.float64(0.1), momentum=0.9)
    backbone(torch.rand(2, 3)).sum().backward()
    optimiser.step()
    checkpoint = {
        "epoch": 1,
        "state_dict_backbone": backbone.state_dict(),
        "state_dict_softmax_fc": {"weight": torch.nn.Parameter(torch.rand(5, 4))},
        "state_optimizer": optimiser.state_dict(),
        "state_lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimiser, [8, 14]).state_dict(),
        "random": [torch.get_rng_state(), np.random.get_state()],
        "anything": MakesAFolder(),
    }
    Path("run").mkdir()
    torch.save(checkpoint, "run/checkpoint_gpu_0.pt")
    expected = {name: tensor.numpy() for name, tensor in backbone.state_dict().items()}
    np.testing.assert_equal(read_state_dict(*model_files("run")), expected)
    assert not Path("unpickled").exists()


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_model_pt_cannot_run_code():
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps({"conv1.weight": MakesAFolder()}))
    with pytest.raises(UserError, match="mkdir, and no tensor"):
        open_model("model.pt")
    assert not Path("unpickled").exists()
