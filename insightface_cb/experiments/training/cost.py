"""What trainings will cost: those that a dry run finds to do, or the paper's own before there is any data."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

from insightface_cb.data import catalogue
from insightface_cb.engines.choice import choose_engine
from insightface_cb.engines.estimates import seconds_per_step
from insightface_cb.errors import UserError, option
from insightface_cb.experiments.options import RunOptions, Settings
from insightface_cb.experiments.recipe import Price
from insightface_cb.experiments.subsets import resolve
from insightface_cb.experiments.training.feasibility import Experiment
from insightface_cb.pipeline.local import gpu_slots
from insightface_cb.pipeline.steps import PackSize
from insightface_cb.specs import Balanced, LongTail, Subset, Training
from insightface_cb.system.devices import CPU
from insightface_cb.training.architectures import Architecture, architecture

_MOST_CLASSES = 50_000  # that are timed: a million centres would take gigabytes
_BYTES_A_CROP = 6_000
_BYTES_OF_EMBEDDINGS = {"ijbc": 1e9, "megaface": 2e9}  # that the store keeps for each model


@dataclass(frozen=True)
class Cost:
    hours: dict[str, float]  # by model, on one device
    notes: list[str]
    total: float | None = None  # hours until the last ends


def _duration(hours: float) -> str:
    if hours < 1:
        return f"{hours:.2f} hours ({60 * hours:.0f} minutes)"
    return f"{hours:.1f} hours" if hours < 72 else f"{hours:,.0f} hours ({hours / 24:,.0f} days)"


def _seconds(training: Training, classes: int, device: str, network: Architecture | None) -> float:
    """For one step. Its time is linear in the classes."""
    timed = seconds_per_step(training, min(classes, _MOST_CLASSES), [device], network)
    if classes <= _MOST_CLASSES:
        return timed
    few = _MOST_CLASSES // 50
    per_class = max(timed - seconds_per_step(training, few, [device], network), 0) / (_MOST_CLASSES - few)
    return timed + per_class * (classes - _MOST_CLASSES)


def _on_gpus(jobs: Collection[tuple[Training, float]], devices: list[str]) -> tuple[float, int]:
    """The hours until the last of the trainings ends, given each one's on one GPU, and how many GPUs work.

    As in a run, the longest start first, and a GPU takes whole micro-batches.
    """
    slots = gpu_slots(devices, len(jobs))
    ends = [0.0] * len(slots)
    working = [0] * len(slots)
    for training, hours in sorted(jobs, key=lambda job: -job[0].steps):
        at = ends.index(min(ends))
        micro_batches = len(training.micro_batch_sizes)
        ends[at] += hours * math.ceil(micro_batches / len(slots[at])) / micro_batches
        working[at] = max(working[at], min(micro_batches, len(slots[at])))
    return max(ends), sum(working)


def estimate(
    to_do: Mapping[str, tuple[Training, int]], options: RunOptions, imported: Architecture | None = None
) -> Cost:
    """`to_do` has each model's training and its number of classes. Each network is timed once, at their mean."""
    if not to_do:
        return Cost({}, [], 0.0)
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
        seconds = _seconds(next(iter(alike.values())), classes, devices[0], imported)
        hours |= {key: training.steps * seconds / 3600 for key, training in alike.items()}
    total = sum(hours.values())
    where = "the CPU"
    if devices[0] != CPU:
        total, working = _on_gpus([(training, hours[key]) for key, (training, _) in to_do.items()], devices)
        where = f"{working} of the {len(devices)} GPUs" if len(devices) > 1 else "the GPU"
    notes.append(
        f"That takes about {_duration(total)} on {where}, judging by a few timed steps. "
        "Packing and scoring come on top."
    )
    return Cost(hours, notes, total)


def _published_size(dataset: str) -> PackSize:
    """Of its first release. A count that was published rounded is a range there."""
    release = catalogue.entry(dataset)["expected"][0]
    counts = (release["identities"], release["images"])
    return PackSize(*(round(mean(count)) if isinstance(count, list) else count for count in counts))


def _size(data: Subset | str, settings: Settings) -> PackSize:
    """Without the data, as far as the recipe tells."""
    if isinstance(data, LongTail):
        return PackSize(len(data.quotas), sum(data.quotas))
    if isinstance(data, str):
        whole = _published_size(data)
        images = min(settings.images or whole.images, whole.images)
        return PackSize(max(2, whole.identities * images // whole.images), images)
    if isinstance(data, Balanced) and data.breadth and data.depth:
        return PackSize(data.breadth, data.breadth * data.depth)
    raise UserError(f"The size of a row depends on your corpus. Give the corpus, and {option('dry_run')}.")


def _needs(every: Collection[Subset | str]) -> list[str]:
    """What the training data must supply. A demand that another one covers is left out."""
    needs = []
    demands = set()  # so many identities, with so many images each
    for data in every:
        if isinstance(data, str):
            size = _published_size(data)
            title = catalogue.entry(data)["title"]
            needs.append(f"{title}: about {size.identities:,} identities and {size.images:,} images")
        elif isinstance(data, LongTail):
            demands.add((len(data.quotas), max(data.min_images + 1, data.quotas[-1])))
            demands.update((count, data.quotas[count - 1]) for count in (1, math.ceil(len(data.quotas) / 100)))
        elif isinstance(data, Balanced) and data.breadth and data.depth:
            demands.add((data.breadth, max(data.min_images + 1, data.depth)))
    deepest = 0
    for identities, images in sorted(demands, reverse=True):
        if images > deepest:
            who = "of them" if deepest else "identities, none of them in a test set,"
            needs.append(f"{'and' if deepest else 'a corpus of'} {identities:,} {who} with {images:,} images or more")
            deepest = images
    return needs


def _model_bytes(training: Training, classes: int, tests: Sequence[str]) -> float:
    """Its weights as a checkpoint and as ONNX, its class centres, and its embeddings of the large test sets."""
    network = architecture(training.network)
    weights = 2 * sum(map(math.prod, network.shapes.values())) + classes * network.size
    return 4 * weights + sum(_BYTES_OF_EMBEDDINGS.get(test, 0) for test in tests)


def price(
    experiments: Sequence[Experiment], settings: Settings, tests: Sequence[str], options: RunOptions, changed: list[str]
) -> Price:
    """Of these experiments with nothing stored. `changed` are the sizes that are not the paper's."""
    trainings: dict[tuple[Subset | str, Training], PackSize] = {}
    for experiment in experiments:
        data = experiment.data if isinstance(experiment.data, str) else resolve(experiment.data)
        size = _size(data, settings)
        images = settings.images if isinstance(data, Balanced) else size.images
        for seed in options.seed_range():
            trainings[data, settings.training(experiment.network, experiment.loss, images, seed)] = size
    models = [(training, size.identities) for (_, training), size in trainings.items()]
    cost = estimate({str(at): model for at, model in enumerate(models)}, options)
    packs = {}
    for (data, training), size in trainings.items():
        is_whole = isinstance(data, str) and size == _published_size(data)
        packs[data, None if is_whole else training.seed] = size.images
    disk = (_BYTES_A_CROP * sum(packs.values()) + sum(_model_bytes(*model, tests) for model in models)) / 1e9
    setting = f"With {'; '.join(changed)}," if changed else "At the paper's sizes,"
    notes = [
        f"{setting} it has {len(models)} trainings of {' and '.join(settings.networks)}. "
        "The paper gives no length of training, so that is ours.",
        *cost.notes,
        f"The store grows by about {disk:,.1f} GB, beside the data itself.",
    ]
    needs = _needs(dict.fromkeys(data for data, _ in trainings))
    if tests:
        needs.append(f"the test sets {', '.join(tests)}")
    seen = sum(training.steps * training.batch_size for training, _ in models)
    return Price(len(models), seen, cost.total, round(disk, 3), needs, notes)
