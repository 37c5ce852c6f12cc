"""The long-tailed curve S(k) of the class-balanced paper's Eq. 3, and the reference counts that shape it."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.formats import text, webdataset
from insightface_cb.system.progress import note

CASIA_IDENTITIES, CASIA_IMAGES = 10_575, 494_414
LONG_TAIL_STD, LONG_TAIL_MEAN = 65.5, 50  # the paper's Long-tail set, in its Table 1
FITTED = "a log-normal fit to CASIA-WebFace's mean and the paper's STD"
_COUNT = ("images", "count", "counts", "numimages", "nimages", "photos", "samples", "samplenum", "n")
_SPEAKS_OF_COUNTS = re.compile(r"count|num|image|img|photo|picture|sample|face|file|freq|size|total", re.IGNORECASE)
_TOTAL = re.compile(r"((grand|sub) ?)?totals?|total \w+|sum|all", re.IGNORECASE)
_UNIQ = re.compile(r"(?=[ \d]{7} |[ \d]{4} ) *\d+ \S")  # GNU's and BSD's `uniq -c`
_FEWEST_TO_SUM = 4  # fewer counts may add up to another by chance


class _Count(NamedTuple):
    identity: str | None
    images: int


def fitted_counts() -> np.ndarray:
    """A stand-in for CASIA-WebFace's counts: the log-normal curve that scales to the paper's STD."""
    from scipy import optimize, special  # slow to load, and every `pack` imports this module

    normal = special.ndtri((np.arange(CASIA_IDENTITIES) + 0.5) / CASIA_IDENTITIES)

    def curve(sigma: float) -> np.ndarray:
        return np.exp(sigma * normal) / np.exp(sigma * normal).mean()

    sigma = optimize.brentq(lambda s: curve(s).std() - LONG_TAIL_STD / LONG_TAIL_MEAN, 0.1, 3)
    return np.round(curve(sigma) * CASIA_IMAGES / CASIA_IDENTITIES, 6)


def long_tail_quotas(reference: np.ndarray, identities: int, images: int) -> tuple[int, ...]:
    """S(k): the reference curve, read at the quantiles (k − ½) / identities and scaled to sum to `images`.

    Largest first. Rounding by largest remainder keeps the total exact, and every class gets at least one image.
    """
    if images < identities:
        raise UserError(f"{images:,} images cannot cover {identities:,} identities. Ask for more images.")
    descending = np.sort(reference)[::-1].astype(np.float64)
    shape = descending[(2 * np.arange(identities) + 1) * len(descending) // (2 * identities)]
    lifted = np.zeros(identities, bool)
    while True:
        exact = np.where(lifted, 1.0, shape * (images - lifted.sum()) / max(shape[~lifted].sum(), 1e-300))
        if (exact >= 1).all():
            break
        lifted |= exact < 1
    quotas = np.floor(exact).astype(np.int64)
    quotas[np.argsort(quotas - exact, kind="stable")[: images - quotas.sum()]] += 1
    return tuple(sorted(quotas.tolist(), reverse=True))


def read_counts(path: Path, identity_column: str | None = None) -> np.ndarray:
    """Images per identity, from a SOURCE or from a file with a count in each row."""
    is_source = path.name.lower().endswith((".rec", ".idx", ".lst", *webdataset.SUFFIXES)) or not path.is_file()
    if is_source or any(map(text.mentions_image, text.first_lines(path).values())):
        return open_source(path, identity_column=identity_column).counts()
    rows = _read_uniq(path) if _is_from_uniq(path) else _read_table(path)
    counts = np.array([row.images for row in _without_total(path, rows)], np.int64)
    if not counts.any():
        raise UserError(f"{path} has no identity with images. Give a row for each, with its image count.")
    return counts[counts > 0]


def _is_from_uniq(path: Path) -> bool:
    """It puts the count first, aligned to the right."""
    rows = [line for line in text.first_lines(path).values() if line.lstrip()[:1].isdecimal()]
    return any(row.startswith(" ") for row in rows) and all(map(_UNIQ.match, rows))


def _read_uniq(path: Path) -> dict[int, _Count]:
    def parse(fields: list[str]) -> _Count:
        count, _, identity = " ".join(fields).partition(" ")
        return _Count(identity, text.integer(count))

    rows = dict(text.numbered_rows(path, "a count and an identity, as `uniq -c` writes them", parse))
    _check_distinct(path, rows)
    return rows


def _read_table(path: Path) -> dict[int, _Count]:
    def parse(fields: list[str]) -> _Count:
        count, *others = fields
        return _Count(others[0] if others else None, text.integer(count))

    def headless(fields: list[str]) -> _Count:
        *identity, count = text.exactly(fields, 1, 2)
        if identity and re.fullmatch(r"0\d+", count):
            raise ValueError(f"{count} looks like an id, and no count. Add a header that says which is which")
        return parse([count, *identity])

    def ends_with_counts(header: Sequence[str]) -> bool:
        return bool(_SPEAKS_OF_COUNTS.search(header[-1]))

    expected = "an identity and its image count, or the header identity,images"
    rows = dict(
        text.numbered_rows(path, expected, parse, [_COUNT], headless=headless, rest=True, other_header=ends_with_counts)
    )
    if not text.has_header(path, [_COUNT]):
        _check_no_thousands(path, [row.identity for row in rows.values()])
        _check_distinct(path, rows)
    return rows


def _check_distinct(path: Path, rows: dict[int, _Count]) -> None:
    times = Counter(row.identity for row in rows.values())
    for at, row in rows.items():
        if row.identity and times[row.identity] > 1:
            raise UserError(
                f"{path}, line {at}: the identity {row.identity} has several rows. Give each one row or, if the "
                "counts come first, add the header images,identity."
            )


def _without_total(path: Path, rows: dict[int, _Count]) -> list[_Count]:
    """A total is known by its name and its sum together. With only one of the two, it may be a person."""
    if len(rows) < 2:
        return list(rows.values())
    at = max(reversed(rows), key=lambda at: rows[at].images)
    name = rows[at].identity
    others = [row for line, row in rows.items() if line != at]
    adds_up = rows[at].images == sum(row.images for row in others)
    called_total = name is not None and bool(_TOTAL.fullmatch(name.rstrip(":")))
    if adds_up and (called_total or name == ""):
        note(f"{path}: taken for the total: line {at}")
        return others
    if called_total or (adds_up and len(others) >= _FEWEST_TO_SUM):
        raise UserError(f"{path}, line {at}: this row may be a total or a person. Remove a total.")
    return list(rows.values())


def _check_no_thousands(path: Path, names: list[str | None]) -> None:
    """Without a header, `1,200` may be identity 1 with 200 images. Only a row like `2,35` shows that it is."""
    rows = [(at, line.strip()) for at, line in text.lines(path) if "," in line and line[0] != "#"]
    doubtful = [(at, line) for at, line in rows if re.search(r"(^|\s)\d{1,3},\d{3}$", line)]
    if doubtful and (len(doubtful) == len(rows) or None in names):
        at, line = doubtful[0]
        raise UserError(
            f"{path}, line {at}: the comma in {line!r} may be a separator or mark thousands. "
            "Write counts without commas, or add the header identity,images."
        )
    if None in names and any(names):
        raise UserError(f"{path} has rows with an identity and rows without. Give every row the same fields.")
