"""Judge every identity by our gallery method, and then compare the identities with each other."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from insightface_cb.gallery.duplicates import Centres, DuplicatePair, beyond_chance, duplicate_pairs
from insightface_cb.gallery.methods.robust import Judged, Verdict, judge
from insightface_cb.gallery.methods.sampling import IdentityRows, map_identities
from insightface_cb.gallery.scale import Scale
from insightface_cb.gallery.search import nearest
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit
from insightface_cb.system.progress import Progress

# As shares of `Scale.own`:
_DOUBTFUL = 0.8  # a photo that fits its identity less may be someone else's
_MATCH = 0.7  # it must fit the other person this well

_CLEARLY_BETTER = 2  # STDs
_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Judgements:
    """What each identity's own photos say. The first five go with the rows, and the last two with the labels."""

    labels: np.ndarray
    judged: np.ndarray  # False for a row that took no part; its verdict and fit mean nothing
    verdicts: np.ndarray
    fits: np.ndarray  # the similarity to the rest of its identity
    originals: np.ndarray  # the row that it is a near-copy of, or else itself
    contested: np.ndarray
    centres: Centres  # of the kept rows

    @cached_property
    def kept(self) -> np.ndarray:
        return self.judged & (self.verdicts <= Verdict.UNSURE)

    def rows_of(self, label: int) -> np.ndarray:
        """Those that were judged."""
        rows = self._rows[label]
        return rows[self.judged[rows]]

    @cached_property
    def _rows(self) -> list[np.ndarray]:
        return rows_by_label(self.labels)

    def typical(self, label: int, count: int) -> np.ndarray:
        """The kept rows of an identity that fit it best."""
        rows = self.rows_of(label)
        rows = rows[self.kept[rows]]
        return rows[np.argsort(-self.fits[rows], kind="stable")[:count]]


@dataclass(frozen=True)
class Examination:
    """The arrays go with the rows of the features."""

    own: Judgements
    matches: np.ndarray  # the label of another person whom it clearly shows, or -1
    match_fits: np.ndarray  # the similarity to that person, or 0
    duplicates: list[DuplicatePair]


def _judge_identity(
    features: np.ndarray, identity: IdentityRows, scale: Scale
) -> tuple[IdentityRows, Judged, np.ndarray]:
    """Its rows, what our method makes of them, and the plain mean of the kept ones."""
    identity, vectors = identity.read(features)
    judged = judge(vectors, scale, identity.confirmed)
    return identity, judged, vectors[judged.kept].mean(axis=0)


def judge_identities(
    features: np.ndarray, labels: np.ndarray, taking_part: np.ndarray, confirmed: np.ndarray, scale: Scale
) -> Judgements:
    counts = np.bincount(labels, taking_part)
    verdicts = np.full(len(labels), Verdict.FITS, np.int8)
    fits = np.ones(len(labels), np.float32)
    originals = np.arange(len(labels))
    contested = np.zeros(len(counts), bool)
    means = np.zeros((len(counts), features.shape[1]), np.float32)

    only_photos = np.flatnonzero(taking_part & (counts[labels] == 1))  # there is nothing to judge them by
    for start in range(0, len(only_photos), _AT_ONCE):
        rows = only_photos[start : start + _AT_ONCE]
        means[labels[rows]] = unit(features[rows])

    others = np.flatnonzero(taking_part & (counts[labels] > 1))
    groups = (others[places] for places in rows_by_label(labels[others]))
    jobs = [IdentityRows(int(labels[rows[0]]), rows, confirmed=confirmed[rows]) for rows in groups]
    for identity, judged, mean in map_identities(partial(_judge_identity, scale=scale), features, jobs):
        verdicts[identity.rows] = judged.verdicts
        fits[identity.rows] = judged.fits
        originals[identity.rows] = identity.rows[judged.originals]
        contested[identity.label] = judged.contested
        means[identity.label] = mean
        counts[identity.label] = judged.kept.sum()
    return Judgements(labels, taking_part, verdicts, fits, originals, contested, Centres(means, counts))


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
    """The photos to search for among the other people. Where one of the rest shows another, so does its identity."""
    return np.flatnonzero(fits < _DOUBTFUL * scale.own)


def _matches(features: np.ndarray, own: Judgements, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """`Examination.matches` and `match_fits`."""
    matches = np.full(len(features), -1, np.int32)
    match_fits = np.zeros(len(features), np.float32)
    people = np.count_nonzero(own.centres.counts)
    rows = doubtful_rows(own.fits, scale)
    if people > 1 and len(rows):
        fits = own.fits[rows]
        others, theirs = _best_others(features, rows, own.labels, own.centres, scale)
        # To name a photo that is wrong anyway takes less than to accuse one that fits its identity.
        comparisons = (people - 1, (people - 1) * len(rows))
        least = np.where(fits < scale.cut, *(beyond_chance(count, scale) for count in comparisons))
        clear = theirs >= np.maximum(np.maximum(least, _MATCH * scale.own), fits + _CLEARLY_BETTER * scale.std)
        matches[rows[clear]] = others[clear]
        match_fits[rows[clear]] = theirs[clear]
    return matches, match_fits


def examine(
    features: np.ndarray, labels: np.ndarray, taking_part: np.ndarray, confirmed: np.ndarray, scale: Scale
) -> Examination:
    """`labels` count from 0, and each has a row. `taking_part` and `confirmed` are masks of the rows."""
    own = judge_identities(features, labels, taking_part, confirmed, scale)
    return Examination(own, *_matches(features, own, scale), duplicate_pairs(own.centres, scale))
