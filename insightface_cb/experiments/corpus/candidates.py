"""The ways to spend a budget of images that a corpus can supply, and the embeddings that the diverse one needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from insightface_cb.data.diversity import Diverse
from insightface_cb.data.sampling import Shortage, breadth_for, check_supply, smallest_cap
from insightface_cb.errors import UserError, option
from insightface_cb.experiments.options import RunOptions, recipe_option
from insightface_cb.faces import detection
from insightface_cb.gallery.selection import diverse_selection
from insightface_cb.models.embeddings import embed_source, embeddings_fingerprint
from insightface_cb.pipeline.steps import Corpus, Model, Selection
from insightface_cb.specs import Balanced, RandomImages
from insightface_cb.system.devices import inference_device

_DEPTHS = range(2, 101)  # up to the paper's deepest
_MOST_SHAPES = 4
_FEWEST_IMAGES = 4  # two each of two people


@dataclass(frozen=True)
class CandidateSet:
    name: str
    subset: Balanced | RandomImages
    sampler: str = "image"
    diverse: bool = False
    length: int = 1  # its steps, as a multiple of the other rows'

    @property
    def whole(self) -> bool:
        return self.subset == Balanced()


EVEN_SAMPLER = CandidateSet("Even sampler", Balanced(), sampler="identity")


def _balanced(images: int, depth: int) -> CandidateSet:
    return CandidateSet(f"Balanced, depth {depth}", Balanced(breadth_for(images, depth), depth))


def _can_supply(counts: np.ndarray, images: int, depth: int) -> bool:
    return 2 <= breadth_for(images, depth) <= np.count_nonzero(counts >= depth)


def _depths(corpus: Corpus, images: int, wanted: Sequence[int]) -> list[int]:
    """By default the shallowest and the deepest that the corpus can supply, and up to two in even ratios between."""
    possible = np.array([depth for depth in _DEPTHS if _can_supply(corpus.counts, images, depth)])
    for depth in wanted:
        if not _can_supply(corpus.counts, images, depth):
            raise UserError(
                f"{images:,} images at depth {depth} need {max(2, breadth_for(images, depth)):,} identities, and "
                f"{np.count_nonzero(corpus.counts >= depth):,} with so many images are left to train on. "
                f"Depths from {possible[0]} to {possible[-1]} may work: "
                f"change {option('depths')} or {option('images')}."
            )
    if wanted:
        return sorted(wanted)
    count = min(_MOST_SHAPES, 1 + round(np.log2(possible[-1] / possible[0])))
    targets = np.geomspace(possible[0], possible[-1], count)
    return sorted({int(possible[np.abs(np.log(possible / target)).argmin()]) for target in targets})


def _check_budget(corpus: Corpus, images: int) -> None:
    """It must leave some images out, and allow a balanced subset."""
    available = int(corpus.counts.sum())
    if images < available and any(_can_supply(corpus.counts, images, depth) for depth in _DEPTHS):
        return
    breadths = {depth: int(np.count_nonzero(corpus.counts >= depth)) for depth in _DEPTHS}
    sizes = [depth * breadth for depth, breadth in breadths.items() if breadth >= 2]
    most = min(max(sizes, default=0), available - 1)
    left = (
        f"{corpus.name} has {available:,} images left to train on, after {len(corpus.excluded):,} people are held out "
        "or excluded"
    )
    if most < _FEWEST_IMAGES:
        raise UserError(f"{left}. Too few of their people have two images for a balanced subset. Add photos.")
    raise UserError(
        f"{left}, and no balanced subset of them has {images:,}. Give {option('images')} from {_FEWEST_IMAGES} to "
        f"{most:,}: the size of the subsets to compare."
    )


def candidates(corpus: Corpus, images: int, depths: Sequence[int], notes: list[str]) -> list[CandidateSet]:
    """The rows of every run. `notes` gets the reason for any that is left out."""
    _check_budget(corpus, images)
    found = [CandidateSet("Random", RandomImages(images))]
    found += [_balanced(images, depth) for depth in _depths(corpus, images, depths)]
    cap = max(2, smallest_cap(corpus.counts, images))  # one image shows nothing of how a face varies
    if cap < corpus.counts.max():
        found.append(CandidateSet(f"Capped at {cap}", RandomImages(images, max_depth=cap)))
    else:
        notes.append(f"There is no capped row: a cap that leaves {images:,} images cuts nobody's.")
    return [*found, CandidateSet("Whole corpus", Balanced())]


def diverse_candidate(others: Sequence[CandidateSet], counts: np.ndarray) -> CandidateSet | None:
    """The shape of the middle balanced row, or of the next that `counts` can supply once flagged images are gone."""
    balanced = [one for one in others if isinstance(one.subset, Balanced) and not one.whole]
    limited = [one for one in others if isinstance(one.subset, RandomImages)]
    for one in [*balanced[len(balanced) // 2 :: -1], *limited[::-1]]:
        try:
            check_supply(counts, one.subset)
        except Shortage:
            continue
        return replace(one, name=f"Diverse, {one.name.removeprefix('Balanced, ').lower()}", diverse=True)
    return None


@dataclass(frozen=True)
class CorpusEmbeddings:
    options: RunOptions
    corpus: Corpus
    folder: Path
    key: str
    model: Model | None = None  # makes the folder

    @classmethod
    def of(cls, options: RunOptions, corpus: Corpus) -> "CorpusEmbeddings | None":
        """None unless the diverse row is asked for. Embeddings have no other use here, so they ask for it too."""
        if not options.embeddings and "diverse" not in (options.extra_rows or ()):
            return None
        if len(options.embeddings or options.models) != 1:
            raise UserError(
                f"The diverse row needs one set of embeddings. Give {option('embeddings')} once, "
                f"or else {recipe_option('models')} once."
            )
        if options.embeddings:
            folder = options.embeddings[0]
            return cls(options, corpus, folder, embeddings_fingerprint(folder, options.cache))
        model = Model.given(options.spec_of(options.models[0]))
        key = options.store.place("embeddings", corpus.key, model.key).name
        return cls(options, corpus, options.store.root / "embeddings" / key, key, model)

    def _embed(self, stage: Path) -> None:
        assert self.model
        self.corpus.fetch()
        embedder = self.model.open(inference_device(None if self.options.slurm else self.options.devices))
        embed_source(self.corpus.manifest, embedder, detection.detect, stage, self.folder)

    @cached_property
    def _diverse(self) -> Diverse:
        if self.model:
            self.options.store.ensure(self.folder, self._embed)
        return diverse_selection(self.corpus.manifest, self.folder)

    @property
    def selection(self) -> Selection:
        return Selection(self.key, lambda: self._diverse)

    def counts(self) -> np.ndarray:
        """Each identity's images that may be chosen. The corpus is embedded now, if it has not been."""
        manifest = self.corpus.manifest
        kept = np.bincount(manifest.labels[self._diverse.keep], minlength=len(manifest.names))
        return np.minimum(kept, self.corpus.counts)
