"""The pair lists of LFW, RFW, CALFW, CPLFW, SLLFW and CFP, and those of `split`."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from insightface_cb.data import cfp, splitting
from insightface_cb.data.names import canonical_name
from insightface_cb.errors import UserError, some
from insightface_cb.formats import text
from insightface_cb.system.files import read_record

_EXPECTED = (
    "`image1 image2 same`, LFW's `name i j` and `name1 i name2 j`, or `image tag` or `person/image` on two lines"
)
_ANSWERS = {"true": True, "yes": True, "false": False, "no": False}
_IMAGE_COLUMNS = [tuple(f"{word}{side}" for word in text.PATH for side in sides) for sides in ("1a", "2b")]
_SAME = ("same", "issame", "label", "match", "ismatch", "sameperson", "sameidentity", "genuine", "mated")
_DIFFERENT = ("different", "isdifferent", "diff", "differentperson", "notsame", "mismatch", "impostor", "imposter")
_COLUMNS = [*_IMAGE_COLUMNS, (*_SAME, *_DIFFERENT)]


@dataclass(frozen=True)
class PairList:
    """Pair i is `images[2i]` and `images[2i + 1]`: the ends of their paths, without extension."""

    source: Path
    images: list[str]
    people: list[str]  # for each image
    same: np.ndarray
    root: Path | None = None  # if known, `images` are whole paths from here

    @property
    def leads_elsewhere(self) -> bool:
        """Whether it has absolute paths, or paths that start by going up."""
        return any(image.startswith(("/", "../")) for image in self.images)

    def locate(self, paths: Iterable[str], where: object) -> np.ndarray:
        """For each image, its position in `paths`: of the path that is just its own, or else that ends with it."""
        keys = {image: text.path_key(image) for image in self.images}
        wanted = set(keys.values())
        depths = {key.count("/") + 1 for key in wanted}
        whole: dict[str, list[int]] = {}
        ends: dict[str, list[int]] = {}
        for row, path in enumerate(paths):
            parts = text.path_key(path).split("/")
            for key in wanted.intersection("/".join(parts[-depth:]) for depth in depths):
                (whole if key.count("/") + 1 == len(parts) else ends).setdefault(key, []).append(row)
        rows = ends | whole
        missing = sorted(image for image, key in keys.items() if key not in rows)
        if missing:
            raise UserError(
                f"{self.source} names {len(missing):,} images that are not in {where}: {some(missing)}. "
                "Give the place that holds them all."
            )
        twice = sorted(image for image, key in keys.items() if len(rows[key]) > 1)
        if twice:
            raise UserError(f"{where} holds several images that could be {some(twice)}. Give a place with one of each.")
        return np.array([rows[keys[image]][0] for image in self.images])


def _person(image: str) -> str:
    *folders, name = image.split("/")
    return canonical_name(folders[-1] if folders else re.sub(r"_\d+$", "", name))


def _flag(field: str, *, yes_is_same: bool = True) -> bool:
    """Whether the field says that a pair shows one person."""
    word = field.lower()
    if word in ("same", "different"):
        return word == "same"
    if word in _ANSWERS:
        return _ANSWERS[word] == yes_is_same
    with suppress(ValueError):
        if text.integer(field) <= 1:
            return bool(text.integer(field)) == yes_is_same
    raise ValueError(f"{field!r} is neither 1 nor 0")


@dataclass(frozen=True)
class _Line:
    """Of a pair, of half a pair, or LFW's first line."""

    images: tuple[str, ...] = ()
    same: bool | None = None  # SLLFW leaves that to the folders
    announced: int = 0  # pairs


def _parse_columns(fields: list[str], *, yes_is_same: bool = True) -> _Line:
    """`image1 image2 same`"""
    first, second, flag = map(text.unshield, fields)
    for image in (first, second):
        if not text.is_image(image):
            raise ValueError(f"{image!r} is not the name of an image file")
    return _Line((text.stem(first), text.stem(second)), _flag(flag, yes_is_same=yes_is_same))


def _parse(fields: list[str]) -> _Line:
    if len(fields) == 3 and text.is_image(fields[2]):  # the flag comes first
        return _parse_columns([*fields[1:], fields[0]])
    if text.is_image(fields[0]):
        first = text.stem(text.unshield(fields[0]))
        if len(text.exactly(fields, 1, 2, 3)) == 3:
            return _parse_columns(fields)
        if len(fields) == 2:
            return _Line((first,), text.integer(fields[1]) > 0)  # CALFW's tag is the fold's number
        if not re.search(r"(^|/)([^/]+)/\2_\d+$", first):
            raise ValueError("it has one image, and nothing says whose it is")
        return _Line((first,))
    if len(text.exactly(fields, 1, 2, 3, 4)) <= 2:
        return _Line(announced=2 * math.prod(map(text.integer, fields)))
    same = len(fields) == 3
    members = [fields[:2], (fields[0], fields[2]) if same else fields[2:]]
    return _Line(tuple(f"{name}/{name}_{text.integer(number):04d}" for name, number in members), same)


def _speaks_of_same(header: Sequence[str]) -> bool:
    """Beside two images, a column of another name may as well hold a distance. LFW's form starts with a name."""
    keys = list(map(text.column_key, header))
    return len(keys) != 3 or keys[0] in (*_SAME, *text.IDENTITY) or keys[2] in _SAME


def _lines(path: Path) -> Iterator[_Line]:
    layout = text.find_header(path, _COLUMNS)
    yes_is_same = layout is None or text.column_key(layout.header[layout.positions[2]]) in _SAME
    parse = partial(_parse_columns, yes_is_same=yes_is_same)
    return text.read_rows(path, _EXPECTED, parse, _COLUMNS, headless=_parse, other_header=_speaks_of_same)


def _check_not_inverted(listed: PairList) -> None:
    """Lists for a contrastive loss have 0 for the same person, under any header."""
    one_person = np.array(listed.people[::2]) == np.array(listed.people[1::2])
    if one_person.any() and not one_person.all() and (one_person != listed.same).mean() > 0.9:
        raise UserError(
            f"{listed.source} calls the pairs within a folder different people, and the others the same. "
            "Swap its 1 and 0 or, if 1 means different people, give it the header image1,image2,different."
        )


def read_pair_list(path: Path) -> PairList:
    images: list[str] = []
    same: list[bool] = []
    announced = None
    lines = _lines(path)
    for line in lines:
        if not line.images:
            if images:
                raise UserError(f"{path} has a line of bare numbers after pair {len(same)}. Expected {_EXPECTED}.")
            announced = line.announced
            continue
        images += line.images
        if len(line.images) == 1:
            second = next(lines, _Line())
            if len(second.images) != 1 or second.same != line.same:
                raise UserError(f"{path}: pair {len(same) + 1}, from {images[-1]}, lacks its second line. Restore it.")
            images += second.images
        same.append(_person(images[-2]) == _person(images[-1]) if line.same is None else line.same)
    if announced not in (None, len(same)):
        raise UserError(
            f"{path} has {len(same):,} pairs, but its first line announces {announced:,}. "
            "Restore the list or, if you cut it on purpose, remove that line."
        )
    listed = PairList(path, images, list(map(_person, images)), np.array(same, bool))
    _check_not_inverted(listed)
    return listed


def _first_images(path: Path) -> tuple[str, ...]:
    """Those of the file's first row. Empty if it is no pair list."""
    try:
        return next((line.images for line in islice(_lines(path), 2) if line.images), ())
    except UserError:
        return ()


def is_pair_list(path: Path) -> bool:
    """By its header or, if its name speaks of pairs, by its first row. Lists of images and classes look alike."""
    if path.suffix.lower() not in (".txt", ".csv", ".tsv") or not path.is_file():
        return False
    if "pair" in path.name.lower() and _first_images(path):
        return True
    try:
        return text.has_header(path, _COLUMNS)
    except UserError:  # not text
        return False


def has_lfw_form(path: Path) -> bool:
    """Whether its first pair is of images named like `name/name_0001`, or it is too damaged to tell."""
    return all(re.search(r"(^|/)([^/]+)/\2_\d{4}$", image) for image in _first_images(path))


def read_split(folder: Path) -> PairList:
    """The pairs that `split` wrote. They name who is in them, and may lie in a pack."""

    def parse(fields: list[str]) -> list[str]:
        first, second, flag, one, other = map(text.unshield, text.exactly(fields, 5))
        if not (first and second and one and other) or _flag(flag) != (one == other):
            raise ValueError("a field is empty, or `same` does not agree with the two identities")
        return [first, second, one, other]

    path = folder / splitting.PAIRS
    columns = [(name,) for name in splitting.PAIR_COLUMNS]
    rows = list(text.read_rows(path, ", ".join(splitting.PAIR_COLUMNS), parse, columns))
    images = [image for row in rows for image in row[:2]]
    people = [person for row in rows for person in row[2:]]
    same = np.array([row[2] == row[3] for row in rows], bool)
    return PairList(path, images, people, same, Path(read_record(folder / splitting.META, splitting.KIND)["root"]))


def read_pairs(path: Path) -> PairList:
    """Any list: a file, a folder of `split`, or one of CFP's protocols."""
    if path.is_dir():
        return read_split(path) if splitting.is_split(path) else read_cfp(path)
    if path.name == splitting.PAIRS and splitting.is_split(path.parent):
        return read_split(path.parent)
    return read_pair_list(path)


def read_cfp(split: Path) -> PairList:
    """CFP's `Protocol/Split/FF` or `Protocol/Split/FP`, in its official folds."""
    protocol = split.resolve().parent.parent

    def listed(letter: str) -> dict[int, str]:
        def parse(fields: list[str]) -> tuple[int, str]:
            return text.integer(text.exactly(fields, 2)[0]), "/".join(text.stem(fields[1]).split("/")[-3:])

        return dict(text.read_rows(protocol / f"Pair_list_{letter}.txt", "an index and a path", parse))

    sides = [listed(letter) for letter in split.resolve().name.upper()]

    def pair(fields: list[str]) -> list[str]:
        indices = [text.integer(field) for field in text.exactly(fields, 2)]
        if any(index not in side for index, side in zip(indices, sides, strict=True)):
            raise ValueError("it has an index that Pair_list_F.txt or Pair_list_P.txt lacks")
        return [side[index] for index, side in zip(indices, sides, strict=True)]

    images, same = [], []
    for fold in range(1, 11):
        for kind in ("same", "diff"):
            for both in text.read_rows(split / f"{fold:02d}" / f"{kind}.txt", "two indices", pair):
                images += both
                same.append(kind == "same")
    names = cfp.names_by_number(protocol.parent / "Data")
    folders = [image.partition("/")[0] for image in images]
    people = [names.get(int(folder), folder) if folder.isdecimal() else folder for folder in folders]
    return PairList(split, images, people, np.array(same))
