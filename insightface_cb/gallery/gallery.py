"""The gallery: the one way to build it, change it, and ask it who someone is.

What reads photos is imported when it is first used, so that a gallery of arrays needs no OpenCV.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from insightface_cb.data.decisions import read_decisions
from insightface_cb.errors import UserError, option
from insightface_cb.gallery import calibration
from insightface_cb.gallery.admission import Admission, check_model
from insightface_cb.gallery.calibration import Calibration
from insightface_cb.gallery.changes import Change, Edit
from insightface_cb.gallery.contents import Contents, Header, Photos, Refusal, View, blocks_of, checked_name, stacked
from insightface_cb.gallery.lookalikes import MAX_PAIRS, Lookalikes
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.replacement import check_nothing_lost
from insightface_cb.gallery.snapshot import Identified, Snapshot
from insightface_cb.gallery.store.database import Database
from insightface_cb.gallery.store.folder import Folder, is_gallery
from insightface_cb.gallery.store.memory import Memory
from insightface_cb.metrics.usability import Usability
from insightface_cb.specs import DEFAULT_FPIR
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note

if TYPE_CHECKING:
    from insightface_cb.models.embedder import ModelLike


@dataclass(frozen=True)
class _Moment:
    """All that a search needs, of one revision."""

    header: Header
    snapshot: Snapshot
    usability: Usability | None


def _names(identities: Any) -> list[str]:
    """Of one identity, or of several."""
    several = isinstance(identities, Iterable) and not isinstance(identities, str | bytes)
    return list(dict.fromkeys(map(checked_name, identities if several else [identities])))


class Gallery:
    """Make one with `build`, `load` or `open`. Threads may share it: a search sees a change whole or not at all."""

    def __init__(self, home: Memory | Folder) -> None:
        self._home = home
        self._lock = threading.RLock()
        self._moment: _Moment | None = None
        self._saved: dict[str, str] = {}  # the revision that each folder had when this gallery last read or wrote it
        self._source: str | None = None
        self._failed: Sequence[Refusal] = ()

    # Making and keeping one

    @classmethod
    def build(
        cls, features: np.ndarray, identities: Sequence[Any] | np.ndarray, method: str | None = None, **options: Any
    ) -> "Gallery":
        """In memory, from a copy of N × d features of any length, and their N identities.

        The options are `Sampling`'s. The method is "robust", or "prungen" if one of that one's parameters is given.
        """
        sampling = Sampling.chosen(method, **options)
        photos = Photos.of_arrays(features, identities)
        if isinstance(features, np.memmap):
            own = stacked(features[rows] for rows in blocks_of(np.arange(len(features))))
        else:
            own = np.array(photos.features, np.float32)
        return cls.of_photos(replace(photos, features=own), sampling)

    @classmethod
    def of_photos(cls, photos: Photos, sampling: Sampling) -> "Gallery":
        """As `build`, from usable faces whose features will not change."""
        gallery = cls(Memory(Contents.sampled_from(photos, sampling)))
        gallery._source = photos.source
        gallery._failed = photos.failed
        return gallery

    @classmethod
    def load(cls, path: AnyPath) -> "Gallery":
        """A copy of a folder's gallery. Changes to either do not reach the other, until `save`."""
        folder = Folder(as_path(path))
        with folder.reading() as view:
            if isinstance(view, Contents):
                view.photos.paths(np.zeros(1, int))  # reads their list, while the folder has it
            gallery = cls(Memory(view))
            gallery._saved[str(folder.path.resolve())] = view.header.revision
        return gallery

    @classmethod
    def open(cls, path: AnyPath, *, create: bool = True) -> "Gallery":
        """The folder's own gallery: a change is written at once, and a search sees those of other processes.

        Where there is none, it starts one that is empty, unless not to `create`.
        """
        folder = Folder(as_path(path))
        if create and not is_gallery(folder.path):
            folder.create(Contents.empty(Sampling.chosen()))
        with folder.reading():
            return cls(folder)

    def save(self, path: AnyPath, *, discard_changes: bool = False) -> None:
        """Write the command's folder. What a gallery there would lose is refused, unless `discard_changes`."""
        folder = Folder(as_path(path))
        place = str(folder.path.resolve())
        if isinstance(self._home, Folder) and self._home.path.resolve() == folder.path.resolve():
            self._home.write_lists()
            return
        with self._home.reading() as view:

            def check() -> None:
                if not discard_changes and is_gallery(folder.path):
                    with folder.reading() as old:
                        self._check_replacing(path, old, view, self._saved.get(place))

            folder.replace_with(view, self._failed, check)
            self._saved[place] = view.header.revision

    def _check_replacing(self, path: AnyPath, old: View, new: View, known: str | None) -> None:
        if old.header.revision in (*self._saved.values(), new.header.revision):
            return
        if known:
            raise UserError(
                f"{path} has changed since this gallery was loaded or saved, and saving would undo that. "
                f"Load it again and repeat your changes, or give {option('discard_changes', True)}."
            )
        register = new.register()
        failed = [(refusal.identity, refusal.path) for refusal in self._failed]
        photos = chain(register.rows(np.arange(len(register.states))), failed)
        check_nothing_lost(path, old, self._source, chain(register.names, (name for name, _ in failed)), photos)

    def reading(self) -> AbstractContextManager[Contents | Database]:
        """Everything that it holds, as at one moment. Changes wait until the block ends."""
        return self._home.reading()

    @contextmanager
    def as_database(self) -> Iterator[Database]:
        """As `reading`, for looking things up. Arrays are first put in a temporary database."""
        with self.reading() as view:
            if isinstance(view, Database):
                yield view
            else:
                with Memory(view).writing() as database:
                    yield database

    # Changing it

    @contextmanager
    def _editing(self, failed: list[Refusal] | None = None) -> Iterator[Edit]:
        """All of a change is made, or none."""
        with self._home.writing(failed) as database:
            edit = Edit(database)
            yield edit
            edit.finish()
        self._failed = ()

    def add(self, features: np.ndarray, identities: Any, *, confirm: bool = False) -> Change:
        """Add N × d features, with N identities or one for all. A vector that its person has already counts once.

        Those that seem to show someone else than the enrolled person are held back, unless you `confirm` them.
        """
        features = np.atleast_2d(features)
        if np.ndim(identities) == 0:
            identities = [identities] * len(features)
        photos = Photos.of_arrays(features, identities)
        with self.reading() as view:
            is_text = view.header.name_type == "str"
            if view.header.identities and is_text != (photos.name_type == "str"):
                kind = "text" if is_text else "numbers"
                raise UserError(f"The gallery's identities are {kind}, and {identities[0]!r} is another type.")
        change = self.add_photos(photos, confirm=confirm, compare=False)
        if change.held_back or change.failed or change.skipped:
            note(change.left_out())
        return change

    def add_photos(self, photos: Photos, *, confirm: bool = False, sync: bool = False, compare: bool = True) -> Change:
        """`sync` removes what has left their source. `compare` looks for the new faces under everybody's name."""
        failed: list[Refusal] = []
        with self._editing(failed if photos.source else None) as edit:
            admission = Admission(edit, photos, confirm=confirm, sync=sync)
            admission.run()
            failed += edit.change.failed + edit.change.held_back
            edit.finish()
            if compare and len(admission.gained) * edit.header.identities <= MAX_PAIRS:
                people = {name: edit.photos(name) for name in admission.gained}
                found = Lookalikes(edit.database, people).identities() if people else []
                edit.change.same_person = [(each.identity, each.other) for each in found]
        return edit.change

    def enrol(self, photo: np.ndarray | bytes, identity: Any, model: "ModelLike", *, confirm: bool = False) -> Change:
        """Add the subject of a photo, which is as in `identify_faces`. One that is not enrolled raises `UserError`."""
        from insightface_cb.gallery.faces import subject_of
        from insightface_cb.models.embedder import as_embedder
        from insightface_cb.models.usability import measure_usability

        embedder = as_embedder(model)
        check_model(self.header.model, embedder.fingerprint, "the photo")
        photos = subject_of(photo, identity, embedder)
        usability = self.usability() or measure_usability(embedder)
        change = self.add_photos(replace(photos, usability=usability), confirm=confirm)
        if change.held_back:
            raise UserError(f"The photo was {change.held_back[0].reason}.")
        return change

    def remove(
        self, identity: Any = (), *, photos: Sequence[AnyPath] = (), of: Any = None, compare: bool = False
    ) -> Change:
        """Remove one identity or a list of them, and single `photos`; `of` says whose, where several have that path.

        `compare` looks for those people under the other names.
        """
        with self._editing() as edit:
            removed = edit.remove(_names(identity), list(map(str, photos)), None if of is None else checked_name(of))
            edit.finish()
            if compare:
                edit.change.still_shown = []
            if compare and removed and edit.header.identities:
                edit.change.still_shown = Lookalikes(edit.database, removed).everywhere()
        return edit.change

    def rename(self, old: Any, new: Any) -> Change:
        with self._editing() as edit:
            edit.rename(checked_name(old), checked_name(new))
        return edit.change

    def merge(self, keep: Any, others: Any) -> Change:
        """Make one other identity, or a list of them, part of `keep`."""
        with self._editing() as edit:
            edit.merge(checked_name(keep), _names(others))
        return edit.change

    def apply(self, decisions: AnyPath) -> Change:
        """Carry out a file of `action,identity,path,to`."""
        file = as_path(decisions)
        lines = read_decisions(file)
        with self._editing() as edit:
            edit.apply(lines, file)
        return edit.change

    def resample(self, method: str | None = None, **options: Any) -> Change:
        """Change the method, which is given as in `build`."""
        sampling = Sampling.chosen(method, **options)
        with self._editing() as edit:
            edit.resample(sampling)
        return edit.change

    # Thresholds

    def _moment_of(self, view: View) -> _Moment:
        with self._lock:
            known = self._moment
            if known is None or known.header.revision != view.header.revision:
                known = self._moment = _Moment(view.header, view.snapshot(), view.usability())
            return known

    def _now(self) -> _Moment:
        with self.reading() as view:
            return self._moment_of(view)

    def _with_threshold(self, threshold: float | None, fpir: float) -> tuple[_Moment, float]:
        if threshold is not None:
            if not threshold >= 0:
                raise UserError(f"{option('threshold', threshold)} is not a distance. Give one from 0 to 2.")
            return self._now(), threshold
        with self.reading() as view, self._lock:
            moment = self._moment_of(view)
            known = moment.header.thresholds
            known |= view.header.thresholds
            if fpir in known:
                return moment, known[fpir]
            known[fpir] = calibration.threshold(view, moment.snapshot, fpir)
        self._home.remember(moment.header.revision, fpir, known[fpir])
        return moment, known[fpir]

    def calibrate(self, fpir: float = DEFAULT_FPIR, *, strangers: np.ndarray | None = None) -> float:
        """A threshold that aims to name at most the share `fpir` of strangers.

        It is estimated from the gallery's people, or measured on features of real `strangers`, one for each.
        """
        if strangers is None:
            return self._with_threshold(None, fpir)[1]
        strangers = np.atleast_2d(strangers)
        return self.calibration(fpir, Photos.of_arrays(strangers, np.arange(len(strangers)))).threshold

    def calibration(self, fpir: float = DEFAULT_FPIR, strangers: Photos | None = None) -> Calibration:
        """As `calibrate`, with the share of known people that the threshold finds."""
        if strangers is not None:
            with self._home.writing() as database:
                return calibration.on_strangers(database, strangers, fpir)
        threshold = self.calibrate(fpir)
        with self.reading() as view:
            return calibration.described(view, self._moment_of(view).snapshot, fpir, threshold)

    # Searching it

    def search(self, probes: np.ndarray, source: object = "probes") -> tuple[np.ndarray, np.ndarray]:
        """Each probe's nearest position in `names`, and its distance. `source` names the probes in an error."""
        snapshot = self._now().snapshot
        if not snapshot.names:
            raise UserError("The gallery is empty. Add somebody first.")
        rows, distances = snapshot.nearest(snapshot.checked(probes, source), 1)
        return snapshot.labels[rows[:, 0]], distances[:, 0]

    def identify(
        self, probes: np.ndarray, threshold: float | None = None, fpir: float = DEFAULT_FPIR, source: object = "probes"
    ) -> tuple[list[Any], np.ndarray]:
        """Each probe's identity or None, and its distance. `rank` also says why there is no name."""
        moment, limit = self._with_threshold(threshold, fpir)
        return moment.snapshot.identities(moment.snapshot.checked(probes, source), limit, moment.usability)

    def rank(
        self,
        probes: np.ndarray,
        top: int = 5,
        *,
        threshold: float | None = None,
        fpir: float = DEFAULT_FPIR,
        source: object = "probes",
    ) -> list[Identified]:
        """As `identify`, with each probe's status and its `top` nearest people."""
        return self.answers(probes, top, threshold, fpir, source)[1]

    def answers(
        self,
        probes: np.ndarray,
        top: int,
        threshold: float | None,
        fpir: float,
        source: object,
        model: str | None = None,
        usability: Usability | None = None,
    ) -> tuple[float, list[Identified]]:
        """The threshold, and `rank`'s answers. The probes' `model` is checked, and its check of faces is used."""
        if top < 1:
            raise UserError(f"{option('top', top)} asks for no candidate. Give 1 or more.")
        moment, limit = self._with_threshold(threshold, fpir)
        check_model(moment.header.model, model, source)
        probes = moment.snapshot.checked(probes, source)
        return limit, moment.snapshot.answers(probes, top, limit, moment.usability or usability)

    def usability(self) -> Usability | None:
        """The check of faces under its model, if it has met that model."""
        with self.reading() as view:
            return view.usability()

    def identify_faces(
        self,
        photo: np.ndarray | bytes,
        model: "ModelLike",
        *,
        top: int = 5,
        threshold: float | None = None,
        fpir: float = DEFAULT_FPIR,
    ) -> list[Identified]:
        """Every face of a photo, the main subject first, with its box, its status and its `top` candidates.

        `photo` is (H, W, 3) uint8 RGB, or the bytes of an image file. Open the model once, with `open_model`.
        """
        from insightface_cb.gallery.faces import faces_in_photo
        from insightface_cb.models.embedder import as_embedder
        from insightface_cb.models.usability import measure_usability

        embedder = as_embedder(model)
        moment = self._now()
        check_model(moment.header.model, embedder.fingerprint, "the photo")
        features, boxes = faces_in_photo(photo, embedder)
        if not boxes:
            return []
        usability = moment.usability or measure_usability(embedder)
        _, answers = self.answers(features, top, threshold, fpir, "the photo", embedder.fingerprint, usability)
        return [replace(answer, box=box) for answer, box in zip(answers, boxes, strict=True)]

    def to_faiss(self) -> Any:
        """An exact faiss index whose ids are positions in `names`. It takes unit probes, and squares its distances."""
        return self._now().snapshot.to_faiss()

    # What it holds now

    @property
    def names(self) -> list[Any]:
        return list(self._now().snapshot.names)

    @property
    def vectors(self) -> np.ndarray:
        """`vectors[i]` stands for `names[labels[i]]`."""
        return self._now().snapshot.vectors

    @property
    def labels(self) -> np.ndarray:
        return self._now().snapshot.labels

    @property
    def contested(self) -> list[Any]:
        """The identities whose photos show no clear majority. A probe that matches one gets no name."""
        snapshot = self._now().snapshot
        return [snapshot.names[label] for label in np.flatnonzero(snapshot.contested)]

    @property
    def kept(self) -> np.ndarray:
        """For each photo, in the order in which they came: False if the method left it out."""
        with self.reading() as view:
            register = view.register()
            return register.states["kept"][register.in_order_of_arrival()]

    @property
    def header(self) -> Header:
        with self.reading() as view:
            return replace(view.header, thresholds=dict(view.header.thresholds))

    @property
    def sampling(self) -> Sampling:
        return self.header.sampling
