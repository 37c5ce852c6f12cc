"""A table whose rows are trained models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from insightface_cb.errors import UserError, option
from insightface_cb.experiments.claims import (
    NO_VERDICT_BELOW_BASELINE,
    NO_VERDICT_ON_STAND_INS,
    Baselines,
    Claim,
    check_primary,
    judge_all,
)
from insightface_cb.experiments.columns import COLUMNS, PAIR_SETS, RFW, Column
from insightface_cb.experiments.inputs import Inputs, derives_from_ms1m, describe
from insightface_cb.experiments.options import RunOptions, Settings, recipe_option
from insightface_cb.experiments.recipe import Outcome, Plan, Price, Recipe
from insightface_cb.experiments.subsets import CORPUS, SHAPED
from insightface_cb.experiments.tables import Finished, Layout, Paper
from insightface_cb.experiments.training.cost import price
from insightface_cb.experiments.training.feasibility import Design, Experiment, Supply, Trained
from insightface_cb.experiments.training.work import Work
from insightface_cb.pipeline.steps import Test, stand_in_corpus
from insightface_cb.specs import LOSSES, MARGIN_SETTINGS, Training


def refuse_unused_margins(options: RunOptions, trainings: Sequence[Training]) -> None:
    if all(LOSSES[training.loss].margin is None for training in trainings):
        options.refuse("its loss has no margin and no scale", *MARGIN_SETTINGS)


@dataclass(frozen=True, kw_only=True)
class TrainingRecipe(Recipe):
    paper: Settings
    design: Callable[[Settings], Design]  # the rows and the claims, at any size

    @property
    def _published(self) -> Settings:
        return replace(self.paper, paper_networks=self.paper.networks)

    @property
    def _columns(self) -> list[str]:
        return [column for table in self.tables for column in table.columns]

    @property
    def _wanted_tests(self) -> list[str]:
        return list(dict.fromkeys(test for column in self._columns for test in COLUMNS[column].tests))

    def _experiments(self, settings: Settings, options: RunOptions) -> list[Experiment]:
        experiments = [experiment for row in self.design(settings)[0] for experiment in row.experiments]
        if any(experiment.loss for experiment in experiments):
            options.refuse("it sets the loss of each row", "loss")
        return experiments

    def _paths(self, options: RunOptions) -> dict[str, Path]:
        """The user's data by role. None at all means the stand-in faces."""
        roles = list(dict.fromkeys(experiment.role for experiment in self._experiments(self._published, options)))
        options.refuse("it trains its models on images", "embeddings")
        if not (options.corpus or options.datasets):
            options.refuse("without your data it runs on stand-in faces, who are nobody", "exclude")
        if roles == [CORPUS]:
            if options.corpus is None:
                options.refuse(f"it samples from {option('corpus')}", "datasets")
            return {CORPUS: options.corpus} if options.corpus else {}
        remedy = f"{recipe_option('datasets')} for any of {', '.join(roles)}"
        options.refuse(f"give {remedy}", "corpus")
        if options.datasets and not options.datasets.keys() & roles:
            raise UserError(f"This recipe uses none of the data sets given. Give {remedy}.")
        return {role: options.datasets[role] for role in roles if role in options.datasets}

    def _tests(self, inputs: Inputs) -> tuple[list[Test], dict[str, Column]]:
        """The test sets, and the columns that the user's add to the table."""
        wanted = self._wanted_tests
        added = inputs.benchmarks.further_columns(wanted)
        if inputs.stand_in and not inputs.options.benchmarks:
            tests = inputs.benchmarks.stand_ins(wanted)
        else:
            tests = inputs.benchmarks.tests([*wanted, *added])
        if not tests:
            inputs.options.refuse("there is no test set to score it on", "models")
        return tests, added

    def _work(self, rows: Sequence[Trained], settings: Settings, supply: Supply, tests: Sequence[Test]) -> Work:
        work = Work(supply.inputs, tests, centres=any(COLUMNS[column].needs_centres for column in self._columns))
        for row in rows:
            seeds = work.seeds if all(one.role in supply.corpora for one in row.experiments) else ()
            work.add(row, [[supply.training(one, settings, seed) for one in row.experiments] for seed in seeds])
        refuse_unused_margins(supply.inputs.options, work.trainings())
        work.add_asides()
        return work

    def _layouts(self, settings: Settings, added: Mapping[str, Column]) -> list[Layout]:
        loss = LOSSES[settings.chosen.get("loss", Training.loss)].title
        first, *others = [replace(layout, title=layout.title.replace("{loss}", loss)) for layout in self.tables]
        if first.across and added:  # it has room for one measure only
            return [first, *others, Layout("Your test sets: accuracy (%)", list(added))]
        return [replace(first, columns=[*first.columns, *added]), *others]

    def _size(self, settings: Settings, work: Work) -> str:
        def trained(settings: Settings) -> str:
            images = f"{settings.images:,} images" if settings.images else "whole data sets"
            return f"the network{'s' * (len(settings.networks) > 1)} {' and '.join(settings.networks)} on {images}"

        size = f"it trains {trained(settings)}, with {len(work.seeds)} seed{'s' * (len(work.seeds) > 1)} a row"
        if trained(settings) != trained(self.paper):
            size += f", where the paper trains {trained(self.paper)}"
        return size

    def price(self, options: RunOptions) -> Price:
        settings = options.settings(self._published)
        experiments = self._experiments(settings, options)
        differences = settings.size_differences(self._published)
        return price(experiments, settings, self._wanted_tests, options, differences)

    def run(self, options: RunOptions, paper: Paper) -> Outcome | Plan:
        paths = self._paths(options)
        inputs = Inputs(options, stand_in=not paths)
        settings = options.settings(self._published if paths else self._published.for_stand_in())
        rows, claims = self.design(settings)
        check_primary(claims)
        tests, added = self._tests(inputs)
        roles = dict.fromkeys(experiment.role for row in rows for experiment in row.experiments)
        corpora = {role: inputs.corpus(role, path, tests) for role, path in paths.items()}
        supply = Supply(inputs, corpora or dict.fromkeys(roles, stand_in_corpus(options.store)))
        supply.check(self.design, settings)
        for role in roles:
            if role not in supply.corpora:
                inputs.notes.append(f"Missing data set: {role}. Give it with {recipe_option('datasets')}.")
        work = self._work(rows, settings, supply, tests)
        if options.dry_run:
            return work.plan()

        finished = Finished(
            work.rows,
            work.run(),
            paper,
            averaged=[column for column in self._columns if column in PAIR_SETS],
            at_paper_size=bool(paths) and inputs.as_published and settings.has_sizes_of(self._published),
            added=added,
        )
        baselines = Baselines(finished, work.baselines, [*self._columns, *added])
        holds_rfw = any(derives_from_ms1m(role, corpus) for role, corpus in corpora.items())

        def withheld(claim: Claim) -> str | None:
            if inputs.stand_in:
                return NO_VERDICT_ON_STAND_INS
            if holds_rfw and set(finished.column(claim.column).tests) & set(RFW):
                return "no verdict (RFW's people are in MS1M)"
            return NO_VERDICT_BELOW_BASELINE if baselines.undermine(claim) else None

        differences = settings.size_differences(self._published) + settings.training_differences(work.trainings())
        if CORPUS in paths:
            differences.insert(0, f"corpus {corpora[CORPUS].name} (paper: MillionCelebs, which is not public)")
        notes = [*inputs.notes, *work.notes(), *baselines.notes()]
        if inputs.stand_in and CORPUS not in roles:
            notes.append(SHAPED)
        if finished.at_paper_size:
            notes.append("The paper gives no length of training, so the steps and the drops of the rate are ours.")
        return Outcome(
            finished,
            inputs.stand_in,
            ", ".join(dict.fromkeys(map(describe, supply.corpora.values()))),
            notes,
            differences,
            judge_all(claims, finished, repeats="trainings", withheld=withheld),
            work.provenance(),
            tables=self._layouts(settings, added),
            size=self._size(settings, work),
        )
