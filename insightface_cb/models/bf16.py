"""Running a model in bfloat16 on a CPU, through OpenVINO, which is an optional extra."""

import threading
from functools import cache
from typing import Any

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.system.imports import hidden


@cache
def _core() -> Any:
    try:
        with hidden("openvino_telemetry"):  # importing OpenVINO would send an event to Google Analytics through it
            import openvino
    except ImportError as error:
        raise UserError(
            f"{option('precision', 'bf16')} needs OpenVINO ({error}). "
            'In the project\'s folder, run `pip install ".[openvino]"`.'
        ) from None
    return openvino.Core()


def cpu_has_bf16() -> bool:
    """Without the instructions, OpenVINO would emulate them or take fp32, and say nothing."""
    return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Bf16Session:
    """An ONNX model, given as its bytes or its path. It is compiled for each shape of batch that it gets."""

    def __init__(self, content: bytes | str, threads: int) -> None:
        self._model = _core().read_model(content)
        self.settings = {
            "INFERENCE_PRECISION_HINT": "bf16",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_CPU_PINNING": False,  # the image readers, and other processes, share the cores
        }
        self._requests: dict[tuple[int, ...], Any] = {}
        self._running = threading.Lock()  # a request serves one caller at a time

    def __call__(self, batch: np.ndarray) -> list[np.ndarray]:
        with self._running:
            if batch.shape not in self._requests:
                model = self._model.clone()
                model.reshape(list(batch.shape))
                self._requests[batch.shape] = _core().compile_model(model, "CPU", self.settings).create_infer_request()
            return list(self._requests[batch.shape].infer([batch]).to_tuple())
