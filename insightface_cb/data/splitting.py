"""A split: pairs of the held-out people's images, as a pure function of a manifest and a seed, and their folder."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from insightface_cb.data.diversity import matching_rows
from insightface_cb.data.landmark_files import with_landmarks
from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sampling import sample_rows, usable_counts
from insightface_cb.errors import UserError
from insightface_cb.formats.text import write_csv
from insightface_cb.metrics.labels import rank_within_label
from insightface_cb.metrics.verification import FOLDS
from insightface_cb.specs import MAX_PAIRS, Balanced
from insightface_cb.system.files import read_record, write_record

KIND = "split"
TRAIN, TEST, PAIRS, LANDMARKS, META = "train.csv", "test.csv", "pairs.csv", "landmarks.csv", "meta.json"
PAIR_COLUMNS = ("image1", "image2", "same", "identity1", "identity2")
MIN_PEOPLE = 2 * FOLDS  # a fold needs two people for a pair of different ones
# The most that one identity gives, so that the head of a long tail does not decide the score.
_IMAGES_EACH, _PAIRS_EACH = 12, 20
_GROUP_SIZE = 10


@dataclass(frozen=True)
class Pairs:
    """Pair i is the two rows `rows[i]` of `images`. Ten equal folds follow each other, each half same-person pairs."""

    images: Manifest  # all images of the people that the pairs were made from
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def people(self) -> np.ndarray:
        """(P, 2): who is in each pair, as positions in `images.names`."""
        return self.images.labels[self.rows]

    @property
    def same(self) -> np.ndarray:
        return self.people[:, 0] == self.people[:, 1]


def _deal(manifest: Manifest, people: Sequence[str], hands: int) -> list[list[str]]:
    """Most images first, and back and forth, so that every hand gets about as many images."""
    counts = dict(zip(manifest.names, manifest.counts().tolist(), strict=True))
    ordered = sorted(people, key=lambda name: -min(counts[name], _IMAGES_EACH))
    return [ordered[hand :: 2 * hands] + ordered[2 * hands - 1 - hand :: 2 * hands] for hand in range(hands)]


def halves(manifest: Manifest, people: Sequence[str]) -> tuple[list[str], list[str]]:
    """Two halves of `people` that share no one, and are alike in their images per identity."""
    first = set(_deal(manifest, people, 2)[0])
    return [name for name in people if name in first], [name for name in people if name not in first]


def _candidates(rows: np.ndarray, labels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Random pairs among `rows`, as (row, row, turn). The turn counts the earlier pairs of the same two people."""
    pairs = random.permutation(rows[np.column_stack(np.triu_indices(len(rows), 1))])
    people = np.sort(labels[pairs], axis=1).astype(np.int64)
    turns = rank_within_label(people[:, 0] << 32 | people[:, 1])
    return np.column_stack([pairs, turns])[turns < _PAIRS_EACH]


def make_pairs(manifest: Manifest, people: Sequence[str], seed: int = 0, most: int = MAX_PAIRS) -> Pairs:
    """At most `most` pairs of `people`, who each have at least two images.

    People are dealt into groups of about ten, and paired only within their group. A fold is made of whole groups. So
    neither folds nor groups share anyone, and an interval can take the groups as independent.
    Everyone gives a first pair before anyone gives a second.
    """
    if min(len(people), most) < MIN_PEOPLE:
        raise UserError(f"Ten folds that share no one need {MIN_PEOPLE} people and {MIN_PEOPLE} pairs. Ask for more.")
    images = manifest.take(sample_rows(manifest, Balanced(), exclude=set(manifest.names) - set(people)))
    random = np.random.RandomState(np.random.SeedSequence(seed).generate_state(1))  # the same in every NumPy
    starts = np.cumsum(images.counts())[:-1]
    rows_of = dict(zip(images.names, np.split(np.arange(len(images)), starts), strict=True))
    paired = people[: max(most // 2, MIN_PEOPLE)]
    groups = _deal(images, paired, FOLDS * max(1, len(paired) // (FOLDS * _GROUP_SIZE)))

    def of_group(names: list[str]) -> np.ndarray:
        rows = np.concatenate([random.permutation(rows_of[name])[:_IMAGES_EACH] for name in names])
        return _candidates(rows, images.labels, random)

    queues = []
    for fold in range(FOLDS):
        mine = groups[fold :: 2 * FOLDS] + groups[2 * FOLDS - 1 - fold :: 2 * FOLDS]
        candidates = random.permutation(np.concatenate([of_group(names) for names in mine]))
        rows = candidates[np.argsort(candidates[:, 2], kind="stable"), :2]
        same = images.labels[rows[:, 0]] == images.labels[rows[:, 1]]
        queues += [rows[same], rows[~same]]
    each = min(most // len(queues), *map(len, queues))
    return Pairs(images, np.concatenate([queue[:each] for queue in queues]))


def _located(manifest: Manifest) -> Iterator[str]:
    """Paths that hold wherever their list is put."""
    root = os.path.join(manifest.root.resolve(), "")
    return (path if os.path.isabs(path) else root + path for path in manifest.iter_paths())


def _write_manifest(path: Path, manifest: Manifest, wanted: np.ndarray) -> None:
    rows = zip(manifest.identities(), _located(manifest), strict=True)
    write_csv(path, ("identity", "path"), compress(rows, wanted))


def _write_landmarks(folder: Path, manifest: Manifest) -> None:
    if manifest.landmarks is not None:
        points = manifest.landmarks.reshape(-1, 10)
        rows = ((path, *row) for path, row in zip(_located(manifest), points, strict=True))
        header = ("path", *(f"pt{axis}{point}" for point in range(1, 6) for axis in "xy"))
        write_csv(folder / LANDMARKS, header, compress(rows, ~np.isnan(points).any(axis=1)))


def write_pairs(folder: Path, pairs: Pairs) -> None:
    """Fill `folder` with a test set: `pairs.csv`, `test.csv`, and a record of where the images are."""
    images = pairs.images
    if ImageReader(images).shards:
        raise UserError(
            f"{images.root} holds WebDataset shards, from which single images cannot be read. "
            "Run `insightface-cb pack` on them first, and give the pack."
        )
    paths = np.array(images.paths_at(pairs.rows.ravel()).to_pylist(), object).reshape(-1, 2)
    people = np.array(images.names, object)[pairs.people]
    write_csv(folder / PAIRS, PAIR_COLUMNS, np.column_stack([paths, pairs.same.astype(int), people]).tolist())
    _write_manifest(folder / TEST, images, np.ones(len(images), bool))
    _write_landmarks(folder, images)
    write_record(folder / META, KIND, {"root": str(images.root.resolve())})


def write_split(folder: Path, manifest: Manifest, population: Manifest, pairs: Pairs) -> np.ndarray:
    """`write_pairs`, and everyone else of `manifest` in `train.csv`. `population` has the images of both.

    Returns the images per identity that are left to train on.
    """
    counts = usable_counts(manifest, pairs.images.names)
    write_pairs(folder, pairs)
    _write_manifest(folder / TRAIN, manifest, (counts > 0)[manifest.labels])
    _write_landmarks(folder, population)
    return counts[counts > 0]


def is_split(folder: Path) -> bool:
    return (folder / PAIRS).is_file() and bool(read_record(folder / META, KIND))


def is_split_of(path: Path, corpus: Manifest) -> bool:
    """Whether `path` is a split or its pairs, and the corpus has images that it lists, under the same names."""
    folder = path.parent if path.name == PAIRS else path
    if not is_split(folder):
        return False
    if corpus.root.resolve() == folder.resolve():
        return True
    if read_record(corpus.root / META, "pack") and (corpus.root / "manifest.csv").is_file():
        corpus = read_manifest(corpus.root / "manifest.csv")  # what it was packed from
    return any(_shares_rows(corpus, read_manifest(folder / name)) for name in (TEST, TRAIN) if (folder / name).exists())


def _shares_rows(corpus: Manifest, listed: Manifest) -> bool:
    namesakes = np.flatnonzero((usable_counts(corpus, listed.names) == 0)[corpus.labels])
    return bool(len(namesakes) and (matching_rows(corpus.take(namesakes), listed) >= 0).any())


def with_stored_landmarks(manifest: Manifest, listing: Path) -> Manifest:
    """Give a list in a folder of `split` the landmarks that its source had."""
    stored = listing.parent / LANDMARKS
    if not (stored.is_file() and is_split(listing.parent)):
        return manifest
    return replace(with_landmarks(manifest, stored), landmark_file=None)  # an image that it lacks never had any
