"""A gallery's threshold: measured on real strangers if it has met any, and else estimated from its own people."""

from dataclasses import dataclass, field

import numpy as np

from insightface_cb.gallery.admission import check_model
from insightface_cb.gallery.contents import STRANGER, Photos, View, new_revision
from insightface_cb.gallery.snapshot import Snapshot, check_width
from insightface_cb.gallery.store.database import Database
from insightface_cb.gallery.thresholds import (
    NoThreshold,
    SampledGallery,
    SourcePhotos,
    StrangerDistances,
    distances_of_strangers,
    estimate_threshold,
    photos_needed,
    share_found,
    threshold_from,
)
from insightface_cb.system.progress import note


@dataclass(frozen=True)
class Calibration:
    """`fpir` is a target, which `threshold` is expected to meet in this gallery of so many `identities`."""

    fpir: float
    threshold: float
    identities: int
    found: float | None  # the estimated share of known people's photos that get their name
    strangers: int  # photos of real ones that it was measured on; 0 if it is an estimate from the gallery's own
    enrolled: list[tuple[str, str]] = field(default_factory=list)  # a stranger who seems enrolled, and as whom


def _sampled(view: View, snapshot: Snapshot) -> SampledGallery:
    if not snapshot.names:
        raise NoThreshold("the gallery is empty, and it takes 3 people to see how alike a model makes strangers")
    register = view.register()

    def photos_of(label: int) -> SourcePhotos:
        states = register.states_of(label)
        return SourcePhotos(register.features[states["photo"]], states["kept"], states["confirmed"])

    scale = view.header.scale or register.scale()
    return SampledGallery(snapshot.vectors, snapshot.labels, view.header.sampling, scale, photos_of)


def _measured(view: View, fpir: float) -> float | None:
    """Each person who changed since is another chance of a false match, so the target tightens by their share."""
    stored = view.strangers()
    if stored is None or view.header.strangers_at is None:
        return None
    changed, identities = view.header.strangers_at
    growth = 1 + (view.header.changed - changed) / identities
    return threshold_from(StrangerDistances(stored["distance"], stored["person"]), fpir / growth)


def threshold(view: View, snapshot: Snapshot, fpir: float) -> float:
    photos_needed(fpir)
    measured = _measured(view, fpir)
    if measured is not None:
        return measured
    if view.header.strangers_at:
        note("The real strangers are now too few for this FPIR, so the threshold is an estimate.")
    return estimate_threshold(_sampled(view, snapshot), fpir)


def described(view: View, snapshot: Snapshot, fpir: float, limit: float) -> Calibration:
    stored = view.strangers()
    strangers = len(stored) if stored is not None and _measured(view, fpir) is not None else 0
    return Calibration(fpir, limit, len(snapshot.names), share_found(_sampled(view, snapshot), limit), strangers)


def on_strangers(database: Database, photos: Photos, fpir: float) -> Calibration:
    """Only their distances are kept. Unusable faces do not count, as they never get a name."""
    header, source = database.header, photos.source or "the strangers"
    check_model(header.model, photos.model, source)
    check_width(header.width, photos.features, source)
    photos = photos.usable(database.usability() or photos.usability)
    snapshot = database.snapshot()
    gallery = _sampled(database, snapshot)
    found = distances_of_strangers(gallery, photos.features, photos.labels, fpir)
    limit = threshold_from(found, fpir)
    assert limit is not None  # too few were refused
    database.set_strangers(np.rec.fromarrays([found.distances, found.people], dtype=STRANGER))
    header.strangers_at = header.changed, header.identities
    header.thresholds = {fpir: limit}
    header.revision = new_revision()
    database.write_header()
    enrolled = [(photos.names[photos.labels[row]], str(snapshot.names[label])) for row, label in found.enrolled]
    return Calibration(fpir, limit, header.identities, share_found(gallery, limit), len(found.distances), enrolled)
