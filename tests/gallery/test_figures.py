"""The figures of docs/gallery-methods.md, on people who played no part in choosing the method.

`pytest -s` prints them.
"""

import numpy as np
import pytest

from insightface_cb.gallery.evaluation import Trial, halves
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.splits import Noise, Split, random_places, split
from insightface_cb.models.embeddings import read_embeddings

SPLITS = 10
KINDS = (Noise(), Noise(depth=2), Noise("random", 0.3), Noise("look-alikes", 0.2), Noise("bursts"))


def held_out(folder):
    data = read_embeddings(folder)
    people = halves(data.manifest.labels)[1]
    rows = np.flatnonzero(np.isin(data.manifest.labels, people))
    manifest = data.manifest.take(rows)
    return data.features[rows], manifest.labels, np.array(["profile" in path for path in manifest.iter_paths()])


def cfp_split(labels, profiles, seed):
    """70% of the people are enrolled, with seven frontal photos and two profiles."""
    rng = np.random.default_rng(seed)
    people = labels.max() + 1
    mate = np.isin(labels, rng.permutation(people)[: int(0.7 * people)])
    enrolled = mate & (random_places(2 * labels + profiles, rng) < np.where(profiles, 2, 7))
    return Split(np.flatnonzero(enrolled), labels[enrolled], np.flatnonzero(mate & ~enrolled), np.flatnonzero(~mate))


@pytest.mark.parametrize(("name", "allowed"), [("cfp", 3), ("lfw", 0.5)])
def test_our_method_misses_a_fifth_fewer_than_prungen_and_the_unit_mean(real, name, allowed):
    features, labels, profiles = held_out(real / f"{name}-embeddings")
    samplings = (Sampling("prungen"), Sampling("sgl", renormalise=True), Sampling("robust"))
    fnirs = np.zeros((len(KINDS), len(samplings)))
    for seed in range(SPLITS):
        clean = cfp_split(labels, profiles, seed) if name == "cfp" else split(labels, seed, min_images=9)
        for line, noise in zip(fnirs, KINDS, strict=True):
            trial = Trial(features, labels, noise.apply(clean, features, labels, seed))
            line += [100 * trial.run(sampling).fnir["0.01"] / SPLITS for sampling in samplings]
    print(name, "PrunGen, unit mean, ours", fnirs.round(2), fnirs.mean(axis=0).round(3), sep="\n")
    prungen, unit_mean, ours = fnirs.T
    assert ours.mean() <= 0.8 * min(prungen.mean(), unit_mean.mean())
    assert (ours <= prungen + allowed).all()
