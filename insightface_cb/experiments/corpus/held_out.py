"""People who are kept out of training: one half to choose on, and the other to report on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from insightface_cb.data import splitting
from insightface_cb.data.crops import Cropper
from insightface_cb.data.held_out import Population
from insightface_cb.data.image_hashes import hash_crops
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader, fingerprint
from insightface_cb.errors import UserError, option
from insightface_cb.evaluation.discovery import Located
from insightface_cb.faces import detection
from insightface_cb.pipeline.steps import Corpus, Test
from insightface_cb.pipeline.store import Store
from insightface_cb.system.files import digest
from insightface_cb.system.progress import Progress

CHOOSING = "choosing_half"
REPORTING = "reporting_half"
FILES = (splitting.PAIRS, splitting.TEST, splitting.LANDMARKS, splitting.META)
_FEWEST = 2 * splitting.MIN_PEOPLE
_MOST_BY_DEFAULT = 4000  # enough for the most pairs that a half gets


def _how_many(corpus: Corpus, wanted: int) -> int:
    """By default a quarter of those who have a pair of images."""
    able = int(np.count_nonzero(corpus.counts >= 2))
    most = min(able, int(np.count_nonzero(corpus.counts)) - 2)
    if most < _FEWEST:
        raise UserError(
            f"{corpus.name} has {able:,} identities with at least two images. Two test sets of ten folds need "
            f"{_FEWEST}, and others must be left to train on. Add people."
        )
    if wanted and not _FEWEST <= wanted <= most:
        raise UserError(f"{wanted:,} people cannot be held out. Give {option('people')} from {_FEWEST} to {most:,}.")
    return wanted or min(max(able // 4, _FEWEST), _MOST_BY_DEFAULT)


def _usable_pairs(manifest: Manifest, people: list[str]) -> splitting.Pairs:
    """Every pair must be scored, so photos that give no crop are left out, as they are of a training set."""
    pairs = splitting.make_pairs(manifest, people)
    if ImageReader(pairs.images).shards:  # `write_pairs` refuses them
        return pairs
    images = pairs.images
    cropper = Cropper(images, detection.detect)
    usable = np.arange(len(images))
    checked = np.zeros(len(images), bool)
    while True:
        rows = np.unique(usable[pairs.rows])
        rows = rows[~checked[rows]]
        checked[rows] = True
        progress = Progress("checking held-out images", len(rows))
        for crops in cropper.batches(rows):
            progress.advance(len(crops))
        if len(images) - len(cropper.failed) == len(usable):
            return pairs
        usable = cropper.usable()
        left = images.take(usable)
        present = set(left.names)
        pairs = splitting.make_pairs(left, [name for name in people if name in present])


@dataclass(frozen=True)
class HeldOut:
    store: Store
    rest: Corpus  # what is left to train on
    population: Manifest  # has the held-out people's images
    halves: dict[str, list[str]]
    restored: str | None = None  # a fingerprint of the images that cleaning had taken from the corpus

    @classmethod
    def of(cls, corpus: Corpus, people: int, store: Store, hashes: Callable[[], np.ndarray] | None = None) -> "HeldOut":
        """The same people for every seed, so that all models answer the same pairs. `hashes` gives the corpus's."""
        population = Population.before_cleaning(corpus.manifest, corpus.path)
        everyone = population.manifest
        restored = everyone.take(np.arange(len(corpus.manifest), len(everyone)))

        def every_hash() -> np.ndarray:
            assert hashes
            return np.concatenate([hashes(), hash_crops(restored, detection.detect)])

        count = _how_many(corpus, people)
        held = population.hold_out(count, 0, corpus.excluded, every_hash if hashes and len(restored) else hashes)
        first, second = splitting.halves(everyone, held)
        rest = replace(corpus, excluded=corpus.excluded.union(held))
        halves = {CHOOSING: first, REPORTING: second}
        return cls(store, rest, everyone, halves, fingerprint(restored) if len(restored) else None)

    def _fingerprint(self, half: str) -> str:
        corpus = digest([self.rest.key, self.restored]) if self.restored else self.rest.key
        return self.store.place("held-out", corpus, self.halves[half]).name

    def _place(self, half: str) -> Path:
        """The lists say where the images are, so a corpus that has moved gets new ones."""
        return self.store.place("held-out", self._fingerprint(half), digest(str(self.rest.manifest.root.resolve())))

    def tests(self) -> list[Test]:
        return [Test(half, self._fingerprint(half), Located(half, self._place(half), own=True)) for half in self.halves]

    def _write(self, half: str, stage: Path) -> None:
        self.rest.fetch()
        splitting.write_pairs(stage, _usable_pairs(self.population, self.halves[half]))

    def ensure(self, half: str) -> Path:
        return self.store.ensure(self._place(half), partial(self._write, half))

    def describe(self, half: str) -> str:
        pairs = Located(half, self.ensure(half), own=True).open()
        return f"{len(pairs.people()):,} people, {pairs.counts()['pairs']:,} pairs"
