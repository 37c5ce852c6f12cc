"""The trainings that a table asks for, and whether its corpora can supply them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.data.sampling import Shortage, check_supply
from insightface_cb.errors import UserError, option
from insightface_cb.experiments.claims import Claim
from insightface_cb.experiments.inputs import Inputs, describe
from insightface_cb.experiments.options import Settings
from insightface_cb.experiments.subsets import CORPUS, Tail, resolve, stand_in_for
from insightface_cb.experiments.tables import Row
from insightface_cb.pipeline.steps import Corpus, PackStep
from insightface_cb.specs import Balanced, Subset, Training


@dataclass(frozen=True)
class Experiment:
    """One training. `data` is a subset of the corpus, or the name of a whole data set: casia, ms1m or cbface.

    Without a `loss` it takes the user's, which is ArcFace by default.
    """

    data: Balanced | Tail | str
    network: str
    loss: str | None = None

    @property
    def role(self) -> str:
        return self.data if isinstance(self.data, str) else CORPUS


@dataclass(frozen=True, kw_only=True)
class Trained(Row):
    """A row for one experiment's model, or for several models' concatenated embeddings."""

    experiments: Sequence[Experiment]


Design = tuple[Sequence[Trained], Sequence[Claim]]


@dataclass(frozen=True)
class Supply:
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
        counts = self.corpora[data].counts
        if 0 < settings.images < counts.sum():  # fewer people, in the same shape
            return Balanced(max(2, round((counts > 0).sum() * settings.images / counts.sum()))), settings.images
        return Balanced(), int(counts.sum())

    def training(self, experiment: Experiment, settings: Settings, seed: int) -> tuple[PackStep, Training]:
        subset, images = self.subset(experiment, settings)
        packed = PackStep(self.corpora[experiment.role], subset, seed)
        return packed, settings.training(experiment.network, experiment.loss, images, seed)

    def _shortages(self, rows: Sequence[Trained], settings: Settings) -> dict[str, str]:
        found: dict[str, str] = {}
        for row in rows:
            for experiment in (experiment for experiment in row.experiments if experiment.role in self.corpora):
                subset = self.subset(experiment, settings)[0]
                try:
                    if isinstance(subset, Balanced) and subset.breadth is not None and subset.breadth < 2:
                        raise Shortage(f"{settings.images:,} images at depth {subset.depth} are fewer than two people.")
                    check_supply(self.corpora[experiment.role].counts, subset)
                except Shortage as shortage:
                    found.setdefault(str(shortage), " / ".join(row.labels.values()))
        return found

    def _largest(self, design: Callable[[Settings], Design], settings: Settings) -> Settings | None:
        """The settings at the largest round number of images that every row can have."""
        round_numbers = {digits * 10**power for power in range(9) for digits in range(10, 100)}
        for images in [settings.images, *sorted((n for n in round_numbers if n < settings.images), reverse=True)]:
            smaller = replace(
                settings, images=images, identities=settings.identities * images // max(settings.images, 1)
            )
            if settings.identities and smaller.identities < 2:
                break
            if not self._shortages(design(smaller)[0], smaller):
                return smaller
        return None

    def check(self, design: Callable[[Settings], Design], settings: Settings) -> None:
        """Stop before any training, with sizes at which every row can be had."""
        shortages = self._shortages(design(settings)[0], settings)
        if not shortages:
            return
        deepest = min(int(np.sort(corpus.counts)[-2:][0]) for corpus in self.corpora.values())
        depths = tuple(depth for depth in settings.depths if depth <= deepest)
        if settings.depths and not depths:
            depths = (max(deepest, 1),)
        found = self._largest(design, settings) or self._largest(design, replace(settings, min_images=0, depths=depths))
        remedy = "Give more data, or ask for fewer images of each identity."
        if found:
            sizes = {name: getattr(found, name) for name in ("images", "identities", "depths", "min_images")}
            changed = [option(name, size) for name, size in sizes.items() if size != getattr(settings, name)]
            remedy = f"Every row works with {' '.join(changed)}."
        corpora = " and ".join(dict.fromkeys(map(describe, self.corpora.values())))
        lines = [f"  row {row}: {why}" for why, row in shortages.items()]
        raise UserError("\n".join([f"{corpora} cannot supply:", *lines, remedy]))
