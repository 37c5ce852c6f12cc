"""The images that the benchmarks work on."""

import argparse
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.packing import write_pack
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sampling import sample
from insightface_cb.data.sources import open_source
from insightface_cb.formats import images
from insightface_cb.specs import Balanced
from insightface_cb.standin import faces

_DISTINCT = 1000


def add_crops(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--crops", type=Path, help="real aligned crops to work on (default: stand-in faces)")


def _encoded(crops: Path | None, count: int) -> list[bytes]:
    if crops:
        source = open_source(crops)
        return list(map(ImageReader(source).read, range(min(count, len(source)))))
    rng = np.random.default_rng(0)
    return [
        images.encode(faces.draw(faces.Person.at_random(rng, 0), faces.Shot.at_random(rng), rng)) for _ in range(count)
    ]


def write_crops(folder: Path, crops: Path, people: int) -> None:
    """Two images of each of so many people, in a folder for each."""
    chosen = sample(open_source(crops), Balanced(people, 2, min_images=1))
    reader = ImageReader(chosen)
    for row, label in enumerate(chosen.labels.tolist()):
        (folder / f"person{label}").mkdir(parents=True, exist_ok=True)
        (folder / f"person{label}/{row}.jpg").write_bytes(reader.read(row))


def repeating_pack(args: argparse.Namespace, count: int, depth: int = 50) -> Manifest:
    """A pack of `count` images, `depth` for each identity, that repeats 1,000 crops."""
    folder = args.scratch / f"pack{count}"
    folder.mkdir()
    manifest = Manifest.from_rows(((str(at // depth), "") for at in range(count)), folder)
    write_pack(folder, manifest, islice(cycle(_encoded(args.crops, min(count, _DISTINCT))), count), {})
    return open_source(folder)
