"""The devices that a user names: "cpu" and "gpu:N". Which of them an engine can drive is that engine's matter."""

import os
import re
from functools import cache

from insightface_cb.errors import UserError, option
from insightface_cb.system import hardware
from insightface_cb.system.progress import note
from insightface_cb.system.worker import Worker

CPU = "cpu"

os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that every library numbers GPUs as nvidia-smi does


def gpu_number(device: str) -> int:
    return int(device.removeprefix("gpu:"))


def asks_for_cpu(wanted: str | None) -> bool:
    return CPU in (wanted or "").lower()


def named_devices(wanted: str, found: list[hardware.Gpu]) -> list[str]:
    """The devices in a list such as "0,1" or "cpu". On a machine without GPUs, plain numbers are CPU contexts."""
    items = [item.strip().lower() for item in wanted.split(",")]
    named = option("devices", wanted)
    if all(re.fullmatch(r"cpu(:?\d+)?", item) for item in items):
        return [CPU] * len(items)
    if not all(re.fullmatch(r"((gpu|cuda):?)?\d+", item) for item in items):
        raise UserError(f"{named} is not understood. Give GPU numbers such as 0,1, or cpu.")
    if not found and all(item.isdigit() for item in items):
        note(f"There is no GPU here: {named} stands for {len(items)} CPU contexts.")
        return [CPU] * len(items)
    if not found:
        raise UserError(
            "No NVIDIA driver answers, or it shows no GPU (see `nvidia-smi`). "
            f"Install one, or use {option('devices', CPU)}."
        )
    numbers = [int(re.sub(r"\D", "", item)) for item in items]
    if len(set(numbers)) < len(numbers):
        raise UserError(f"{named} names a GPU twice. Name each once.")
    if max(numbers) >= len(found):
        raise UserError(f"There is no GPU {max(numbers)}: this machine shows {len(found)}, numbered from 0.")
    return [f"gpu:{number}" for number in numbers]


@cache
def note_cpu_instead(gpu: int, obstacle: str) -> None:
    note(
        f"Models are run on the CPU, and not on GPU {gpu}, as {obstacle}. For a ResNet that is about 20 core-minutes "
        f"on LFW, and 36 core-hours on IJB-C and MegaFace. See docs/installing.md."
    )


def _runs_models(gpu: int) -> bool:
    from insightface_cb.system.runtime import cuda_obstacle

    obstacle = cuda_obstacle(gpu)
    if obstacle:
        note_cpu_instead(gpu, obstacle)
    return not obstacle


def inference_device(wanted: str | None = None) -> str:
    """Where a finished model runs: by default on a GPU, whenever onnxruntime really has one."""
    found = hardware.gpus()
    if wanted is not None:
        return named_devices(wanted, found)[0]
    return "gpu:0" if found and _runs_models(0) else CPU


class _ScoringTrial:
    label = "trying onnxruntime on the GPU"

    def run(self, devices: list[str]) -> None:
        _runs_models(gpu_number(devices[0]))


def warn_of_scoring_on_cpu(device: str) -> None:
    """Before a training whose model will be scored on `device`.

    The trial has a process of its own, so that it leaves nothing in the GPU's memory.
    """
    if device != CPU:
        Worker(_ScoringTrial(), [device]).wait(note)
