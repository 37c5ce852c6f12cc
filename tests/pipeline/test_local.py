from pathlib import Path

import numpy as np
import pytest
from engine_helpers import ENGINES
from fake_gpus import H100, show_gpus

from insightface_cb.engines import choice
from insightface_cb.pipeline import local
from insightface_cb.pipeline.steps import Model, Task
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import Training
from insightface_cb.training import folder as runs


def tasks(count, training):
    return [Task(None, (Model(f"key{at}", "row", Path("nowhere"), training),), ()) for at in range(count)]


def test_rows_are_spread_over_the_gpus_of_their_engine(monkeypatch, tmp_path):
    show_gpus(monkeypatch, tmp_path, [H100] * 4)
    monkeypatch.setattr(choice.torch_installation, "is_installed", lambda: True)
    monkeypatch.setattr(choice.torch_installation, "has_cuda_build", lambda: True)
    training = Training(engine="torch")
    assert local.plan_slots(tasks(7, training), None) == [["gpu:0"], ["gpu:1"], ["gpu:2"], ["gpu:3"]]
    assert local.plan_slots(tasks(2, training), None) == [["gpu:0", "gpu:1"], ["gpu:2", "gpu:3"]]


@pytest.mark.parametrize(("has_cuda", "slots"), [(True, [["gpu:0"], ["gpu:1"]]), (False, [["cpu"]])])
def test_scoring_needs_no_engine(monkeypatch, tmp_path, has_cuda, slots):
    show_gpus(monkeypatch, tmp_path, [H100] * 2)
    monkeypatch.setattr(choice, "INSTALLATIONS", {})
    monkeypatch.setattr("insightface_cb.system.runtime.cuda_obstacle", lambda gpu: "" if has_cuda else "it fails")
    assert local.plan_slots(tasks(1, None), None) == slots


@pytest.mark.parametrize("engine", ENGINES)
def test_a_small_training_does_not_depend_on_the_cores(monkeypatch, tmp_path, pack, engine):
    training = Training("tiny", steps=3, batch_size=16, device_batch=16, engine=engine)
    centres = []
    for cores in (1, 4):
        monkeypatch.setattr(local.hardware, "cores", lambda cores=cores: cores)
        monkeypatch.setenv("OMP_NUM_THREADS", str(cores))
        monkeypatch.setenv("MKL_NUM_THREADS", str(cores))
        task = Task(Store(tmp_path / "store"), (Model("key", "row", tmp_path / f"on{cores}", training, pack),), ())
        local.run_here([task], local.plan_slots([task], None))
        centres.append(np.load(tmp_path / f"on{cores}" / runs.CENTRES))
    np.testing.assert_array_equal(*centres)
