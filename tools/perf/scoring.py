"""Scoring at the size of the real data sets, on random numbers."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold

from insightface_cb.evaluation import ijbc as layout
from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.faces.alignment import TEMPLATE
from insightface_cb.formats.text import read_integers, write_csv
from insightface_cb.metrics.identification import among_distractors, pair_scores
from insightface_cb.metrics.vectors import unit
from insightface_cb.metrics.verification import THRESHOLDS, ten_fold
from tools.perf.measuring import best_times, mapped, run, show, watched

rng = np.random.default_rng(0)


def _random(count: int) -> Iterator[np.ndarray]:
    return (rng.standard_normal((min(50_000, count - start), 512), np.float32) for start in range(0, count, 50_000))


def _write_ijbc(meta: Path, images: int, enrolled: int, probes: int, pairs: int) -> None:
    """Meta files of the real sizes, with each pair a gallery template and a probe template."""
    meta.mkdir()
    points, templates = " ".join(map(str, TEMPLATE.ravel())), np.sort(np.arange(images) % (enrolled + probes))
    (meta / layout.FACES).write_text("".join(f"{at}.jpg {points} 0.9\n" for at in range(images)))
    (meta / layout.MEDIA).write_text(
        "".join(f"{at}.jpg {template} {at // 4}\n" for at, template in enumerate(templates))
    )
    with (meta / layout.PAIRS).open("w") as file:
        for count in map(len, np.array_split(np.empty(pairs, bool), 50)):
            drawn = zip(
                rng.integers(enrolled, size=count).tolist(),
                (enrolled + rng.integers(probes, size=count)).tolist(),
                strict=True,
            )
            file.writelines(f"{one} {other} {int(one == other % enrolled)}\n" for one, other in drawn)
    lists = {
        layout.G1: range(0, enrolled, 2),
        layout.G2: range(1, enrolled, 2),
        layout.PROBES: range(enrolled, enrolled + probes),
    }
    for name, members in lists.items():
        write_csv(meta / name, ("TEMPLATE_ID", "SUBJECT_ID"), ((template, template % enrolled) for template in members))


def ijbc(args: argparse.Namespace) -> None:
    _write_ijbc(args.scratch / "meta", 469_375, 3531, 19_593, 15_658_489)
    features = mapped(args.scratch / "features.npy", _random(469_375))
    with watched() as seen:
        layout.Ijbc(args.scratch).evaluate(features).summary(Leakage(None, None))
    show(
        "IJB-C from its meta files: memory",
        f"{seen['seconds']:.0f} s in all",
        seen["gigabytes"],
        2,
        " GB",
        at_most=True,
    )
    vectors, (first, second, _) = (
        unit(features[: 3531 + 19_593]),
        read_integers(args.scratch / "meta" / layout.PAIRS, "", 3).T,
    )
    results = []

    def gathered() -> None:
        spans = (slice(start, start + 256) for start in range(0, len(first), 256))  # small enough for the cache
        results.append(
            np.concatenate([np.einsum("ij,ij->i", vectors[first[span]], vectors[second[span]]) for span in spans])
        )

    ours, theirs = best_times(lambda: results.append(pair_scores(vectors, first, second)), gathered, rounds=2)
    np.testing.assert_allclose(results[0], results[1], atol=1e-5)
    show("IJB-C's pair scores, against gathering in chunks", f"{ours:.1f} against {theirs:.1f} s", theirs / ours, 3)


def megaface(args: argparse.Namespace) -> None:
    """Random probes are the worst case: every genuine score lies among the distractors'. Real ones are mostly above."""
    distractors, people = mapped(args.scratch / "features.npy", _random(1_000_000)), np.arange(3530) % 80
    probes = unit(next(_random(3530)))
    with watched() as bare:
        for start in range(0, len(distractors), 4096):
            probes @ distractors[start : start + 4096].T
    with watched() as seen:
        among_distractors(probes, people, distractors, np.ones(len(distractors), bool))
    measured = f"{seen['seconds']:.0f} against {bare['seconds']:.0f} s"
    show("MegaFace, against its bare products", measured, seen["seconds"] / bare["seconds"], 1.5, at_most=True)
    show("MegaFace: memory", "3,530 × 1,000,000 × 512", seen["gigabytes"], 2, " GB", at_most=True)


def verification(args: argparse.Namespace) -> None:
    same = np.arange(6000) // 300 % 2 == 0
    distances = rng.normal(1.8 - same, 0.3)

    def looped() -> list[float]:
        accuracies = []
        for train, test in KFold(10).split(distances):
            others, truth = distances[train], same[train]
            best = THRESHOLDS[np.argmax([np.mean((others < threshold) == truth) for threshold in THRESHOLDS])]
            accuracies.append(np.mean((distances[test] < best) == same[test]))
        return accuracies

    np.testing.assert_allclose(ten_fold(distances, same).by_fold, looped())
    ours, theirs = best_times(lambda: ten_fold(distances, same), looped, rounds=10)
    show(
        "10-fold verification, against the loop", f"{1000 * ours:.2f} against {1000 * theirs:.0f} ms", theirs / ours, 10
    )


if __name__ == "__main__":
    run([ijbc, megaface, verification], argparse.ArgumentParser(description=__doc__))
