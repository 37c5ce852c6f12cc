"""MXNet and gluoncv, made importable. The engine's modules take them from here."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from insightface_cb.engines.mxnet.installation import has_cuda_build
from insightface_cb.errors import UserError
from insightface_cb.system.devices import CPU, gpu_number
from insightface_cb.system.hardware import preload_cuda11
from insightface_cb.system.imports import hidden

if has_cuda_build():
    preload_cuda11()
# Operator fusion fails on InsightFace's MobileFaceNet with "!IsMKLDNNData()".
os.environ.setdefault("MXNET_SUBGRAPH_BACKEND", "NONE")
os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")
# On a GPU, fused pointwise operators are loaded as PTX 7.8, which drivers before 520 reject.
os.environ.setdefault("MXNET_USE_FUSION", "0")
os.environ.setdefault("MXNET_CUDNN_LIB_CHECKING", "0")  # a needless warning about cuDNN's minor version
vars(np).setdefault("bool", bool)  # MXNet uses this alias, which NumPy 1.24 dropped

try:
    with hidden("sklearn"), hidden("scipy.stats"):  # half of the import's time, for parts of MXNet that we never use
        import mxnet
except OSError as error:
    raise UserError(
        f"MXNet cannot be loaded ({error}). It needs the system's libquadmath0 and libgomp1, and its CUDA build "
        "needs NVIDIA's cu11 wheels (see docs/installing.md)."
    ) from None

Tensor = Any  # an NDArray, or a Symbol once hybridized


def contexts(devices: Sequence[str]) -> list[mxnet.Context]:
    return [mxnet.cpu(at) if name == CPU else mxnet.gpu(gpu_number(name)) for at, name in enumerate(devices)]


def array_on(values: np.ndarray, context: Any = None) -> Any:
    """`nd.array` alone would turn every type into float32."""
    return mxnet.nd.array(values, context, values.dtype)


def linear_bottleneck() -> Any:
    """gluoncv's block. gluoncv refuses to load when it can import PyTorch 2, which its MXNet blocks do not use."""
    try:
        with hidden("torch"):
            from gluoncv.model_zoo.mobilenet import LinearBottleneck
    except ImportError as error:
        raise UserError(f"MobileNetV2 in MXNet needs gluoncv, which does not import ({error}).") from None
    return LinearBottleneck
