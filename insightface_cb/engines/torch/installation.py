"""Which PyTorch is installed and what it can drive, found without importing it."""

import re
from importlib import util
from pathlib import Path

from insightface_cb.system import hardware

TITLE = "PyTorch"
HOW_TO_INSTALL = 'In the project\'s folder, run `pip install ".[torch]"`'
DEVICES_SHARE_A_PROCESS = False


def is_installed() -> bool:
    return util.find_spec("torch") is not None


def has_cuda_build() -> bool:
    spec = util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py").read_text()
    return re.search(r"""^cuda\b.*= ['"]\d""", version, re.MULTILINE) is not None


def cpu_obstacle() -> str:
    return ""


def gpu_obstacle(gpu: hardware.Gpu) -> str:
    if has_cuda_build():
        return ""
    return f"There is a GPU ({gpu.name}), but this environment has PyTorch's CPU build. See docs/installing.md"


def free_memory(gpu: int) -> None:
    """After a training, when PyTorch is loaded. It keeps the memory of dead tensors for itself."""
    import torch

    torch.cuda.empty_cache()  # of every GPU
