"""The audit, on synthetic identities: with many photos of each, and with one."""

import argparse

import numpy as np

from insightface_cb.gallery.audit.examination import doubtful_rows, judge_identities
from insightface_cb.gallery.scale import measure_scale
from tools.perf.gallery import show_memory, timed, write_vectors
from tools.perf.measuring import best_times, run, show, skip


def _seconds_per_product(features: np.ndarray) -> float:
    """Of two vectors, within one large matrix product that writes to memory it already has."""
    ones, others = np.array(features[:4096]), np.array(features[-4096:])
    scores = ones @ others.T
    (seconds,) = best_times(lambda: np.matmul(ones, others.T, out=scores), rounds=10)
    return seconds / scores.size


def _products(features: np.ndarray, people: int, each: int) -> float:
    """How many an audit makes: within identities, of doubtful photos with centres, and of centres."""
    sample = features[: 500 * each]
    labels = np.arange(len(sample)) // each
    scale = measure_scale(sample, np.arange(len(sample)), labels)
    everyone = np.ones(len(sample), bool)
    fits = judge_identities(sample, labels, everyone, ~everyone, scale).fits
    doubtful = len(doubtful_rows(fits, scale)) / len(sample)
    return people * each**2 + doubtful * len(features) * people + people**2 / 2


def many_photos(args: argparse.Namespace) -> None:
    people, each = 20_000 // args.shrink, 50
    features = write_vectors(args, [each] * people)
    seen = timed(args, "audit")
    show_memory(f"`audit` of {len(features):,} × 512, {people:,} people", seen)
    what = "The same, against every photo times every centre"
    if args.shrink > 1:
        skip(what, "the products outweigh the rest only at full size")
        return
    per_product = _seconds_per_product(features)
    every = per_product * len(features) * people
    made = per_product * _products(features, people, each)
    measured = f"{every:.0f} s; the products that it makes take {made:.0f} s, and it {seen['seconds'] / made:.1f}× that"
    show(what, measured, seen["seconds"] / every, 2, at_most=True)


def one_photo(args: argparse.Namespace) -> None:
    people = 200_000 // args.shrink
    features = write_vectors(args, [1] * people)
    seen = timed(args, "audit")
    show_memory(f"`audit` of {people:,} people with one photo each", seen)
    products = _seconds_per_product(features) * people**2 / 2
    measured = f"{seen['seconds']:.1f} against {products:.1f} s"
    show("The same, against its matrix products", measured, seen["seconds"] / products, 1.5, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="audit 1/N of the people")
    run([many_photos, one_photo], parser)
