"""Send tasks to Slurm as a job array, through submitit, and wait for them."""

import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from insightface_cb.engines.choice import check_cpu_can_finish, has_gpu_build
from insightface_cb.errors import Interrupted, UserError, naming_flags, on_command_line, option
from insightface_cb.pipeline import sbatch
from insightface_cb.pipeline.local import devices_for, missing_trainings, threads_for
from insightface_cb.pipeline.steps import Task
from insightface_cb.system import hardware, runtime
from insightface_cb.system.devices import CPU, asks_for_cpu, note_cpu_instead
from insightface_cb.system.progress import note
from insightface_cb.system.worker import Worker

_NOT_ITS_FAULT = {"PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"}
_ENDED = _NOT_ITS_FAULT | {"COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", "GONE"}
_MOST_RESTARTS = 50


class _Job:
    """What runs on the node. Before the time limit, submitit calls `checkpoint` and queues the job again."""

    def __init__(self, task: Task, on_gpu: bool, flags: bool) -> None:
        self.task = task
        self.on_gpu = on_gpu
        self.flags = flags  # whether messages name the command line's flags
        self.worker: Worker | None = None

    def _devices(self) -> list[str]:
        """Every GPU that the job was given, by name, so that a fault is an error and no training on the CPU."""
        wanted = CPU
        if self.on_gpu:
            wanted = ",".join(f"gpu:{number}" for number in range(max(1, len(hardware.gpus()))))
        return devices_for(missing_trainings([self.task]), wanted)

    def __call__(self) -> None:
        try:
            with naming_flags(self.flags):
                devices = self._devices()
                self.worker = Worker(self.task, devices, threads_for(self.task, devices))
            self.worker.wait(note)
        except Interrupted:
            time.sleep(3600)  # Slurm is taking the node back. To end first would count as a failure, and not requeue.
        except UserError as error:
            note(f"error: {str(error).removeprefix(f'{self.task.label}: ')}")
            sys.exit(1)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        if self.worker:
            self.worker.stop()
            self.worker.join()
        return submitit.helpers.DelayedSubmission(_Job(self.task, self.on_gpu, self.flags))


def job_states(job_ids: Sequence[str]) -> dict[str, str]:
    """From squeue, as submitit's own watch needs an accounting database. Empty while the controller does not answer."""
    command = ["squeue", "--noheader", "--array", "--all", "--states=all", "--me", "--format=%i %T"]
    with sbatch.own_environment():
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if answer.returncode:
        return {}
    listed = dict(line.split()[:2] for line in answer.stdout.splitlines() if line.strip())
    return {job_id: listed.get(job_id, "GONE") for job_id in job_ids}


def _failure(task: Task, state: str, log: Path) -> str:
    errors = re.findall(r"^error: (.*)", log.read_text(errors="replace"), re.MULTILINE) if log.exists() else []
    return " ".join([f"{task.label} ended as {state} (see {log}).", *errors[-1:]])


@dataclass(frozen=True)
class Cluster:
    """`options` are sbatch's, as NAME or NAME=VALUE."""

    partition: str
    options: Sequence[str]
    logs: Path
    devices: str | None

    def on_gpus(self, tasks: Sequence[Task]) -> bool:
        """The nodes' GPUs cannot be seen from a login node, so the build that is installed decides."""
        if asks_for_cpu(self.devices):
            return False
        trainings = missing_trainings(tasks)
        return has_gpu_build(trainings[0].engine) if trainings else runtime.has_cuda_build()

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse, before any work, what cannot run."""
        if not shutil.which("sbatch"):
            raise UserError(
                f"{option('slurm')} needs Slurm's sbatch, which is not on the PATH. Run it on the cluster's login node."
            )
        sbatch.check_plain(self.partition)
        sbatch.request(self.options, gpu=False)
        if re.search(r"[%\n\r\\'\"]", str(self.logs)):
            raise UserError(
                f"Slurm cannot log to {self.logs}, for its %, quote or backslash. Choose another {option('store')}."
            )
        if not self.on_gpus(tasks):
            for training in missing_trainings(tasks):
                check_cpu_can_finish(training, self.devices)
        elif not runtime.has_cuda_build():  # the jobs would say so only in their logs
            note_cpu_instead(0, runtime.cuda_obstacle(0))

    def submit(self, tasks: Sequence[Task]) -> dict[Any, Task]:
        """submitit's job for each task."""
        on_gpus = self.on_gpus(tasks)
        wanted = sbatch.request(self.options, gpu=on_gpus)
        minutes = int(wanted.pop("time"))
        executor = submitit.SlurmExecutor(self.logs, max_num_timeout=_MOST_RESTARTS, python=shlex.quote(sys.executable))
        executor.update_parameters(
            partition=self.partition, job_name="insightface_cb", time=minutes, additional_parameters=wanted
        )
        try:
            with sbatch.own_environment():
                jobs = executor.submit_array([_Job(task, on_gpus, on_command_line()) for task in tasks])
        except submitit.core.utils.FailedJobError as error:
            why = str(error).strip().rpartition("error: ")[2].partition("\n")[0]
            remedy = f"Check {option('slurm')} and {sbatch.option_named()}."
            if on_gpus:
                remedy += f" For a partition without GPUs, pass {option('devices', CPU)}."
            raise UserError(f"Slurm refused the jobs: {why}. {remedy}") from None
        note(f"sent {len(jobs)} tasks to Slurm as job {jobs[0].job_id.partition('_')[0]}; logs are in {self.logs}")
        return dict(zip(jobs, tasks, strict=True))

    def _wait(self, waiting: dict[Any, Task]) -> list[str]:
        """Empty `waiting`, and return the failures.

        Slurm and submitit requeue a pre-empted job. One that the site cancels instead is sent again from here.
        """
        failures = []
        restarts = 0
        pause = 1.0
        while waiting:
            time.sleep(pause)
            pause = min(1.05 * pause, 30)
            states = job_states([job.job_id for job in waiting])
            for job in [job for job in waiting if states.get(job.job_id) in _ENDED]:
                task = waiting.pop(job)
                state = states[job.job_id]
                if state == "COMPLETED" or task.done:
                    note(f"{task.label}: done")
                elif state in _NOT_ITS_FAULT and restarts < _MOST_RESTARTS:
                    waiting.update(self.submit([task]))
                    restarts += 1
                else:
                    failures.append(_failure(task, state, job.paths.stderr))
        return failures

    def run(self, tasks: Sequence[Task]) -> None:
        waiting = self.submit(tasks)
        try:
            failures = self._wait(waiting)
        except (KeyboardInterrupt, Interrupted):
            with sbatch.own_environment():
                subprocess.run(["scancel", *(job.job_id for job in waiting)], check=False)
            raise Interrupted("The jobs were cancelled, and save as they end. Repeat the command to go on.") from None
        if failures:
            raise UserError("\n".join([*failures, "Repeat the command to go on from what is stored."]))
