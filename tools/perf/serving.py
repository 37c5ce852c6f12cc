"""Serving a gallery and changing it, on synthetic identities."""

import argparse
import shutil

import cv2
import numpy as np

from insightface_cb.commands.gallery import build_gallery, remove_from_gallery
from insightface_cb.faces.detection import find_faces
from insightface_cb.formats import images
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery import Gallery
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embedder import open_model
from tools.perf.measuring import cpu_times, mapped, run, show, skip

rng = np.random.default_rng(0)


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
    gallery = Gallery.load(args.scratch / "gallery")
    if gallery.identify_faces(photo, model)[0].identity != 7:  # which calibrates, too
        raise SystemExit("error: the photo got the wrong name")
    vectors = np.array(gallery.vectors)
    whole, *parts = cpu_times(
        lambda: gallery.identify_faces(photo, model),
        lambda: find_faces(photo),
        lambda: model(crops),
        lambda: (probes @ vectors.T).argmax(axis=1),
        rounds=20,
    )
    measured = f"{1000 * whole:.0f} against {' + '.join(f'{1000 * part:.0f}' for part in parts)} CPU-ms"
    show(what, measured, whole / sum(parts), 1.2, at_most=True)


def removing(args: argparse.Namespace) -> None:
    people, each = 10_000, 20
    source = args.scratch / "vectors"
    source.mkdir()
    folders = (rng.standard_normal(512) + 0.7 * rng.standard_normal((each, 512), np.float32) for _ in range(people))
    mapped(source / "features.npy", folders)
    rows = [(f"p{person}", f"p{person}/{shot}.jpg") for person in range(people) for shot in range(each)]
    write_csv(source / "manifest.csv", ("identity", "path"), rows)
    gallery = args.scratch / "gallery"
    build_gallery(source, gallery)
    shutil.rmtree(source)
    paths = (rows[at][1] for at in rng.permutation(len(rows)))
    one, hundred = cpu_times(
        lambda: remove_from_gallery(gallery, photos=[next(paths)]),
        lambda: remove_from_gallery(gallery, photos=[next(paths) for _ in range(100)]),
    )
    measured = f"{hundred:.1f} against {one:.1f} CPU-s"
    show("Removing 100 photos from 200,000 × 512, against removing one", measured, hundred / one, 1.3, at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", help="a photo of a face")
    parser.add_argument("--model", help="a MODEL")
    run([photo_to_name, removing], parser)
