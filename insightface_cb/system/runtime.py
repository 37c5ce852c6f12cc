"""Inference through onnxruntime, which on a CPU is faster than MXNet: face models and the MTCNN detector."""

import io
from contextlib import redirect_stdout
from functools import cache

import onnxruntime

from insightface_cb.system.hardware import driver_has_a_gpu, preload_cuda11

_CUDA = "CUDAExecutionProvider"


def session(model: bytes | str, threads: int, gpu: int | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the image readers need the cores too
    providers: list[tuple[str, dict[str, int]]] = [("CPUExecutionProvider", {})]
    if gpu is not None:
        providers.insert(0, (_CUDA, {"device_id": gpu}))
    return onnxruntime.InferenceSession(model, options, providers=providers)


def has_cuda_build() -> bool:
    return _CUDA in onnxruntime.get_available_providers()


@cache
def has_cuda(gpu: int = 0) -> bool:
    """Whether a convolution really runs on that GPU.

    onnxruntime lists its CUDA provider also where the libraries or the driver are missing, and then takes the CPU.
    """
    if not has_cuda_build():
        return False
    import numpy as np
    from onnx import TensorProto, helper

    source, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, 1, 1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Conv", ["x", "x"], ["y"])], "trial", [source], [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    try:
        with redirect_stdout(io.StringIO()):  # it prints its failures where our results go
            if hasattr(onnxruntime, "preload_dlls"):  # from 1.21: finds the CUDA libraries that pip installed
                onnxruntime.preload_dlls()
            elif driver_has_a_gpu():  # without one, 1.18 crashes the process as it loads its CUDA provider
                preload_cuda11()
            else:
                return False
            trial = session(model.SerializeToString(), 1, gpu)
            trial.run(None, {"x": np.ones((1, 1, 1, 1), np.float32)})
    except Exception:  # onnxruntime's errors share no narrower class
        return False
    return _CUDA in trial.get_providers()
