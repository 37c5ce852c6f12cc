"""A table of the ways to spend a budget of images of one corpus, scored on people held out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError, option
from insightface_cb.evaluation import Scores
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.experiments.claims import (
    NO_VERDICT_BELOW_BASELINE,
    NO_VERDICT_ON_STAND_INS,
    Baselines,
    Claim,
    judge_all,
)
from insightface_cb.experiments.corpus.advice import HELD_OUT, LEFT_OUT, Commands, answer, how_sure
from insightface_cb.experiments.corpus.candidates import (
    EVEN_SAMPLER,
    CandidateSet,
    CorpusEmbeddings,
    candidates,
    diverse_candidate,
)
from insightface_cb.experiments.corpus.decision import LONGER, Contest, Decision
from insightface_cb.experiments.corpus.held_out import CHOOSING, FILES, REPORTING, HeldOut
from insightface_cb.experiments.inputs import Inputs, describe
from insightface_cb.experiments.options import RunOptions, Settings
from insightface_cb.experiments.recipe import Outcome, Plan, Recipe, Step
from insightface_cb.experiments.results import Advice, JudgedClaim
from insightface_cb.experiments.subsets import CORPUS
from insightface_cb.experiments.tables import Finished, Paper, Row
from insightface_cb.experiments.training.recipe import refuse_unused_margins
from insightface_cb.experiments.training.work import Work, runner
from insightface_cb.formats.text import csv_bytes
from insightface_cb.models.fine_tuning import Pretrained, read_pretrained
from insightface_cb.pipeline.steps import Model, PackStep, Test, stand_in_corpus
from insightface_cb.specs import FINE_TUNING_EPOCHS, Training, steps_for
from insightface_cb.system.devices import CPU
from insightface_cb.system.progress import note
from insightface_cb.training import folder as runs
from insightface_cb.training import history


@dataclass(frozen=True)
class _Study:
    inputs: Inputs
    settings: Settings
    held_out: HeldOut
    tests: Sequence[Test]
    embeddings: CorpusEmbeddings | None
    init: Pretrained | None

    @cached_property
    def init_model(self) -> Model | None:
        options = self.inputs.options
        return Model.given(options.spec_of(options.init)) if options.init else None

    def with_diverse(self, rows: list[CandidateSet], counts: np.ndarray) -> list[CandidateSet]:
        diverse = diverse_candidate(rows, counts)
        if diverse is None:
            self.inputs.notes.append("There is no diverse row: too few images are left once the flagged ones are gone.")
            return rows
        return sorted([*rows, diverse], key=lambda row: row.whole)

    def _training(self, row: CandidateSet, seed: int) -> Training:
        """Every row gets the steps that the epochs take over the budget, whatever its own size."""
        start = self.init.settings if self.init else {"network": self.settings.network}
        training = Training.with_defaults(**(start | self.settings.chosen), sampler=row.sampler, seed=seed)
        steps = steps_for(self.settings.images, training.batch_size, self.settings.epochs)
        return replace(training, steps=row.length * steps)

    def work(self, rows: Sequence[CandidateSet]) -> Work:
        work = Work(self.inputs, self.tests, init=self.init_model)
        for row in rows:
            selection = self.embeddings.selection if row.diverse and self.embeddings else None
            by_seed = [
                [(PackStep(self.held_out.rest, row.subset, seed, selection), self._training(row, seed))]
                for seed in work.seeds
            ]
            work.add(Row(key=row.name, labels={"Training set": row.name}), by_seed)
        refuse_unused_margins(self.inputs.options, work.trainings())
        work.add_asides()
        return work

    def plan(self, rows: list[CandidateSet]) -> Plan:
        if self.embeddings:
            rows = self.with_diverse(rows, self.held_out.rest.counts)
        plan = self.work(rows).plan(self.init.network if self.init else None)
        steps = plan.steps
        if self.embeddings and self.embeddings.model:
            steps = [Step(f"embed {describe(self.held_out.rest)}", self.embeddings.folder.exists()), *steps]
        longer = (
            f"If a subset clearly beats the whole corpus, both are trained again {LONGER} times as long. That adds the "
            f"time of {2 * LONGER} rows to these {len(rows)}."
        )
        return replace(plan, steps=steps, notes=[*plan.notes, longer])

    def check_init(self) -> list[str]:
        """Every row inherits what the model has seen, so that must be no test image. Returns what cannot be checked."""
        if self.init is None:
            return []
        seen = history.of_model(self.init.model.files)
        hashes: dict[str, Callable[[], np.ndarray]] = {}
        if not self.inputs.stand_in:
            hashes["the held-out people"] = self._held_out_hashes
        hashes |= {test.name: partial(self.inputs.benchmarks.hashes, test) for test in self.tests}
        for name, of_images in hashes.items():
            if count := Leakage.of(seen, of_images).trained_on:
                raise UserError(
                    f"{self.inputs.options.init} was trained on {count:,} images of {name}, so the scores would "
                    f"flatter it and every row. Give {option('init')} a model from before that training, or use "
                    "people whom it has not seen."
                )
        return [f"whether the given model was trained on the held-out people ({seen.gap})"] if seen.gap else []

    def _held_out_hashes(self) -> np.ndarray:
        """Of all their images in the corpus, also those that are in no pair."""
        corpus = self.held_out.rest
        people = set().union(*self.held_out.halves.values())
        is_held_out = np.array([name in people for name in corpus.manifest.names])
        return self.inputs.hashes(corpus)[is_held_out[corpus.manifest.labels]]

    def run(self, rows: Sequence[CandidateSet], paper: Paper) -> tuple[Work, Finished]:
        work = self.work(rows)
        scores = work.run()
        _add_sizes(scores, work, rows)
        return work, Finished(work.rows, scores, paper, added=self.inputs.benchmarks.every_pair_set())

    def advice(self, decision: Decision, work: Work, rows: Sequence[CandidateSet]) -> Advice:
        options = self.inputs.options
        seed = work.seeds[0]
        lines = how_sure(decision, rows, self._training(decision.contests[-1].whole, seed))
        if self.inputs.stand_in:
            lines.insert(0, f"These are stand-in faces. Give {option('corpus')} to choose for your own.")
        lines.append(f"These commands repeat the advised training. {LEFT_OUT} keeps the held-out people out of it:")
        embeddings = self.embeddings.folder if self.embeddings else None
        commands = Commands(options, self.held_out.rest.path, self.settings, embeddings, seed)
        advised = decision.training
        script = [commands.pack(advised), *commands.train_and_verify(advised, self._training(advised, seed))]
        if not decision.discards:
            script += ["# If you must cut:", commands.pack(decision.contests[0].subset, "subset")]
        model = work.tasks[decision.choice][0].models[0]
        path = _shown(model.place if model.spec else model.place / runs.ONNX)
        return {"lines": lines, "commands": script, "model": path}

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


def _verdicts(decision: Decision, work: Work, rows: Sequence[CandidateSet], *, stand_in: bool) -> list[JudgedClaim]:
    """The contests are the primary claims. The others say whether the best subset stands out among the subsets."""
    subset = decision.contests[0].subset
    others = [row for row in rows if not row.whole and row.length == 1 and row != subset]
    claims = [contest.claim for contest in decision.contests]
    claims += [Claim(f"{subset.name} beats {row.name}", REPORTING, subset.name, row.name) for row in others]
    baselines = Baselines(decision.finished, work.baselines, [REPORTING])

    def withheld(claim: Claim) -> str | None:
        if stand_in:
            return NO_VERDICT_ON_STAND_INS
        return NO_VERDICT_BELOW_BASELINE if baselines.undermine(claim) else None

    return judge_all(claims, decision.finished, repeats="trainings", withheld=withheld)


def _shown(path: Path) -> str:
    """From the working folder, if it is in there, so that a report need not name the user's home."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


@dataclass(frozen=True, kw_only=True)
class CorpusRecipe(Recipe):
    defaults: Settings
    attached = (LEFT_OUT, *(f"{HELD_OUT}/{name}" for name in FILES))

    def _settings(self, options: RunOptions) -> Settings:
        options.refuse(f"it samples from {option('corpus')}", "datasets", "reference")
        options.refuse(f"the other sampler is a row, with {option('extra_rows', 'even-sampler')}", "sampler")
        if options.corpus is None:
            options.refuse("without your data it runs on stand-in faces, who are nobody", "exclude", "embeddings")
            base = self.defaults.for_stand_in()
        else:
            base = self.defaults.changed({"augment": "full"})
        if options.init:
            if "networks" in options.choices:
                raise UserError(f"The network is that of {option('init')}. Leave out {option('network')}.")
            base = base.changed({"augment": "quality", "epochs": FINE_TUNING_EPOCHS})
        settings = options.settings(base, also=("depths", "people"))
        if not settings.images:
            raise UserError(f"Give {option('images')}: the budget, which is the size of the subsets to compare.")
        return settings

    def _study(self, options: RunOptions) -> _Study:
        settings = self._settings(options)
        init = read_pretrained(replace(options.spec_of(options.init), devices=CPU)) if options.init else None
        inputs = Inputs(options, stand_in=options.corpus is None)
        tests = inputs.benchmarks.tests(list(inputs.benchmarks.every_pair_set()))
        corpus = inputs.corpus(CORPUS, options.corpus, tests) if options.corpus else stand_in_corpus(options.store)
        hashes = partial(inputs.hashes, corpus) if options.corpus and not options.starts_afresh else None
        held_out = HeldOut.of(corpus, settings.people, options.store, hashes)
        embeddings = CorpusEmbeddings.of(options, held_out.rest)
        return _Study(inputs, settings, held_out, [*held_out.tests(), *tests], embeddings, init)

    def run(self, options: RunOptions, paper: Paper) -> Outcome | Plan:
        study = self._study(options)
        inputs = study.inputs
        rows = candidates(study.held_out.rest, study.settings.images, study.settings.depths, inputs.notes)
        if "even-sampler" in (options.extra_rows or ()):
            rows.append(EVEN_SAMPLER)
        if options.dry_run:
            return study.plan(rows)

        for half in study.held_out.halves:
            study.held_out.ensure(half)
        unchecked = study.check_init()
        if study.embeddings:
            runner(study.work(rows).every_task(), options)  # checks the devices, as embedding may take hours
            rows = study.with_diverse(rows, study.embeddings.counts())
        work, finished = study.run(rows, paper)
        contests = [Contest.among(finished, rows)]
        if contests[0].lead(finished).clear:
            longer = contests[0].longer()
            note(f"{contests[0].claim.text}. Training both {LONGER} times as long, to see whether that holds.")
            contests.append(longer)
            rows = [*rows, longer.subset, longer.whole]
            work, finished = study.run(rows, paper)

        start = work.init or Model.baseline(options.store, study.settings.network)
        decision = Decision(finished, contests, start.key, fine_tunes=study.init is not None)
        advice = study.advice(decision, work, rows)
        sentences = answer(decision, advice["model"])
        training = work.trainings()[0]
        action = "fine-tunes the given model" if study.init else f"trains {training.network}"
        notes = [
            f"Held out: the choosing half has {study.held_out.describe(CHOOSING)}, "
            f"and the reporting half {study.held_out.describe(REPORTING)}. The claims are on the reporting half.",
            *inputs.notes,
            *work.notes(),
        ]
        first, *others = self.tables
        return Outcome(
            replace(finished, rows=[replace(row, chosen=row.key == decision.choice) for row in finished.rows]),
            inputs.stand_in,
            describe(study.held_out.rest),
            notes,
            study.settings.training_differences([training]),
            _verdicts(decision, work, rows, stand_in=inputs.stand_in),
            work.provenance(),
            tables=[replace(first, columns=[*first.columns, *finished.added]), *others],
            advice=advice,
            attached=study.attached(),
            size=f"each row {action} for {training.steps:,} steps at batch {training.batch_size}",
            answer=sentences,
            unchecked=unchecked,
        )
