"""The tasks behind a table of trained models, and running them here or on a cluster."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from insightface_cb.evaluation import Scores
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.experiments.inputs import Inputs
from insightface_cb.experiments.options import RunOptions
from insightface_cb.experiments.recipe import Plan, Step
from insightface_cb.experiments.tables import Row
from insightface_cb.experiments.training.cost import estimate
from insightface_cb.models.checkpoints import model_files
from insightface_cb.pipeline.local import plan_slots, run_here
from insightface_cb.pipeline.steps import CLASS_WEIGHTS, Model, PackStep, Task, Test
from insightface_cb.specs import Training
from insightface_cb.training import history
from insightface_cb.training.architectures import Architecture

Packs = Mapping[str, PackStep]  # each trained model's data, by the model's key


def _supplied(task: Task, packs: Packs) -> Task:
    sources = {model.key: packs[model.key].ensure(task.store) for model in task.models if model.key in packs}
    return replace(task, models=tuple(replace(model, source=sources.get(model.key)) for model in task.models))


def _order(task: Task) -> tuple[int, int]:
    """The longest first, and concatenations last: they wait for their parts."""
    return len(task.models), -sum(model.training.steps for model in task.models if model.training)


def runner(tasks: Sequence[Task], options: RunOptions) -> Callable[[Packs], None]:
    """Check that the devices can do the tasks that the store lacks, and return what does them."""
    distinct = {tuple(model.key for model in task.models): task for task in tasks if not task.done}
    missing = sorted(distinct.values(), key=_order)
    if not missing:
        return lambda packs: None
    if options.slurm:
        from insightface_cb.pipeline.slurm import Cluster

        cluster = Cluster(options.slurm, options.slurm_options, options.store.root / "slurm", options.devices)
        cluster.check(missing)
        return lambda packs: cluster.run([_supplied(task, packs) for task in missing])
    slots = plan_slots(missing, options.devices)
    return lambda packs: run_here([_supplied(task, packs) for task in missing], slots)


def execute(tasks: Sequence[Task], packs: Packs, options: RunOptions) -> None:
    runner(tasks, options)(packs)


def _row_label(row: Row) -> str:
    return ", ".join(f"{name.lower()} {text}" if text[:1].isdigit() else text for name, text in row.labels.items())


def _given_label(model: str) -> str:
    """Many a model is just called `model`, and is known by its folder."""
    path = Path(model).absolute()
    return f"{path.parent.name}/{path.name}" if path.name.startswith(("model", "backbone")) else path.name


@dataclass
class Work:
    """With `centres`, each trained model's class centres are examined too."""

    inputs: Inputs
    tests: Sequence[Test]
    centres: bool = False
    init: Model | None = None  # what every row fine-tunes
    rows: list[Row] = field(default_factory=list)  # the recipe's, then the untrained baselines and the user's models
    tasks: dict[str, list[Task]] = field(default_factory=dict)  # by row, one for each seed
    packs: dict[str, PackStep] = field(default_factory=dict)  # by model
    baselines: dict[str, list[str]] = field(default_factory=dict)  # by row, the rows of its networks untrained

    @property
    def seeds(self) -> range:
        return self.inputs.options.seed_range()

    def add(self, row: Row, by_seed: Sequence[Sequence[tuple[PackStep, Training]]]) -> None:
        """A row, with the trainings of each seed. It has none if its data is missing."""
        store = self.inputs.options.store
        tests = (*self.tests, Test(CLASS_WEIGHTS, "")) if self.centres else tuple(self.tests)
        unchecked = {test for trainings in by_seed for packed, _ in trainings for test in packed.corpus.unchecked}
        self.rows.append(replace(row, unchecked=sorted(unchecked)))
        for seed, trainings in enumerate(by_seed, self.seeds.start):
            label = f"{_row_label(row)}, seed {seed}" if len(by_seed) > 1 else _row_label(row)
            models = []
            for packed, training in trainings:
                models.append(Model.trained(store, label, packed, training, self.init))
                self.packs[models[-1].key] = packed
            self.tasks.setdefault(row.key, []).append(Task(store, tuple(models), tests))
            if not self.init:
                self.baselines[row.key] = [Model.baseline(store, training.network).key for _, training in trainings]

    def add_asides(self) -> None:
        """After the recipe's rows: the model that they fine-tune or each network untrained, and the user's models."""
        if not self.tests:
            return
        options = self.inputs.options
        if self.init:
            self._add_aside(self.init, f"given: {_given_label(self.init.label)}")
        else:
            for network in dict.fromkeys(training.network for training in self.trainings()):
                model = Model.baseline(options.store, network)
                self._add_aside(model, model.label)
        for name in options.models:
            label = f"given: {_given_label(name)}"
            model = Model.given(options.spec_of(name))
            if model.key not in self.tasks:
                self._add_aside(model, label, self._trained_on(name, label))

    def _trained_on(self, model: str, label: str) -> list[str]:
        """The test sets that have training images of a user's model."""
        if self.inputs.options.dry_run:
            return []
        seen = history.of_model(model_files(model))
        if seen.gap:
            self.inputs.notes.append(f"{label} may have been trained on test images: {seen.gap}.")
        names = []
        for test in self.tests:
            leakage = Leakage.of(seen, partial(self.inputs.benchmarks.hashes, test))
            if leakage.trained_on:
                names.append(test.name)
                self.inputs.notes.append(
                    f"{label} was trained on {leakage.trained_on:,} images of {test.name}, and is not scored on it."
                )
        return names

    def _add_aside(self, model: Model, label: str, trained_on: Sequence[str] = ()) -> None:
        labels = {next(iter(self.rows[0].labels)): label}
        self.rows.append(
            Row(key=model.key, labels=labels, aside=True, given=not model.untrained, trained_on=trained_on)
        )
        tests = tuple(test for test in self.tests if test.name not in trained_on)
        self.tasks[model.key] = [Task(self.inputs.options.store, (model,), tests)]

    def every_task(self) -> list[Task]:
        return [task for each in self.tasks.values() for task in each]

    def _trained(self) -> list[tuple[Model, Training]]:
        """Each once, under the label of the first row that uses it."""
        found: dict[str, tuple[Model, Training]] = {}
        for task in self.every_task():
            for model in task.models:
                if model.training:
                    found.setdefault(model.key, (model, model.training))
        return list(found.values())

    def trainings(self) -> list[Training]:
        return [training for _, training in self._trained()]

    def plan(self, network: Architecture | None = None) -> Plan:
        """`network` is that of the model that is fine-tuned."""
        trained = self._trained()
        sizes = [self.packs[model.key].size(self.inputs.options.store) for model, _ in trained]
        to_do = {
            model.key: (training, size.identities)
            for (model, training), size in zip(trained, sizes, strict=True)
            if not model.ready
        }
        cost = estimate(to_do, self.inputs.options, network)
        steps = [
            Step(
                f"train {model.label}: {training.network}, {training.steps:,} steps on {size.images:,} images",
                model.ready,
                images=size.images,
                images_seen=training.steps * training.batch_size,
                hours=cost.hours.get(model.key),
            )
            for (model, training), size in zip(trained, sizes, strict=True)
        ]
        steps += [Step(f"score {task.label}", task.done) for task in self.every_task() if task.tests]
        return Plan(steps, [*dict.fromkeys(self.inputs.notes), *cost.notes])

    def run(self) -> dict[str, list[Scores]]:
        """Do what the store lacks, and return each row's scores by seed."""
        tasks = self.every_task()
        run = runner(tasks, self.inputs.options)
        self.inputs.benchmarks.prepare(self.tests, {test for task in tasks for test in task.unscored})
        run(self.packs)
        return {key: [task.scores() for task in each] for key, each in self.tasks.items()}

    def notes(self) -> list[str]:
        """What the table must say of the work, once it is done."""
        failures: dict[str, int] = {}
        for packed in self.packs.values():
            name = packed.corpus.name
            failures[name] = max(failures.get(name, 0), packed.failures(self.inputs.options.store))
        notes = [
            f"{name}: up to {count:,} images of a training set could not be used. See failed.csv in the store's packs."
            for name, count in failures.items()
            if count
        ]
        if len(self.seeds) > 1:
            notes.append(f"± is the standard deviation over {len(self.seeds)} seeds.")
        return notes

    def provenance(self) -> dict[str, str]:
        corpora = dict.fromkeys(f"{packed.corpus.name} {packed.corpus.fingerprint}" for packed in self.packs.values())
        return {
            **engine_provenance(self.trainings()),
            "Data fingerprints": ", ".join(corpora),
            "Test set fingerprints": ", ".join(f"{test.name} {test.fingerprint}" for test in self.tests) or "none",
            "Models in the store": "; ".join(f"{model.label}: {model.key}" for model, _ in self._trained()),
        }


def engine_provenance(trainings: Sequence[Training]) -> dict[str, str]:
    return {
        "Engine": ", ".join(dict.fromkeys(training.engine for training in trainings)),
        "Precision": ", ".join(dict.fromkeys(training.precision for training in trainings)),
    }
