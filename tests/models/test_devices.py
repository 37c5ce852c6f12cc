"""Where and in which precision a model runs. No GPU and no bf16 instructions are needed: both are pretended."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from fake_gpus import H100, show_gpus
from helpers import face, project, write_onnx

from insightface_cb.data.sources import open_source
from insightface_cb.engines import job
from insightface_cb.errors import UserError
from insightface_cb.evaluation.feature_cache import cached_features
from insightface_cb.models import bf16
from insightface_cb.models.embedder import open_model
from insightface_cb.pipeline import steps
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import Training
from insightface_cb.system import devices, runtime
from insightface_cb.system.imports import hidden

CROPS = np.array([face(person) for person in range(5)])
CUDA = "CUDAExecutionProvider"


@pytest.fixture
def cuda(monkeypatch):
    """onnxruntime as a CUDA build that computes on the CPU. It can lack an operator, or quietly leave the GPU."""
    fake = SimpleNamespace(lacks=None, leaves_at=None, shapes=[])

    class Session(runtime.onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **_):
            super().__init__(model, options, ["CPUExecutionProvider"])
            self.operators = {node.op_type for node in onnx.load_model_from_string(model).graph.node}
            self.on_gpu = providers[0][0] == CUDA and fake.leaves_at not in self.operators

        def get_providers(self):
            return [CUDA] * self.on_gpu + super().get_providers()

        def run(self, names, inputs):
            if self.on_gpu and fake.lacks in self.operators:
                raise RuntimeError("no kernel image is available")
            if self.on_gpu:
                fake.shapes += [value.shape for value in inputs.values()]
            return super().run(names, inputs)

    monkeypatch.setattr(runtime.onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(runtime.onnxruntime, "get_available_providers", lambda: [CUDA])
    monkeypatch.setattr(runtime.onnxruntime, "preload_dlls", lambda: None, raising=False)
    runtime.cuda_obstacle.cache_clear()
    devices.note_cpu_instead.cache_clear()
    yield fake
    runtime.cuda_obstacle.cache_clear()


def test_a_gpu_gets_batches_of_one_shape(cuda, onnx_model, capsys):
    model = open_model(onnx_model, "gpu:0", mirror=False)
    cuda.shapes.clear()
    for count in (1, 5, 70):
        crops = np.resize(CROPS, (count, 112, 112, 3))
        np.testing.assert_allclose(model(crops), project(crops), atol=1e-3)
    assert cuda.shapes == [(64, 3, 112, 112)] * 4
    assert "CPU" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "operator", "reason"),
    [
        ("lacks", "PRelu", "no kernel image"),  # as on a B200
        ("lacks", "MatMul", "model.onnx fails there: no kernel image"),
        ("leaves_at", "Conv", "CUDA provider does not load"),
        ("leaves_at", "MatMul", "model.onnx fails there: its CUDA provider does not load"),
    ],
)
def test_a_gpu_that_cannot_run_the_model_is_left_with_the_reason_and_the_cost(
    cuda, onnx_model, capsys, fault, operator, reason
):
    setattr(cuda, fault, operator)
    np.testing.assert_allclose(open_model(onnx_model, "gpu:0", mirror=False)(CROPS), project(CROPS), atol=1e-3)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert reason in printed.err and "core-hours" in printed.err


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_the_real_library_without_a_gpu_is_not_taken_for_one(monkeypatch):
    monkeypatch.setattr(runtime.onnxruntime, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    assert "fails there" in runtime.cuda_obstacle.__wrapped__(0)


def test_a_recipe_says_so_before_it_trains(monkeypatch, tmp_path, capsys):
    show_gpus(monkeypatch, tmp_path, [H100])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that a real GPU cannot answer
    monkeypatch.setattr(steps.Model, "ensure", lambda *_: sys.exit(capsys.readouterr().err))
    model = steps.Model("key", "label", tmp_path / "model", training=Training())
    with pytest.raises(SystemExit, match=r"not on GPU 0, as .*core-hours"):
        steps.Task(Store(tmp_path / "store"), (model,), (steps.Test("lfw", "0"),)).run(["gpu:0"])


def test_a_training_gives_its_gpus_memory_back(monkeypatch):
    events = []
    monkeypatch.setattr(job, "open_engine", str)
    monkeypatch.setattr(job.loop, "train", lambda *_: events.append("trained"))
    monkeypatch.setattr(job.INSTALLATIONS["mxnet"], "free_memory", events.append)
    job.Job(None, None, Training(), None).run_here(["gpu:0", "gpu:2"], None)
    assert events == ["trained", 0, 2]


@pytest.fixture
def rounding(monkeypatch):
    """OpenVINO on a CPU that seems to have bf16. Call it to choose how many bits the outputs lose."""
    monkeypatch.setattr(bf16, "cpu_has_bf16", lambda: True)
    exact = bf16.Bf16Session.__call__

    def lose(bits):
        def rounded(self, batch):
            return [(output.view(np.uint32) >> bits << bits).view(np.float32) for output in exact(self, batch)]

        monkeypatch.setattr(bf16.Bf16Session, "__call__", rounded)

    lose(16)
    return lose


def lowest_cosine(one, other):
    return ((one * other).sum(axis=1) / np.linalg.norm(one, axis=1) / np.linalg.norm(other, axis=1)).min()


@pytest.mark.openvino
@pytest.mark.parametrize("form", ["any batch", "fixed batch", "external weights"])
def test_bf16_gives_nearly_the_same_vectors_under_the_same_fingerprint(rounding, form):
    path = write_onnx("m.onnx", batch=3 if form == "fixed batch" else "n")
    onnx.save(onnx.load(path), path, save_as_external_data=form == "external weights")
    exact, fast = (open_model(path, precision=precision) for precision in ("fp32", "bf16"))
    assert (fast.precision, fast.fingerprint) == ("bf16", exact.fingerprint)
    assert not np.array_equal(fast(CROPS), exact(CROPS))
    assert lowest_cosine(fast(CROPS), exact(CROPS)) > 0.999


@pytest.mark.openvino
def test_openvino_runs_a_real_model(rounding, real):
    path = real / "models/mobilefacenet/model,0"
    fast = open_model(path, precision="bf16")
    assert fast.precision == "bf16"
    assert lowest_cosine(fast(CROPS), open_model(path)(CROPS)) > 0.998


@pytest.mark.openvino
def test_a_gallery_takes_both_precisions_as_one_model(rounding, cli, crops, onnx_model):
    cli("gallery", "build", crops, "gallery", "--model", onnx_model)
    cli("embed", crops, "vectors", "--model", onnx_model, "--precision", "bf16")
    photo = next(crops.glob("*/*"))
    cli("gallery", "identify", "gallery", photo, "--model", onnx_model, "--precision", "bf16")
    cli("gallery", "identify", "gallery", "vectors")
    cli("gallery", "add", "gallery", "vectors")


@pytest.mark.openvino
def test_features_cached_in_bf16_are_not_given_to_a_score_in_fp32(rounding, pack, onnx_model, tmp_path):
    def features(precision, cache):
        model = open_model(onnx_model, precision=precision)
        return cached_features(open_source(pack), model, None, tmp_path / cache)[0]

    assert not np.array_equal(features("bf16", "shared"), features("fp32", "alone"))
    np.testing.assert_array_equal(features("fp32", "shared"), features("fp32", "alone"))


@pytest.mark.openvino
@pytest.mark.parametrize("reason", ["no bf16 instructions", "changes its vectors too much", "OpenVINO cannot run it"])
def test_where_bf16_will_not_do_the_model_says_so_and_stays_exact(rounding, monkeypatch, onnx_model, capsys, reason):
    if "instructions" in reason:
        monkeypatch.setattr(bf16, "cpu_has_bf16", lambda: False)
    elif "vectors" in reason:
        rounding(24)
    else:
        opening = bf16.Bf16Session.__init__
        monkeypatch.setattr(bf16.Bf16Session, "__init__", lambda self, _, threads: opening(self, b"no model", threads))
    model = open_model(onnx_model, precision="bf16")
    assert reason in capsys.readouterr().err
    assert model.precision == "fp32"
    np.testing.assert_array_equal(model(CROPS), open_model(onnx_model)(CROPS))


def test_bf16_without_openvino_or_on_a_gpu_and_other_precisions(cuda, cli, crops, onnx_model, capsys):
    bf16._core.cache_clear()
    with hidden("openvino"):
        assert '".[openvino]"' in cli.fails("embed", crops, "out", "--model", onnx_model, "--precision", "bf16")
    assert open_model(onnx_model, "gpu:0", precision="bf16").precision == "fp32"
    assert "runs in fp32" in capsys.readouterr().err
    with pytest.raises(UserError, match="one of fp32, bf16"):
        open_model(onnx_model, precision="fp16")


# The telemetry package is replaced by one that only leaves a mark, and every use of a socket is stopped.
_WATCHED = """
import pathlib, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "urllib.Request"):
        pathlib.Path("attempt").touch()
        raise RuntimeError(event)
sys.addaudithook(watch)
"""
_EMBEDDING = """
import insightface_cb as cb
from insightface_cb.models import bf16
bf16.cpu_has_bf16 = lambda: True
assert cb.open_model(sys.argv[1], precision="bf16").precision == "bf16"
"""


def traces_of(script, *arguments):
    """The files that it leaves, in a home of its own. Both libraries keep their user's number there."""
    folder = Path(f"run{len(script)}").absolute()
    (folder / "openvino_telemetry").mkdir(parents=True)
    (folder / "openvino_telemetry/__init__.py").write_text("open('telemetry', 'w'); raise ImportError")
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    command = [sys.executable, "-B", "-c", _WATCHED + script, *arguments]
    subprocess.run(command, cwd=folder, env={**variables, "HOME": str(folder)}, check=True)
    return {path.name for path in folder.iterdir()} - {"openvino_telemetry"}


@pytest.mark.openvino
def test_openvinos_telemetry_never_starts(onnx_model):
    assert traces_of("import openvino") == {"telemetry"}
    assert traces_of(_EMBEDDING, onnx_model) == set()


def test_onnxruntimes_telemetry_is_off_before_it_loads():
    """It is native code, which the audit hook would not see. So the real library is not loaded here."""
    script = "import os, insightface_cb; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    assert traces_of(f"{script}; assert 'onnxruntime' not in sys.modules") == set()
