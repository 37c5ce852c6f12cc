"""A table that describes data sets, and trains nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from insightface_cb.data.contact_sheets import contact_sheet
from insightface_cb.data.longtail import read_counts
from insightface_cb.data.sampling import sample
from insightface_cb.data.sources import open_source
from insightface_cb.evaluation import Scores
from insightface_cb.experiments.claims import NO_VERDICT_ON_STAND_INS, Claim, check_primary, judge_all
from insightface_cb.experiments.inputs import Inputs, describe, short_name
from insightface_cb.experiments.options import RunOptions, Settings
from insightface_cb.experiments.recipe import Outcome, Plan, Price, Recipe
from insightface_cb.experiments.subsets import CBFACE_DEPTH, CORPUS, SHAPED, Tail, resolve, stand_in_for
from insightface_cb.experiments.tables import Finished, Paper, Row
from insightface_cb.faces import detection
from insightface_cb.pipeline.steps import Corpus, stand_in_corpus
from insightface_cb.specs import Balanced


@dataclass(frozen=True, kw_only=True)
class Shape(Row):
    """A row for the corpus, a subset of it, or the data set of this name."""

    data: Balanced | Tail | str


def _describe(counts: np.ndarray) -> Scores:
    descending = np.sort(counts)[::-1]
    places = np.unique(np.linspace(0, len(counts) - 1, 400).astype(int))
    curve = np.column_stack([places / max(len(counts) - 1, 1), descending[places] / descending[0]])
    values = {"images": counts.sum(), "identities": len(counts), "std": counts.std()}
    return {**{key: np.array([value], float) for key, value in values.items()}, "curve:counts": curve}


def _counts(
    data: Balanced | Tail | str, inputs: Inputs, corpus: Corpus | None, settings: Settings
) -> np.ndarray | None:
    """A row's images per identity. None if its data was not given."""
    options = inputs.options
    if isinstance(data, str) and data in options.datasets:
        counts = read_counts(options.datasets[data], **options.reading)
        inputs.check_size(data, counts)
        return counts
    if corpus is None:
        return None
    if data == CORPUS:
        return corpus.manifest.counts()
    if isinstance(data, str):
        if not inputs.stand_in:
            return None
        data = stand_in_for(data, settings)
    return sample(corpus.manifest, resolve(data, inputs.reference), 0, corpus.excluded).counts()


def _sheet(inputs: Inputs, corpus: Corpus | None) -> bytes | None:
    """Five identities of BUPT-CBFace, or else of the corpus."""
    cbface = inputs.options.datasets.get("cbface")
    if cbface and cbface.is_dir():
        shown = open_source(cbface, **inputs.options.reading)
    elif corpus:
        corpus.fetch()
        shown = corpus.manifest
        inputs.notes.append("The sample sheet is of the corpus, as BUPT-CBFace was not given.")
    else:
        return None
    deepest = np.sort(shown.counts())[-5:]
    depth = min(CBFACE_DEPTH, int(deepest[0]))
    return contact_sheet(sample(shown, Balanced(len(deepest), depth)), depth, detection.detect)


@dataclass(frozen=True, kw_only=True)
class DatasetRecipe(Recipe):
    paper: Settings
    design: Callable[[Settings], tuple[Sequence[Shape], Sequence[Claim]]]

    def price(self, options: RunOptions) -> Price:
        return Price(needs=[self.needs], notes=["It trains nothing, and only counts images."])

    def run(self, options: RunOptions, paper: Paper) -> Outcome | Plan:
        options.refuse("it only counts images", "embeddings", "models")
        inputs = Inputs(options, stand_in=not (options.corpus or options.datasets))
        settings = (self.paper.for_stand_in() if inputs.stand_in else self.paper).changed(options.choices)
        designed, claims = self.design(settings)
        check_primary(claims)
        known = {row.data for row in designed}
        rows = [*designed, *(Shape(key=n, labels={"Dataset": n}, data=n) for n in options.datasets if n not in known)]
        corpus = None
        if inputs.stand_in:
            corpus = stand_in_corpus(options.store)
            inputs.notes.append(SHAPED)
        elif options.corpus:
            corpus = inputs.corpus(CORPUS, options.corpus)
        if options.dry_run:
            return Plan([], inputs.notes)
        counts = {row.key: _counts(row.data, inputs, corpus, settings) for row in rows}
        scores = {key: [_describe(found)] for key, found in counts.items() if found is not None}
        differences = settings.size_differences(self.paper, ("images", "identities", "min_images"))
        at_paper_size = not inputs.stand_in and inputs.as_published and not differences
        finished = Finished(rows, scores, paper, sheet=_sheet(inputs, corpus), at_paper_size=at_paper_size)
        withheld = NO_VERDICT_ON_STAND_INS if inputs.stand_in else None
        verdicts = judge_all(claims, finished, repeats="", withheld=lambda _: withheld)
        described = [describe(corpus)] if corpus else []
        described += map(short_name, options.datasets.values())
        return Outcome(finished, inputs.stand_in, ", ".join(described), inputs.notes, differences, verdicts)
