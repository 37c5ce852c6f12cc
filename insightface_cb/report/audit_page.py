"""The page of an audit, in one file: the worst findings with their faces, and what the owner can decide about each."""

import base64
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image, ImageOps

from insightface_cb.data.decisions import COLUMNS, Decision, path_spelling
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.paths import at_hand
from insightface_cb.data.reader import ImageReader
from insightface_cb.faces.alignment import warp
from insightface_cb.faces.detection import find_faces
from insightface_cb.formats import images
from insightface_cb.formats.text import shield
from insightface_cb.gallery.audit.findings import Findings, Mixed
from insightface_cb.gallery.duplicates import DuplicatePair
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.specs import CROP
from insightface_cb.system.hardware import cores
from insightface_cb.system.threads import in_threads

_MOST_PAIRS, _MOST_MIXED, _MOST_WRONG, _MOST_UNUSABLE, _MOST_COPIES = 60, 40, 150, 60, 40
_RIVALS = "ABCD"  # the people of a mixed identity that are shown
_SHOWN = 3  # faces of each
Line = list[str]  # of a decisions file, as a spreadsheet may see it


@dataclass(frozen=True)
class FaceGroup:
    """Faces that stand together."""

    caption: str
    rows: list[int]
    suspect: bool = False


@dataclass(frozen=True)
class Choice:
    caption: str
    lines: list[Line]


@dataclass(frozen=True)
class Card:
    title: str
    remark: str
    groups: list[FaceGroup]
    choices: list[Choice] = field(default_factory=list)  # none if a decisions file cannot name its photos


@dataclass(frozen=True)
class Section:
    title: str
    advice: str
    total: int | None  # None if they were not looked for
    cards: list[Card]


@dataclass(frozen=True)
class Thumbnail:
    path: str
    jpeg: str | None  # in base64


def _line(action: str, identity: str, path: str = "", to: str = "") -> Line:
    return [action, shield(identity), shield(path), shield(to)]


class _Cards:
    """They show people under their corrected names, but a line names a photo by whose it is in the `source`."""

    def __init__(self, findings: Findings, source: Manifest) -> None:
        self.findings = findings
        self.own = findings.examination.own
        self.names = findings.corrections.manifest.names
        self.source = source
        self._source_rows = rows_by_label(source.labels)
        self._spellings: dict[int, Counter[str]] = {}

    def _can_be_named(self, rows: Sequence[int]) -> bool:
        """Whether each has a path of its own within its identity."""
        paths = self.source.paths_at(np.array(rows)).to_pylist()
        for label, path in zip(self.source.labels[rows].tolist(), paths, strict=True):
            if label not in self._spellings:
                all_paths = self.source.paths_at(self._source_rows[label]).to_pylist()
                self._spellings[label] = Counter(map(path_spelling, all_paths))
            if not path or self._spellings[label][path_spelling(path)] > 1:
                return False
        return True

    def _lines(self, action: str, rows: Sequence[int] | np.ndarray, to: str = "") -> list[Line]:
        return [_line(action, name, path, to) for name, path in self.source.take(np.array(rows, np.int64)).rows()]

    def _person(self, label: int, count: int) -> FaceGroup:
        return FaceGroup(self.names[label], self.own.typical(label, count).tolist())

    def _photo_choices(self, row: int) -> list[Choice]:
        if not self._can_be_named([row]):
            return []
        choices = [Choice("Drop it", self._lines("drop", [row])), Choice("Keep it", self._lines("keep", [row]))]
        match = self.findings.examination.matches[row]
        if match >= 0:
            choices.append(Choice(f"Move it to {self.names[match]}", self._lines("move", [row], self.names[match])))
        return choices

    def pair(self, pair: DuplicatePair) -> Card:
        labels = (pair.first, pair.second)
        first, second = (self.names[label] for label in labels)
        sizes = " and ".join(f"{len(self.own.rows_of(label)):,}" for label in labels)
        choices = [
            Choice(f"Merge as {first}", [_line("merge", second, to=first)]),
            Choice(f"Merge as {second}", [_line("merge", first, to=second)]),
        ]
        for label in labels:
            rows = self.own.rows_of(label)
            if self._can_be_named(rows.tolist()):
                choices.append(Choice(f"Drop the {len(rows):,} of {self.names[label]}", self._lines("drop", rows)))
        groups = [self._person(label, 3) for label in labels]
        return Card(f"{first} = {second}", f"cosine {pair.cosine:.2f}; {sizes} photos", groups, choices)

    def _sorting(self, owner: np.ndarray, others: np.ndarray, match: int | None = None) -> list[Line]:
        """Keep the owner's photos, move the others that show `match`, and drop the rest. Near-copies stay out."""
        is_original = self.own.originals[owner] == owner
        lines = self._lines("keep", owner[is_original])
        if match is not None:
            moved = (self.own.originals[others] == others) & (self.findings.examination.matches[others] == match)
            lines += self._lines("move", others[moved], self.names[match])
            others = others[~moved]
        return lines + self._lines("drop", others)

    def _mixed_choices(self, mixed: Mixed) -> list[Choice]:
        """To choose a person confirms only the faces that were seen. The model then judges that person's others."""
        everyone = np.concatenate(mixed.rivals)
        main, strays = mixed.rivals[0][:_SHOWN], np.concatenate(mixed.rivals[1:])
        if not self._can_be_named(everyone.tolist()):
            return []
        choices = []
        for letter, rows in zip(_RIVALS, mixed.rivals, strict=False):
            others = np.setdiff1d(everyone, rows)
            lines = self._sorting(rows[:_SHOWN], others)
            choices.append(Choice(f"It is {letter}: drop the other {len(others):,}", lines))
        if mixed.match >= 0:
            lines = self._sorting(main, strays, mixed.match)
            counts = Counter(line[0] for line in lines)
            caption = f"It is A: move {counts['move']:,} to {self.names[mixed.match]}"
            if counts["drop"]:
                caption += f", and drop {counts['drop']:,}"
            choices.append(Choice(caption, lines))
        nobody = everyone[:0]
        choices.append(Choice("All are this person", self._sorting(np.concatenate([main, strays]), nobody)))
        choices.append(Choice("None is: drop them all", self._sorting(nobody, everyone)))
        return choices

    def mixed(self, mixed: Mixed) -> Card:
        groups = [
            FaceGroup(f"{letter}: {len(rows):,} of them", rows[:_SHOWN].tolist(), suspect=letter != "A")
            for letter, rows in zip(_RIVALS, mixed.rivals, strict=False)
        ]
        remark = mixed.reason
        if mixed.match >= 0:
            groups.append(self._person(mixed.match, 2))
            remark += f"; looks like {self.names[mixed.match]}"
        return Card(self.names[mixed.label], remark, groups, self._mixed_choices(mixed))

    def _photo(self, row: int, remark: str, *beside: FaceGroup) -> Card:
        groups = [FaceGroup("Kept" if self.findings.kept[row] else "Left out", [row], suspect=True), *beside]
        return Card(self.names[self.own.labels[row]], remark, groups, self._photo_choices(row))

    def _others(self, row: int) -> FaceGroup:
        typical = self.own.typical(self.own.labels[row], 3)
        return FaceGroup("Its identity", typical[typical != row][:2].tolist())

    def wrong(self, row: int) -> Card:
        examination = self.findings.examination
        remark = f"{self.findings.why_wrong(row)} ({self.own.fits[row]:.2f})"
        match = examination.matches[row]
        if match < 0:
            return self._photo(row, remark, self._others(row))
        remark += f"; looks like {self.names[match]} ({examination.match_fits[row]:.2f})"
        return self._photo(row, remark, self._others(row), self._person(match, 2))

    def unusable(self, row: int) -> Card:
        return self._photo(row, self.findings.unusable[row], self._others(row))

    def copy(self, row: int, cosine: float) -> Card:
        return self._photo(row, f"cosine {cosine:.3f}", FaceGroup("Kept", [int(self.own.originals[row])]))


def _sections(findings: Findings, source: Manifest) -> list[Section]:
    cards = _Cards(findings, source)
    pairs = findings.examination.duplicates
    return [
        Section(
            "One person under two names",
            "Both stay in kept.csv until you merge them. Twins show up here too.",
            len(pairs),
            list(map(cards.pair, pairs[:_MOST_PAIRS])),
        ),
        Section(
            "Mixed identities",
            "Say whose the name is. Until then a gallery gives nobody the name of a contested one. "
            "Profiles can pass for a second person.",
            len(findings.mixed),
            list(map(cards.mixed, findings.mixed[:_MOST_MIXED])),
        ),
        Section(
            "Photos that are probably someone else",
            "A similarity is 0 for a stranger and 1 for a copy. Profiles and covered faces show up here too. "
            "A tick here outranks one for the whole identity above.",
            len(findings.wrong),
            list(map(cards.wrong, findings.wrong[:_MOST_WRONG].tolist())),
        ),
        Section(
            "Photos that the model cannot read",
            "To the model such photos are all alike. You can keep one in kept.csv, but a gallery does not enrol it.",
            len(findings.unusable) if findings.checked_faces else None,
            list(map(cards.unusable, list(findings.unusable)[:_MOST_UNUSABLE])),
        ),
        Section(
            "Near-duplicates",
            "kept.csv has one of each set.",
            len(findings.copies),
            list(map(cards.copy, findings.copies[:_MOST_COPIES].tolist(), findings.copy_cosines)),
        ),
    ]


def _face(reader: ImageReader, row: int) -> str | None:
    """A photo in which no face is found is shown whole."""
    try:
        pixels = images.decode(reader.read(row))
    except images.BadImage:
        return None
    landmarks = reader.manifest.landmarks
    if landmarks is not None and not np.isnan(landmarks[row]).any():
        pixels = warp(pixels, landmarks[row])
    elif pixels.shape[:2] != (CROP, CROP):
        faces = find_faces(pixels)
        pixels = faces[0].crop(pixels) if faces else np.asarray(ImageOps.pad(Image.fromarray(pixels), (CROP, CROP)))
    return base64.b64encode(images.encode(pixels, quality=80)).decode()


def _photos(manifest: Manifest, rows: list[int]) -> dict[int, Thumbnail]:
    shown = manifest.take(np.array(rows, np.int64))
    jpegs: list[str | None] = [None] * len(rows)
    if at_hand(shown):
        reader = ImageReader(shown)
        jpegs = list(in_threads(lambda at: _face(reader, at), range(len(rows)), cores()))
    return dict(zip(rows, map(Thumbnail, shown.iter_paths(), jpegs), strict=True))


def audit_page(findings: Findings, manifest: Manifest, source: Path, earlier: Iterable[Decision] = ()) -> bytes:
    """`manifest` is the source's own. The file that the page saves begins with the `earlier` decisions."""
    sections = _sections(findings, manifest)
    rows = {row for section in sections for card in section.cards for group in card.groups for row in group.rows}
    template = Path(__file__).with_name("audit.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(template).render(
        source=source,
        images=len(manifest),
        identities=len(manifest.names),
        kept=int(findings.kept.sum()),
        at_hand=at_hand(manifest),
        sections=sections,
        photos=_photos(manifest, sorted(rows)),
        columns=COLUMNS,
        earlier=[_line(each.action, each.identity, each.path, each.to) for each in earlier],
    )
    return page.encode(errors="replace")  # the source's own path may not be UTF-8
