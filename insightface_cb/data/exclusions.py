"""Lists of people to leave out of training. No line that names one of a data set's people is passed over."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from insightface_cb.data.names import canonical_name, naming, naming_of, plain
from insightface_cb.errors import UserError
from insightface_cb.formats import text
from insightface_cb.system.progress import note

_CALLED = {"name": "names", "freebase": "Freebase ids", "number": "numbers"}


@dataclass(frozen=True)
class ExcludeFile:
    path: Path
    listed: int  # people in the file
    matched: int  # those of them who are in the data set
    naming: str  # how the file calls them; see `names.naming`

    def __str__(self) -> str:
        return f"{self.matched:,} of the {self.listed:,} people in {self.path.name} were found and left out"


@dataclass(frozen=True)
class Exclusion:
    identities: frozenset[str]  # as the data set spells them
    files: tuple[ExcludeFile, ...]


def read_exclusions(paths: Iterable[Path], known: Collection[str]) -> Exclusion:
    """Which of a data set's `known` identities the files list, in an `identity` column or one to a line.

    Further columns may give a person's other names.
    """
    paths = list(paths)
    index = _Index(known if paths else ())
    identities: set[str] = set()
    files = []
    for path in paths:
        people: dict[str, set[str]] = {}
        for name, found in _listed(path, index):
            people.setdefault(name, set()).update(found)
        if people.keys() == {""}:
            raise UserError(f"{path} has rows, but its identity column is empty. Fill it in.")
        people.pop("", None)
        file = ExcludeFile(path, len(people), sum(map(bool, people.values())), naming(people))
        if people and not file.matched and file.naming != naming(known):
            raise UserError(
                f"{path} lists {_CALLED[file.naming]} ({min(people)}), but the data set's people have "
                f"{_CALLED[naming(known)]} ({min(known)}), so nobody would be left out. "
                "List them as the data set calls them: `insightface-cb overlap` finds them by their faces."
            )
        identities.update(*people.values())
        files.append(file)
    return Exclusion(frozenset(identities), tuple(files))


def _id_key(name: str) -> tuple[str, ...]:
    """What a spreadsheet or a typist leaves of an id: `Person_007` is `person 7`, and `45.0` is `0000045`."""
    with suppress(ValueError):
        name = str(text.integer(name))
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[^\W\d_]+", name.casefold()))


class _Index:
    """A data set's identities, by the ways in which a list may spell them."""

    def __init__(self, known: Collection[str]) -> None:
        self._by_spelling: dict[str, set[str]] = {}
        self._by_id: dict[tuple[str, ...], set[str]] = {}
        self._like_comments = tuple(name.casefold() for name in known if name.startswith("#"))
        for name in known:
            self._by_spelling.setdefault(plain(name) or name, set()).add(name)
            if naming_of(name) == "number":
                self._by_id.setdefault(_id_key(name), set()).add(name)

    def is_comment(self, line: str) -> bool:
        line = canonical_name(line).casefold()
        return line.startswith("#") and not line.startswith(self._like_comments)

    def find(self, name: str) -> set[str]:
        """The identities that a listed name, or folder, stands for. Raises ValueError if that is not certain."""
        name = canonical_name(text.unshield(name))
        spelled = self._by_spelling.get(plain(name) or name, set())
        if spelled or not name:
            return spelled
        found = self._by_id.get(_id_key(name), set())
        if len(found) > 1:
            raise ValueError(f"{name} may be {' or '.join(sorted(found))}. Spell it as the data set does")
        if name.isdecimal() and found and len(min(found)) < len(name):  # zeros get lost, but nothing adds them
            raise ValueError(
                f"{name} is not in the data set, and its {min(found)} may be someone else, as packs number their "
                "people anew. Spell it as the data set does"
            )
        folder = text.canonical_path(name).rstrip("/").rpartition("/")[2]
        return found if found or folder == name else self.find(folder)

    def find_in_row(self, fields: list[str]) -> set[str]:
        """Numbers in further columns are counts, scores or another data set's classes."""
        others = [field for field in fields[1:] if naming_of(field) != "number"]
        return set().union(*map(self.find, [*fields[:1], *others]))

    def find_in_line(self, line: str) -> tuple[str, set[str]]:
        """Without a header, only the data set can tell whether `Lee, Ann` is a name, or a name and a remark."""
        whole = line.strip(" \t\n,;|").strip('"')
        two_numbers = re.fullmatch(r"\d+,\d+", whole)  # and not one with a decimal comma
        found = set() if two_numbers else self.find(whole)
        if found:
            return whole, found
        readings = [text.split(line, separator) for separator in text.SEPARATORS if separator in whole]
        words = whole.split()
        if len(words) > 1 and naming_of(words[0]) != "name":
            readings.append(words)
        for fields in filter(None, readings):
            numbered = [field for field in fields[1:] if naming_of(field) == "number" and self.find(field)]
            if numbered:
                raise ValueError(
                    f"{numbered[0]} may be a person or a remark. List one to a line, or add an `identity` header"
                )
            found = self.find_in_row(fields)
            if found:
                return fields[0], found
        return whole, set()

    def find_under_header(self, fields: list[str], layout: text.TableLayout) -> tuple[str, set[str]]:
        if len(fields) == 1:  # a line that was added by hand, perhaps with another separator
            layout.arrange(fields)
            return self.find_in_line(fields[0])
        row = layout.arrange(fields, rest=True)
        found = self.find_in_row(row)
        unquoted = self.find(", ".join(fields)) if naming_of(row[0]) == "name" else set()  # `Lee, Ann`
        return row[0], unquoted or found


def _listed(path: Path, index: _Index) -> Iterator[tuple[str, set[str]]]:
    """Each name in the file, with the identities that it stands for."""
    layout = text.find_header(path, [text.IDENTITY], spaces=False)
    start = layout.start if layout else 1
    numbered = text.lines(path)
    for at, line in numbered:
        if index.is_comment(line) or not line.strip(" \t\n,;|"):
            continue
        try:
            if layout and len(layout.header) > 1 and at >= start:
                fields = text.split(line, layout.separator, numbered)
                if fields == layout.header:
                    continue
                name, found = index.find_under_header(fields, layout)
            else:
                name, found = index.find_in_line(line)
        except UserError:
            raise
        except ValueError as error:
            raise UserError(f"{path}, line {at}: {error}.") from None
        if found or at >= start:
            yield name or min(found, default=""), found
        elif at < start - 1:
            note(f"{path}: taken for a title, as it names nobody in the data set: line {at} ({name[:60]!r})")
