"""Which MXNet is installed and what it can drive, found without importing it."""

import re
from importlib import metadata, util

from insightface_cb.engines.mxnet.gpus import can_drive, complaint
from insightface_cb.errors import UserError
from insightface_cb.system import hardware

TITLE = "MXNet"
HOW_TO_INSTALL = "It needs Linux and Python 3.10 to 3.12"
DEVICES_SHARE_A_PROCESS = True


def is_installed() -> bool:
    return util.find_spec("mxnet") is not None


def has_cuda_build() -> bool:
    names = {str(found.metadata["Name"]).lower().replace("_", "-") for found in metadata.distributions()}
    builds = sorted(name for name in names if re.fullmatch(r"mxnet(-cu\d+\w*|-mkl|-native)?", name))
    if len(builds) > 1:
        raise UserError(
            f"This environment holds {' and '.join(builds)}, which overwrite each other's files. "
            f"Run `pip uninstall {' '.join(builds)}`, then install one of them."
        )
    return any("-cu" in name for name in builds)


def cpu_obstacle() -> str:
    """Why it cannot run here at all, if it cannot. The CUDA build does not even import without a driver."""
    if has_cuda_build() and not hardware.loads("libcuda.so.1"):
        return (
            "This environment has MXNet's CUDA build, which needs an NVIDIA driver, and there is none. Install the "
            "driver, or change to the CPU build: set up with INSIGHTFACE_CB_BUILD=cpu"
        )
    return ""


def gpu_obstacle(gpu: hardware.Gpu) -> str:
    if not can_drive(gpu):
        return f"{complaint(gpu)}. PyTorch can: see docs/installing.md"
    if not has_cuda_build():
        return (
            "There is a GPU, but this environment has MXNet's CPU build. Set up with INSIGHTFACE_CB_BUILD=gpu, "
            "or see docs/installing.md for your own environment"
        )
    return ""


def free_memory(gpu: int) -> None:
    """After a training, when MXNet is loaded. It keeps the memory of dead arrays for itself."""
    import mxnet

    mxnet.nd.waitall()
    mxnet.gpu(gpu).empty_cache()
