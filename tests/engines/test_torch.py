"""What the PyTorch engine does on a GPU, as far as a CPU can run it."""

import re
import shutil
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from engine_helpers import CLASSES, after_steps, batches_of

from insightface_cb.data.sources import open_source
from insightface_cb.specs import Training
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import initial_state

pytestmark = pytest.mark.torch
TRAINING = Training("tiny", batch_size=8, device_batch=8, scale=16, engine="torch")
START = initial_state(TRAINING, CLASSES)


def cosine_of_updates(one, other, name):
    first, second = (state[f"momentum:{name}"].ravel() for state in (one, other))
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_takes_nearly_the_same_step(pack, precision):
    batch = [batches_of(pack, TRAINING)[0]]
    exact = after_steps("torch", TRAINING, START, batch)
    reduced = after_steps("torch", replace(TRAINING, precision=precision), START, batch)
    assert reduced["losses"] != exact["losses"]
    assert reduced["losses"] == pytest.approx(exact["losses"], rel=0.01)
    for name in ("conv0_weight", "pre_fc1_weight", "centres"):
        assert cosine_of_updates(exact, reduced, name) > 0.95
        sizes = [np.linalg.norm(state[f"momentum:{name}"]) for state in (exact, reduced)]
        assert sizes[1] == pytest.approx(sizes[0], rel=0.1)


def test_an_overflow_in_fp16_costs_one_gradient_and_halves_the_scale(pack):
    training = replace(TRAINING, precision="fp16", weight_decay=0.0, batch_size=4)
    batch = [batches_of(pack, training)[0]]
    after = after_steps("torch", training, {**START, "loss_scale": np.array([2.0**24, 7])}, batch)
    assert after["loss_scale"].tolist() == [2**23, 0]
    np.testing.assert_array_equal(after["conv0_weight"], START["conv0_weight"])
    after = after_steps("torch", training, {**START, "loss_scale": np.array([4.0, 499])}, batch)
    assert after["loss_scale"].tolist() == [8, 0]


def test_the_step_compiles_without_breaks_and_a_new_rate_or_margin_compiles_nothing(pack, monkeypatch):
    import torch

    from insightface_cb.engines.torch.learner import Learner

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager", fullgraph=True))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    training = replace(TRAINING, precision="bf16")
    learner = Learner(training, START, ["cpu"], ProcessGroup(), compiled=True)
    for step, (rate, margin) in enumerate([(1e-3, 0.5), (1e-4, 0.1)]):
        learner.step(batches_of(pack, training)[step], rate, margin)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


@pytest.mark.parametrize("works", [True, False])
def test_a_compiler_that_fails_is_found_and_named(monkeypatch, capsys, works):
    import torch

    from insightface_cb.engines.torch.devices import can_compile

    def backend(graph, _inputs):
        if not works:
            raise RuntimeError("Failed to find C compiler")
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert can_compile.__wrapped__(torch.device("cpu")) == works
    said = capsys.readouterr().err
    assert said == "" if works else "find C compiler" in said and "trains eagerly" in said


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on a CPU")
@pytest.mark.filterwarnings("error:An output .* was resized")
def test_the_gpu_checks_comparison_holds_on_the_cpu(tmp_path, monkeypatch):
    from tools import check_gpu

    def step(bench, training, start, device, compiled):  # compiling in bf16 too would double the test's time
        return exact(bench, training, start, device, compiled and training.precision == "fp32")

    exact = check_gpu._step
    monkeypatch.setattr(check_gpu, "_step", step)
    monkeypatch.setattr(check_gpu, "can_compile", lambda _: True)
    assert "compiled fp32 differs by" in check_gpu.compare_a_step(check_gpu.open_bench("cpu", tmp_path))


def test_the_gpu_check_keeps_what_was_printed_before_a_crash_or_a_timeout(capfd):
    from tools.check_gpu import Bench, run_checks

    def slow(bench):
        replace(bench, deadline=time.monotonic() + 2).run(["sh", "-c", "echo a figure; sleep 600"])

    checks = {"crash": lambda _: 1 / 0, "slow": slow, "last": lambda _: "fine"}
    assert run_checks(Bench("cpu", None, None, time.monotonic() + 600), checks) == ["crash", "slow"]
    assert re.search("(?s)ZeroDivisionError.*a figure.*the time ran out.*last holds", capfd.readouterr().out)


def test_the_gpu_line_can_be_measured(pack, capsys):
    from tools.perf.torch_steps import from_a_pack

    from_a_pack(open_source(pack), replace(TRAINING, steps=4, batch_size=4, device_batch=2), CLASSES, "cpu")
    assert re.search(r"\| [1-9][\d,]* against [1-9][\d,]* images/s", capsys.readouterr().out)
