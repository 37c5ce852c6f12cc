"""The one reader of the text files that people type or save from spreadsheets, and the one CSV writer.

A file may have blank lines, `#` comments, a title, a header or none, and any usual separator. Every other line is a row
or an error. A line that is taken for a title is reported, and we never choose between two readings.
"""

import csv
import io
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from insightface_cb.errors import UserError, some
from insightface_cb.system.files import atomic_file
from insightface_cb.system.progress import note

T = TypeVar("T")
Columns = Sequence[Sequence[str]]  # for each column, the header names that it goes by, best first
Parse = Callable[[list[str]], T]  # raises ValueError for fields that are no row, and keeps no state

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".jpe")
IMAGE_SUFFIXES = (*_JPEG_SUFFIXES, ".png", ".bmp", ".webp", ".tif", ".tiff", ".pgm", ".ppm", ".heic", ".heif")
_PHOTO_SUFFIXES = (*IMAGE_SUFFIXES, ".avif", ".gif", ".jp2", ".jxl")  # we cannot read these, and list them as failed
_HOUSEKEEPING = re.compile(
    r"""
    @eaDir | @tmp | @Recycle | @Recently-Snapshot | \.?@__thumb | \#recycle | [\#~.]snapshots?  # network drives
    | \$RECYCLE\.BIN | RECYCLER | System\ Volume\ Information | (eh)?thumbs\.db | desktop\.ini  # Windows
    | ~\$.* | .*:Zone\.Identifier
    | __MACOSX | \._.* | \.DS_Store | \.AppleDouble | \.Spotlight-V100 | \.fseventsd | Icon\r  # macOS
    | Network\ Trash\ Folder | \.?Temporary\ ?Items
    | lost\+found | \.Trash(es|-\d+)? | \.thumbnails | \.directory | \.cache  # Linux
    | \.git\w* | \.svn | \.dvc | \.ipynb_checkpoints | __pycache__ | \.picasa\.ini | \.stfolder  # programs
    | \.insightface_cb\.json | \..*\.(lock|partial)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
IDENTITY: tuple[str, ...] = ("identity", "person", "subject", "label", "class", "name", "identityname", "classid", "id")
IDENTITY += ("identityid", "personid", "subjectid", "personname", "classname")
PATH: tuple[str, ...] = ("path", "imagepath", "filepath", "file", "filename", "image")
PATH += ("imagename", "imagefile", "imgpath", "img", "photo", "picture")
SEPARATORS = "\t;|,"  # those that names are least likely to hold come first
_BLANK = " \t\n,;|"
MAX_LINE = 1 << 16
_WHOLE = re.compile(r"\d+[.,](0{1,2}|0{4,})|\d([.,]\d+)?[eE][+-]?\d\d?")  # 1.000 may be one or a thousand
_LIKE_A_PATH = re.compile(r"\w[/\\]\w|\w\.\w{2,5}$")
_LIKE_A_NUMBER = re.compile(r"\b\d")
_UNLISTABLE = {
    "\n\r\0": "a line break or a NUL, which a list of images cannot hold",
    "\\": "a backslash, which in a list of images separates folders",
}
_FORMULA = re.compile(r"'*(?:[=@\t\r]|[+-](?![\d.]+(?:e[+-]?\d+)?$))")


def is_image(name: str) -> bool:
    return name.lower().endswith(_PHOTO_SUFFIXES)


def is_housekeeping(name: str) -> bool:
    """Whether a file or folder of this name is a system's or a program's own, such as thumbnails or a waste bin."""
    return bool(_HOUSEKEEPING.fullmatch(name))


def mentions_image(line: str) -> bool:
    return any(suffix in line.lower() for suffix in (*_PHOTO_SUFFIXES, ".rec#"))


def integer(text: str) -> int:
    if text.isdecimal() and len(text) <= 18:
        return int(text)
    value = number(text) if _WHOLE.fullmatch(text) else math.nan
    if not (value.is_integer() and value < 2**53):
        raise ValueError(f"{text!r} is not a plain whole number")
    return int(value)


def number(text: str) -> float:
    with suppress(ValueError):
        value = float(text.replace(",", ".").replace("−", "-"))
        if abs(value) < 1e30:
            return value
    raise ValueError(f"{text!r} is not a number")


def exactly(fields: list[str], *counts: int) -> list[str]:
    if len(fields) not in counts:
        raise ValueError("it has 1 field" if len(fields) == 1 else f"it has {len(fields)} fields")
    return fields


def canonical_path(path: str) -> str:
    """A path as it is stored, from whatever list. Unlike a name, it keeps its accents' form and its inner spaces."""
    path = path.replace("\\", "/").rstrip()
    while path.startswith("./"):
        path = path[2:].lstrip("/")
    return path


def check_paths(paths: Sequence[str], where: object) -> None:
    """Refuse a path that would come back from one of our lists as another."""
    together = "".join(paths)
    for signs, cause in _UNLISTABLE.items():
        if any(sign in together for sign in signs):
            path = next(path for path in paths if any(sign in path for sign in signs))
            raise UserError(f"The name {path!r} in {where} has {cause}. Rename it.")
    try:
        together.encode()
    except UnicodeEncodeError as error:
        path = next(path for path in paths if together[error.start] in path)
        raise UserError(f"The name {path!a} in {where} is not UTF-8. Rename it.") from None


def stem(path: str) -> str:
    return canonical_path(path.rpartition(".")[0] if is_image(path) else path)


def path_key(path: str) -> str:
    """What two lists' spellings of an image's path share: no extension, no `..`, and one case and form of accent."""
    parts = (part for part in stem(path).split("/") if part not in ("", ".", ".."))
    return unicodedata.normalize("NFC", "/".join(parts)).casefold()


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def shield(text: str) -> str:
    """Keep a spreadsheet from taking `text` for a formula. `unshield` undoes it."""
    return "'" + text if _FORMULA.match(text) else text


def unshield(text: str) -> str:
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


def _csv_line(row: Sequence[object]) -> str:
    """Quotes keep a leading space from being padding, and a leading # from starting a comment."""
    cells = [shield(cell) if isinstance(cell, str) else cell for cell in row]
    exact = any(isinstance(cell, str) and (cell[:1].isspace() or cell[:1] == "#") for cell in cells)
    line = io.StringIO()
    csv.writer(line, lineterminator="\n", quoting=csv.QUOTE_ALL if exact else csv.QUOTE_MINIMAL).writerow(cells)
    return line.getvalue()


def _csv_chunks(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[bytes]:
    stream = chain([header], rows)
    while chunk := list(islice(stream, 4096)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(chunk)
        needs_care = re.search(r""",["'=@+\-#\s]""", f"\n{text.getvalue()}".replace("\n", ","))  # which is rare
        yield ("".join(map(_csv_line, chunk)) if needs_care else text.getvalue()).encode()


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    return b"".join(_csv_chunks(header, rows))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic_file(path) as file:
        file.writelines(_csv_chunks(header, rows))


def lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for at, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE or "\0" in line:
                    raise UnicodeError(f"line {at} has over {MAX_LINE - 1:,} characters, or a NUL byte")
                yield at, line
    except UnicodeError as error:
        raise UserError(f"{path} is not a table in UTF-8 text ({error}). Save it as CSV UTF-8.") from None


def _quoted_fields(line: str, separator: str, below: Iterable[tuple[int, str]] | None) -> list[str]:
    more = () if below is None else chain((text for _, text in below), [" " * (csv.field_size_limit() + 1)])
    try:
        cells = next(csv.reader(chain([line], more), delimiter=separator, skipinitialspace=True))
    except csv.Error:  # the field took in all the lines, and then the one that is too long
        raise ValueError("a quotation mark is never closed") from None
    # A path may start with a space, so one in quotes keeps it.
    exact = [mentions_image(cell) and '"' + cell.replace('"', '""') + '"' in line for cell in cells]
    return [cell.rstrip() if keep else cell.strip() for cell, keep in zip(cells, exact, strict=True)]


def split(line: str, separator: str, below: Iterable[tuple[int, str]] | None = None) -> list[str]:
    """A line's fields. A quoted one may go on in the lines `below`, and must then end there."""
    if separator == " ":
        return line.split()
    fields = _quoted_fields(line, separator, below) if '"' in line else list(map(str.strip, line.split(separator)))
    while fields and not fields[-1]:
        fields.pop()
    return fields


@dataclass(frozen=True)
class TableLayout:
    start: int  # the line of the first row
    separator: str
    header: Sequence[str] = ()
    positions: Sequence[int] = ()  # of the columns that were asked for
    other_header: Sequence[str] = ()  # the line above the rows, if it is as wide but does not name those columns

    def arrange(self, fields: list[str], rest: bool = False) -> list[str]:
        """A row's fields in the order of the columns that were asked for, and with `rest` the others after them."""
        if self.header and len(fields) > len(self.header):
            raise ValueError(f"it has {len(fields)} fields and the header {len(self.header)}; quote the names")
        wanted = [fields[at] if at < len(fields) else "" for at in self.positions] or fields
        if "\n" in "".join(wanted):  # only a remark in a column that we do not need may span lines
            raise ValueError("a quotation mark is never closed")
        others = [field for at, field in enumerate(fields) if at not in self.positions] if rest and self.header else []
        return wanted + others


def first_lines(path: Path) -> dict[int, str]:
    """By their numbers, without blank lines and comments."""
    filled = ((at, line) for at, line in lines(path) if line[0] != "#" and line.strip(_BLANK))
    return dict(islice(filled, 40))


def find_header(path: Path, columns: Columns, *, spaces: bool = True) -> TableLayout | None:
    """The line that names all of `columns`. A title may name them too, so the line with most fields wins."""
    head = list(first_lines(path).items()) if columns else []
    found = []
    for (at, line), (_, below) in zip(head, head[1:] + head[-1:], strict=True):
        as_many_words = len(line.split()) == len(below.split())
        above_tabs = "\t" in below and len(columns) == 1  # there, `Staff photos` is a title
        for separator in SEPARATORS + " " if spaces and as_many_words and not above_tabs else SEPARATORS:
            keys = [column_key(name) for name in split(line, separator)]
            positions = [next((keys.index(name) for name in column if name in keys), -1) for column in columns]
            if -1 not in positions and len(set(positions)) == len(positions):
                found.append(TableLayout(at + 1, separator, split(line, separator), positions))
        if found and at == 1 and re.fullmatch(r"\w+(,\w+)+\n?", line):  # as we write it, and no title
            break
    return min(found, key=lambda layout: (layout.separator == " ", -len(layout.header)), default=None)


def has_header(path: Path, columns: Columns) -> bool:
    return find_header(path, columns) is not None


def _reads(parse: Parse[object], fields: list[str]) -> bool:
    with suppress(ValueError):
        parse(fields or [""])
        return True
    return False


def _separator(path: Path, rows: dict[int, str], readable: dict[str, list[int]]) -> str:
    """What separates every row is the separator, even if the rows then have mistakes."""
    in_all = [each for each in SEPARATORS if rows and all(len(split(row, each)) > 1 for row in rows.values())]
    rivals = [each for each in in_all if len(readable[each]) == len(rows)]
    if len(rivals) > 1 and "\t" not in rivals:
        raise UserError(f"{path}, line {min(rows)}: the separator may be {rivals[0]!r} or {rivals[1]!r}. Add a header.")
    without_numbers = [re.sub(r"(?<=\d),(?=\d)", "", row) for row in rows.values()]  # a comma may be part of one
    certain = [each for each in in_all if all(each in row for row in without_numbers)]
    if certain:
        return certain[0]
    first = next(iter(rows.values()), "")
    return max(readable, key=lambda each: (len(readable[each]), not readable[each] and each in first))


def _holds_data(fields: list[str]) -> bool:
    """Whether a line has a path, a number after its first field, or no word, unlike a title or a header."""
    if any(map(_LIKE_A_PATH.search, fields)) or any(map(_LIKE_A_NUMBER.search, fields[1:])):
        return True
    return not re.search(r"[^\W\d]{2}", " ".join(fields))


def _headless_layout(path: Path, parse: Parse[object], spaces: bool) -> TableLayout:
    head = first_lines(path)
    separators = SEPARATORS + " " if spaces else SEPARATORS
    readable = {each: [at for at in head if _reads(parse, split(head[at], each))] for each in separators}
    with_images = [at for at in head if mentions_image(head[at])]
    start = min(chain(*readable.values(), with_images), default=min(head, default=1))
    separator = _separator(path, {at: line for at, line in head.items() if at >= start}, readable)
    width = len(split(head.get(start, ""), separator))
    other_header: list[str] = []
    for at in (at for at in head if at < start):
        fields = split(head[at], separator)
        as_wide = len(fields) == width or (len(fields) > width and separator != " ")
        if as_wide and _holds_data(fields):  # a damaged row, which will be named
            return TableLayout(at, separator)
        if as_wide and width > 1:
            is_sentence = separator == "," and ", " in head[at] and ", " not in head[start]
            other_header = [] if is_sentence else fields
    return TableLayout(start, separator, other_header=other_header)


def _check_other_header(layout: TableLayout, columns: Columns, fits: Callable[[Sequence[str]], bool]) -> None:
    names = layout.other_header
    known = any(column_key(name) in column for name in names for column in columns)
    if (known or layout.separator != " ") and not fits(names):  # any title has spaces
        raise ValueError(f"{', '.join(names)} is neither a row nor a header that we know. If a title, start it with #")


def numbered_rows(
    path: Path,
    expected: str,
    parse: Parse[T],
    columns: Columns = (),
    *,
    spaces: bool = True,
    headless: Parse[T] | None = None,
    rest: bool = False,
    other_header: Callable[[Sequence[str]], bool] | None = None,
) -> Iterator[tuple[int, T]]:
    """Yield each row's line number and `parse(fields)`.

    Args:
        expected: describes a row, for messages.
        columns: under a header that names these, the fields are as `TableLayout.arrange` gives them, with `rest`.
        spaces: spaces may separate fields.
        headless: parses the rows of a file without that header.
        other_header: whether such rows still mean the same under a header with other names. By default they do.
    """
    layout = find_header(path, columns, spaces=spaces) or _headless_layout(path, headless or parse, spaces)
    chosen = parse if layout.header else headless or parse

    def could_be_row(line: str) -> bool:
        fields = split(line, layout.separator)
        if len(fields) <= max(layout.positions, default=0) or fields == layout.header:
            return False
        if not _reads(lambda row: chosen(layout.arrange(row, rest)), fields):
            return False
        if line.startswith("#"):  # a remark has a space after the sign
            return not re.match(r"#+\s", line) or (len(fields) > 1 and mentions_image(line))
        return mentions_image(line) or not headless or _reads(headless, fields)

    titles = []
    numbered = lines(path)
    for at, line in numbered:
        try:
            if at >= layout.start and line[0] != "#":
                fields = split(line, layout.separator, numbered)
                if fields and fields != layout.header:
                    yield at, chosen(layout.arrange(fields, rest))
            elif could_be_row(line):
                comment = "it may be a row or a comment. Put its first field in double quotes, or remove the line"
                raise ValueError(comment if line[0] == "#" else "a row lies above the header. Move the header up")
            elif line[0] != "#" and line.strip(_BLANK):
                fields = split(line, layout.separator)
                if other_header and fields == layout.other_header:
                    _check_other_header(layout, columns, other_header)
                if fields != layout.header:
                    titles.append(f"line {at} ({line.strip(_BLANK)[:60]!r})")
        except ValueError as error:
            raise UserError(f"{path}, line {at}: {error}. Expected {expected}.") from None
    if titles:
        note(f"{path}: taken for a title or a header: {some(titles, 40)}")


def read_rows(path: Path, expected: str, parse: Parse[T], columns: Columns = (), **options: Any) -> Iterator[T]:
    """`numbered_rows` without the numbers."""
    return map(itemgetter(1), numbered_rows(path, expected, parse, columns, **options))


def read_integers(path: Path, expected: str, width: int) -> np.ndarray:
    """A table of `width` whole numbers a row. It reads IJB-C's 15 million pairs, or Glint360K's index, in seconds."""
    layout = _headless_layout(path, lambda fields: list(map(integer, exactly(fields, width))), spaces=True)
    delimiter = None if layout.separator == " " else layout.separator
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy 1 only warns when it cuts 1.5 to 1
            warnings.filterwarnings("ignore", ".*no data")
            table = np.loadtxt(path, np.int64, "#", delimiter, skiprows=layout.start - 1, ndmin=2, encoding="utf-8-sig")
    except (ValueError, OverflowError, Warning) as error:
        raise UserError(f"{path}: {str(error).partition(';')[0].rstrip('.')}. Expected {expected}.") from None
    if len(table) and (table.shape[1] != width or table.min() < 0):
        raise UserError(f"{path} has a negative number, or rows of other than {width}. Expected {expected}.")
    return table.reshape(-1, width)
