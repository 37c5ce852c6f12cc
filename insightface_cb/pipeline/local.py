"""Spread tasks over this machine's devices."""

import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from insightface_cb.engines.choice import check_cpu_can_finish, choose_engine
from insightface_cb.pipeline.steps import Task
from insightface_cb.specs import Training
from insightface_cb.system import hardware
from insightface_cb.system.devices import CPU, inference_device, named_devices
from insightface_cb.system.progress import note
from insightface_cb.system.worker import Worker


def missing_trainings(tasks: Sequence[Task]) -> list[Training]:
    """Each once. A recipe's all have the same engine."""
    models = {model.key: model for task in tasks for model in task.models}
    return [model.training for model in models.values() if model.training and not model.ready]


def devices_for(trainings: Sequence[Training], wanted: str | None) -> list[str]:
    """Those of the trainings' engine or, where there is only scoring to do, those of onnxruntime."""
    if trainings:
        return choose_engine(trainings[0].engine, wanted)[1]
    found = hardware.gpus()
    if wanted is not None:
        return named_devices(wanted, found)
    return [CPU] if inference_device() == CPU else [f"gpu:{number}" for number in range(len(found))]


def threads_for(task: Task, devices: list[str], side_by_side: int = 1) -> int | None:
    """None leaves the number to the libraries, or to the user's OMP_NUM_THREADS."""
    if devices[0] != CPU:
        return None
    if task.small and any(model.training for model in task.models):
        return 1  # so that a stand-in result does not depend on the number of cores
    if "OMP_NUM_THREADS" in os.environ:
        return None
    return max(1, hardware.cores() // side_by_side)


def gpu_slots(devices: list[str], trainings: int) -> list[list[str]]:
    """Separate trainings need no gradient exchange, so each gets one GPU, and more only when GPUs are left over."""
    each = max(1, len(devices) // trainings) if trainings else 1
    return [devices[start : start + each] for start in range(0, len(devices) - each + 1, each)]


def plan_slots(tasks: Sequence[Task], wanted: str | None) -> list[list[str]]:
    """The devices of each task that runs at one time."""
    trainings = missing_trainings(tasks)
    devices = devices_for(trainings, wanted)
    if devices[0] == CPU:
        for training in trainings:
            check_cpu_can_finish(training, wanted)
        if len(devices) == 1 and all(training.small for training in trainings):
            devices = [CPU] * hardware.cores()
        return [[CPU]] * min(len(devices), len(tasks))
    return gpu_slots(devices, len(trainings))


def run_here(tasks: Sequence[Task], slots: list[list[str]]) -> None:
    """Stops them all, each saving first, when one fails or on Ctrl-C."""
    free: queue.Queue[list[str]] = queue.Queue()
    for slot in slots:
        free.put(slot)
    workers: list[Worker] = []
    stopping = threading.Event()
    starting = threading.Lock()

    def run(task: Task) -> None:
        slot = free.get()
        try:
            with starting:
                if stopping.is_set():
                    return
                worker = Worker(task, slot, threads_for(task, slot, len(slots)))
                workers.append(worker)
            worker.wait(note)
        except BaseException:
            stopping.set()
            raise
        finally:
            free.put(slot)

    with ThreadPoolExecutor(len(slots)) as pool:
        try:
            for future in as_completed([pool.submit(run, task) for task in tasks]):
                future.result()
        finally:
            with starting:
                stopping.set()
            for worker in workers:
                worker.stop()
