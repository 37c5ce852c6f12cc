"""Whose photos are loose files? A folder of them holds one person, or one person a file: names and faces decide."""

import re
from dataclasses import replace
from enum import Enum
from pathlib import Path

import numpy as np

from insightface_cb.data.crops import Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError, option
from insightface_cb.faces import detection
from insightface_cb.formats.text import is_image
from insightface_cb.gallery.admission import clearly_same
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.snapshot import check_width
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import Embedder, embed_rows
from insightface_cb.system.progress import note

_SAMPLE = 8
# What cameras, programs and people call a file that is not named after anybody.
_NOBODY = re.compile(
    r"whatsappimage\d+at|capture|photo|image|img|picture|pic|face|frame|snapshot|screenshot|selfie|portrait|headshot|"
    r"avatar|profile|front(al)?|side|left|right|scan|upload|untitled|te?mp|dsc[nf]?|pxl|copy|\d"
)


class Likeness(Enum):
    ONE_PERSON = 1
    SEVERAL_PEOPLE = 2
    UNCLEAR = 3


def all_of(photos: Manifest, identity: str) -> Manifest:
    """The same photos, as one person's."""
    names = Manifest.from_rows([(identity, "")], photos.root).names
    if not names[0]:
        raise UserError(f"{option('identity')} is empty. Give the person's name.")
    return replace(photos, names=names, labels=np.zeros(len(photos), np.int32))


def are_loose(photos: Manifest, source: Path) -> bool:
    """Whether `source` is one photo or a folder of them, so that `photos` has the files' names for identities."""
    if source.is_file():
        return is_image(source.name)
    first = photos.paths[0].as_py()
    return "/" not in first and (source / first).is_file() and not (source / "manifest.csv").exists()


def _vectors(photos: Manifest, embedder: Embedder) -> np.ndarray:
    cropper = Cropper(photos.take(np.arange(0, len(photos), -(-len(photos) // _SAMPLE))), detection.detect)
    return unit(embed_rows(cropper, embedder)[cropper.usable()])


def _judged(cosines: np.ndarray, gallery: Gallery) -> Likeness:
    if not cosines.size:
        return Likeness.UNCLEAR
    with gallery.reading() as view:
        if not view.header.identities:
            return Likeness.UNCLEAR
        scale = view.header.scale or view.register().scale()
    similarity = float(np.median(scale.similarity(cosines)))
    if similarity > clearly_same(scale):
        return Likeness.ONE_PERSON
    if similarity < min(scale.own / 2, 2.5 * scale.std):
        return Likeness.SEVERAL_PEOPLE
    return Likeness.UNCLEAR


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _names_nobody(stem: str) -> bool:
    return not _NOBODY.sub("", _letters(stem))


def _named_after(stem: str, person: str) -> bool:
    """Ada_0002 is named after Ada, and Adam is not."""
    return _letters(stem).startswith(_letters(person)) and _names_nobody(_letters(stem)[len(_letters(person)) :])


def _one_photo(photos: Manifest, gallery: Gallery, enrolled: list[str], embedder: Embedder) -> str:
    stem = photos.names[0]
    folder = all_of(photos, photos.root.resolve().name or stem).names[0]
    path = photos.root / photos.paths[0].as_py()
    if stem in enrolled:
        theirs = unit(gallery.vectors[gallery.labels == enrolled.index(stem)])
        vectors = _vectors(photos, embedder)
        check_width(theirs.shape[1], vectors, path)
        if _judged((vectors @ theirs.T).max(axis=1), gallery) is Likeness.SEVERAL_PEOPLE:
            raise UserError(
                f"{path} does not look like the {stem} who is in the gallery. "
                f"Say whose photo it is, with {option('identity', stem)} or another name."
            )
        return stem
    if folder in enrolled or _named_after(stem, folder):
        return folder
    if _names_nobody(stem):
        raise UserError(f"The name of {path} does not say whose photo it is. Give {option('identity', 'NAME')}.")
    return stem


def _is_one_persons(photos: Manifest, person: str, gallery: Gallery, enrolled: list[str], embedder: Embedder) -> bool:
    if all(_named_after(stem, person) for stem in photos.names):
        return True
    nameless = person in enrolled or all(_names_nobody(stem) or _named_after(stem, person) for stem in photos.names)
    if len(photos.names) == 1:
        return nameless
    vectors = _vectors(photos, embedder)
    faces = _judged((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)], gallery)
    if faces is Likeness.ONE_PERSON or (nameless and faces is Likeness.UNCLEAR):
        return True
    if not nameless and (faces is Likeness.SEVERAL_PEOPLE or len(vectors) < 2):
        return False
    raise UserError(
        f"{photos.root} may hold one person or one person a file: its file names and its faces do not settle that. "
        f"Give {option('identity', person)} for one person, or {option('flat', True)} for one a file."
    )


def name_loose_photos(photos: Manifest, source: Path, gallery: Gallery, embedder: Embedder) -> Manifest:
    """`photos` lists `source`, a photo or a folder without subfolders, with each file's stem as its identity."""
    enrolled = [str(name) for name in gallery.names]
    person = None
    if source.is_dir():
        folder = all_of(photos, source.resolve().name).names[0]
        if _is_one_persons(photos, folder, gallery, enrolled, embedder):
            person = folder
    if person is None and len(photos) == 1:
        person = _one_photo(photos, gallery, enrolled, embedder)
    if person is None:
        note(f"{source}: enrolling one person a file")
        return photos
    note(f"{source}: enrolling as {person}")
    return all_of(photos, person)
