"""Build a gallery folder, add to it, remove from it and change its method."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.gallery.duplicates import same_person
from insightface_cb.gallery.faces import check_model
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.resampling import Resampling, untouched_labels
from insightface_cb.gallery.storage import matching, replacing
from insightface_cb.gallery.storage.folder import KIND, Sources, open_gallery, read_meta
from insightface_cb.gallery.storage.writing import Written, write_gallery, write_sources
from insightface_cb.system import files, outputs

MAX_COMPARED = 100_000  # people among whom a build looks for doubles, which takes time in their square


@dataclass(frozen=True)
class GalleryState:
    """A gallery folder after a change."""

    method: str
    identities: int
    vectors: int
    sources: int
    pruned: int  # sources that the method left out
    resampled_identities: int
    added: int = 0
    replaced: int = 0
    removed: int = 0
    same_person: list[tuple[str, str]] | None = None  # pairs of names that seem to be one person, if looked for


@dataclass(frozen=True)
class Stored:
    gallery: Gallery
    sources: Sources


@dataclass(frozen=True)
class Arrival:
    sources: Sources | None  # None if the gallery has them all
    model: str | None
    unchanged: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # the gallery's rows that came again


# Given a folder for scratch files and failed.csv, and the gallery so far: what is to be enrolled.
Enrolment = Callable[[Path, Stored | None], Arrival]


def _state(written: Written, sampling: Sampling) -> GalleryState:
    pruned = int((~written.kept).sum())
    sizes = written.identities, written.vectors, len(written.kept), pruned, written.resampled
    return GalleryState(sampling.method, *sizes)


def _doubled(sources: Sources, work: Resampling, written: Written) -> list[tuple[str, str]] | None:
    if written.identities > MAX_COMPARED:
        return None
    names = sources.manifest.names
    doubles = same_person(sources.features, work.labels, written.kept, work.scale)
    return [(names[double.first], names[double.second]) for double in doubles]


def build(folder: Path, enrolment: Enrolment, sampling: Sampling, discard_changes: bool) -> GalleryState:
    outputs.recover(folder)
    with outputs.output_folder(folder, KIND) as stage:
        new = enrolment(stage, None).sources
        assert new is not None
        if not discard_changes:
            replacing.check_nothing_undone(folder, new.manifest, new.features)
        sources = write_sources(stage, [(new, np.arange(len(new)))], new.model)
        work = Resampling.plan(sources.features, sources.manifest.labels, sampling)
        written = write_gallery(stage, sources, work, edited=False, integer_names=False)
        doubled = _doubled(sources, work, written)
    return replace(_state(written, sampling), same_person=doubled)


@contextmanager
def _opened(folder: Path) -> Iterator[Stored]:
    """The gallery, with nobody else changing it."""
    if not read_meta(folder):
        open_gallery(folder)  # says why not, before a lock makes the folders above it
    with files.locked(folder):
        gallery = open_gallery(folder, photos=True)
        assert gallery.origin is not None
        assert gallery.origin.sources is not None
        yield Stored(gallery, gallery.origin.sources)


def _has_integer_names(old: Stored, now: Sources) -> bool:
    """A gallery that Python saved with numbers for names keeps them, while every name is one."""
    if not isinstance(old.gallery.names[0], int):
        return False
    return all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in now.manifest.names)


def _rewrite(stage: Path, old: Stored, gone: np.ndarray, new: Sources | None, model: str | None) -> GalleryState:
    manifest = old.sources.manifest
    staying = np.flatnonzero(~gone)
    parts = [(old.sources, staying)]
    touched = {manifest.names[label] for label in np.unique(manifest.labels[gone])}
    if new is not None:
        parts.append((new, np.arange(len(new))))
        touched.update(new.manifest.names)
    sources = write_sources(stage, parts, model)
    was = untouched_labels(sources.manifest.names, manifest.names, touched)
    earlier = old.gallery.carried_over(staying, len(sources) - len(staying), was)
    work = Resampling.plan(sources.features, sources.manifest.labels, old.gallery.sampling, earlier)
    edited = True if touched else old.gallery.edited
    return _state(write_gallery(stage, sources, work, edited, _has_integer_names(old, sources)), work.sampling)


def add(folder: Path, enrolment: Enrolment, source: object) -> GalleryState:
    with _opened(folder) as old, outputs.staged(folder, KIND) as stage:
        arrival = enrolment(stage, old)
        check_model(old.gallery.model, arrival.model, source)
        new = arrival.sources
        gone = np.zeros(len(old.sources), bool)
        if new is not None:
            old.gallery.check_width(new.features, source)
            gone = matching.replaced_rows(old.sources, new, arrival.unchanged)
        state = _rewrite(stage, old, gone, new, old.gallery.model or arrival.model)
    return replace(state, added=len(new or ()), replaced=int(gone.sum()))


def remove(folder: Path, identities: Sequence[str], photos: Sequence[str], of: str | None) -> GalleryState:
    with _opened(folder) as old:
        gone = matching.removed_rows(folder, old.sources.manifest, identities, photos, of)
        if gone.all():
            raise UserError("That would leave the gallery empty. Delete its folder instead.")
        with outputs.staged(folder, KIND) as stage:
            state = _rewrite(stage, old, gone, None, old.gallery.model)
    return replace(state, removed=int(gone.sum()))


def resample(folder: Path, sampling: Sampling) -> GalleryState:
    with _opened(folder) as old, outputs.staged(folder, KIND) as stage:
        sources = write_sources(stage, [(old.sources, np.arange(len(old.sources)))], old.gallery.model)
        work = Resampling.plan(sources.features, sources.manifest.labels, sampling)
        written = write_gallery(stage, sources, work, old.gallery.edited, _has_integer_names(old, sources))
    return _state(written, sampling)
