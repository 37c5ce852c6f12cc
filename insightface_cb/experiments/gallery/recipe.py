"""A table whose rows are sampled galleries, each over the same seeded splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.data import catalogue
from insightface_cb.data.contact_sheets import contact_sheet
from insightface_cb.evaluation import Scores
from insightface_cb.experiments.claims import (
    MOST_PRIMARY,
    NO_VERDICT_ON_STAND_INS,
    Claim,
    check_primary,
    judge_all,
    pooled_claim,
)
from insightface_cb.experiments.gallery.inputs import Input, supply
from insightface_cb.experiments.gallery.trials import Case, Trials
from insightface_cb.experiments.options import RunOptions
from insightface_cb.experiments.plots import Sheet
from insightface_cb.experiments.recipe import Outcome, Plan, Price, Recipe, Step
from insightface_cb.experiments.tables import Finished
from insightface_cb.experiments.training.work import engine_provenance
from insightface_cb.faces import detection
from insightface_cb.gallery.methods.sampling import Sampling, sample_identities
from insightface_cb.models.embeddings import Embeddings
from insightface_cb.specs import GALLERY_SPLITS
from insightface_cb.system.progress import Progress

DET = ("det", "FPIR", "FNIR", "x")  # the stored curve, for `Curves`
_PUBLIC_SETS = {"ms1m": "ms1mv2", "casia": "casia"}  # the catalogue's names for the paper's keys
_SHEET_FACES, _SHEET_COLUMNS = 36, 12


def _pruned_sheet(embeddings: Embeddings) -> bytes | None:
    """The paper's Figure 4: the first pruned photo of each of the first people to lose one."""
    manifest = embeddings.manifest
    rows: list[int] = []
    for one in sample_identities(embeddings.features, np.arange(len(manifest)), manifest.labels, Sampling("prunsgl")):
        rows += one.rows[~one.kept][:1].tolist()
        if len(rows) == _SHEET_FACES:
            break
    return contact_sheet(manifest.take(np.array(rows, int)), _SHEET_COLUMNS, detection.detect)


def _counts(trials: Trials) -> dict[str, int]:
    manifest = trials.embeddings.manifest
    return {"identities": len(manifest.names), "images": len(manifest)}


def _described(trials: Trials) -> str:
    return "{} ({identities:,} identities, {images:,} vectors)".format(trials.supplied.input.label, **_counts(trials))


def _mismatch(trials: Trials) -> str | None:
    key = trials.supplied.input.key
    return catalogue.mismatch(_PUBLIC_SETS.get(key, key), _counts(trials))


def _notes(every: Sequence[Trials], splits: int, stand_in: bool) -> list[str]:
    notes = []
    if splits > 1:
        notes.append(f"± is the standard deviation over {splits} splits of the same data.")
    for trials in every:
        data = trials.supplied.input
        if data.noise:
            notes.append(f"{data.label}: {data.noise:.0%} of the gallery's labels are made wrong.")
    if not stand_in:
        notes += filter(None, map(_mismatch, every))
    return notes


def _differences(min_images: int | None, splits: int) -> list[str]:
    differences = ["the embeddings named above (paper: 512-d ArcFace ResNets)"]
    if min_images:
        differences.append(f"mates are the people with more than {min_images} images (paper: 80% at random)")
    if splits != GALLERY_SPLITS:
        differences.append(f"{splits} splits (paper: {GALLERY_SPLITS})")
    return differences


def _provenance(every: Sequence[Trials]) -> dict[str, str]:
    supplied = [trials.supplied for trials in every]
    provenance = {"Data fingerprints": ", ".join(f"{one.input.label} {one.fingerprint}" for one in supplied)}
    trainings = [one.training for one in supplied if one.training]
    return provenance | engine_provenance(trainings) if trainings else provenance


@dataclass(frozen=True, kw_only=True)
class GalleryRecipe(Recipe):
    """With `held_out`, rows are ranked on half of the identities and reported on the other half."""

    design: Callable[[Input], tuple[Sequence[Case], Sequence[Claim]]]
    stand_ins: Sequence[Input] = (Input("", "stand-in", noise=0.05),)
    held_out: bool = False

    @property
    def _halves(self) -> tuple[int | None, ...]:
        """The one to report on comes first."""
        return (1, 0) if self.held_out else (None,)

    def _plan(self, every: Sequence[Trials], splits: range) -> Plan:
        steps = [Step(f"embed {trials.supplied.input.label}", trials.supplied.folder.exists()) for trials in every]
        for trials in every:
            for noise in trials.groups:
                for seed in splits:
                    what = [trials.supplied.input.label, f"split {seed}", *([str(noise)] if noise else [])]
                    stored = all(trials.place(noise, seed, half).exists() for half in self._halves)
                    steps.append(Step(f"sample and search {', '.join(what)}", stored))
        return Plan(steps)

    def _scores(self, every: Sequence[Trials], splits: range) -> dict[str, list[Scores]]:
        jobs = [(trials, noise, seed) for trials in every for noise in trials.groups for seed in splits]
        scores: dict[str, list[Scores]] = {}
        progress = Progress("evaluating", len(jobs), unit="splits")
        for trials, noise, seed in jobs:
            reported, *tuned = (trials.scores(noise, seed, half) for half in self._halves)
            for key, values in reported.items():
                if tuned:
                    values["fnir_tuning"] = tuned[0][key]["fnir"]
                scores.setdefault(key, []).append(values)
            progress.advance(1)
        return scores

    def _pooled_over(self, inputs: Sequence[Input]) -> list[Claim]:
        """Each primary claim of the design, on average over the inputs."""

        def primary(data: Input) -> list[Claim]:
            return [claim for claim in self.design(data)[1] if claim.primary]

        together = replace(inputs[0], label=f"averaged over the {len(inputs)} inputs")
        alike = zip(primary(together), *map(primary, inputs), strict=True)
        return [pooled_claim(named.text, claims) for named, *claims in alike]

    def price(self, options: RunOptions) -> Price:
        notes = ["It trains nothing. Embedding and searching grow with the data, and are not estimated."]
        return Price(needs=[self.needs], notes=notes)

    def run(self, options: RunOptions, paper: dict[str, dict[str, str]]) -> Outcome | Plan:
        options.refuse("it splits one labelled set into a gallery and probes", "benchmarks", "exclude", "reference")
        supplied, stand_in = supply(options, self.stand_ins)
        min_images = options.choices.get("min_images") or None
        splits = options.seed_range(GALLERY_SPLITS)
        every: list[Trials] = []
        claims: list[Claim] = []
        for one in supplied:
            cases, its_claims = self.design(one.input)
            every.append(Trials(options.store, one, cases, min_images))
            check_primary(its_claims)
            claims += its_claims
        if sum(claim.primary for claim in claims) > MOST_PRIMARY:
            claims = self._pooled_over([one.input for one in supplied]) + [replace(c, primary=False) for c in claims]
        if options.dry_run:
            return self._plan(every, splits)

        data = ", ".join(map(_described, every))
        notes = _notes(every, len(splits), stand_in)
        scores = self._scores(every, splits)
        sheet = None
        if any(isinstance(figure, Sheet) for figure in self.figures):
            sheet = _pruned_sheet(every[0].embeddings)
            if not sheet:
                notes.append("There is no sheet of pruned photos: none was pruned, or the images are not at hand.")
        public = all(trials.supplied.input.key in _PUBLIC_SETS and not _mismatch(trials) for trials in every)
        rows = [case for trials in every for case in trials.cases]
        finished = Finished(rows, scores, paper, sheet=sheet, at_paper_size=public and not stand_in)
        withheld = NO_VERDICT_ON_STAND_INS if stand_in else None
        return Outcome(
            finished,
            stand_in,
            data,
            notes,
            _differences(min_images, len(splits)),
            judge_all(claims, finished, repeats="splits", withheld=lambda _: withheld),
            _provenance(every),
            size=f"{len(splits)} random split{'s' * (len(splits) > 1)} into a gallery and probes",
            unchecked=[] if stand_in else ["whether the model was trained on these people"],
        )
