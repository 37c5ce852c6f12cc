"""Gallery sampling and search, on synthetic identities. The paper's size needs 25 GB of scratch disk."""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO

import faiss
import numpy as np
from sklearn.cluster import MeanShift
from threadpoolctl import threadpool_limits

from insightface_cb.cli import main
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery import mean_shift
from insightface_cb.gallery.search import half_squares, nearest
from insightface_cb.metrics.vectors import unit
from tools.perf.measuring import best_times, mapped, run, show, watched

rng = np.random.default_rng(0)


def _identity(count: int, noise: np.ndarray) -> np.ndarray:
    """Three looks of one person, pictures of mixed quality, and 10% of strangers."""
    looks = rng.standard_normal(512, np.float32) + 0.4 * rng.standard_normal((3, 512), np.float32)
    spread = np.where(rng.random(count) < 0.1, 30, rng.uniform(0.5, 1.1, count)).astype(np.float32)
    return unit(looks[rng.integers(3, size=count)] + spread[:, None] * noise[rng.integers(len(noise), size=count)])


def _identities(counts: list[int]) -> Iterator[np.ndarray]:
    noise = rng.standard_normal((100_000, 512), np.float32)
    return (_identity(count, noise) for count in counts)


def pruning(args: argparse.Namespace) -> None:
    people, ours, theirs = list(_identities([115] * 20)), list[np.ndarray](), list[np.ndarray]()
    with threadpool_limits(1):
        fast, slow = best_times(
            lambda: ours.extend(mean_shift(person, 0.9) for person in people),
            lambda: theirs.extend(MeanShift(bandwidth=0.9).fit(person).labels_ for person in people),
        )
    np.testing.assert_array_equal(ours, theirs)
    show("Pruning 115 × 512, against scikit-learn", f"{50 * fast:.2f} against {50 * slow:.0f} ms", slow / fast, 50)


def search(args: argparse.Namespace) -> None:
    vectors = 0.8 * unit(rng.standard_normal((200_000, 512), np.float32))
    halves, index = half_squares(vectors), faiss.IndexFlatL2(512)
    index.add(vectors)

    def compare(count: int, rounds: int) -> None:
        probes = unit(rng.standard_normal((count, 512)))
        np.testing.assert_allclose(nearest(vectors, probes)[1] ** 2, index.search(probes, 1)[0][:, 0], atol=1e-4)
        # Not in turns: each library's idle threads spin for a while, and would slow the other's.
        (ours,), (theirs,) = (
            best_times(work, rounds=rounds)
            for work in (lambda: nearest(vectors, probes, halves), lambda: index.search(probes, 1))
        )
        measured = f"{1000 * ours:,.0f} against {1000 * theirs:,.0f} ms"
        show(f"Searching 200,000 vectors for {count:,}, against faiss", measured, theirs / ours, 1)

    compare(2000, 2)
    compare(50, 5)
    compare(1, 20)


def write_vectors(args: argparse.Namespace, counts: list[int]) -> np.ndarray:
    folder = args.scratch / "vectors"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rows = ((f"p{person}", f"p{person}/{k}.jpg") for person, count in enumerate(counts) for k in range(count))
    write_csv(folder / "manifest.csv", ("identity", "path"), rows)
    return mapped(folder / "features.npy", _identities(counts))


def timed(args: argparse.Namespace, *command: str) -> dict[str, float]:
    """The command, from the vectors to a folder that is then removed."""
    with watched() as seen, redirect_stdout(StringIO()):
        if main([*command, str(args.scratch / "vectors"), str(args.scratch / "out")]):
            raise SystemExit(1)
    shutil.rmtree(args.scratch / "out")
    return seen


def show_memory(what: str, seen: dict[str, float]) -> None:
    show(f"{what}: memory", f"{seen['seconds']:.0f} s", seen["gigabytes"], 3, " GB", at_most=True)


def building(args: argparse.Namespace) -> None:
    """PrunGen, whose time is linear, builds only the quarter."""
    counts = rng.integers(10, 221, 41_109 // args.shrink).tolist()
    write_vectors(args, counts[::4])
    quarter = timed(args, "gallery", "build")["seconds"]
    prungen = timed(args, "gallery", "build", "--method", "prungen")["seconds"]
    write_vectors(args, counts)
    whole = timed(args, "gallery", "build")
    show_memory(f"`gallery build` of {sum(counts):,} × 512, {len(counts):,} people", whole)
    each = whole["seconds"] / sum(counts) * sum(counts[::4])
    show(
        "The same, time for a vector against a quarter",
        f"a quarter: {quarter:.0f} s",
        each / quarter,
        1.3,
        at_most=True,
    )
    show("The same, against PrunGen's on a quarter", f"PrunGen: {prungen:.0f} s", each / prungen, 1, at_most=True)


def one_large_identity(args: argparse.Namespace) -> None:
    count = 20_000 // args.shrink
    write_vectors(args, [count])
    for method in ("robust", "prungen"):
        show_memory(f"One identity of {count:,} vectors, {method}", timed(args, "gallery", "build", "--method", method))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, metavar="N", help="build 1/N of the people")
    run([pruning, search, building, one_large_identity], parser)
