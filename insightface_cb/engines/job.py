"""Start a training on some devices: in this process or, where the engine needs that, in one for each device."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

from insightface_cb.data.manifest import Manifest
from insightface_cb.engines.choice import INSTALLATIONS, open_engine
from insightface_cb.engines.estimates import memory_advice
from insightface_cb.errors import UserError, exit_code_of
from insightface_cb.specs import Training
from insightface_cb.system import hardware
from insightface_cb.system.devices import CPU, gpu_number
from insightface_cb.system.progress import note
from insightface_cb.system.worker import Worker
from insightface_cb.training import folder as runs
from insightface_cb.training import loop
from insightface_cb.training.loop import Monitoring
from insightface_cb.training.process_group import ProcessGroup, Ranks, ranks_on_this_machine


@dataclass(frozen=True)
class Job:
    """A training on a pack of crops."""

    manifest: Manifest
    folder: Path
    training: Training
    monitoring: Monitoring

    def run(self, devices: list[str], group: ProcessGroup) -> runs.Outcome:
        engine = open_engine(self.training.engine)
        return loop.train(self.manifest, self.folder, self.training, engine, devices, group, self.monitoring)


@dataclass(frozen=True)
class _Share:
    """What one process does of a job."""

    job: Job
    ranks: Ranks

    @property
    def label(self) -> str:
        return f"worker {self.ranks.rank}"

    def run(self, devices: list[str]) -> None:
        group = ProcessGroup.join(self.ranks)
        group.leave(exit_code_of(lambda: self.job.run(devices, group)))


def _run_in_processes(job: Job, devices: list[str]) -> None:
    follower = replace(job, monitoring=replace(job.monitoring, validate=None))
    threads = None if "OMP_NUM_THREADS" in os.environ else max(1, hardware.cores() // len(devices))
    workers = [
        Worker(_Share(follower if ranks.rank else job, ranks), [devices[ranks.rank]], threads)
        for ranks in ranks_on_this_machine(len(devices))
    ]
    with ThreadPoolExecutor(len(workers)) as pool:
        waits = [pool.submit(worker.wait, note) for worker in workers]
        try:
            next(as_completed(waits)).result()
        except BaseException as error:
            for worker in workers:
                worker.stop()
            # One worker's fault ends them all, and the others can only say that it has stopped.
            causes = [wait.exception() for wait in waits]
            raise next((cause for cause in causes if cause and "stops too" not in str(cause)), error) from None
    for wait in waits:
        wait.result()


def _say_what_fits(job: Job, devices: list[str]) -> None:
    found = hardware.gpus()
    gpus = [found[gpu_number(device)] for device in devices]
    smallest = min(gpus, key=lambda gpu: gpu.memory)
    if smallest.memory:
        note(f"{job.monitoring.label}: {memory_advice(job.training, len(job.manifest.names), smallest)}")


def own_share(devices: list[str], group: ProcessGroup) -> list[str]:
    """This worker's devices. Workers that see the same GPUs, as under torchrun, divide them."""
    if group.size == 1:
        return devices
    found = hardware.gpus()
    cards = [found[gpu_number(device)].uuid or device for device in devices if device != CPU]
    views = group.gather([socket.gethostname(), cards])
    if not cards:
        return devices
    sharing = [rank for rank, view in enumerate(views) if view == views[group.rank]]
    if len(sharing) > len(devices):
        raise UserError(f"{len(sharing)} workers on this machine share {len(devices)} GPUs. Start one for each GPU.")
    return devices[sharing.index(group.rank) :: len(sharing)]


def begin(job: Job, source: Manifest | None = None) -> None:
    """Check the job, and note it in its folder. `source` is what its images were copied from, if they were."""
    if len(job.manifest.names) < 2:
        raise UserError(
            f"{(source or job.manifest).root} has one identity, and training needs at least two to tell apart."
        )
    runs.begin(job.folder, job.training, job.manifest, source)


def finish(job: Job, devices: list[str], group: ProcessGroup | None = None) -> runs.Outcome:
    """Run a job that has begun to its end, from its checkpoint if it has one. The caller holds the folder's lock."""
    group = group or ProcessGroup()
    devices = devices[: len(job.training.micro_batch_sizes)]
    installation = INSTALLATIONS[job.training.engine]
    if devices[0] != CPU and group.leads:
        _say_what_fits(job, devices)
    if len(devices) == 1 or installation.DEVICES_SHARE_A_PROCESS:
        return job.run(devices, group)
    if group.size > 1:
        raise UserError(
            f"{installation.TITLE} takes one device for each worker, and this one has {len(devices)}. Start a worker "
            "for each GPU, with torchrun's --nproc-per-node or srun's --ntasks-per-node."
        )
    _run_in_processes(job, devices)
    result = runs.result(job.folder)
    assert result
    return result


def train(manifest: Manifest, folder: Path, training: Training, devices: list[str], label: str) -> runs.Outcome:
    """Train on a pack of crops, or resume. The caller holds the folder's lock."""
    job = Job(manifest, folder, training, Monitoring(label))
    begin(job)
    return runs.result(folder) or finish(job, devices)
