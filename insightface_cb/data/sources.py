"""SOURCE -> manifest: a folder of identity folders, a manifest, a `.lst`, a RecordIO pack or WebDataset shards."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from insightface_cb.data import cfp, splitting
from insightface_cb.data.contents import NO_IMAGE, LeftOut, visible, walk, walk_images
from insightface_cb.data.folders import read_folder, unlisted
from insightface_cb.data.label_files import people_beside_pack
from insightface_cb.data.landmark_files import as_points, with_landmarks
from insightface_cb.data.manifest import Manifest, read_manifest, without_repeats
from insightface_cb.data.paths import with_root
from insightface_cb.errors import UserError, some
from insightface_cb.formats import text, webdataset
from insightface_cb.formats.packs import read_labels
from insightface_cb.system.files import MARKER, AnyPath, as_path, read_record
from insightface_cb.system.progress import Progress, note


def open_source(
    path: AnyPath,
    *,
    landmarks: AnyPath | None = None,
    root: AnyPath | None = None,
    identity_column: str | None = None,
    unlabelled: bool = False,
    flat: bool = False,
    any_layout: bool = False,
    cache: AnyPath | None = None,
) -> Manifest:
    """List the images of a folder of identity folders, a pack, WebDataset shards, a `.lst` or a manifest.

    Args:
        landmarks: a file or folder of landmarks to align by. BUPT-CBFace's and CFP's own are found without it.
        root: where a list's paths start, if not beside it.
        identity_column: the manifest's column that says who is who, where several may.
        unlabelled: a single photo, and photos outside identity folders, count too, with an empty identity.
        flat: `Name.jpg`, alone or in a folder without identity folders, is a photo of the identity Name.
        any_layout: folders such as train and test may stand where identity folders do, as the names will not be used.
        cache: a folder in which to keep a pack's labels, which take a visit to every record.
    """
    path = as_path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give a folder of identity folders, a pack, a .lst or a manifest.")
    left_out = LeftOut()
    used = _read_elsewhere(path, as_path(landmarks) if landmarks else None)
    record_file = find_pack(path)
    shards = [] if record_file else _find_shards(path)
    if record_file:
        manifest = _read_pack(path, record_file, as_path(cache) if cache else None, used, left_out)
    elif shards:
        if path.is_dir():
            _check_alone(shards[0], "shard", {*used, *(shard.name for shard in shards)}, left_out)
        manifest = _read_shards(shards, left_out)
    elif path.is_dir() and not (path / "manifest.csv").is_file():
        options = {"unlabelled": unlabelled, "flat": flat, "any_layout": any_layout}
        manifest = read_folder(path, used, left_out, identity_column, **options)
    elif path.is_file() and text.is_image(path.name):
        manifest = _read_photo(path, unlabelled, flat)
    else:
        manifest = with_root(_read_listing(path, unlabelled, identity_column), as_path(root) if root else None)
        if path.is_dir():
            for image in unlisted(manifest, _images_beside_manifest(path, used, left_out), path):
                left_out.add(image, "not in manifest.csv")
    left_out.report(path)
    if landmarks:
        return with_landmarks(manifest, as_path(landmarks))
    if not record_file and (path / "landmark.tsv").is_file():  # BUPT-CBFace as published
        return with_landmarks(manifest, path / "landmark.tsv")
    if path.is_file():
        manifest = splitting.with_stored_landmarks(manifest, path)
    return cfp.with_fiducials(manifest)


def _read_elsewhere(folder: Path, landmarks: Path | None) -> set[str]:
    """The files in a source's folder that are used without being images, or that we wrote to describe it."""
    used = {"manifest.csv", os.path.relpath(landmarks, folder) if landmarks else "landmark.tsv"}
    if (folder / MARKER).is_file():
        used |= {"failed.csv", "meta.json"}
    return used


def _images_beside_manifest(folder: Path, used: set[str], left_out: LeftOut) -> Iterator[str]:
    for path, reason in walk(folder, used):
        if reason is None:
            yield path
        elif not path.lower().endswith(webdataset.SUFFIXES):  # it may list their images
            left_out.add(path, reason)


def _read_photo(path: Path, unlabelled: bool, flat: bool) -> Manifest:
    if not (unlabelled or flat):
        raise UserError(f"{path} is a single photo. Give a folder with a folder of photos for each person.")
    return Manifest.from_rows([(path.stem if flat else "", path.name)], path.parent)


def _read_listing(path: Path, unlabelled: bool, identity_column: str | None) -> Manifest:
    if path.is_dir():
        path = path / "manifest.csv"
        note(f"reading the images that {path} lists")
    if path.suffix.lower() == ".lst":
        return without_repeats(_read_list(path), path)
    return without_repeats(read_manifest(path, complete=not unlabelled, identity_column=identity_column), path)


def find_pack(path: Path) -> Path | None:
    """The `.rec` that `path` stands for, if it is a pack."""
    if path.is_file():
        record_file = path if path.suffix.lower() == ".rec" else path.with_suffix(".rec")
        return record_file if path.suffix.lower() in (".rec", ".idx") else None
    if (path / "train.rec").is_file():
        return path / "train.rec"
    found = sorted(path.glob("[!.]*.rec"))
    if len(found) > 1:
        raise UserError(f"{path} holds several packs ({some(file.name for file in found)}). Name the one to read.")
    return found[0] if found else None


def _read_pack(source: Path, path: Path, cache: Path | None, used: set[str], left_out: LeftOut) -> Manifest:
    meta = read_record(path.with_name("meta.json"), "pack") if path.name == "train.rec" else {}
    if source.is_dir() and not meta:
        files = [path, path.with_suffix(".idx"), *source.glob("*.bin")]  # InsightFace's test sets lie beside a pack
        _check_alone(path, "pack", {*used, "property", *(file.name for file in files)}, left_out)
    keys, labels = read_labels(path, cache)
    present, compact = np.unique(labels, return_inverse=True)
    names = [str(label) for label in present]
    if meta:
        if meta["images"] != len(keys):
            raise UserError(
                f"{path} ends at key {keys[-1]}, with {len(keys):,} images, but {meta['images']:,} were packed. "
                "Copy it again."
            )
        names = [meta["names"][label] for label in present]
    prefix, glue = pa.scalar(f"{path.name}#", pa.large_string()), pa.scalar("", pa.large_string())
    paths = pc.binary_join_element_wise(prefix, pa.array(keys).cast(pa.large_string()), glue)
    beside = people_beside_pack(path, keys) if len(names) == 1 and len(keys) > 1 and not meta else None
    if beside is None:
        return Manifest(names, compact.astype(np.int32), pa.chunked_array([paths]), path.parent)
    listing, people = beside
    left_out.remove(listing.name, "beside the pack")
    note(f"reading the identities in {listing}, as all records of {path.name} have one label")
    return Manifest.from_rows(zip(people, paths.to_pylist(), strict=True), path.parent)


def _find_shards(path: Path) -> list[Path]:
    """An archive among identity folders, such as the download that they came from, is passed over."""
    if path.is_file():
        return [path] if webdataset.is_shard(path) else []
    shards = [path / entry.name for entry in visible(path) if entry.name.lower().endswith(webdataset.SUFFIXES)]
    shards = list(filter(webdataset.is_shard, shards))
    if not shards or (path / "manifest.csv").is_file():
        return []
    return shards if webdataset.has_classes(shards[0]) or not any(walk_images(path)) else []


def _check_alone(file: Path, kind: str, used: set[str], left_out: LeftOut) -> None:
    """Account for what else lies in the folder of a pack or a shard."""
    for path, reason in walk(file.parent, used):
        if reason is None and "/" in path:
            raise UserError(
                f"{file.parent} holds both a {kind}, {file.name}, and folders of images, such as "
                f"{path.partition('/')[0]}. To read the {kind}, give {file}. To read the folders, move it out of there."
            )
        left_out.add(path, f"beside the {kind}")


def _read_shards(shards: list[Path], left_out: LeftOut) -> Manifest:
    def rows() -> Iterator[tuple[str, str]]:
        progress = Progress("listing shards", len(shards), unit="shards")
        for shard in shards:
            for label, member in webdataset.samples(shard, lambda name: left_out.add(name, NO_IMAGE)):
                yield label, f"{shard.name}#{member}"
            progress.advance(1)

    twins = [shard for shard in shards if shard.suffix == ".gz" and shard.with_suffix("") in shards]
    if twins:
        raise UserError(f"{twins[0]} lies beside its unpacked copy, so its images would count twice. Remove one.")
    manifest = Manifest.from_rows(rows(), shards[0].parent)
    if not len(manifest):
        raise UserError(f"{shards[0]} holds no images. Give WebDataset shards of images and .cls files.")
    return manifest


def _read_list(path: Path) -> Manifest:
    """InsightFace's `aligned path label [box [landmarks]]`, or im2rec's `index label [more labels] path`."""
    located: list[int] = []
    values = bytearray()

    def parse(fields: list[str]) -> tuple[str, str, list[float]]:
        if len(fields) >= 3 and text.is_image(fields[-1]):
            text.integer(fields[0])
            numeric = next(index for index, field in enumerate(fields) if not field.replace(".", "").isdigit())
            return str(text.integer(fields[1])), " ".join(fields[max(numeric, 2) :]), []
        aligned, location, label, *rest = text.exactly(fields, 3, 7, 17)
        points = [text.number(field) for field in rest[4:]]
        return str(text.integer(label)), location, [] if text.integer(aligned) else points

    def rows() -> Iterator[tuple[str, str]]:
        expected = "`aligned path label [box [landmarks]]` or `index label path`"
        for row, (label, location, points) in enumerate(text.read_rows(path, expected, parse)):
            if any(points):
                located.append(row)
                values.extend(np.array(points, np.float32).tobytes())
            yield label, text.canonical_path(location)

    manifest = Manifest.from_rows(rows(), path.parent)
    if not len(manifest):
        raise UserError(f"{path} lists no images. Add a line for each.")
    first = manifest.paths[0].as_py()
    # InsightFace opens a path as written, and im2rec's lists usually lie beside a folder of the same name.
    roots = (path.parent, path.with_suffix(""), path.parent / "images", Path())
    manifest = replace(manifest, root=next((root for root in roots if (root / first).exists()), path.parent))
    if not located:
        return manifest
    flat = np.full((len(manifest), 10), np.nan, np.float32)
    flat[located] = np.frombuffer(values, np.float32).reshape(-1, 10)
    return replace(manifest, landmarks=as_points(flat, path))
