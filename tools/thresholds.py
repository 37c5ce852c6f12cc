"""How calibrated thresholds do on real strangers: random galleries of each size, from labelled embeddings."""

import argparse
import zlib
from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.gallery.methods.sampling import Sampling, sample_identities
from insightface_cb.gallery.scale import measure_scale
from insightface_cb.gallery.search import nearest
from insightface_cb.gallery.thresholds import (
    NoThreshold,
    SampledGallery,
    SourcePhotos,
    distances_of_strangers,
    estimate_threshold,
    share_found,
    threshold_from,
)
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import Embeddings, read_embeddings
from insightface_cb.specs import DEFAULT_FPIR

SIZES = (3, 5, 10, 25, 60, 200)
_MOST_PHOTOS, _PROBES = 12, 3


@dataclass(frozen=True)
class People:
    features: np.ndarray
    rows: list[np.ndarray]  # of each person

    @classmethod
    def of(cls, embeddings: Embeddings, half: int | None) -> "People":
        """The calibration was developed on half 0 of LFW's people, and is reported on half 1. None is everybody."""
        everybody = zip(embeddings.manifest.names, rows_by_label(embeddings.manifest.labels), strict=True)
        rows = [rows for name, rows in everybody if half in (None, zlib.crc32(name.encode()) % 2)]
        return cls(np.array(embeddings.features), rows)


def raised(people: People) -> People:
    """With a common vector three times the usual length added, so that strangers have a cosine of 0.9."""
    direction = unit(np.random.default_rng(0).normal(size=(1, people.features.shape[1])))
    return replace(people, features=people.features + 3 * np.linalg.norm(people.features, axis=1).mean() * direction)


def sampled_gallery(features: np.ndarray, labels: np.ndarray, method: str) -> tuple[SampledGallery, np.ndarray]:
    """With no store, which makes thousands of them quick. The second result tells which labels are contested."""
    rows = np.arange(len(labels))
    scale = measure_scale(features, rows, labels)
    people = list(sample_identities(features, rows, labels, Sampling(method), scale=scale))

    def photos_of(label: int) -> SourcePhotos:
        return SourcePhotos(features[people[label].rows], people[label].kept, np.zeros_like(people[label].kept))

    vectors = np.concatenate([one.vectors for one in people])
    owners = np.repeat(np.arange(len(people)), [len(one.vectors) for one in people])
    contested = np.array([one.contested for one in people])
    return SampledGallery(vectors, owners, Sampling(method), scale, photos_of), contested


@dataclass(frozen=True)
class Design:
    """The galleries to try. The target is an FPIR of 0.01."""

    size: int  # in people
    method: str = "robust"
    photos: int | None = None  # the most for each person; by default a random limit from 1 to 12
    strangers: int = 0  # real ones to calibrate on, who then are not among those that are counted
    estimate_found: bool = False


@dataclass(frozen=True)
class Rates:
    """`refused` is a share of the galleries. The rest are over those that gave a threshold."""

    refused: float
    mean_named: float = np.nan
    high_named: float = np.nan  # nine galleries in ten name no more strangers
    found: float = np.nan
    found_error: float = np.nan  # the estimate less the truth, on average
    found_error_size: float = np.nan  # the same without its sign


def _enrolment(
    people: People, design: Design, rng: np.random.Generator
) -> tuple[list[int], list[int], list[int], list[int]]:
    """The enrolled rows and their identities, and the probes and their people. Person p is identity 2p or 2p + 1.

    Half of the galleries have a tenth of their people under two names, unless `found` is to be estimated.
    """
    depth = design.photos or int(rng.integers(1, _MOST_PHOTOS + 1))
    counts = np.array([len(rows) for rows in people.rows])
    deepest = min(2 * design.size, int((counts > 1).sum()))
    needed = min(depth + 1, np.sort(counts)[-deepest])  # LFW has few deep people
    chosen = rng.choice(np.flatnonzero(counts >= needed), design.size, replace=False)
    to_double = 0 if design.estimate_found else int(rng.integers(2)) * max(1, design.size // 10)
    enrolled, identities, probes, truth = [], [], [], []
    for person in chosen.tolist():
        rows = rng.permutation(people.rows[person]).tolist()
        names = 2 if to_double and len(rows) > 2 else 1
        to_double -= names - 1
        for alias in range(names):
            count = min(depth, len(rows) - names + alias)
            enrolled += rows[:count]
            identities += [2 * person + alias] * count
            rows = rows[count:]
        probes += rows[:_PROBES]
        truth += [person] * len(rows[:_PROBES])
    return enrolled, identities, probes, truth


def _trial(people: People, design: Design, rng: np.random.Generator) -> tuple[float, float, float]:
    """The shares of strangers named and of known probes found, and the estimate of the latter."""
    enrolled, identities, probes, truth = _enrolment(people, design, rng)
    names, labels = np.unique(identities, return_inverse=True)
    gallery, contested = sampled_gallery(people.features[enrolled], labels, design.method)
    strangers = [people.rows[person] for person in np.setdiff1d(np.arange(len(people.rows)), truth)]
    if design.strangers:
        strangers = [strangers[at] for at in rng.permutation(len(strangers))]
        given, strangers = strangers[: design.strangers], strangers[design.strangers :]
        who = np.repeat(np.arange(len(given)), [len(rows) for rows in given])
        distances = distances_of_strangers(gallery, people.features[np.concatenate(given)], who, DEFAULT_FPIR)
        threshold = threshold_from(distances, DEFAULT_FPIR) or 0
    else:
        threshold = estimate_threshold(gallery, DEFAULT_FPIR)

    def answers(rows: np.ndarray) -> np.ndarray:
        """The person named, or -1."""
        matches, distances = nearest(gallery.vectors, unit(people.features[rows]))
        matched = gallery.labels[matches]
        return np.where((distances < threshold) & ~contested[matched], names[matched] // 2, -1)

    each = min(map(len, strangers))
    named = answers(np.concatenate([rows[:each] for rows in strangers])) >= 0
    estimate = share_found(gallery, threshold) if design.estimate_found else None
    return named.mean(), (answers(np.array(probes)) == truth).mean(), np.nan if estimate is None else estimate


def trials(people: People, design: Design, count: int) -> Rates:
    """Over `count` random galleries."""
    rng = np.random.default_rng(design.size)
    results = []
    for _ in range(count):
        try:
            results.append(_trial(people, design, rng))
        except NoThreshold:
            continue
    if not results:
        return Rates(1)
    named, found, estimates = np.array(results).T
    errors = estimates - found
    refused = 1 - len(results) / count
    return Rates(refused, named.mean(), np.quantile(named, 0.9), found.mean(), errors.mean(), abs(errors).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings")
    parser.add_argument("--method", default="robust")
    parser.add_argument("--photos", type=int, help="for each person (default: 1 to 12)")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--galleries", type=int, default=200, help="of each size; a quarter of that above 25 people")
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    parser.add_argument("--everybody", action="store_true", help="use both halves")
    parser.add_argument("--raised", action="store_true", help="add a large common vector to the embeddings")
    parser.add_argument("--strangers", type=int, default=0, help="calibrate on so many real ones")
    parser.add_argument("--found", action="store_true", help="check the estimate of the share found; give --photos")
    args = parser.parse_args()
    people = People.of(read_embeddings(args.embeddings), None if args.everybody else args.half)
    if args.raised:
        people = raised(people)
    print("People | Strangers named, mean | In nine galleries of ten, at most | Known found | Refused")
    for size in args.sizes:
        design = Design(size, args.method, args.photos, args.strangers, args.found)
        rates = trials(people, design, args.galleries // (4 if size > 25 else 1))
        line = f"{size} | {rates.mean_named:.2%} | {rates.high_named:.2%} | {rates.found:.1%} | {rates.refused:.1%}"
        if rates.refused == 1:
            line = f"{size} | - | - | - | 100%"
        elif not np.isnan(rates.found_error):
            line += f" | the estimate is off by {rates.found_error:+.1%}, and by {rates.found_error_size:.1%} in size"
        print(line, flush=True)


if __name__ == "__main__":
    main()
