"""How many degraded strangers a gallery with five degraded people among 200 names, with and without the check."""

import argparse
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from insightface_cb.formats import images
from insightface_cb.gallery import Gallery, Sampling
from insightface_cb.gallery.contents import Photos
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.usability import Usability
from insightface_cb.models.embedder import open_model
from insightface_cb.models.embeddings import Embeddings, read_embeddings
from insightface_cb.models.usability import measure_usability
from tools.degradations import IN_DESIGN, SET_ASIDE, degrade

_CLEAN_PEOPLE, _PHOTOS, _DEGRADED_PEOPLE = 195, 3, 5


def people_of(embeddings: Embeddings, half: int) -> list[np.ndarray]:
    """Each person's rows. The check was developed on half 0, and is reported on half 1."""
    everybody = zip(embeddings.manifest.names, rows_by_label(embeddings.manifest.labels), strict=True)
    return [rows for name, rows in everybody if zlib.crc32(name.encode()) % 2 == half]


def usable(usability: Usability, features: np.ndarray) -> np.ndarray:
    return ~np.isin(np.arange(len(features)), list(usability.reasons(features)))


def _gallery(features: np.ndarray, identities: np.ndarray, usability: Usability | None) -> Gallery:
    photos = replace(Photos.of_arrays(features, identities), usability=usability)
    return Gallery.of_photos(photos.usable(usability), Sampling.chosen())


def _named(gallery: Gallery, probes: np.ndarray) -> np.ndarray:
    return np.array([name is not None for name in gallery.identify(probes)[0]])


@dataclass(frozen=True)
class Rates:
    """Shares of the degraded strangers."""

    unusable: float
    named_without: float
    named: float


def trials(clean: np.ndarray, degraded: np.ndarray, usability: Usability, count: int) -> Rates:
    """Means over `count` galleries, of which every fourth is also built without the check.

    `clean` is (people, photos, d), and `degraded` has one vector a person.
    """
    rng = np.random.default_rng(0)
    identities = np.concatenate([np.arange(_CLEAN_PEOPLE).repeat(_PHOTOS), _CLEAN_PEOPLE + np.arange(_DEGRADED_PEOPLE)])
    without, checked = [], []
    for trial in range(count):
        enrolled, strangers = np.split(rng.permutation(degraded), [_DEGRADED_PEOPLE])
        features = np.concatenate([*rng.permutation(clean)[:_CLEAN_PEOPLE], enrolled])
        if trial % 4 == 0:
            without.append(_named(_gallery(features, identities, None), strangers))
        checked.append(_named(_gallery(features, identities, usability), strangers))
    return Rates(1 - usable(usability, degraded).mean(), float(np.mean(without)), float(np.mean(checked)))


def _print_unusable(folder: str, usability: Usability, half: int) -> None:
    embeddings = read_embeddings(folder)
    refused = ~usable(usability, embeddings.features)
    in_half = np.isin(np.arange(len(refused)), np.concatenate(people_of(embeddings, half)))
    profile = np.array(["profile" in path for path in embeddings.manifest.iter_paths()])
    for name, rows in (("other photos", ~profile), ("profiles", profile)):
        if rows.any():
            shares = f"{refused[rows & in_half].mean():.2%} of half {half}, {refused[rows].mean():.2%} of all"
            print(f"{folder}, {name}: {shares} are unusable")


def _print_found(folder: str, usability: Usability, half: int) -> None:
    """What the check costs: everybody's first photo of a kind is enrolled, and their others are the probes."""
    embeddings = read_embeddings(folder)
    profile = np.array(["profile" in path for path in embeddings.manifest.iter_paths()])
    people = people_of(embeddings, half)
    for enrolled, probing in ((False, False), (False, True), (True, True)) if profile.any() else ((False, False),):
        first = np.array([rows[profile[rows] == enrolled][0] for rows in people])
        probes = np.setdiff1d(np.concatenate([rows[profile[rows] == probing][:5] for rows in people]), first)
        found = []
        for check in (None, usability):
            gallery = _gallery(embeddings.features[first], embeddings.manifest.labels[first], check)
            answers, _ = gallery.identify(embeddings.features[probes])
            found.append(np.mean(answers == embeddings.manifest.labels[probes]))
        kinds = " found by ".join("profiles" if each else "other photos" for each in (probing, enrolled))
        print(f"{folder}, {kinds}: {found[0]:.1%} without the check, {found[1]:.1%} with it", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("embeddings", help="of the crops, by this model")
    parser.add_argument("crops", type=Path, help="where the embeddings' paths start")
    parser.add_argument("--also", nargs="+", default=[], help="more embeddings whose unusable share to give")
    parser.add_argument("--strangers", type=int, default=200)
    parser.add_argument("--galleries", type=int, default=8)
    parser.add_argument("--kinds", nargs="+", help="functions of tools/degradations.py (default: all)")
    parser.add_argument("--half", type=int, choices=(0, 1), default=1)
    args = parser.parse_args()
    embedder, embeddings = open_model(args.model), read_embeddings(args.embeddings)
    usability = measure_usability(embedder)
    for folder in (args.embeddings, *args.also):
        _print_unusable(folder, usability, args.half)
        _print_found(folder, usability, args.half)

    people, paths = people_of(embeddings, args.half), list(embeddings.manifest.iter_paths())
    clean = np.stack([embeddings.features[rows[:_PHOTOS]] for rows in people if len(rows) >= _PHOTOS])
    single = np.random.default_rng(0).permutation([rows[0] for rows in people if len(rows) < _PHOTOS])
    chosen = single[: args.strangers + _DEGRADED_PEOPLE]
    faces = np.stack([images.decode((args.crops / paths[row]).read_bytes()) for row in chosen])
    print(f"Not degraded: {trials(clean, embedder(faces), usability, args.galleries).named:.2%} named")
    for title, kinds in (("Used in the design", IN_DESIGN), ("Set aside", SET_ASIDE)):
        print(f"\n| {title} | Strengths | Unusable, % | Named without the check, % | Named, % |\n|---|---|---|---|---|")
        for kind, strengths in kinds.items():
            if args.kinds and kind.__name__ not in args.kinds:
                continue
            rates = [
                trials(clean, embedder(degrade(faces, kind, each)), usability, args.galleries) for each in strengths
            ]
            cells = [
                kind.__name__.replace("_", " "),
                " / ".join(map(str, strengths)),
                " / ".join(f"{100 * rate.unusable:.0f}" for rate in rates),
                " / ".join(f"{100 * rate.named_without:.1f}" for rate in rates),
                " / ".join(f"{100 * rate.named:.1f}" for rate in rates),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
