from pathlib import Path
from types import SimpleNamespace

import pytest
from fake_gpus import GTX_1080_TI, H100, V100, show_gpus

from insightface_cb.engines.choice import choose_engine, choose_engine_for_cluster
from insightface_cb.engines.estimates import memory_advice
from insightface_cb.engines.job import own_share
from insightface_cb.engines.mxnet import installation as mxnet
from insightface_cb.engines.torch import installation as torch
from insightface_cb.errors import UserError
from insightface_cb.specs import Training
from insightface_cb.system import devices, hardware, runtime


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Set what a fake nvidia-smi shows, and which builds seem installed."""

    def become(cards, builds):
        show_gpus(monkeypatch, tmp_path, cards)
        monkeypatch.setattr(hardware, "loads", lambda *_: bool(cards))
        found = [SimpleNamespace(metadata={"Name": name}) for name in builds.split()]
        monkeypatch.setattr(mxnet, "metadata", SimpleNamespace(distributions=lambda: found))
        monkeypatch.setattr(mxnet, "is_installed", lambda: "mxnet" in builds)
        monkeypatch.setattr(torch, "is_installed", lambda: "torch" in builds)
        monkeypatch.setattr(torch, "has_cuda_build", lambda: "torch+cu" in builds)

    return become


@pytest.mark.parametrize(
    ("cards", "builds", "engine", "wanted", "chosen"),
    [
        ([V100, H100, GTX_1080_TI], "mxnet-cu112 torch+cu", None, None, ("mxnet", ["gpu:0", "gpu:2"])),
        ([V100, H100], "mxnet-cu112 torch+cu", None, "0,1", ("torch", ["gpu:0", "gpu:1"])),
        ([V100, V100], "mxnet_cu112", None, "1", ("mxnet", ["gpu:1"])),
        ([V100], "mxnet-cu112", None, "cpu", ("mxnet", ["cpu"])),
        ([V100], "mxnet-cu112 torch+cu", "torch", None, ("torch", ["gpu:0"])),
        ([V100], "mxnet torch+cu", None, None, ("torch", ["gpu:0"])),
        ([H100], "mxnet-cu112 torch+cu", None, None, ("torch", ["gpu:0"])),
        ([H100], "mxnet torch", None, None, ("mxnet", ["cpu"])),
        ([], "mxnet torch+cu", None, "0,1", ("mxnet", ["cpu", "cpu"])),
        ([], "torch", None, None, ("torch", ["cpu"])),
    ],
)
def test_what_is_chosen(machine, cards, builds, engine, wanted, chosen):
    machine(cards, builds)
    assert choose_engine(engine, wanted) == chosen


@pytest.mark.parametrize(
    ("cards", "builds", "engine", "wanted", "message"),
    [
        ([H100], "mxnet-cu112", None, "0", "cannot drive the NVIDIA H100.*PyTorch can"),
        ([H100], "mxnet-cu112 torch+cu", "mxnet", "0", "cannot drive the NVIDIA H100"),
        ([], "mxnet-cu112", None, None, "needs an NVIDIA driver"),
        ([], "mxnet", None, "gpu:0", "No NVIDIA driver"),
        ([V100], "mxnet", None, "0", "MXNet's CPU build"),
        ([V100], "torch", None, "0", "PyTorch's CPU build"),
        ([V100], "mxnet-cu112", None, "0,1", "no GPU 1"),
        ([V100], "mxnet mxnet-cu112", None, None, "pip uninstall mxnet mxnet-cu112"),
        ([], "mxnet", "torch", None, r"PyTorch is not installed.*\[torch\]"),
        ([], "torch", "mxnet", None, "MXNet is not installed.*engine='torch'"),
    ],
)
def test_what_is_refused(machine, cards, builds, engine, wanted, message):
    machine(cards, builds)
    with pytest.raises(UserError, match=message):
        choose_engine(engine, wanted)


@pytest.mark.parametrize(("builds", "engine"), [("mxnet-cu112 torch+cu", "mxnet"), ("mxnet torch+cu", "torch")])
def test_a_login_node_needs_no_driver(machine, builds, engine):
    machine([], builds)
    assert choose_engine_for_cluster(None) == engine


@pytest.mark.parametrize("works", [True, False])
def test_finished_models_follow_onnxruntime_and_not_mxnet(machine, monkeypatch, capsys, works):
    machine([H100], "mxnet")
    devices.note_cpu_instead.cache_clear()
    monkeypatch.setattr(runtime, "cuda_obstacle", lambda _: "" if works else "it is broken")
    assert devices.inference_device() == ("gpu:0" if works else "cpu")
    said = capsys.readouterr().err
    assert said == "" if works else "as it is broken" in said and "core-hours" in said


def test_the_cuda_build_without_a_driver_stops_a_recipe_before_any_work(machine, cli):
    machine([], "mxnet-cu112")
    assert "needs an NVIDIA driver" in cli.fails("run", "table4_breadth")
    assert not Path("results").exists()


def test_a_paper_sized_run_does_not_start_on_a_cpu(pack, cli):
    assert "about to start on a CPU" in cli.fails("train", pack, "out", "--steps", 68_000)
    assert not Path("out").exists()


def test_what_fits_on_the_papers_card_is_said(machine):
    machine([GTX_1080_TI, H100], "mxnet-cu112")
    small, large = hardware.gpus()
    assert "probably not fit. `device_batch=64` should" in memory_advice(Training("r50"), 41_667, small)
    assert "not fit" not in memory_advice(Training("r50", device_batch=64), 41_667, small)
    assert "not fit" not in memory_advice(Training("r100"), 41_667, large)


def test_workers_that_see_the_same_gpus_divide_them(machine):
    machine([V100] * 4, "torch+cu")
    everything = [f"gpu:{number}" for number in range(4)]
    group = SimpleNamespace(rank=3, size=4, gather=lambda view: [["elsewhere", view[1]]] * 2 + [view] * 2)
    assert own_share(everything, group) == ["gpu:1", "gpu:3"]
    with pytest.raises(UserError, match="2 workers on this machine share 1 GPUs"):
        own_share(everything[:1], group)
