"""Judge every folder by our gallery method, and then compare the folders with each other."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from insightface_cb.gallery.duplicates import Centres, DuplicatePair, beyond_chance, duplicate_pairs
from insightface_cb.gallery.methods.robust import Judged, Verdict, judge
from insightface_cb.gallery.methods.sampling import Folder, map_folders
from insightface_cb.gallery.scale import Scale, measure_scale
from insightface_cb.gallery.search import nearest
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit
from insightface_cb.system.progress import Progress

# As shares of `Scale.own`:
_DOUBTFUL = 0.8  # a photo that fits its folder less may be someone else's
_MATCH = 0.7  # it must fit the other person this well

_CLEARLY_BETTER = 2  # STDs
_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Examined:
    """The arrays go with the rows of the features."""

    labels: np.ndarray
    folders: list[np.ndarray]  # each label's rows
    verdicts: np.ndarray
    fits: np.ndarray  # the similarity to the rest of its own folder
    originals: np.ndarray  # the row that it is a near-copy of, or else itself
    matches: np.ndarray  # the label of another person whom it clearly shows, or -1
    match_fits: np.ndarray  # the similarity to that person, or 0
    doubles: list[DuplicatePair]

    @cached_property
    def kept(self) -> np.ndarray:
        return self.verdicts <= Verdict.UNSURE

    def typical(self, label: int, count: int) -> np.ndarray:
        """The kept rows of a folder that fit it best."""
        rows = self.folders[label]
        rows = rows[self.kept[rows]]
        return rows[np.argsort(-self.fits[rows], kind="stable")[:count]]


def _judge_folder(features: np.ndarray, folder: Folder, scale: Scale) -> tuple[np.ndarray, Judged, np.ndarray]:
    """Its rows, what our method makes of them, and the plain mean of the kept ones."""
    folder, vectors = folder.read(features)
    judged = judge(vectors, scale)
    return folder.rows, judged, vectors[judged.kept].mean(axis=0)


def _best_others(
    features: np.ndarray, rows: np.ndarray, labels: np.ndarray, centres: Centres, scale: Scale
) -> tuple[np.ndarray, np.ndarray]:
    """For each of `rows`, the most similar person who is not its label, and that similarity."""
    stretches = centres.stretches(scale) / np.float32(np.sqrt(1 - scale.strangers))
    stretched = centres.means * stretches[:, None]
    offsets = np.float32(scale.strangers) * stretches
    others = np.zeros(len(rows), np.int64)
    fits = np.zeros(len(rows), np.float32)
    progress = Progress("searching", len(rows), unit="vectors")
    for start in range(0, len(rows), _AT_ONCE):
        span = slice(start, start + _AT_ONCE)
        probes = unit(features[rows[span]])
        own = labels[rows[span]]
        best = nearest(stretched, probes, offsets, np.column_stack([own, own + 1]))[0]
        others[span] = best
        fits[span] = np.einsum("ij,ij->i", probes, stretched[best]) - offsets[best]
        progress.advance(len(probes))
    return others, fits


def doubtful_rows(fits: np.ndarray, scale: Scale) -> np.ndarray:
    """The photos to search for among the other people. Where one of the rest shows another, so does its folder."""
    return np.flatnonzero(fits < _DOUBTFUL * scale.own)


def _matches(
    features: np.ndarray, labels: np.ndarray, fits: np.ndarray, centres: Centres, scale: Scale
) -> tuple[np.ndarray, np.ndarray]:
    """`Examined.matches` and `match_fits`."""
    matches = np.full(len(labels), -1, np.int32)
    match_fits = np.zeros(len(labels), np.float32)
    people = len(centres.counts)
    rows = doubtful_rows(fits, scale)
    if people > 1 and len(rows):
        others, theirs = _best_others(features, rows, labels, centres, scale)
        # To name a photo that is wrong anyway takes less than to accuse one that fits its folder.
        comparisons = (people - 1, (people - 1) * len(rows))
        least = np.where(fits[rows] < scale.cut, *(beyond_chance(count, scale) for count in comparisons))
        clear = theirs >= np.maximum(np.maximum(least, _MATCH * scale.own), fits[rows] + _CLEARLY_BETTER * scale.std)
        matches[rows[clear]] = others[clear]
        match_fits[rows[clear]] = theirs[clear]
    return matches, match_fits


def examine(features: np.ndarray, labels: np.ndarray) -> Examined:
    """`labels` count from 0, and each has a row."""
    scale = measure_scale(features, np.arange(len(labels)), labels)
    folders = rows_by_label(labels)
    verdicts = np.zeros(len(labels), np.int8)
    fits = np.zeros(len(labels), np.float32)
    originals = np.zeros(len(labels), np.int64)
    centres = Centres(np.zeros((len(folders), features.shape[1]), np.float32), np.zeros(len(folders)))
    jobs = [Folder(label, rows) for label, rows in enumerate(folders)]
    for label, (rows, judged, mean) in enumerate(map_folders(partial(_judge_folder, scale=scale), features, jobs)):
        verdicts[rows] = judged.verdicts
        fits[rows] = judged.fits
        originals[rows] = rows[judged.originals]
        centres.means[label] = mean
        centres.counts[label] = judged.kept.sum()
    matches, match_fits = _matches(features, labels, fits, centres, scale)
    return Examined(labels, folders, verdicts, fits, originals, matches, match_fits, duplicate_pairs(centres, scale))
