"""How many planted near-duplicates and wrong photos `pack --select diverse` takes, against a random choice.

python tools/perf/selection.py CROPS EMBEDDINGS MODEL --depth 8

A near-duplicate counts when a photo and its copy are both taken: either one alone is as good as the other.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.sampling import sample
from insightface_cb.formats import images
from insightface_cb.gallery.selection import diverse_selection
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embedder import open_model
from insightface_cb.models.embeddings import read_embeddings
from insightface_cb.specs import CROP, Balanced

OWN, COPIES, WRONG = 14, 4, 2  # of each person
PEOPLE, SEEDS, TARGET = 100, 5, 0.25


def near_duplicate(crop: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Turned, scaled, shifted, brightened and compressed again, as a reposted photo is."""
    matrix = cv2.getRotationMatrix2D((CROP / 2, CROP / 2), rng.uniform(-3, 3), rng.uniform(0.97, 1.03))
    matrix[:, 2] = matrix[:, 2] + rng.uniform(-2, 2, 2)
    moved = cv2.warpAffine(crop, matrix, (CROP, CROP), borderMode=cv2.BORDER_REPLICATE)
    lit = (moved * rng.uniform(0.85, 1.15)).clip(0, 255).astype(np.uint8)
    return images.decode(images.encode(lit, quality=int(rng.integers(50, 90))))


def plant(args: argparse.Namespace, folder: Path) -> tuple[Manifest, np.ndarray, np.ndarray]:
    """Write the embeddings. Returns their manifest, the source row that each shows or copies, and its kind."""
    rng = np.random.default_rng(0)
    source, embed = read_embeddings(args.embeddings), open_model(args.model)
    labels = source.manifest.labels
    people = rng.permutation(np.flatnonzero(source.manifest.counts() >= OWN))[:PEOPLE]
    strangers = rng.permutation(np.flatnonzero(~np.isin(labels, people)))
    features, origins = [], []
    for at, person in enumerate(people):
        own = rng.permutation(np.flatnonzero(labels == person))[:OWN]
        wrong = strangers[at * WRONG : (at + 1) * WRONG]
        crops = [images.decode((args.crops / source.manifest.paths[row].as_py()).read_bytes()) for row in own[:COPIES]]
        copies = embed(np.stack([near_duplicate(crop, rng) for crop in crops]))
        features += [source.features[own], copies, source.features[wrong]]
        origins += [own, own[:COPIES], wrong]
    kinds = np.tile(np.repeat(["own", "copy", "wrong"], [OWN, COPIES, WRONG]), len(people))
    names = np.repeat(people, OWN + COPIES + WRONG)
    order = rng.permutation(len(names))  # so that nothing but a vector tells what is planted
    manifest = Manifest.from_rows(((str(names[row]), f"{at}.jpg") for at, row in enumerate(order)), folder)
    np.save(folder / "features.npy", np.concatenate(features)[order])
    manifest.write(folder / "manifest.csv")
    return manifest, np.concatenate(origins)[order], kinds[order]


def coverage(vectors: np.ndarray, labels: np.ndarray, own: np.ndarray, rows: np.ndarray) -> float:
    """The mean cosine of a person's own photos to the nearest one chosen."""
    own = own[np.isin(labels[own], labels[rows])]
    cosines = np.where(labels[own, None] == labels[rows], vectors[own] @ vectors[rows].T, -1)
    return float(cosines.max(axis=1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crops", type=Path, help="the folder where the embeddings' paths start")
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("model", help="the one that made the embeddings")
    parser.add_argument("--depth", type=int, action="append", help="may be repeated (default: 4 and 8)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        manifest, origins, kinds = plant(args, Path(scratch))
        diverse = diverse_selection(manifest, Path(scratch))
        vectors = unit(diverse.features)
    print("| Depth | Choice | People | Near-duplicates | Wrong photos | Coverage |\n" + "|---" * 6 + "|")
    missed = False
    for depth in args.depth or (4, 8):
        means = {}
        for name, choice in (("random", None), ("diverse", diverse)):
            figures = []
            for seed in range(SEEDS):
                chosen = sample(manifest, Balanced(depth=depth), seed, diverse=choice)
                rows = np.array([int(Path(path).stem) for path in chosen.iter_paths()])
                twice = len(rows) - len(set(origins[rows]))
                covered = coverage(vectors, manifest.labels, np.flatnonzero(kinds == "own"), rows)
                figures.append((len(chosen.names), twice, (kinds[rows] == "wrong").sum(), covered))
            people, twice, wrong, covered = np.mean(figures, axis=0)
            means[name] = np.array([twice, wrong])
            print(f"| {depth} | {name} | {people:.0f} | {twice:.1f} | {wrong:.1f} | {covered:.3f} |")
        missed |= bool((means["diverse"] > TARGET * means["random"]).any())
    if missed:
        sys.exit(f"error: the diverse choice took more than {TARGET:.0%} of what the random one did")


if __name__ == "__main__":
    main()
