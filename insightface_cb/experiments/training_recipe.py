"""A table whose rows are trained models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from insightface_cb.data.sampling import Shortage, check_supply, usable_counts
from insightface_cb.errors import UserError
from insightface_cb.experiments.claims import NO_VERDICT_ON_STAND_INS, Claim, judge
from insightface_cb.experiments.executing import execute
from insightface_cb.experiments.inputs import Inputs, derives_from_ms1m, describe, short_name, stand_in_corpus
from insightface_cb.experiments.options import Options, Settings
from insightface_cb.experiments.recipe import Outcome, Plan, Recipe
from insightface_cb.experiments.subsets import CORPUS, Tail, resolve, stand_in_for
from insightface_cb.experiments.tabulating import PAIR_SETS, RFW, Finished, Row
from insightface_cb.specs import Balanced, Subset
from insightface_cb.steps import CLASS_WEIGHTS, Corpus, Model, Packed, Task, Test


@dataclass(frozen=True)
class Experiment:
    """One training. `data` is a subset of the corpus, or the name of a whole data set: casia, ms1m or cbface."""

    data: Balanced | Tail | str
    network: str
    loss: str = "arcface"

    @property
    def role(self) -> str:
        return self.data if isinstance(self.data, str) else CORPUS


@dataclass(frozen=True, kw_only=True)
class Trained(Row):
    """A row for one experiment's model, or for several models' concatenated embeddings."""

    experiments: Sequence[Experiment]


Design = tuple[Sequence[Trained], Sequence[Claim]]


@dataclass(frozen=True)
class _Supply:
    """Where each experiment's images come from."""

    inputs: Inputs
    corpora: dict[str, Corpus]

    def subset(self, experiment: Experiment, settings: Settings) -> tuple[Subset, int]:
        """The subset, and the number of images that sets the training's length."""
        data = experiment.data
        if isinstance(data, str) and self.inputs.stand_in:
            data = stand_in_for(data, settings)
        if isinstance(data, Tail):
            return resolve(data, self.inputs.reference), data.images
        if isinstance(data, Balanced):
            return resolve(data), settings.images
        corpus = self.corpora[data]
        counts = usable_counts(corpus.manifest, corpus.excluded)
        if 0 < settings.images < counts.sum():  # fewer people, in the same shape
            return Balanced(max(2, round((counts > 0).sum() * settings.images / counts.sum()))), settings.images
        return Balanced(), int(counts.sum())

    def shortages(self, rows: Sequence[Trained], settings: Settings) -> dict[str, str]:
        counts = {role: usable_counts(corpus.manifest, corpus.excluded) for role, corpus in self.corpora.items()}
        found: dict[str, str] = {}
        for row in rows:
            for experiment in (experiment for experiment in row.experiments if experiment.role in counts):
                subset = self.subset(experiment, settings)[0]
                try:
                    if isinstance(subset, Balanced) and subset.breadth is not None and subset.breadth < 2:
                        raise Shortage(f"{settings.images:,} images at depth {subset.depth} are fewer than two people.")
                    check_supply(counts[experiment.role], subset)
                except Shortage as shortage:
                    found.setdefault(str(shortage), row.name)
        return found


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    paper: Settings
    design: Callable[[Settings], Design]  # the rows and the claims, at any size

    @property
    def _columns(self) -> list[str]:
        return [column for table in self.tables for column in table.columns]

    @property
    def _test_names(self) -> list[str]:
        names = (c if c in (*PAIR_SETS, *RFW) else c.partition("_")[0] for c in self._columns)
        return list(dict.fromkeys(name for name in names if name in (*PAIR_SETS, *RFW, "ijbc", "megaface")))

    def _paths(self, options: Options) -> dict[str, Path]:
        """The user's data by role. None at all means the stand-in faces."""
        paper = replace(self.paper, paper_networks=self.paper.networks)
        roles = list(dict.fromkeys(e.role for row in self.design(paper)[0] for e in row.experiments))
        options.refuse("it trains its models on images", "embeddings")
        if roles == [CORPUS]:
            if options.corpus is None:
                options.refuse("it samples from --corpus", "datasets")
            return {CORPUS: options.corpus} if options.corpus else {}
        options.refuse(f"give --dataset NAME=PATH for any of {', '.join(roles)}", "corpus")
        if options.datasets and not options.datasets.keys() & roles:
            raise UserError(
                f"This recipe uses none of the data sets given. Give --dataset for any of {', '.join(roles)}."
            )
        return {role: options.datasets[role] for role in roles if role in options.datasets}

    def _check_supply(self, supply: _Supply, settings: Settings) -> None:
        """Stop before any training, with the largest size at which every row can be had."""
        shortages = supply.shortages(self.design(settings)[0], settings)
        if not shortages:
            return
        remedy = "No --images alone mends that: change --depths, --identities or --min-images too."
        for images in _shrinking(settings.images):
            identities = settings.identities * images // settings.images
            smaller = replace(settings, images=images, identities=identities)
            if (
                identities != 1
                and bool(identities) == bool(settings.identities)
                and not supply.shortages(self.design(smaller)[0], smaller)
            ):
                remedy = f"Every row works with --images {images}{f' --identities {identities}' * bool(identities)}."
                break
        lines = [f"  row {row}: {why}" for why, row in shortages.items()]
        raise UserError(
            "\n".join([f"{' and '.join(map(describe, supply.corpora.values()))} cannot supply:", *lines, remedy])
        )

    def run(self, options: Options, paper: dict[str, dict[str, str]]) -> Outcome | Plan:
        paths, store = self._paths(options), options.store
        if not paths:
            options.refuse("without your data it runs on stand-in faces, who are nobody", "exclude")
        inputs = Inputs(options, stand_in=not paths)
        base = replace(self.paper, paper_networks=self.paper.networks)
        settings = (base if paths else base.for_stand_in()).changed(options.choices)
        rows, claims = self.design(settings)
        tests = inputs.tests(self._test_names)
        roles = dict.fromkeys(experiment.role for row in rows for experiment in row.experiments)
        corpora = {role: inputs.corpus(role, path, [test.name for test in tests]) for role, path in paths.items()}
        supply = _Supply(inputs, corpora or dict.fromkeys(roles, stand_in_corpus(store)))
        self._check_supply(supply, settings)
        inputs.notes += [
            f"Missing data set: {role}. Give --dataset {role}=PATH." for role in roles if role not in supply.corpora
        ]

        packs: dict[str, Packed] = {}

        def model(row: Row, experiment: Experiment, seed: int) -> Model:
            subset, images = supply.subset(experiment, settings)
            packed = Packed(supply.corpora[experiment.role], subset, seed)
            training = settings.training(experiment.network, experiment.loss, images, seed)
            label = ", ".join(
                f"{name.lower()} {text}" if text[:1].isdigit() else text for name, text in row.labels.items()
            )
            made = Model.trained(store, label + f", seed {seed}" * ((options.seeds or 1) > 1), packed, training)
            packs[made.key] = packed
            return made

        own = (*tests, *[Test(CLASS_WEIGHTS, "")] * ("angle" in self._columns))
        tasks = {
            row.key: [
                Task(store, tuple(model(row, e, s) for e in row.experiments), own) for s in range(options.seeds or 1)
            ]
            for row in rows
            if all(experiment.role in supply.corpora for experiment in row.experiments)
        }
        asides = [*(Model.floor(store, network) for network in settings.networks), *map(Model.given, options.models)]
        every: list[Row] = list(rows)
        for aside in asides if tests else ():
            name = aside.label if aside.untrained else f"given: {short_name(Path(aside.label))}"
            every.append(Row(key=aside.key, labels={next(iter(rows[0].labels)): name}, aside=True))
            tasks[aside.key] = [Task(store, (aside,), tuple(tests))]
        flat = [task for each in tasks.values() for task in each]
        trained = {m.key: m for task in reversed(flat) for m in task.models if m.training}
        if options.dry_run:
            work = [
                (f"train {m.label}: {m.training.network}, {m.training.steps:,} steps", m.ready)
                for m in reversed(trained.values())
                if m.training
            ]
            return Plan(work + [(f"score {task.label}", task.done) for task in flat if task.tests])
        execute(flat, packs, options, lambda: inputs.draw_tests(tests))

        scores = {key: [task.scores() for task in each] for key, each in tasks.items()}
        finished = Finished(every, scores, paper, [column for column in self._columns if column in PAIR_SETS])
        tainted = any(derives_from_ms1m(role, corpus) for role, corpus in corpora.items())

        def withheld(claim: Claim) -> str | None:
            on_rfw = "no verdict (RFW's people are in MS1M)" if tainted and claim.column.startswith("rfw") else None
            return NO_VERDICT_ON_STAND_INS if inputs.stand_in else on_rfw

        differences = settings.differences(base)
        if CORPUS in paths:
            differences.insert(0, f"corpus {corpora[CORPUS].name} (paper: MillionCelebs, which is not public)")
        inputs.notes += [f"± is the standard deviation over {options.seeds} seeds."] * ((options.seeds or 1) > 1)
        inputs.notes += ["A verdict holds for this data and these settings."] * bool(paths and differences and claims)
        sources = {corpus.fingerprint: corpus for corpus in supply.corpora.values()}
        provenance = {
            "Data fingerprints": ", ".join(
                [*(f"{c.name} {key}" for key, c in sources.items()), *(f"{t.name} {t.fingerprint}" for t in tests)]
            ),
            "Models in the store": "; ".join(f"{m.label}: {key}" for key, m in reversed(trained.items())),
        }
        verdicts = [judge(claim, finished, repeats="trainings", withheld=withheld(claim)) for claim in claims]
        data = ", ".join(map(describe, sources.values()))
        return Outcome(finished, inputs.stand_in, data, inputs.notes, differences, verdicts, provenance)


def _shrinking(images: int) -> list[int]:
    """Round numbers below `images`, largest first."""
    return sorted(
        {n for power in range(9) for n in (digits * 10**power for digits in range(10, 100)) if n < images}, reverse=True
    )
