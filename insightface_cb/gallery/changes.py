"""One change to a gallery: whose photos are whose, and then sampling those people again."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from insightface_cb.data.decisions import Decision, decide, names_in
from insightface_cb.errors import UserError, option, some
from insightface_cb.gallery.contents import NAME_TYPES, STATE, Header, Refusal, Register, new_revision, sample
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.scale import Scale, still_fits
from insightface_cb.gallery.store.corrections import ALL, Corrections
from insightface_cb.gallery.store.database import Database, Photo
from insightface_cb.system.progress import note

_SMALL = 20_000  # photos that are sampled again in about a second
_DRIFT = 0.02  # the share of a large gallery's people who may change before it is measured again


@dataclass(frozen=True)
class Lookalike:
    """`identity`, who was added or removed, probably shows also under `other`, or in that one's photo `path`."""

    identity: str
    other: str
    path: str | None = None


@dataclass
class Change:
    """What a change did, and the gallery after it."""

    method: str = ""
    identities: int = 0
    vectors: int = 0
    sources: int = 0
    pruned: int = 0  # sources that the method left out
    resampled_identities: int = 0
    added: int = 0
    replaced: int = 0
    removed: int = 0
    moved: int = 0  # to another identity
    skipped: int = 0  # photos that stay out, as the owner dropped them or removed their person
    failed: list[Refusal] = field(default_factory=list)  # photos with no face, or one that the model cannot read
    held_back: list[Refusal] = field(default_factory=list)  # photos that seem to show someone else
    contested: list[str] = field(default_factory=list)  # among the people who were sampled
    same_person: list[tuple[str, str]] | None = None  # pairs of names that seem to be one person, if looked for
    still_shown: list[Lookalike] | None = None  # where removed people probably remain, if looked for

    def describe(self, header: Header) -> None:
        self.method = header.sampling.method
        self.identities = header.identities
        self.vectors = header.vectors
        self.sources = header.photos
        self.pruned = header.pruned

    def left_out(self) -> str:
        """A line for each reason why photos were not enrolled."""
        lines = []
        for refusals in (self.failed, self.held_back):
            if refusals:
                first = refusals[0]
                count = "1 photo was" if len(refusals) == 1 else f"{len(refusals):,} photos were"
                lines.append(f"{count} not enrolled. {first.path or f'One of {first.identity}'}: {first.reason}.")
        if self.skipped:
            lines.append(
                f"{self.skipped:,} stay out, as you dropped them or removed their person. "
                "To bring back a person or a photo, add it alone."
            )
        return "\n".join(lines)


def _spellings(typed: str) -> set[str]:
    path = os.path.expanduser(typed)
    beside = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))  # the file is a link
    paths = (typed, typed.replace("\\", "/"), os.path.abspath(path), os.path.realpath(path), beside)
    return {unicodedata.normalize(form, each) for each in paths for form in ("NFC", "NFD")}


class Edit:
    """Works inside one transaction. Until `finish`, the database has the new photos but the old identities."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.header = database.header
        self.corrections = Corrections(database)
        self.change = Change()
        self._states: dict[str, np.ndarray] = {}  # of the people who changed
        self._scale = self.header.scale
        self._everybody = False

    def scale(self) -> Scale:
        """As it was before the change. The gallery must not be empty."""
        self._scale = self._scale or self.database.register().scale()
        return self._scale

    def states(self, name: str) -> np.ndarray:
        return self._states[name] if name in self._states else self.database.states(name)

    def photos(self, name: str) -> list[Photo]:
        return self.database.photos(self.states(name))

    def set_photos(self, name: str, photos: Sequence[Photo]) -> None:
        """Those without a number are stored, and the person's others are erased."""
        before = self.states(name)
        staying = {(photo.number, photo.confirmed) for photo in photos}
        if staying == set(before[["photo", "confirmed"]].tolist()):
            return
        self.database.erase_photos(set(before["photo"].tolist()) - {photo.number for photo in photos})
        states = np.zeros(len(photos), STATE)
        states["photo"] = [
            self.database.append_photo(name, photo) if photo.number is None else photo.number for photo in photos
        ]
        states["kept"] = [photo.kept for photo in photos]
        states["confirmed"] = [photo.confirmed for photo in photos]
        self._states[name] = states
        if photos and not len(before):
            self.corrections.forget(name, [ALL])
        if photos and self.header.name_type != "str" and not _is_number(name, self.header.name_type):
            self.header.name_type = "str"

    def vouched(self, name: str, photos: Sequence[Photo]) -> list[Photo]:
        """With the kept ones confirmed, so that they stay beside others which the owner says are this person too."""
        if self.database.is_contested(name):
            return list(photos)
        return [replace(photo, confirmed=photo.confirmed or photo.kept) for photo in photos]

    def require(self, names: Iterable[str]) -> None:
        unknown = sorted(name for name in names if not len(self.states(name)))
        if unknown:
            raise UserError(
                f"The gallery has no {some(unknown)}, so nothing was changed. "
                "`insightface-cb gallery export` lists everybody."
            )

    def _photos_at(self, typed: str, of: str | None) -> tuple[str, set[int | None]]:
        """Whose photo a typed path is, and its numbers."""
        owners: dict[str, set[int | None]] = {}
        for path in _spellings(typed):
            for key, photo in self.database.at_path(path):
                owners.setdefault(self.database.name_of(key) or "", set()).add(photo.number)
        names = sorted(name for name in owners if of in (None, name))
        if not names:
            raise UserError(
                f"The gallery has no {typed}{f' of {of}' if of else ''}, so nothing was changed. "
                "`insightface-cb gallery export` lists all photos."
            )
        if len(names) > 1:
            raise UserError(
                f"{len(names)} people have a photo {typed} ({some(names)}). Say whose with {option('of', names[0])}."
            )
        return names[0], owners[names[0]]

    def remove(self, names: Sequence[str], paths: Sequence[str], of: str | None) -> dict[str, list[Photo]]:
        """Returns the photos of the people who were removed."""
        self.require(names)
        for name, numbers in [self._photos_at(path, of) for path in paths]:
            photos = self.photos(name)
            for photo in photos:
                if photo.number in numbers:
                    self.corrections.send(name, photo, None)
                    self.change.removed += 1
            self.set_photos(name, [photo for photo in photos if photo.number not in numbers])
        removed = {name: self.photos(name) for name in names}
        for name, photos in removed.items():
            self.corrections.remove(name, photos)
            self.set_photos(name, [])
            self.change.removed += len(photos)
        return removed

    def rename(self, old: str, new: str) -> None:
        self.require([old])
        if old != new and len(self.states(new)):
            raise UserError(f"The gallery has a {new} already. If {old} is the same person, merge the two.")
        self.apply([Decision("merge", old, to=new)], Path())

    def merge(self, keep: str, others: Sequence[str]) -> None:
        self.require([keep, *others])
        self.apply([Decision("merge", other, to=keep) for other in others], Path())

    def apply(self, decisions: Sequence[Decision], file: Path) -> None:
        before = {name: self.photos(name) for name in sorted(names_in(decisions))}
        rows = [(name, photo.path) for name, photos in before.items() for photo in photos]
        ruling = decide(decisions, rows, file)
        merges = {old: new for old, new in ruling.merges.items() if before[old]}
        origins: dict[str | None, set[str]] = {}
        for (name, _), to in zip(rows, ruling.identities, strict=True):
            origins.setdefault(to, set()).add(name)
        for to, names in origins.items():
            if to is not None and len(names) > 1:
                before |= {name: self.vouched(name, before[name]) for name in names if merges.get(name, name) == to}
        for old, new in merges.items():
            self.corrections.merge(old, new)

        after: dict[str, list[Photo]] = {name: [] for name in before}
        listed = [(name, photo) for name, photos in before.items() for photo in photos]
        for (name, photo), to, confirmed in zip(listed, ruling.identities, ruling.confirmed, strict=True):
            photo = replace(photo, confirmed=photo.confirmed or confirmed)
            if to == name:
                after[name].append(photo)
                continue
            for known_as in {name, merges.get(name, name)} - {to}:
                self.corrections.send(known_as, photo, to)
            if to is None:
                self.change.removed += 1
            else:
                after[to].append(replace(photo, number=None))
                self.change.moved += 1
        for name, photos in after.items():
            self.set_photos(name, photos)
        for decision in decisions:
            if decision.action == "drop" and not decision.path and not after[decision.identity]:
                self.corrections.remove(decision.identity, [])
        if file.name and ruling.new_names:
            note(f"{file} enrols new names: {some(ruling.new_names, 10)}")
        if ruling.absent:
            lines = some((decision.line for decision in ruling.absent), 10)
            note(f"{file}: these lines match nothing, as they were applied before or are mistyped: {lines}")

    def resample(self, sampling: Sampling) -> None:
        self.header.sampling = sampling
        self.header.scale = None
        self.header.strangers_at = None
        self.database.set_strangers(None)
        self._everybody = True

    def _is_due(self) -> bool:
        """Whether to measure the gallery again. A large one is spared that, so that a change costs what it touches."""
        header = self.header
        drifted = header.changed - header.measured_at > _DRIFT * header.identities
        return header.scale is None or header.photos <= _SMALL or drifted

    def _measure(self) -> dict[str, np.ndarray]:
        """Returns the states of those who must be sampled."""
        header = self.header
        everybody = self.database.all_states() | self._states
        register = self.database.register(everybody)
        stored = header.scale
        header.scale = register.scale() if register.names else None
        header.measured_at = header.changed
        header.thresholds = {}
        if stored and header.scale and len(register.states) > _SMALL and still_fits(stored, header.scale):
            header.scale = stored
        if self._everybody:
            return everybody
        if header.sampling.robust and header.scale != stored:
            return {name: states for name, states in everybody.items() if len(states) > 1} | self._states
        return self._states

    def _sample(self, register: Register) -> None:
        features = self.database.features(register.states["photo"])
        usability = self.database.usability()
        for one in sample(features, register.labels, register.states["confirmed"], self.header):
            name = register.names[one.label]
            states = register.states[one.rows]
            states["cluster"] = one.clusters
            states["kept"] = one.kept
            (length,) = self.database.register({name: states}).lengths(usability)
            self.database.put_identity(name, one.vectors, one.contested, length, states)
            if one.contested:
                self.change.contested.append(name)
        self.change.resampled_identities = len(register.names)

    def finish(self) -> None:
        """Sample the people who changed. It may be called again."""
        header = self.header
        if self._states or self._everybody:
            header.revision = new_revision()
            header.edited = header.edited or bool(self._states)
            header.changed += len(self._states)
            stale = self._measure() if self._is_due() else self._states
            for name in self._states:
                self.database.erase_identity(name)
            register = self.database.register(stale)
            if register.names:
                self._sample(register)
            self.database.compact()
            self._states = {}
            self._everybody = False
        self.database.write_header()
        self.change.describe(header)


def _is_number(name: str, name_type: str) -> bool:
    try:
        return str(NAME_TYPES[name_type](name)) == name
    except ValueError:
        return False
