"""The figures of docs/gallery-methods.md, on people who played no part in choosing the method.

`pytest -s` prints them.
"""

import numpy as np
import pytest

from insightface_cb.gallery.evaluation import Trial, halves
from insightface_cb.gallery.methods.sampling import Sampling, sample_identities
from insightface_cb.gallery.search import nearest
from insightface_cb.gallery.splits import Noise, Split, random_places, split
from insightface_cb.gallery.thresholds import estimate_threshold
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import read_embeddings
from tools.thresholds import sampled_gallery

SPLITS, GALLERIES = 10, 5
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


def mixed_identities(features, labels, right, wrong, rng):
    """Twenty identities of `right` photos and `wrong` of one stranger, among clean ones of five.

    The shares that are contested, of the strangers' other photos that get the name, and of the owners' that do.
    """
    people = [rng.permutation(rows) for rows in rows_by_label(labels) if len(rows) > 6]
    people = [people[at] for at in rng.permutation(len(people))]
    owners, strangers, others = people[:20], people[20:40], people[40:120]
    enrolled = [np.append(mine[:right], theirs[:wrong]) for mine, theirs in zip(owners, strangers, strict=True)]
    enrolled += [rows[:5] for rows in others]
    told = np.repeat(np.arange(len(enrolled)), [len(rows) for rows in enrolled])
    gallery, contested = sampled_gallery(features[np.concatenate(enrolled)], told, "robust")
    threshold = estimate_threshold(gallery, 0.01)

    def named(label, probes):
        rows, distances = nearest(gallery.vectors, unit(features[probes]))
        return np.mean((gallery.labels[rows] == label) & (distances < threshold) & ~contested[label])

    shares = [(contested[at], named(at, strangers[at][wrong:]), named(at, owners[at][right:])) for at in range(20)]
    return np.mean(shares, axis=0)


@pytest.mark.parametrize("name", ["cfp-embeddings", "lfw-embeddings", "cfp-frontal-dlib"])
def test_a_stranger_among_an_identitys_photos_seldom_gets_the_name(real, name):
    features, labels, _ = held_out(real / name)
    rng = np.random.default_rng(0)
    figures = {
        mix: np.mean([mixed_identities(features, labels, *mix, rng) for _ in range(GALLERIES)], axis=0)
        for mix in ((5, 4), (3, 3), (1, 1))
    }
    pairs = []
    for _ in range(GALLERIES):
        rows = np.flatnonzero((random_places(labels, rng) < 2) & (np.bincount(labels)[labels] > 1))
        pairs += [one.contested for one in sample_identities(features, rows, labels[rows], Sampling("robust"))]
    print(name, "contested, stranger named, owner named", *(f"{mix} {row.round(3)}" for mix, row in figures.items()))
    print("right pairs contested", np.mean(pairs).round(4))
    assert figures[5, 4][1] < 0.05
    assert figures[3, 3][0] > 0.85
    assert figures[1, 1][0] > 0.6
    assert np.mean(pairs) <= 0.03
