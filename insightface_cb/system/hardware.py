"""What this machine has: cores, and NVIDIA GPUs as `nvidia-smi` reports them.

The set-up script imports this module before anything is installed, so it keeps to Python 3.7's standard library.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

_LISTED_GPU = re.compile(r"GPU \d+: .*\(UUID: (?P<uuid>\S+)\)")
_LISTED_INSTANCE = re.compile(r"\s+MIG (?P<profile>\S*?(?P<gigabytes>\d+)gb\S*) .*\(UUID: (?P<uuid>\S+)\)")
# NVIDIA's wheels of CUDA 11, which MXNet's CUDA build and the onnxruntime beside it link to, and cannot find.
# Each comes after those that it links to.
_CUDA11_LIBRARIES = (
    "cuda_runtime/lib/libcudart.so.11.0",
    "cublas/lib/libcublasLt.so.11",
    "cublas/lib/libcublas.so.11",
    "cufft/lib/libcufft.so.10",
    "curand/lib/libcurand.so.10",
    "cusolver/lib/libcusolver.so.11",
    "cuda_nvrtc/lib/libnvrtc-builtins.so.11.8",
    "cuda_nvrtc/lib/libnvrtc.so.11.2",
    "nvtx/lib/libnvToolsExt.so.1",
    "nccl/lib/libnccl.so.2",
    "cudnn/lib/libcudnn.so.8",
)


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG instance of one."""

    name: str
    capability: str  # such as "8.6". Empty when the driver is too old to say, in which case it predates the H100 too
    memory: int = 0  # in bytes, or 0 if unknown
    uuid: str = ""


def cores() -> int:
    """The cores that this process may use, which under Slurm are fewer than the machine's."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def loads(*libraries: str) -> bool:
    """Whether the system has these shared libraries."""
    try:
        for library in libraries:
            ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _nvidia_smi(*arguments: str) -> list[str]:
    """The lines of its answer. There are none without a working driver."""
    if not shutil.which("nvidia-smi"):
        return []
    answer = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False)
    if answer.returncode:
        return []
    return [line for line in answer.stdout.splitlines() if line.strip()]


def _query(*fields: str) -> list[dict[str, str]]:
    lines = _nvidia_smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits")
    return [{fields[at]: value.strip() for at, value in enumerate(line.split(",")[: len(fields)])} for line in lines]


def driver_version() -> int | None:
    """The first number of the NVIDIA driver's version, such as 580."""
    rows = _query("driver_version")
    major = rows[0]["driver_version"].partition(".")[0] if rows else ""
    return int(major) if major.isdigit() else None


def _cards() -> list[Gpu]:
    cards = []
    for row in _query("name", "compute_cap", "memory.total", "uuid") or _query("name", "memory.total", "uuid"):
        capability = row.get("compute_cap", "")
        mebibytes = row.get("memory.total", "")  # "[N/A]" where the memory is shared with the CPU
        memory = int(mebibytes) << 20 if mebibytes.isdigit() else 0
        cards.append(Gpu(row["name"], capability if capability[:1].isdigit() else "", memory, row.get("uuid", "")))
    return cards


def _instances(cards: list[Gpu]) -> dict[str, list[Gpu]]:
    """The MIG instances of the cards that have any, by the card's UUID."""
    by_uuid = {card.uuid: card for card in cards}
    instances: dict[str, list[Gpu]] = {}
    card = None
    for line in _nvidia_smi("-L"):
        heading = _LISTED_GPU.match(line)
        if heading:
            card = by_uuid.get(heading["uuid"])
        listed = _LISTED_INSTANCE.match(line)
        if listed and card:
            name = f"{card.name} MIG {listed['profile']}"
            memory = int(listed["gigabytes"]) * 10**9
            instances.setdefault(card.uuid, []).append(replace(card, name=name, memory=memory, uuid=listed["uuid"]))
    return instances


def _named(item: str, cards: list[Gpu], instances: list[Gpu]) -> Gpu | None:
    """The device that an item of CUDA_VISIBLE_DEVICES names: by its number, or by the start of its UUID."""
    if item.startswith(("GPU-", "MIG-")):
        matches = [gpu for gpu in cards + instances if gpu.uuid.startswith(item)]
        if not matches and item.startswith("MIG-GPU-"):  # drivers still take the old form, MIG-<card's UUID>/1/0
            return _instance_in_the_old_form(item, cards)
        return matches[0] if len(matches) == 1 else None
    number = re.match(r"\+?\d+", item)
    if number and int(number[0]) < len(cards):
        return cards[int(number[0])]
    return None


def _instance_in_the_old_form(item: str, cards: list[Gpu]) -> Gpu | None:
    for card in cards:
        if item.startswith(f"MIG-{card.uuid}/"):
            return Gpu(f"{card.name} MIG", card.capability, 0, item)
    return None


def _visible(listing: str, cards: list[Gpu], instances: list[Gpu]) -> list[Gpu]:
    """CUDA stops at the first item that names no device, and shows none at all if one is named twice."""
    visible: list[Gpu] = []
    for item in listing.split(","):
        gpu = _named(item.strip(), cards, instances)
        if gpu is None:
            break
        if any(gpu is earlier for earlier in visible):
            return []
        visible.append(gpu)
    return visible


def gpus() -> list[Gpu]:
    """The GPUs that CUDA shows to this process, in its order under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    listing = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = [] if listing == "" else _cards()
    if not cards:
        return []
    instances = _instances(cards)
    visible = cards
    if listing is not None:
        visible = _visible(listing, cards, [instance for group in instances.values() for instance in group])
    for gpu in visible:  # a process can use one MIG instance, and then nothing else
        if gpu.uuid.startswith("MIG-"):
            return [gpu]
        if gpu.uuid in instances:
            return instances[gpu.uuid][:1]
    return visible


def preload_cuda11() -> None:
    """Load the libraries of NVIDIA's wheels that are installed. The rest must be on the loader's path."""
    for name in _CUDA11_LIBRARIES:
        places = (Path(folder, "nvidia", name) for folder in sys.path)
        library = next(filter(Path.exists, places), None)
        if library:
            ctypes.CDLL(str(library))


def driver_has_a_gpu() -> bool:
    """Whether CUDA itself starts, which it may not though `nvidia-smi` lists a card."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuInit(0) == 0)
    except OSError:
        return False
