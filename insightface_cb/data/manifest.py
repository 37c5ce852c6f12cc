"""The manifest: an identity and a location for each image, held as arrays so that 20 million rows are cheap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from insightface_cb.data.names import canonical_name, natural_order
from insightface_cb.errors import UserError, on_command_line, option
from insightface_cb.formats import text
from insightface_cb.system.files import read_record
from insightface_cb.system.imports import hidden
from insightface_cb.system.progress import note

# Arrow's first array loads pandas, only to ask whether it was given a Series. A Python caller may well have one.
if on_command_line():
    with hidden("pandas"):
        pa.array([])

_CHUNK = 1 << 14
_BLOCK = 1 << 20  # paths that are gathered at once
_WHO: tuple[str, ...] = ("identity", "person", "subject", "class", "label", "user", "employee", "student")
_WHO += ("member", "customer", "celeb", "celebrity")
_KINDS = ("", "id", "idx", "index", "name", "label", "no", "number")
# The columns that may say who is who, best first.
_IDENTITY = (*text.IDENTITY, *map("".join, product(_WHO, _KINDS)), "fullname", "pid", "uid")
_RIVALS = (*_IDENTITY, "lastname", "familyname", "surname")


@dataclass(frozen=True)
class Manifest:
    """Row i is an image of `names[labels[i]]`, found at `paths[i]` under `root`.

    `names` is sorted (numbers by value), and each has an image. A record of a pack is located as `train.rec#KEY`.
    """

    names: list[str]
    labels: np.ndarray
    paths: pa.ChunkedArray
    root: Path
    landmarks: np.ndarray | None = None  # (N, 5, 2); NaN where there are none
    landmark_file: Path | None = None  # if set, an image without landmarks is one that this file lacks

    @classmethod
    def from_rows(cls, rows: Iterable[tuple[str, str]], root: Path) -> "Manifest":
        """Build one from (identity, path) pairs, in their order."""
        seen: dict[str, int] = {}
        labels, paths, stream = [np.empty(0, np.int32)], [], iter(rows)
        while chunk := list(islice(stream, _CHUNK)):
            labels.append(np.array([seen.setdefault(name, len(seen)) for name, _ in chunk], np.int32))
            paths += path_array([path for _, path in chunk], root).chunks
        spelled = [canonical_name(name) for name in seen]
        names = sorted(set(spelled), key=natural_order)
        rank = {name: index for index, name in enumerate(names)}
        relabel = np.array([rank[name] for name in spelled], np.int32)
        return cls(names, relabel[np.concatenate(labels)], pa.chunked_array(paths, pa.large_string()), root)

    def __len__(self) -> int:
        return len(self.labels)

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels, minlength=len(self.names))

    def identities(self) -> np.ndarray:
        """Each row's name."""
        return np.array(self.names, object)[self.labels]

    def paths_at(self, rows: np.ndarray) -> pa.ChunkedArray:
        """`paths.take(rows)`, which would first copy every path into one block."""
        blocks = [self._paths_of_block(rows[start : start + _BLOCK]) for start in range(0, len(rows), _BLOCK)]
        return pa.chunked_array(blocks, pa.large_string())

    def _paths_of_block(self, rows: np.ndarray) -> pa.Array:
        order = np.argsort(rows, kind="stable")
        ascending = rows[order]
        pieces = []
        start = 0
        for chunk in self.paths.chunks:
            first, last = np.searchsorted(ascending, [start, start + len(chunk)])
            if last > first:
                pieces.append(chunk.take(ascending[first:last] - start))
            start += len(chunk)
        return pa.concat_arrays(pieces).take(np.argsort(order))

    def take(self, rows: np.ndarray) -> "Manifest":
        present, labels = np.unique(self.labels[rows], return_inverse=True)
        return replace(
            self,
            names=[self.names[label] for label in present],
            labels=labels.astype(np.int32),
            paths=self.paths_at(rows),
            landmarks=None if self.landmarks is None else self.landmarks[rows],
        )

    def iter_paths(self) -> Iterator[str]:
        for start in range(0, len(self), _CHUNK):
            yield from self.paths.slice(start, _CHUNK).to_pylist()

    def rows(self) -> Iterator[tuple[str, str]]:
        return zip(self.identities(), self.iter_paths(), strict=True)

    def in_order(self, rows: np.ndarray) -> np.ndarray:
        """`rows` by identity, then by path (shorter first, so 2.jpg precedes 10.jpg), however they were listed."""
        paths = self.paths_at(rows)
        table = pa.table({"label": self.labels[rows], "length": pc.binary_length(paths), "path": paths})
        return rows[pc.sort_indices(table, [(name, "ascending") for name in table.column_names]).to_numpy()]

    def write(self, path: Path) -> None:
        text.write_csv(path, ("identity", "path"), self.rows())

    def stats(self) -> dict[str, float]:
        counts = self.counts()
        return {
            "identities": len(counts),
            "images": len(self),
            "mean": float(counts.mean()),
            "std": float(counts.std()),
            "min": int(counts.min()),
            "median": float(np.median(counts)),
            "max": int(counts.max()),
        }


def path_array(paths: Iterable[str], root: Path) -> pa.ChunkedArray:
    """Every path enters a manifest here, so one that no list could hold is refused before any work is done."""
    chunks = []
    stream = iter(paths)
    while chunk := list(islice(stream, _CHUNK)):
        text.check_paths(chunk, root)
        chunks.append(pa.array(chunk, pa.large_string()))
    return pa.chunked_array(chunks, pa.large_string())


def _locates_image(path: str) -> bool:
    return text.is_image(path) or ".rec#" in path


def _names_an_identity(header: Sequence[str]) -> bool:
    """Beside the paths there may as well be a gender or a split."""
    return any(text.column_key(name) in _IDENTITY for name in header)


def has_manifest_header(path: Path) -> bool:
    try:
        return text.has_header(path, [_IDENTITY, text.PATH])
    except UserError:  # not text
        return False


def _identity_columns(path: Path, identity_column: str | None) -> list[str]:
    """The header's names for the column that says who is who, and then for any other that may say so."""
    if identity_column is not None:
        if not text.has_header(path, [(text.column_key(identity_column),), text.PATH]):
            layout = text.find_header(path, [text.PATH])
            has = f"It has {', '.join(layout.header)}" if layout else "It has no header with a `path` column"
            raise UserError(f"{path} has no column for {option('identity_column', identity_column)}. {has}.")
        return [identity_column]
    layout = text.find_header(path, [_IDENTITY, text.PATH])
    if layout is None:
        return []
    best = layout.header[layout.positions[0]]
    keys = [text.column_key(name) for name in layout.header]
    if keys.count(text.column_key(best)) > 1:
        raise UserError(f"{path} has two columns called {best}. Rename one.")
    if text.column_key(best) == "identity":
        return [best]
    rivals = {key: name for key, name in zip(keys, layout.header, strict=True) if key in _RIVALS}
    return [best, *(name for name in rivals.values() if name != best)]


def _agreeing(rows: Iterable[list[str]], columns: list[str], path: Path) -> Iterator[tuple[str, str]]:
    """Rows of identity, path and rival identities, as (identity, path), for as long as all group the images alike."""
    pairings: list[tuple[dict[str, str], dict[str, str]]] = [({}, {}) for _ in columns[1:]]
    for identity, location, *rivals in rows:
        for column, rival, (rival_of, identity_of) in zip(columns[1:], rivals, pairings, strict=True):
            if not rival:
                continue
            if rival_of.setdefault(identity, rival) != rival:
                clash = f"{columns[0]} {identity} has {column} {rival_of[identity]} and {rival}"
            elif identity_of.setdefault(rival, identity) != identity:
                clash = f"{column} {rival} has {columns[0]} {identity_of[rival]} and {identity}"
            else:
                continue
            raise UserError(
                f"{path} has several columns that may say who is who, and they disagree: {clash}. Choose with "
                f"{option('identity_column', columns[0])} or {option('identity_column', column)}, "
                "or add a column called identity."
            )
        yield identity, location


def read_manifest(path: Path, *, complete: bool = True, identity_column: str | None = None) -> Manifest:
    """Read a CSV of `identity,path`. Unless it must be `complete`, either field may be empty.

    Paths start from the file's folder, or from the root that our `meta.json` beside a `manifest.csv` gives.
    """

    def parse(fields: list[str]) -> list[str]:
        identity, location, *rivals = fields
        if complete and not (identity and location):
            raise ValueError(f"the {'path' if identity else 'identity'} is empty")
        return [text.unshield(identity), text.canonical_path(text.unshield(location)), *rivals]

    def headless(fields: list[str]) -> list[str]:
        first, second = text.exactly(fields, 2)
        if _locates_image(second):
            return parse([first, second])
        if _locates_image(first):
            return parse([second, first])
        raise ValueError("it names no image")

    names = _identity_columns(path, identity_column)
    candidates: list[tuple[str, ...]] = [(text.column_key(name),) for name in names]
    identity, *rivals = candidates or [_IDENTITY]
    expected = f"the columns identity and path, or {option('identity_column')} to name another"
    columns = [identity, text.PATH, *rivals]
    rows = text.read_rows(path, expected, parse, columns, headless=headless, other_header=_names_an_identity)
    pairs = _agreeing(rows, names, path) if rivals else ((row[0], row[1]) for row in rows)
    meta = read_record(path.with_name("meta.json"), newest=2) if path.name == "manifest.csv" else {}  # a gallery has 2
    manifest = Manifest.from_rows(pairs, Path(meta.get("root") or path.parent))
    if not len(manifest):
        raise UserError(f"{path} lists no images. Add a row for each, with its identity and path.")
    return manifest


def without_repeats(manifest: Manifest, source: Path) -> Manifest:
    """Drop the rows that repeat an earlier one, which sampling would take for different images."""
    hashes = np.fromiter(map(hash, manifest.iter_paths()), np.int64, len(manifest))
    ascending = np.sort(hashes)
    repeated = ascending[1:][ascending[1:] == ascending[:-1]]
    if not len(repeated):
        return manifest
    suspects = np.flatnonzero(np.isin(hashes, repeated))
    first: dict[str, int] = {}
    keep = np.ones(len(manifest), bool)
    for row, path in zip(suspects.tolist(), manifest.paths_at(suspects).to_pylist(), strict=True):
        earlier = first.setdefault(path, row)
        keep[row] = earlier == row
        if manifest.labels[earlier] != manifest.labels[row]:
            one, other = (manifest.names[manifest.labels[index]] for index in (earlier, row))
            raise UserError(f"{source} lists {path} both as {one!r} and as {other!r}. Remove the wrong row.")
    note(f"{source}: {len(manifest) - keep.sum():,} repeated rows count once")
    return manifest.take(np.flatnonzero(keep))
