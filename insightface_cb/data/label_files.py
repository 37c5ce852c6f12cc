"""Files beside the images that may say who is who. Such a file is read, or it stops the command."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from insightface_cb.data.contents import visible
from insightface_cb.data.manifest import Manifest, has_manifest_header, read_manifest
from insightface_cb.errors import UserError, option
from insightface_cb.formats import text

_TEXT = (".csv", ".tsv", ".txt", ".lst", ".json", ".jsonl", ".xml", ".yaml", ".yml")
_BINARY = (".xlsx", ".xls", ".ods", ".parquet", ".mat", ".pkl", ".db", ".sqlite")
SUFFIXES = (*_TEXT, *_BINARY, ".cls")
_COMPARED = 10_000  # rows of a table
_START = 1 << 16  # bytes of a file


def _start(file: Path) -> str:
    with suppress(PermissionError), file.open("rb") as stream:
        return stream.read(_START).replace(b"\0", b"").decode(errors="replace")  # UTF-16 has NULs between letters
    return ""


def _could_hold_labels(file: Path, stems: set[str]) -> bool:
    """Whether it names one of the images beside something else. Landmarks, pairs and one image's sidecar do not."""
    if file.suffix.lower() in _BINARY:
        return True
    if text.stem(file.stem) in stems or "pair" in file.name.lower():
        return False
    for line in _start(file).splitlines():
        cells = [cell.strip() for cell in re.split(r'[\t,;|"<>]', line) if cell.strip()]
        fields = line.split() if len(cells) == 1 and file.suffix.lower() != ".json" else cells
        names_an_image = any(os.path.basename(text.stem(field)) in stems for field in fields)
        coordinates = sum(bool(re.fullmatch(r"-?[\d.]+", field)) for field in fields) >= 10
        if names_an_image and not coordinates and (len(fields) > 1 or file.suffix.lower() == ".json"):
            return True
    return False


def _contradicts(table: Path, manifest: Manifest) -> bool:
    """Whether the table reads as a manifest, and groups the images otherwise than their folders."""
    if table.suffix.lower() not in _TEXT or "pair" in table.name.lower() or not text.mentions_image(_start(table)):
        return False
    try:
        listed = read_manifest(table)
    except UserError:
        return has_manifest_header(table)
    if len(listed.names) > 0.9 * len(listed):  # checksums or scores
        return False

    def end(path: str) -> str:
        return "/".join(text.path_key(path).split("/")[-2:])

    theirs = {end(path): name for name, path in islice(listed.rows(), _COMPARED)}
    pairs = set()
    for ours, path in manifest.rows():
        key = end(path)
        name = theirs.get(key) or theirs.get(os.path.basename(key))
        if name:
            pairs.add((ours, name))
    return any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True))


def check_no_other_labels(manifest: Manifest, folder: Path, files: list[str]) -> None:
    """Stop if one of `files`, which lie in `folder` beside the manifest's images, may say who is who."""
    classes = next((file for file in files if file.lower().endswith(".cls")), None)
    if classes:
        raise UserError(
            f"{folder / classes} may hold its image's class, as in an unpacked WebDataset shard. "
            "Give the shards themselves, or a manifest."
        )
    if len(set(manifest.names) - {""}) > 1:
        tables = [file for file in files if "/" not in file or os.path.basename(file) == "metadata.csv"]
        rival = next((file for file in tables if _contradicts(folder / file, manifest)), None)
        problem = "groups the images otherwise than their folders do"
    else:
        stems = {os.path.basename(text.stem(path)) for path in manifest.iter_paths()} if files else set()
        rival = next((file for file in files if _could_hold_labels(folder / file, stems)), None)
        problem = "may say who is who, and the folders do not"
    if rival:
        raise UserError(
            f"{folder / rival} {problem}. If it holds the identities, give it as the source, as a CSV with the columns "
            f"identity and path, and with {option('root')} if its paths start elsewhere. If not, move it out of there."
        )


def _listed_people(table: Path, keys: np.ndarray) -> list[str]:
    """Who each record shows, from rows of `key path [label]` or `key label path`: by label, or else by folder."""

    def parse(fields: list[str]) -> tuple[int, tuple[str, str]]:
        key, *others = fields
        if len(others) > 1 and re.fullmatch(r"[\d.]+", others[0]):
            label, *words = others
        elif len(others) > 1 and not text.is_image(others[-1]):
            *words, label = others
        else:
            words, label = others, ""
        path = text.canonical_path(" ".join(words))
        if not text.is_image(path):
            raise ValueError("it names no image")
        return text.integer(key), (label and str(text.integer(label)), os.path.dirname(path))

    expected = "a record's key and `person/image.jpg`, as the pack beside it gives all records one label"
    rows = dict(text.read_rows(table, expected, parse))
    if rows.keys() != set(keys.tolist()):
        raise UserError(f"{table} does not list just the {len(keys):,} images of the pack. Expected {expected}.")
    labels, folders = zip(*map(rows.__getitem__, keys.tolist()), strict=True)
    if all(labels) and len(set(labels)) > 1:
        return list(labels)
    if not all(folders) or len(set(map(os.path.dirname, folders))) > 1:
        raise UserError(f"{table} does not have one folder for each person. Expected {expected}.")
    return list(map(os.path.basename, folders))


def people_beside_pack(pack: Path, keys: np.ndarray) -> tuple[Path, list[str]] | None:
    """For a pack whose records all have one label: the list beside it that says who they show, and their names."""
    files = [Path(entry.path) for entry in visible(pack.parent) if entry.name.lower().endswith(SUFFIXES)]
    files = [file for file in files if file.is_file() and not file.stem.lower().startswith(("readme", "licen"))]
    files = [file for file in files if file.stem == pack.stem or not file.with_suffix(".rec").exists()]
    lists = [file for file in files if file.suffix.lower() in _TEXT and text.mentions_image(_start(file))]
    if len(lists) == 1:
        return lists[0], _listed_people(lists[0], keys)
    if files:
        raise UserError(
            f"All records of {pack} have one label, and {(lists or files)[0]} may say who is who. Keep just one list "
            "beside the pack, with each record's key and `person/image.jpg`. If it shows one person, keep none."
        )
    return None
