"""Serving a gallery and changing it, on synthetic identities."""

import argparse
import itertools
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.commands.gallery import build_gallery
from insightface_cb.faces.detection import find_faces
from insightface_cb.formats import images
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery import Gallery
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embedder import open_model
from insightface_cb.models.usability import measure_usability
from tools.perf.measuring import best_times, cpu_times, mapped, run, show, skip

rng = np.random.default_rng(0)
_EACH = 20


def _framed(photo: np.ndarray) -> np.ndarray:
    """Scaled to fit 640×480, on black."""
    scale = min(640 / photo.shape[1], 480 / photo.shape[0])
    scaled = cv2.resize(photo, None, fx=scale, fy=scale)[:480, :640]
    frame = np.zeros((480, 640, 3), np.uint8)
    frame[: scaled.shape[0], : scaled.shape[1]] = scaled
    return frame


def photo_to_name(args: argparse.Namespace) -> None:
    what = "A 640×480 photo to a name among 100,000 people, against detecting, embedding and searching alone"
    if not (args.photo and args.model):
        skip(what, "needs --photo and --model")
        return
    with open(args.photo, "rb") as file:
        photo = _framed(images.decode(file.read()))
    model = open_model(args.model)
    crops = np.stack([face.crop(photo) for face in find_faces(photo)])
    probes = unit(model(crops))
    features = rng.standard_normal((100_000, probes.shape[1]), np.float32)
    features[7] = probes[0]
    Gallery.build(features, np.arange(len(features))).save(args.scratch / "gallery")
    gallery = Gallery.open(args.scratch / "gallery")
    if gallery.identify_faces(photo, model)[0].identity != 7:  # which calibrates, too
        raise SystemExit("error: the photo got the wrong name")
    vectors = np.array(gallery.vectors)
    usability = measure_usability(model)
    whole, check, *parts = cpu_times(
        lambda: gallery.identify_faces(photo, model),
        lambda: (usability.reasons(probes), usability.direction_margins(probes, probes, vectors)),
        lambda: find_faces(photo),
        lambda: model(crops),
        lambda: (probes @ vectors.T).argmax(axis=1),
        rounds=20,
    )
    measured = f"{1000 * whole:.0f} against {' + '.join(f'{1000 * part:.0f}' for part in parts)} CPU-ms"
    show(what, measured, whole / sum(parts), 1.2, at_most=True)
    show("Of that, the check of faces", f"{1000 * check:.2f} CPU-ms", 100 * check / whole, 5, "%", at_most=True)


def _gallery_of(folder: Path, people: int) -> Path:
    """Twenty photos each, of which one shows a stranger."""
    source = folder / "vectors"
    source.mkdir(parents=True)
    noise = rng.standard_normal((50_000, 512), np.float32)
    spreads = np.array([[30], *[[0.7]] * (_EACH - 1)], np.float32)
    photos = (rng.standard_normal(512) + spreads * noise[rng.integers(len(noise), size=_EACH)] for _ in range(people))
    mapped(source / "features.npy", photos)
    rows = ((f"p{person}", f"p{person}/{shot}.jpg") for person in range(people) for shot in range(_EACH))
    write_csv(source / "manifest.csv", ("identity", "path"), rows)
    build_gallery(source, folder / "gallery")
    shutil.rmtree(source)
    Gallery.open(folder / "gallery").remove("p0")  # the first change also deletes the lists
    return folder / "gallery"


def _changes(folder: Path) -> dict[str, Callable[[], object]]:
    """The commands also look for the person under everybody's name, and the class does not."""
    gallery, numbers = Gallery.open(folder), itertools.count(1)

    def newcomer() -> np.ndarray:
        return rng.standard_normal(512) + 0.7 * rng.standard_normal((5, 512))

    def command(*arguments: object) -> None:
        words = [sys.executable, "-m", "insightface_cb", "gallery", *map(str, arguments)]
        subprocess.run(words, check=True, stdout=subprocess.DEVNULL)

    def add_by_command() -> None:
        source = folder.with_name(f"new{next(numbers)}")
        source.mkdir()
        np.save(source / "features.npy", newcomer())
        write_csv(source / "manifest.csv", ("identity", "path"), [(source.name, f"{shot}.jpg") for shot in range(5)])
        command("add", folder, source)

    return {
        "`Gallery.add`": lambda: gallery.add(newcomer(), f"new{next(numbers)}"),
        "`Gallery.remove`": lambda: gallery.remove(f"p{next(numbers)}"),
        "`gallery add`": add_by_command,
        "`gallery remove`": lambda: command("remove", folder, f"p{next(numbers)}"),
    }


def changing(args: argparse.Namespace) -> None:
    small, large = (_changes(_gallery_of(args.scratch / str(count), count // _EACH)) for count in (10**5, 10**6))
    for what in small:
        few, many = best_times(small[what], large[what], rounds=5)
        measured = f"{1000 * many:,.0f} against {1000 * few:,.0f} ms"
        show(f"{what} of one person at 1M × 512, against 100,000", measured, many / few, 1.5, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", help="a photo of a face")
    parser.add_argument("--model", help="a MODEL")
    run([photo_to_name, changing], parser)
