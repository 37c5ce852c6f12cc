"""The page of an audit: the worst findings of each kind, with their faces, in one file of bounded size."""

import base64
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image, ImageOps

from insightface_cb.data.anchoring import at_hand
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.faces.alignment import warp
from insightface_cb.faces.detection import find_faces
from insightface_cb.formats import images
from insightface_cb.gallery.audit.findings import Findings, Mixed
from insightface_cb.gallery.duplicates import DuplicatePair
from insightface_cb.specs import CROP
from insightface_cb.system.hardware import cores
from insightface_cb.system.threads import in_threads

_MOST_DOUBLES, _MOST_MIXED, _MOST_WRONG, _MOST_COPIES = 60, 40, 150, 40  # together, at most 1,510 faces


@dataclass(frozen=True)
class Group:
    """Faces that stand together."""

    caption: str
    rows: list[int]
    suspect: bool = False


@dataclass(frozen=True)
class Card:
    title: str
    remark: str
    groups: list[Group]


@dataclass(frozen=True)
class Section:
    title: str
    advice: str
    total: int
    cards: list[Card]


@dataclass(frozen=True)
class Photo:
    path: str
    jpeg: str | None  # in base64


@dataclass(frozen=True)
class _Cards:
    findings: Findings
    names: list[str]

    def _person(self, label: int, count: int) -> Group:
        return Group(self.names[label], self.findings.examined.typical(label, count).tolist())

    def double(self, double: DuplicatePair) -> Card:
        labels = (double.first, double.second)
        sizes = " and ".join(f"{len(self.findings.examined.folders[label]):,}" for label in labels)
        return Card(
            " = ".join(self.names[label] for label in labels),
            f"cosine {double.cosine:.2f}; folders of {sizes}",
            [self._person(label, 3) for label in labels],
        )

    def mixed(self, folder: Mixed) -> Card:
        kept = self.findings.examined.typical(folder.label, len(folder.strays) + 3)
        main = kept[~np.isin(kept, folder.strays)][:3].tolist()
        groups = [Group("One person", main), Group("Someone else", folder.strays[:3].tolist(), suspect=True)]
        remark = folder.reason
        if folder.match >= 0:
            groups.append(self._person(folder.match, 2))
            remark += f"; looks like {self.names[folder.match]}"
        return Card(self.names[folder.label], remark, groups)

    def wrong(self, row: int) -> Card:
        examined = self.findings.examined
        label, match = examined.labels[row], examined.matches[row]
        others = [other for other in examined.typical(label, 3).tolist() if other != row][:2]
        groups = [Group("Kept" if examined.kept[row] else "Left out", [row], suspect=True), Group("Its folder", others)]
        remark = f"{self.findings.why_wrong(row)} ({examined.fits[row]:.2f})"
        if match >= 0:
            groups.append(self._person(match, 2))
            remark += f"; looks like {self.names[match]} ({examined.match_fits[row]:.2f})"
        return Card(self.names[label], remark, groups)

    def copy(self, row: int, cosine: float) -> Card:
        examined = self.findings.examined
        groups = [Group("Left out", [row], suspect=True), Group("Kept", [int(examined.originals[row])])]
        return Card(self.names[examined.labels[row]], f"cosine {cosine:.3f}", groups)


def _sections(findings: Findings, names: list[str]) -> list[Section]:
    cards = _Cards(findings, names)
    doubles = findings.examined.doubles
    return [
        Section(
            "One person under two names",
            "Both stay in kept.csv. Where it is one person, give them one name. Twins show up here too.",
            len(doubles),
            list(map(cards.double, doubles[:_MOST_DOUBLES])),
        ),
        Section(
            "Mixed folders",
            "kept.csv has the person with the most photos: check that the name is theirs. "
            "Profiles can pass for a second person.",
            len(findings.mixed),
            list(map(cards.mixed, findings.mixed[:_MOST_MIXED])),
        ),
        Section(
            "Photos that are probably someone else",
            "A similarity is 0 for a stranger and 1 for a copy. Profiles and covered faces show up here too.",
            len(findings.wrong),
            list(map(cards.wrong, findings.wrong[:_MOST_WRONG].tolist())),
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


def _photos(manifest: Manifest, rows: list[int]) -> dict[int, Photo]:
    shown = manifest.take(np.array(rows, np.int64))
    jpegs: list[str | None] = [None] * len(rows)
    if at_hand(shown):
        reader = ImageReader(shown)
        jpegs = list(in_threads(lambda at: _face(reader, at), range(len(rows)), cores()))
    return dict(zip(rows, map(Photo, shown.iter_paths(), jpegs), strict=True))


def audit_page(findings: Findings, manifest: Manifest, source: Path) -> bytes:
    sections = _sections(findings, manifest.names)
    rows = {row for section in sections for card in section.cards for group in card.groups for row in group.rows}
    template = Path(__file__).with_name("audit.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(template).render(
        source=source,
        images=len(manifest),
        identities=len(manifest.names),
        kept=int(findings.examined.kept.sum()),
        at_hand=at_hand(manifest),
        sections=sections,
        photos=_photos(manifest, sorted(rows)),
    )
    return page.encode(errors="replace")  # the source's own path may not be UTF-8
