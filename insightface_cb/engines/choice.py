"""Which engine trains on which devices. It is settled before any work, and without importing a framework."""

import importlib
from functools import cache
from typing import Protocol

from insightface_cb.engines.mxnet import installation as mxnet_installation
from insightface_cb.engines.torch import installation as torch_installation
from insightface_cb.errors import UserError, option
from insightface_cb.specs import Training
from insightface_cb.system import hardware
from insightface_cb.system.devices import CPU, asks_for_cpu, gpu_number, named_devices
from insightface_cb.system.progress import note
from insightface_cb.training.engine import Engine

# Roughly a day on one core: 2 million images through a full-size network, where the paper's runs take 17 million.
_TOO_LONG_FOR_A_CPU = 2_000_000
_note_once = cache(note)  # a recipe chooses more than once


class Installation(Protocol):
    """What an engine's `installation` module holds. An obstacle is a sentence, or empty if there is none."""

    TITLE: str
    HOW_TO_INSTALL: str
    DEVICES_SHARE_A_PROCESS: bool

    def is_installed(self) -> bool: ...

    def has_cuda_build(self) -> bool: ...

    def cpu_obstacle(self) -> str: ...

    def gpu_obstacle(self, gpu: hardware.Gpu) -> str: ...

    def free_memory(self, gpu: int) -> None: ...


# In the order of preference.
INSTALLATIONS: dict[str, Installation] = {"mxnet": mxnet_installation, "torch": torch_installation}


def installed_engines(engine: str | None = None) -> list[str]:
    """The wanted engine, or else all that are installed, in the order of preference. There is at least one."""
    if engine not in (None, *INSTALLATIONS):
        raise UserError(f"There is no engine {engine!r}. Choose from {', '.join(INSTALLATIONS)}.")
    installed = [name for name, installation in INSTALLATIONS.items() if installation.is_installed()]
    if not installed:
        raise UserError(f"Training needs MXNet or PyTorch. {torch_installation.HOW_TO_INSTALL}.")
    if engine is None:
        return installed
    if engine not in installed:
        missing = INSTALLATIONS[engine]
        raise UserError(
            f"{missing.TITLE} is not installed. {missing.HOW_TO_INSTALL}. Or use {option('engine', installed[0])}."
        )
    return [engine]


def _obstacle(engine: str, devices: list[str], found: list[hardware.Gpu]) -> str:
    installation = INSTALLATIONS[engine]
    obstacles = [installation.gpu_obstacle(found[gpu_number(device)]) for device in devices if device != CPU]
    return next(filter(None, [*obstacles, installation.cpu_obstacle()]), "")


def choose_engine(engine: str | None, devices: str | None) -> tuple[str, list[str]]:
    """The first engine that can drive the devices, and those. By default every GPU that it can, or else the CPU."""
    candidates = installed_engines(engine)
    found = hardware.gpus()
    if devices is None:
        gpus = [f"gpu:{number}" for number in range(len(found))]
        for name in candidates:
            usable = [gpu for gpu in gpus if not _obstacle(name, [gpu], found)]
            if usable:
                return name, usable
        if gpus:
            _note_once(f"{_obstacle(candidates[0], gpus, found)}. Going on with the CPU.")
    chosen = [CPU] if devices is None else named_devices(devices, found)
    for name in candidates:
        if not _obstacle(name, chosen, found):
            return name, chosen
    raise UserError(f"{_obstacle(candidates[0], chosen, found)}.")


def has_gpu_build(engine: str) -> bool:
    return INSTALLATIONS[engine].has_cuda_build()


def choose_engine_for_cluster(engine: str | None) -> str:
    """For nodes whose devices cannot be seen from here: the first engine with a CUDA build, or else the first."""
    candidates = installed_engines(engine)
    return next(filter(has_gpu_build, candidates), candidates[0])


def open_engine(name: str) -> Engine:
    """This imports the framework."""
    engine: Engine = importlib.import_module(f"insightface_cb.engines.{name}.learner").Learner
    return engine


def check_cpu_can_finish(training: Training, wanted: str | None) -> None:
    """Call before training on a CPU: it refuses a paper-sized run, unless the CPU was asked for by name."""
    seen = training.steps * training.batch_size
    if seen > _TOO_LONG_FOR_A_CPU and not training.small and not asks_for_cpu(wanted):
        raise UserError(
            f"{training.steps:,} steps of {training.network} at batch {training.batch_size} are about to start on a "
            "CPU, where they take weeks. Use a GPU (see docs/gpus-and-clusters.md), or run smaller with "
            f"{option('network', 'tiny')}. To go ahead all the same, pass {option('devices', CPU)}."
        )
