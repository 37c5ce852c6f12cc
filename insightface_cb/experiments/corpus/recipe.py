"""A table of the ways to spend a budget of images of one corpus, scored on people held out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.evaluation import Scores
from insightface_cb.experiments.claims import (
    NO_VERDICT_BELOW_BASELINE,
    NO_VERDICT_ON_STAND_INS,
    Baselines,
    Claim,
    judge,
)
from insightface_cb.experiments.corpus.advice import HELD_OUT, LEFT_OUT, Commands, choose, findings
from insightface_cb.experiments.corpus.candidates import CandidateSet, CorpusEmbeddings, candidates, diverse_candidate
from insightface_cb.experiments.corpus.held_out import CHOOSING, FILES, REPORTING, HeldOut
from insightface_cb.experiments.inputs import Inputs, describe
from insightface_cb.experiments.options import RunOptions, Settings, recipe_option
from insightface_cb.experiments.recipe import Outcome, Plan, Recipe, Step
from insightface_cb.experiments.results import Advice, JudgedClaim
from insightface_cb.experiments.subsets import CORPUS
from insightface_cb.experiments.tables import Finished, Paper, Row
from insightface_cb.experiments.training.recipe import refuse_unused_margins
from insightface_cb.experiments.training.work import Work, runner
from insightface_cb.formats.text import csv_bytes
from insightface_cb.pipeline.steps import PackStep, Test, stand_in_corpus


@dataclass(frozen=True)
class _Study:
    inputs: Inputs
    settings: Settings
    held_out: HeldOut
    tests: Sequence[Test]
    embeddings: CorpusEmbeddings | None

    def with_diverse(self, rows: list[CandidateSet], counts: np.ndarray) -> list[CandidateSet]:
        diverse = diverse_candidate(rows, counts)
        if diverse is None:
            self.inputs.notes.append("There is no diverse row: too few images are left once the flagged ones are gone.")
            return rows
        return sorted([*rows, diverse], key=lambda row: row.whole)

    def work(self, rows: Sequence[CandidateSet]) -> Work:
        """Every row gets the steps that the epochs take over the budget, whatever its own size."""
        settings = self.settings
        work = Work(self.inputs, self.tests)
        for row in rows:
            selection = self.embeddings.selection if row.diverse and self.embeddings else None
            by_seed = []
            for seed in work.seeds:
                training = settings.training(settings.network, None, settings.images, seed, sampler=row.sampler)
                by_seed.append([(PackStep(self.held_out.rest, row.subset, seed, selection), training)])
            work.add(Row(key=row.name, labels={"Training set": row.name}), by_seed)
        refuse_unused_margins(self.inputs.options, work.trainings())
        work.add_asides()
        return work

    def plan(self, rows: list[CandidateSet]) -> Plan:
        if not self.embeddings:
            return self.work(rows).plan()
        plan = self.work(self.with_diverse(rows, self.held_out.rest.counts)).plan()
        if not self.embeddings.model:
            return plan
        embedding = Step(f"embed {describe(self.held_out.rest)}", self.embeddings.folder.exists())
        return replace(plan, steps=[embedding, *plan.steps])

    def advice(self, finished: Finished, work: Work, rows: Sequence[CandidateSet], choice: CandidateSet) -> Advice:
        options = self.inputs.options
        embeddings = self.embeddings.folder if self.embeddings else None
        commands = Commands(options, self.held_out.rest.path, self.settings, embeddings)
        lines = findings(finished, rows, choice, work.baselines[choice.name][0])
        if self.inputs.stand_in:
            lines.insert(0, f"These are stand-in faces. Give {option('corpus')} to choose for your own.")
        lines.append(f"These commands repeat the choice. {LEFT_OUT} keeps the held-out people out, to score it on:")
        script = [commands.pack(choice), *commands.train_and_verify(choice, work.trainings()[0])]
        if choice.whole:
            subset = choose(finished, [row for row in rows if not row.whole])
            script += ["# The best subset within the budget:", commands.pack(subset, "subset")]
        return {"lines": lines, "commands": script}

    def attached(self) -> dict[str, bytes]:
        folder = self.held_out.ensure(REPORTING)
        contents = {f"{HELD_OUT}/{name}": (folder / name).read_bytes() for name in FILES if (folder / name).exists()}
        contents[LEFT_OUT] = csv_bytes(["identity"], ([name] for name in sorted(self.held_out.rest.excluded)))
        return contents


def _add_sizes(scores: dict[str, list[Scores]], work: Work, rows: Sequence[CandidateSet]) -> None:
    for row in rows:
        for task, of_seed in zip(work.tasks[row.name], scores[row.name], strict=True):
            size = work.packs[task.models[0].key].size(task.store)
            of_seed["identities"] = np.array([size.identities], float)
            of_seed["images"] = np.array([size.images], float)


def _verdicts(
    baselines: Baselines, rows: Sequence[CandidateSet], choice: CandidateSet, *, stand_in: bool
) -> list[JudgedClaim]:
    verdicts = []
    for row in rows:
        if row == choice:
            continue
        claim = Claim(f"{choice.name} beats {row.name}", REPORTING, choice.name, row.name)
        withheld = None
        if stand_in:
            withheld = NO_VERDICT_ON_STAND_INS
        elif baselines.undermine(claim):
            withheld = NO_VERDICT_BELOW_BASELINE
        verdicts.append(judge(claim, baselines.finished, repeats="trainings", withheld=withheld))
    return verdicts


@dataclass(frozen=True, kw_only=True)
class CorpusRecipe(Recipe):
    defaults: Settings
    attached = (LEFT_OUT, *(f"{HELD_OUT}/{name}" for name in FILES))

    def _settings(self, options: RunOptions) -> Settings:
        options.refuse(f"it samples from {option('corpus')}", "datasets", "reference")
        options.refuse("it compares both samplers", "sampler")
        if options.corpus is None:
            options.refuse("without your data it runs on stand-in faces, who are nobody", "exclude", "embeddings")
        base = self.defaults if options.corpus else self.defaults.for_stand_in()
        settings = options.settings(base, also=("depths", "people"))
        if not settings.images:
            raise UserError(f"Give {option('images')}: the budget, which is the size of the subsets to compare.")
        return settings

    def run(self, options: RunOptions, paper: Paper) -> Outcome | Plan:
        settings = self._settings(options)
        inputs = Inputs(options, stand_in=options.corpus is None)
        added = inputs.benchmarks.every_pair_set()
        tests = inputs.benchmarks.tests(list(added))
        corpus = inputs.corpus(CORPUS, options.corpus, tests) if options.corpus else stand_in_corpus(options.store)
        hashes = partial(inputs.hashes, corpus) if options.corpus and not options.starts_afresh else None
        held_out = HeldOut.of(corpus, settings.people, options.store, hashes)
        rows = candidates(held_out.rest, settings.images, settings.depths, inputs.notes)
        embeddings = CorpusEmbeddings.of(options, held_out.rest)
        study = _Study(inputs, settings, held_out, [*held_out.tests(), *tests], embeddings)
        if embeddings is None:
            inputs.notes.append(f"A diverse selection needs {recipe_option('models')} or {option('embeddings')}.")
        if options.dry_run:
            return study.plan(rows)

        for half in held_out.halves:
            held_out.ensure(half)
        if embeddings:
            runner(study.work(rows).every_task(), options)  # checks the devices, as embedding may take hours
            rows = study.with_diverse(rows, embeddings.counts())
        work = study.work(rows)
        scores = work.run()
        _add_sizes(scores, work, rows)
        finished = Finished(work.rows, scores, paper, added=added)
        choice = choose(finished, rows)
        training = work.trainings()[0]
        notes = [
            f"Held out: the choosing half has {held_out.describe(CHOOSING)}, "
            f"and the reporting half {held_out.describe(REPORTING)}. The claims are on the reporting half.",
            f"Every row trains {training.network} for {training.steps:,} steps at batch {training.batch_size}.",
            *inputs.notes,
            *work.notes(),
        ]
        first, *others = self.tables
        return Outcome(
            finished,
            inputs.stand_in,
            describe(corpus),
            notes,
            settings.training_differences([training]),
            _verdicts(Baselines(finished, work.baselines, [REPORTING]), rows, choice, stand_in=inputs.stand_in),
            work.provenance(),
            tables=[replace(first, columns=[*first.columns, *added]), *others],
            advice=study.advice(finished, work, rows, choice),
            attached=study.attached(),
        )
