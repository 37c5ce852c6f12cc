"""How calibrated thresholds do on real strangers: random galleries of each size, from labelled embeddings."""

import argparse
import zlib
from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.gallery import Gallery
from insightface_cb.gallery.thresholds import NoThreshold
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import Embeddings, read_embeddings

SIZES = (3, 5, 10, 25, 60, 200)
_MOST_PHOTOS, _PROBES = 12, 3


@dataclass(frozen=True)
class People:
    features: np.ndarray
    rows: list[np.ndarray]  # of each person

    @classmethod
    def of(cls, embeddings: Embeddings, half: int) -> "People":
        """The calibration was developed on half 0 of LFW's people, and is reported on half 1."""
        everybody = zip(embeddings.manifest.names, rows_by_label(embeddings.manifest.labels), strict=True)
        rows = [rows for name, rows in everybody if zlib.crc32(name.encode()) % 2 == half]
        return cls(np.array(embeddings.features), rows)


def raised(people: People) -> People:
    """With a common vector three times the usual length added, so that strangers have a cosine of 0.9."""
    direction = unit(np.random.default_rng(0).normal(size=(1, people.features.shape[1])))
    return replace(people, features=people.features + 3 * np.linalg.norm(people.features, axis=1).mean() * direction)


@dataclass(frozen=True)
class Rates:
    """`refused` is a share of the galleries. The rest are over those that gave a threshold."""

    refused: float
    mean_named: float = np.nan
    high_named: float = np.nan  # nine galleries in ten name no more strangers
    found: float = np.nan


def _trial(people: People, size: int, method: str, photos: int | None, rng: np.random.Generator) -> tuple[float, float]:
    """The shares of strangers named and of known probes found. Half of the galleries have a tenth of people doubled."""
    depth = photos or int(rng.integers(1, _MOST_PHOTOS + 1))
    counts = np.array([len(rows) for rows in people.rows])
    needed = min(depth + 1, np.sort(counts)[-min(2 * size, int((counts > 1).sum()))])  # LFW has few deep people
    chosen = rng.choice(np.flatnonzero(counts >= needed), size, replace=False)
    to_double = int(rng.integers(2)) * max(1, size // 10)
    enrolled, identities, probes, truth = [], [], [], []
    for person in chosen.tolist():
        rows = rng.permutation(people.rows[person]).tolist()
        for alias in range(2 if to_double and len(rows) > 2 else 1):
            count = min(depth, len(rows) - 1 - (to_double > 0 and alias == 0 and len(rows) > 2))
            enrolled += rows[:count]
            identities += [2 * person + alias] * count
            rows = rows[count:]
            to_double -= alias
        probes += rows[:_PROBES]
        truth += [person] * len(rows[:_PROBES])
    gallery = Gallery.build(people.features[enrolled], identities, method)
    strangers = [people.rows[person][0] for person in np.setdiff1d(np.arange(len(counts)), chosen)]
    named = [answer is not None for answer in gallery.identify(people.features[strangers])[0]]
    answers = gallery.identify(people.features[probes])[0]
    found = [answer is not None and answer // 2 == person for answer, person in zip(answers, truth, strict=True)]
    return float(np.mean(named)), float(np.mean(found))


def trials(people: People, size: int, count: int, method: str, photos: int | None = None) -> Rates:
    """Over `count` galleries of `size` people, with up to `photos` each, or a random limit from 1 to 12."""
    rng = np.random.default_rng(size)
    results = []
    for _ in range(count):
        try:
            results.append(_trial(people, size, method, photos, rng))
        except NoThreshold:
            continue
    if not results:
        return Rates(1)
    named, found = np.array(results).T
    return Rates(1 - len(results) / count, named.mean(), np.quantile(named, 0.9), found.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings")
    parser.add_argument("--method", default="robust")
    parser.add_argument("--photos", type=int, help="for each person (default: 1 to 12)")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--galleries", type=int, default=200, help="of each size; a quarter of that above 25 people")
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    parser.add_argument("--raised", action="store_true", help="add a large common vector to the embeddings")
    args = parser.parse_args()
    people = People.of(read_embeddings(args.embeddings), args.half)
    if args.raised:
        people = raised(people)
    print("| People | Strangers named, mean | In nine galleries of ten, at most | Known found | Refused |")
    print("|--:|--:|--:|--:|--:|")
    for size in args.sizes:
        rates = trials(people, size, args.galleries // (4 if size > 25 else 1), args.method, args.photos)
        cells = [f"{rates.mean_named:.2%}", f"{rates.high_named:.2%}", f"{rates.found:.1%}"]
        print(f"| {size} | {' | '.join(cells if rates.refused < 1 else '---')} | {rates.refused:.1%} |", flush=True)


if __name__ == "__main__":
    main()
