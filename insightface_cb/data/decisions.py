"""An owner's corrections to a labelled set of photos: the file, and what it means for rows of (identity, path).

Every line names people and photos as they are before the file is applied, so the order of lines does not matter.
A line about one photo outranks one about its whole identity. Applying a file to its own result changes nothing.
"""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from insightface_cb.data.names import canonical_name
from insightface_cb.errors import UserError, some
from insightface_cb.formats import text

COLUMNS = ("action", "identity", "path", "to")
ACTIONS = ("drop", "keep", "move", "merge")
LabelledPath = tuple[str, str]  # an identity and a path


@dataclass(frozen=True)
class Decision:
    action: str
    identity: str
    path: str = ""  # empty for the whole identity
    to: str = ""
    line: int = 0


@dataclass(frozen=True)
class Ruling:
    """What becomes of each row, in the order of the rows."""

    identities: list[str | None]  # None for a row that is dropped
    confirmed: list[bool]  # kept or moved by the owner, whatever the model says; a merge alone confirms nothing
    merges: dict[str, str]  # each merged name, and the one at the end of its chain
    new_names: list[str]  # that no row had before
    absent: list[Decision]  # they match no row: applied already, or mistyped


def _parse(fields: list[str]) -> tuple[str, str, str, str]:
    action, identity, path, to = map(text.unshield, fields)
    action, identity, to = action.lower(), canonical_name(identity), canonical_name(to)
    if action not in ACTIONS:
        raise ValueError(f"the action {action!r} is none of {', '.join(ACTIONS)}")
    if not identity:
        raise ValueError("the identity is empty")
    if action in ("move", "merge") and not to:
        raise ValueError(f"`{action}` needs a name in the column `to`")
    if action in ("drop", "keep") and to:
        raise ValueError(f"`{action}` takes nothing in the column `to`")
    if action == "move" and not path:
        raise ValueError("`move` needs a path; `merge` moves all of a person's photos")
    if action == "merge" and path:
        raise ValueError("`merge` takes no path; `move` moves one photo")
    return action, identity, path, to


def read_decisions(path: Path) -> list[Decision]:
    """The header must have all four columns: were `path` optional, a misspelt one would drop whole people."""
    columns = [(column,) for column in COLUMNS]
    if text.find_header(path, columns, spaces=False) is None:
        raise UserError(f"{path} has no header with all four columns. Begin it with the line {','.join(COLUMNS)}")
    rows = text.numbered_rows(path, f"the columns {','.join(COLUMNS)}", _parse, columns, spaces=False)
    return [Decision(*fields, line) for line, fields in rows]


def names_in(decisions: Iterable[Decision]) -> set[str]:
    """`decide` needs only the rows of these identities."""
    return {name for decision in decisions for name in (decision.identity, decision.to) if name}


def path_spelling(path: str) -> str:
    """What is left of a path after a spreadsheet, or another system's slashes and accents."""
    return posixpath.normpath(canonical_name(text.canonical_path(path)))


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or PureWindowsPath(path).is_absolute()


class _Photos:
    """Rows by their identity and file name."""

    def __init__(self, rows: Iterable[tuple[str | None, str]]) -> None:
        self.of: dict[str | None, list[int]] = {}
        self._by_file: dict[tuple[str | None, str], dict[str, list[int]]] = {}
        for row, (identity, path) in enumerate(rows):
            self.of.setdefault(identity, []).append(row)
            if path:
                file = posixpath.basename(path_spelling(path))
                self._by_file.setdefault((identity, file), {}).setdefault(path, []).append(row)

    def find(self, identity: str, typed: str) -> dict[str, list[int]]:
        """The rows of each path that `typed` may mean: the same path, or else an absolute one that ends with it."""
        if not typed:
            return {"": self.of[identity]} if identity in self.of else {}
        spelling = path_spelling(typed)
        candidates = self._by_file.get((identity, posixpath.basename(spelling)), {})
        if typed in candidates:
            return {typed: candidates[typed]}
        spelled = {path: path_spelling(path) for path in candidates}
        paths = [path for path in candidates if spelled[path] == spelling]
        if not paths and not _is_absolute(spelling):
            end = "/" + "/".join(part for part in spelling.split("/") if part != "..")
            paths = [path for path in candidates if _is_absolute(spelled[path]) and spelled[path].endswith(end)]
        return {path: candidates[path] for path in paths}


def _contradiction(file: Path, one: Decision, other: Decision, subject: str) -> UserError:
    first, second = sorted((one.line, other.line))
    return UserError(f"{file}, lines {first} and {second} contradict each other about {subject}. Remove one.")


def _merges(decisions: Sequence[Decision], file: Path) -> dict[str, str]:
    lines = [decision for decision in decisions if decision.action == "merge" and decision.to != decision.identity]
    steps: dict[str, list[Decision]] = {}
    for decision in lines:
        steps.setdefault(decision.identity, []).append(decision)
    ends = {}
    for name in steps:
        chain: dict[str, Decision] = {}
        end = name
        while end in steps:
            if end in chain:
                circle = list(chain.values())[list(chain).index(end) :]
                numbers = some(sorted(decision.line for decision in circle), 10)
                raise UserError(f"{file}, lines {numbers} merge {end} in a circle, so no name is left. Remove one.")
            chain[end] = steps[end][0]
            end = chain[end].to
        ends[name] = end
    for decision in lines:  # A into B and A into C agree if B goes into C
        if ends.get(decision.to, decision.to) != ends[decision.identity]:
            raise _contradiction(file, steps[decision.identity][0], decision, decision.identity)
    return ends


def _destination(decision: Decision, merges: dict[str, str]) -> str | None:
    name = decision.to or decision.identity
    return None if decision.action == "drop" else merges.get(name, name)


def _check_identities(decisions: Sequence[Decision], file: Path) -> None:
    """An identity that is dropped is not also kept or merged, and nothing goes to it."""
    dropped = {each.identity: each for each in decisions if each.action == "drop" and not each.path}
    for decision in decisions:
        names = [decision.to]
        if decision.action != "drop" and not decision.path:
            names.append(decision.identity)
        for name in names:
            if name in dropped:
                raise _contradiction(file, dropped[name], decision, name)


def _rows_of(decision: Decision, photos: _Photos, file: Path) -> list[int]:
    found = photos.find(decision.identity, decision.path)
    if len(found) > 1:
        raise UserError(f"{file}, line {decision.line}: {decision.path} may be {some(found)}. Give the whole path.")
    return next(iter(found.values()), [])


def decide(decisions: Sequence[Decision], rows: Sequence[LabelledPath], file: Path) -> Ruling:
    """What the decisions in `file` make of `rows`, whose names are canonical. Raises UserError if that is not clear.

    A path stands for all of an identity's rows that have it. A row without a path goes with its identity.
    """
    merges = _merges(decisions, file)
    _check_identities(decisions, file)
    before = _Photos(rows)
    causes: dict[int, Decision] = {}  # the line that says where a row goes
    confirmed = [False] * len(rows)
    absent = []
    for decision in sorted(decisions, key=lambda each: bool(each.path)):  # lines about one photo have the last word
        found = _rows_of(decision, before, file)
        if not found:
            absent.append(decision)
        for row in found:
            earlier = causes.get(row)
            if earlier and earlier.path and _destination(earlier, merges) != _destination(decision, merges):
                raise _contradiction(file, earlier, decision, decision.path)
            causes[row] = decision
            if decision.action != "merge":
                confirmed[row] = decision.action != "drop"
    identities = [_destination(causes[row], merges) if row in causes else rows[row][0] for row in range(len(rows))]

    after = _Photos(zip(identities, (path for _, path in rows), strict=True))
    for decision in decisions:  # as a second time would see them
        for row in _rows_of(decision, after, file):
            if decision.action in ("keep", "move") and _destination(decision, merges) == identities[row]:
                confirmed[row] = True  # also a photo that has only now joined this identity
            elif decision.path:
                raise _second_photo(file, decision, causes.get(row), rows[row])
    emptied = {merges.get(each.identity, each.identity) for each in decisions if each.path}  # may be, photo by photo
    for decision in absent:  # a mistake, unless the rows look as if it had been applied
        destination = _destination(decision, merges)
        if destination is None or after.find(destination, decision.path):
            continue
        if decision.path or destination not in emptied:
            raise _no_match(file, decision)
    given = {decision.to for decision in decisions}  # to merge one of these names on needs no rows
    absent = [each for each in absent if each.action != "merge" or each.identity not in given]
    new_names = sorted({name for name in identities if name is not None and name not in before.of})
    return Ruling(identities, confirmed, merges, new_names, sorted(absent, key=lambda each: each.line))


def _second_photo(file: Path, decision: Decision, cause: Decision | None, row: LabelledPath) -> UserError:
    """Applied again, the decision would reach a photo that it did not mean."""
    identity, path = row
    if cause is None or identity == decision.identity:
        return UserError(f"{file}, line {decision.line}: {decision.path} may also be {path}. Rename one of the two.")
    return UserError(
        f"{file}, line {decision.line} is about {decision.path} of {decision.identity}, and line {cause.line} gives "
        f"them {path} of {identity}. Name a photo by whose it is now, or apply the two lines as two files."
    )


def _no_match(file: Path, decision: Decision) -> UserError:
    subject = f"photo {decision.path} of {decision.identity}" if decision.path else f"identity {decision.identity}"
    return UserError(f"{file}, line {decision.line}: there is no {subject}. Correct the line, or remove it.")
