"""A training on some devices: in this process or, where the engine needs that, in one for each device."""

import gc
import os
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

from insightface_cb.data.manifest import Manifest
from insightface_cb.engines.choice import INSTALLATIONS, open_engine
from insightface_cb.engines.estimates import memory_advice
from insightface_cb.errors import PeerStopped, UserError, exit_code_of, option
from insightface_cb.models.fine_tuning import Pretrained, mean_embeddings, read_pretrained
from insightface_cb.specs import ModelSpec, Training
from insightface_cb.system import hardware
from insightface_cb.system.devices import CPU, gpu_number
from insightface_cb.system.progress import note
from insightface_cb.system.worker import Worker
from insightface_cb.training import folder as runs
from insightface_cb.training import history, loop
from insightface_cb.training.process_group import ProcessGroup, Ranks, ranks_on_this_machine
from insightface_cb.training.state import starting_from
from insightface_cb.training.supervisor import Monitoring


@dataclass(frozen=True)
class Job:
    """A training on a pack of crops. Whoever begins or finishes it holds the folder's lock."""

    crops: Manifest
    folder: Path
    training: Training
    monitoring: Monitoring

    def begin(self, source: Manifest | None = None, init: Pretrained | None = None) -> None:
        """Check the job, and note it in its folder.

        `source` is what the crops were copied from, if they were, and `init` the model that is fine-tuned.
        """
        if len(self.crops.names) < 2:
            root = (source or self.crops).root
            raise UserError(f"{root} has one identity, and training needs at least two to tell apart.")
        runs.begin(self.folder, self.training, self.crops, source)
        if not (runs.has_progress(self.folder) and (self.folder / history.FILE).exists()):
            self._history_at_start(init).followed_by(self.crops).save(self.folder)

    def _history_at_start(self, init: Pretrained | None) -> history.History:
        if init is not None:
            return history.of_model(init.model.files)
        return history.UNKNOWN if self.training.init else history.UNTRAINED

    def start_from(self, init: Pretrained) -> None:
        """Write the network and the checkpoint of step 0, so that no worker and no resumption needs the model."""
        centres = mean_embeddings(self.crops, init.model, init.network.size)
        runs.store_network(self.folder, init.network)
        runs.save_checkpoint(self.folder, starting_from(self.training, init.network, init.weights, centres), [])

    def finish(self, devices: list[str], group: ProcessGroup) -> None:
        """Run a job that has begun to its end, from its checkpoint if it has one."""
        count = len(self.training.micro_batch_sizes)
        if count < group.size:
            raise UserError(
                f"A batch has {count} micro-batches for {group.size} workers. Lower {option('device_batch')}."
            )
        devices = devices[:count]
        installation = INSTALLATIONS[self.training.engine]
        if devices[0] != CPU and group.leads:
            _say_what_fits(self, devices)
        if len(devices) == 1 or installation.DEVICES_SHARE_A_PROCESS:
            self.run_here(devices, group)
        elif group.size == 1:
            _run_in_processes(self, devices)
        else:
            raise UserError(
                f"{installation.TITLE} takes one device for each worker, and this one has {len(devices)}. Start a "
                "worker for each GPU, with torchrun's --nproc-per-node or srun's --ntasks-per-node."
            )

    def run_here(self, devices: list[str], group: ProcessGroup) -> None:
        engine = open_engine(self.training.engine)
        loop.train(self.crops, self.folder, self.training, engine, devices, group, self.monitoring)
        if devices[0] != CPU:  # scoring may follow in this process, and onnxruntime cannot use the engine's pool
            gc.collect()
            for device in devices:
                INSTALLATIONS[self.training.engine].free_memory(gpu_number(device))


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
        group.leave(exit_code_of(lambda: self.job.run_here(devices, group)))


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
            endings = [wait.exception() for wait in waits]
            causes = [ending for ending in endings if ending and not isinstance(ending, PeerStopped)]
            raise next(iter(causes), error) from None
    for wait in waits:
        wait.result()


def _say_what_fits(job: Job, devices: list[str]) -> None:
    found = hardware.gpus()
    gpus = [found[gpu_number(device)] for device in devices]
    smallest = min(gpus, key=lambda gpu: gpu.memory)
    if smallest.memory:
        advice = memory_advice(job.training, len(job.crops.names), smallest, runs.stored_network(job.folder))
        note(f"{job.monitoring.label}: {advice}")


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


def train(
    crops: Manifest, folder: Path, training: Training, devices: list[str], label: str, init: ModelSpec | None = None
) -> None:
    """A recipe's training, from its start or its checkpoint. The caller holds the folder's lock."""
    job = Job(crops, folder, training, Monitoring(label))
    pretrained = read_pretrained(init) if init and not runs.has_progress(folder) else None
    job.begin(init=pretrained)
    if pretrained:
        job.start_from(pretrained)
    job.finish(devices, ProcessGroup())
