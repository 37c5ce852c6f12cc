"""What we ask of Slurm: sbatch's options, and the environment in which its commands run."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from insightface_cb.errors import UserError, option

Request = dict[str, str | bool]  # sbatch's long options; True for one that takes no value

_PLAIN = re.compile(r"[\w.,:=@/+\[\]()&|*%-]+")
_OPTION = re.compile(r"-*(?P<name>[A-Za-z][\w-]+)(=(?P<value>.+))?", re.DOTALL)
_ALWAYS: Request = {"requeue": True, "ntasks": "1", "time": str(24 * 60)}
_ON_A_GPU: Request = {"gres": "gpu:1", "cpus-per-task": "6", "mem": "32G"}
# Options that ask for the same as one of ours in other words. sbatch refuses both together, or adds them up.
_TAKES_THE_PLACE_OF = {
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "gpus": "gres",
    "gpus-per-node": "gres",
    "gpus-per-socket": "gres",
    "gpus-per-task": "gres",
    "cpus-per-gpu": "cpus-per-task",
    "no-requeue": "requeue",
}
# With these, the jobs would not run our tasks, or we would lose sight of them.
_UNUSABLE = ("clusters", "help", "parsable", "quiet", "test-only", "usage", "version", "wait", "wrap")
# Settings of the user or the site, and no part of a job's description.
_NOT_OF_A_JOB = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def option_named(value: object = None) -> str:
    return option("slurm_options", value, flag="--slurm-option")


def check_plain(text: str) -> None:
    if not _PLAIN.fullmatch(text):
        raise UserError(
            f"{text!r} cannot go into a Slurm script. Give a plain partition, and options as NAME or NAME=VALUE."
        )


def _parsed(text: str) -> tuple[str, str | bool]:
    check_plain(text)
    parts = _OPTION.fullmatch(text)
    if not parts:
        raise UserError(f"{text!r} is no long option of sbatch. Give {option_named()} as NAME or NAME=VALUE.")
    name = parts["name"].replace("_", "-")
    if name in _UNUSABLE:
        raise UserError(f"A recipe cannot follow jobs that are sent with {name}. Leave that out of {option_named()}.")
    if name == "time" and not re.fullmatch(r"[0-9]+", parts["value"] or ""):
        raise UserError(f"Give {text} in minutes, such as time=1440.")
    return name, parts["value"] or True


def request(options: Sequence[str], *, gpu: bool) -> Request:
    """Our defaults, under the user's `options`."""
    given = dict(map(_parsed, options))
    replaced = {_TAKES_THE_PLACE_OF.get(name) for name in given}
    defaults = _ALWAYS | _ON_A_GPU if gpu else _ALWAYS
    return {name: value for name, value in defaults.items() if name not in replaced} | given


def _would_mislead(name: str) -> bool:
    if name.startswith(("SQUEUE_", "SCANCEL_")):  # filters, which would hide our jobs
        return True
    # Inside a job, these describe its memory, tasks and cores, and the new jobs' srun would ask for them again.
    in_a_job = "SLURM_JOB_ID" in os.environ
    return in_a_job and name.startswith(("SLURM_", "SLURMD_", "SRUN_")) and name not in _NOT_OF_A_JOB


@contextmanager
def own_environment() -> Iterator[None]:
    """For running Slurm's commands. submitit's `clean_env` would also drop SLURM_CONF and the user's SBATCH_ACCOUNT."""
    hidden = {name: value for name, value in os.environ.items() if _would_mislead(name)}
    for name in hidden:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(hidden)
