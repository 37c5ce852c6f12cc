"""Planning `your_corpus` on a manifest the size of MillionCelebs. The images do not exist, and none is read."""

import argparse
from pathlib import Path

import numpy as np

from insightface_cb.commands.recipes import run_recipe
from insightface_cb.data.sampling import sample
from insightface_cb.data.sources import open_source
from insightface_cb.data.splitting import make_pairs
from insightface_cb.experiments.corpus.candidates import candidates
from insightface_cb.experiments.corpus.held_out import HeldOut
from insightface_cb.pipeline.steps import Corpus
from insightface_cb.pipeline.store import Store
from tools.perf.measuring import run, show, watched

_BLOCK = 100_000


def _write_manifest(path: Path, images: int) -> Path:
    """A long tail of about 31 images per identity. The rows are not grouped by identity."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("identity,path\n")
        for start in range(0, images, _BLOCK):
            people = (rng.random(_BLOCK) ** 2 * images / 31.25).astype(int).tolist()
            file.writelines(f"m.0{who:06x},m.0{who:06x}/{at}-FaceId-0.jpg\n" for at, who in enumerate(people, start))
    return path


def _show(what: str, seen: dict[str, float]) -> None:
    show(f"{what}: memory", f"{seen['seconds']:.0f} s, reading included", seen["gigabytes"], 3, " GB", at_most=True)


def dry_run(args: argparse.Namespace) -> None:
    corpus = _write_manifest(args.scratch / "manifest.csv", args.images)
    places = {"out": args.scratch / "out", "store": args.scratch / "store"}
    with watched() as seen:
        run_recipe("your_corpus", corpus=corpus, images=args.images // 40, network="tiny", dry_run=True, **places)
    _show(f"Dry run of your_corpus on {args.images:,} images", seen)


def subsets(args: argparse.Namespace) -> None:
    """What a real run adds before it reads an image: the held-out pairs, and every subset within the budget."""
    path = _write_manifest(args.scratch / "manifest.csv", args.images)
    with watched() as seen:
        held_out = HeldOut.of(Corpus("corpus", path, open_source(path), "corpus"), 0, Store(args.scratch / "store"))
        for people in held_out.halves.values():
            make_pairs(held_out.rest.manifest, people)
        for candidate in candidates(held_out.rest, args.images // 40, (), []):
            if not candidate.whole:
                sample(held_out.rest.manifest, candidate.subset, exclude=held_out.rest.excluded)
    _show("Its pairs and subsets", seen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=20_000_000)
    run([dry_run, subsets], parser)
