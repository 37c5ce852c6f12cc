"""What the trainings that are still to do will cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import mean

from insightface_cb.engines.choice import choose_engine
from insightface_cb.engines.estimates import seconds_per_step
from insightface_cb.experiments.options import RunOptions
from insightface_cb.specs import Training
from insightface_cb.system.devices import CPU

_MOST_CLASSES = 50_000  # that are timed: a million centres would take gigabytes


@dataclass(frozen=True)
class Cost:
    hours: dict[str, float]  # by model, on one device
    notes: list[str]


def _duration(hours: float) -> str:
    return f"{hours:,.2f} hours ({60 * hours:.0f} minutes)" if hours < 1 else f"{hours:,.1f} hours"


def _seconds(training: Training, classes: int, device: str) -> float:
    """For one step. Its time is linear in the classes."""
    timed = seconds_per_step(training, min(classes, _MOST_CLASSES), [device])
    if classes <= _MOST_CLASSES:
        return timed
    few = _MOST_CLASSES // 50
    per_class = max(timed - seconds_per_step(training, few, [device]), 0) / (_MOST_CLASSES - few)
    return timed + per_class * (classes - _MOST_CLASSES)


def estimate(to_do: Mapping[str, tuple[Training, int]], options: RunOptions) -> Cost:
    """`to_do` has each model's training and its number of classes. Each network is timed once, at their mean."""
    if not to_do:
        return Cost({}, [])
    seen = sum(training.steps * training.batch_size for training, _ in to_do.values())
    notes = [f"The trainings to do will train on {seen:,} images in all, counting every epoch."]
    if options.slurm:
        return Cost({}, [*notes, "To estimate the hours, repeat this on one of the cluster's nodes, without Slurm."])
    first, _ = next(iter(to_do.values()))
    _, devices = choose_engine(first.engine, options.devices)
    hours: dict[str, float] = {}
    for network in dict.fromkeys(training.network for training, _ in to_do.values()):
        alike = {key: training for key, (training, _) in to_do.items() if training.network == network}
        classes = round(mean(to_do[key][1] for key in alike))
        seconds = _seconds(next(iter(alike.values())), classes, devices[0])
        hours |= {key: training.steps * seconds / 3600 for key, training in alike.items()}
    gpus = 0 if devices[0] == CPU else len(devices)
    where = f"{gpus} GPUs" if gpus > 1 else devices[0].upper()
    notes.append(
        f"That takes about {_duration(sum(hours.values()) / max(gpus, 1))} on {where}, judging by a few timed steps. "
        "Packing and scoring come on top."
    )
    return Cost(hours, notes)
