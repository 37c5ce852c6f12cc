"""Inference through onnxruntime, which on a CPU is faster than MXNet: face models and the MTCNN detector."""

import io
from contextlib import redirect_stdout
from functools import cache

import numpy as np
import onnxruntime

from insightface_cb.errors import first_line
from insightface_cb.system.hardware import driver_has_a_gpu, preload_cuda11

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TRIAL_SHAPE = (1, 1, 1, 1)


def _load_cuda_libraries() -> None:
    if hasattr(onnxruntime, "preload_dlls"):  # from 1.21: finds the CUDA libraries that pip installed
        onnxruntime.preload_dlls()
    elif driver_has_a_gpu():  # without one, 1.18 crashes the process as it loads its CUDA provider
        preload_cuda11()
    else:
        raise RuntimeError("CUDA does not start")


def session(model: bytes | str, threads: int, gpu: int | None = None) -> onnxruntime.InferenceSession:
    """It runs where it is asked to, or fails. By itself, onnxruntime would take the CPU."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the image readers need the cores too
    if gpu is None:
        return onnxruntime.InferenceSession(model, options, providers=[_CPU])
    with redirect_stdout(io.StringIO()):  # it prints its failures where our results go
        _load_cuda_libraries()
        opened = onnxruntime.InferenceSession(model, options, [(_CUDA, {"device_id": gpu}), _CPU], enable_fallback=0)
    if _CUDA not in opened.get_providers():
        raise RuntimeError("its CUDA provider does not load, as where CUDA's or cuDNN's libraries are missing")
    return opened


def has_cuda_build() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


def _trial_model() -> bytes:
    """A Conv runs through cuDNN even on a card that the build has no code for. A PRelu needs onnxruntime's own."""
    from onnx import TensorProto, helper

    source, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, _TRIAL_SHAPE) for name in "xz")
    nodes = [helper.make_node("Conv", ["x", "x"], ["y"]), helper.make_node("PRelu", ["y", "x"], ["z"])]
    graph = helper.make_graph(nodes, "trial", [source], [result])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()


@cache
def cuda_obstacle(gpu: int) -> str:
    """Why onnxruntime cannot run a model on that GPU. Empty if it can."""
    if not has_cuda_build():
        return "this environment has onnxruntime's CPU build"
    try:
        (result,) = session(_trial_model(), 1, gpu).run(None, {"x": np.full(_TRIAL_SHAPE, 2, np.float32)})
    except Exception as error:  # onnxruntime's errors share no narrower class
        return f"onnxruntime fails there: {first_line(error)}"
    return "" if result.item() == 4 else "onnxruntime computes wrong numbers there"
