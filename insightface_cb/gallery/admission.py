"""Adding photos: which may come in, as whose, and in place of which that are there already."""

import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress, groupby

import numpy as np

from insightface_cb.errors import UserError, option, some
from insightface_cb.gallery.changes import Edit
from insightface_cb.gallery.contents import Photos, Refusal, blocks_of
from insightface_cb.gallery.methods.robust import Verdict, judge
from insightface_cb.gallery.methods.sampling import MAX_PER_IDENTITY
from insightface_cb.gallery.scale import Scale, canonical_order
from insightface_cb.gallery.search import nearest
from insightface_cb.gallery.snapshot import check_width
from insightface_cb.gallery.store.corrections import ALL, DROPPED, REMOVED
from insightface_cb.gallery.store.database import Database, Photo
from insightface_cb.metrics.vectors import unit
from insightface_cb.system.digests import same_model
from insightface_cb.system.progress import note

# Distances between unit vectors of one photo, embedded twice.
_ROUNDING, _OTHER_DEVICE = 1e-4, 1e-2
_SAMPLE = 200  # people on each side, to compare two models by
_FEWEST = 3
_MISFIT = 0.45  # a similarity; people who look alike stay well below it


def check_model(ours: str | None, theirs: str | None, source: object) -> None:
    if ours and theirs and not same_model(ours, theirs):
        raise UserError(
            f"The vectors of {source} are from model {theirs}, and the gallery's from {ours}. "
            "Use its model, with the same mirroring, input range and channels."
        )


def _usual_cosine(people: np.ndarray) -> float:
    return float(np.median((people @ people.T)[np.triu_indices(len(people), 1)]))


def _check_scale(database: Database, photos: Photos, source: object) -> None:
    """Under one model, strangers are as alike within the gallery, within the newcomers, and between the two."""
    names = database.some_names(_SAMPLE)
    if len(names) < _FEWEST:
        return
    states = [database.states(name) for name in names]
    enrolled = unit(database.features()[np.array([mine["photo"][mine["kept"]][0] for mine in states])])
    first_rows = np.unique(photos.labels, return_index=True)[1]
    arriving = unit(photos.features[first_rows[:: len(first_rows) // _SAMPLE + 1]])
    usual = _usual_cosine(enrolled)
    room = max(1 - usual, 1e-6)
    between = float(np.median(enrolled @ arriving.T))
    if (usual - between) / room > _MISFIT + 1 / len(enrolled):
        found = f"they have {between:.2f} with its people"
    elif len(arriving) >= _FEWEST and (_usual_cosine(arriving) - usual) / room > _MISFIT:
        found = f"those in them have {_usual_cosine(arriving):.2f}"
    else:
        return
    raise UserError(
        f"The vectors of {source} do not fit the gallery's scale: its different people have a cosine of about "
        f"{usual:.2f}, and {found}. They seem to come from another model, or to be one person under many names. "
        "Embed both with one model."
    )


def _vectors(photos: list[Photo]) -> np.ndarray:
    return unit(np.stack([photo.vector for photo in photos]))


def _judged(vectors: np.ndarray, scale: Scale, confirmed: np.ndarray | None = None) -> tuple[np.ndarray, bool]:
    """The robust method's verdicts, with a near-copy's that of its original, and whether they are contested."""
    order = canonical_order(vectors)
    judged = judge(vectors[order], scale, None if confirmed is None else confirmed[order])
    return judged.verdicts[judged.originals][np.argsort(order)], judged.contested


def clearly_same(scale: Scale) -> float:
    """A similarity that one person's photos usually pass, and strangers' hardly ever."""
    return max(scale.own / 2, 3.5 * scale.std)


def someone_else(old: list[Photo], new: list[Photo], scale: Scale) -> np.ndarray:
    """Which `new` photos would take the name from the `old` ones, or share it as a second person.

    A lone wrong photo does neither: it comes in and is pruned, as in a build.
    """
    nobody = np.zeros(len(new), bool)
    if not old or not new or len(old) + len(new) > MAX_PER_IDENTITY:
        return nobody
    vectors = _vectors(old + new)
    before, was_contested = _judged(vectors[: len(old)], scale, np.array([photo.confirmed for photo in old]))
    if was_contested:
        return nobody
    owners = np.concatenate([before <= Verdict.UNSURE, nobody])
    verdicts, contested = _judged(vectors, scale)
    if contested or (verdicts[owners] <= Verdict.UNSURE).mean() <= 0.5:
        return scale.fits(vectors, owners)[len(old) :] < clearly_same(scale)
    return verdicts[len(old) :] == Verdict.SECOND_PERSON


def _superseded(old: list[Photo], new: list[Photo]) -> set[int | None]:
    """The numbers of the `old` photos that come again: at the same path, or with the same vector at another."""
    old_paths, new_paths = ({photo.path for photo in photos if photo.path} for photos in (old, new))
    numbers = {photo.number for photo in old if photo.path in new_paths}
    others = [photo for photo in old if photo.path not in new_paths]
    elsewhere = [photo for photo in new if photo.path not in old_paths]
    if others and elsewhere:
        for photo, closest, distance in zip(others, *nearest(_vectors(elsewhere), _vectors(others)), strict=True):
            same_file = photo.path and posixpath.basename(photo.path) == posixpath.basename(elsewhere[closest].path)
            if distance < (_OTHER_DEVICE if same_file else _ROUNDING):
                numbers.add(photo.number)
    return numbers


def _is_unchanged(old: Photo, new: Photo) -> bool:
    return new.path in ("", old.path) and new.stamp in ((0, 0), old.stamp) and np.array_equal(old.vector, new.vector)


class Admission:
    """One `add`. A correction gives way only to what is added alone: one person, or one photo."""

    def __init__(self, edit: Edit, photos: Photos, *, confirm: bool, sync: bool) -> None:
        self._edit = edit
        self._database = edit.database
        self._change = edit.change
        self._confirm = confirm
        self._one_person = len({*photos.names, *(refusal.identity for refusal in photos.failed)}) == 1
        self._one_photo = len(photos.labels) + len(photos.failed) == 1
        self._source = self._database.key(photos.source) if photos.source else None
        self._photos = self._checked(photos)
        # The source's photos that have not come again so far: their identity's key, and their path.
        self._leaving = self._database.from_source(photos.source) if sync and photos.source else {}
        self._arrived: set[int | None] = set()
        self._relabelled: list[tuple[int, Photo, str]] = []
        self.gained: list[str] = []  # the people who have new faces

    def _checked(self, photos: Photos) -> Photos:
        header, source = self._edit.header, photos.source or "features"
        check_model(header.model, photos.model, source)
        check_width(header.width, photos.features, source)
        if not (header.model and photos.model):
            _check_scale(self._database, photos, source)
        if not header.identities:
            header.name_type = photos.name_type
        header.width = photos.features.shape[1]
        header.model = header.model or photos.model
        usability = self._database.usability()
        if photos.usability and not usability:
            self._database.set_usability(photos.usability)
        return photos.usable(usability or photos.usability)

    def _read(self, rows: np.ndarray) -> Iterator[Photo]:
        photos = self._photos
        for block in blocks_of(rows):
            stamps = np.zeros((len(block), 2), int) if photos.stamps is None else photos.stamps[block]
            vectors = np.asarray(photos.features[block], np.float32)
            for path, vector, (size, time) in zip(photos.paths(block), vectors, stamps.tolist(), strict=True):
                yield Photo(path, vector, (size, time), self._source)

    def _by_identity(self, names: list[str], labels: np.ndarray) -> Iterator[tuple[str, np.ndarray, list[Photo]]]:
        """Each identity, its rows and their photos. Rows with the label -1 are left out."""
        rows = np.flatnonzero(labels >= 0)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        for label, group in groupby(zip(rows, self._read(rows), strict=True), lambda pair: labels[pair[0]]):
            mine, photos = zip(*group, strict=True)
            yield names[label], np.array(mine), list(photos)

    def _destinations(self, name: str, photos: list[Photo]) -> list[str | None]:
        """Whose each photo is, after the owner's corrections; None if it stays out."""
        corrections = self._edit.corrections
        targets = corrections.under(name)
        own_key = self._database.key(name)
        is_enrolled = bool(len(self._database.states(name)))
        keys = [[key for key in corrections.keys_of(photo) if key in targets] for photo in photos]
        successor = self._database.name_of(targets.get(ALL, DROPPED))
        if successor and self._one_person and not any(keys):  # a former name may now be another person's
            strangers = someone_else(self._edit.photos(successor), photos, self._edit.scale())
            if strangers.all():
                return [name] * len(photos)
        destinations: list[str | None] = []
        for photo, known in zip(photos, keys, strict=True):
            target = targets[known[-1]] if known else targets.get(ALL, own_key)
            if known and any(key == own_key for key, _ in self._database.at_path(photo.path)):
                target = own_key  # a copy of it was corrected, and not the photo itself
            elif self._gives_way(target, is_enrolled):
                corrections.forget(name, known)
                target = own_key
            destinations.append(None if target in (DROPPED, REMOVED) else self._database.name_of(target) or name)
        return destinations

    def _gives_way(self, target: int, is_enrolled: bool) -> bool:
        if target == REMOVED:
            return self._one_person
        return self._one_photo and (target == DROPPED or is_enrolled)

    def _routed(self) -> tuple[list[str], np.ndarray]:
        """The names and the labels after the owner's corrections, with -1 for a photo that stays out."""
        photos = self._photos
        label_of = {name: label for label, name in enumerate(photos.names)}
        labels = photos.labels.astype(np.int64)
        corrected = np.array([bool(self._edit.corrections.under(name)) for name in photos.names], bool)
        for name, rows, mine in self._by_identity(photos.names, np.where(corrected[labels], labels, -1)):
            destinations = self._destinations(name, mine)
            labels[rows] = [-1 if to is None else label_of.setdefault(to, len(label_of)) for to in destinations]
        self._change.skipped = int((labels < 0).sum())
        return list(label_of), labels

    def _admitted(self, name: str, old: list[Photo], new: list[Photo]) -> tuple[list[Photo], list[Photo]]:
        """The old photos and the new ones that may join them, each confirmed or not."""
        if not old:
            self.gained.append(name)
            return old, new
        closest, distances = nearest(_vectors(old), _vectors(new))
        is_new = distances >= _OTHER_DEVICE
        familiar = [replace(new[at], confirmed=old[closest[at]].confirmed) for at in np.flatnonzero(~is_new)]
        unseen = list(compress(new, is_new))
        if not unseen:
            return old, familiar
        coming_again = _superseded(old, new)
        staying = [photo for photo in old if photo.number in coming_again or photo.number not in self._leaving]
        strangers = someone_else(staying, unseen, self._edit.scale())
        joining = list(compress(unseen, ~strangers))
        if self._confirm and strangers.any():
            old = self._edit.vouched(name, old)
            familiar = [replace(new[at], confirmed=old[closest[at]].confirmed) for at in np.flatnonzero(~is_new)]
            joining += [replace(photo, confirmed=True) for photo in compress(unseen, strangers)]
        else:
            reason = f"held back, as it does not look like {name}. If it is, add it with {option('confirm', True)}"
            self._change.held_back += [Refusal(name, photo.path, reason) for photo in compress(unseen, strangers)]
        if joining:
            self.gained.append(name)
        return old, familiar + joining

    def _enrol(self, name: str, arriving: list[Photo]) -> None:
        old, new = self._admitted(name, self._edit.photos(name), arriving)
        superseded = _superseded(old, new)
        by_vector: dict[bytes, list[Photo]] = {}
        for photo in old:
            if photo.number in superseded:
                by_vector.setdefault(photo.vector.tobytes(), []).append(photo)
        photos = [photo for photo in old if photo.number not in superseded]
        self._change.replaced += len(superseded)
        self._change.added += len(new)
        for photo in new:
            candidates = by_vector.get(photo.vector.tobytes(), [])
            same = next((each for each in candidates if _is_unchanged(each, photo)), None)
            if same:
                candidates.remove(same)
            else:
                self._note_other_owners(name, photo)
            if same and any(photo.stamp):  # the file was not embedded again
                self._change.replaced -= 1
                self._change.added -= 1
            photos.append(same or photo)
        self._edit.set_photos(name, photos)
        paths = {photo.path for photo in arriving if photo.path}
        self._arrived |= superseded | {photo.number for photo in old if photo.path in paths}
        self._arrived |= set(self._edit.states(name)["photo"].tolist()) - {photo.number for photo in old}

    def _note_other_owners(self, name: str, photo: Photo) -> None:
        """A relative path is only a label, which anybody's photo may share."""
        if not os.path.isabs(photo.path):
            return
        for key, other in self._database.at_path(photo.path):
            before, after = _vectors([other, photo])
            if key != self._database.key(name) and np.linalg.norm(before - after) < _OTHER_DEVICE:
                self._relabelled.append((key, other, name))

    def _take_from(self, key: int, numbers: set[int | None]) -> str:
        name = self._database.name_of(key)
        assert name is not None
        self._edit.set_photos(name, [photo for photo in self._edit.photos(name) if photo.number not in numbers])
        return name

    def _move_relabelled(self) -> None:
        """A picture that comes again unchanged under another name leaves its first person."""
        moving = [each for each in self._relabelled if each[1].number not in self._arrived]
        for key, photo, to in moving:
            name = self._take_from(key, {photo.number})
            is_leaving = self._leaving.pop(photo.number or 0, None) is not None
            if not is_leaving and not len(self._edit.states(name)):
                raise UserError(
                    f"{photo.path} is in the gallery already, unchanged, as a photo of {name}, who would be left "
                    f"with none. Give a photo of the new person, or rename or remove {name} first."
                )
            if self._one_person:
                self._edit.corrections.send(name, photo, to)
        self._change.replaced += len(moving)
        self._change.moved = len(moving)
        if moving:
            paths = some(photo.path for _, photo, _ in moving)
            note(f"moved to another person, as they came again unchanged under that name: {paths}")

    def _remove_leaving(self) -> None:
        """A photo that is still there and now gives no face keeps its old vector."""
        failed = {refusal.path for refusal in self._photos.failed if refusal.path}
        by_identity: dict[int, set[int | None]] = {}
        for number, (key, path) in self._leaving.items():
            if number not in self._arrived and path not in failed:
                by_identity.setdefault(key, set()).add(number)
        for key, numbers in by_identity.items():
            self._take_from(key, numbers)
            self._change.removed += len(numbers)

    def _may_be_listed(self, name: str) -> bool:
        """The name of someone who was removed goes in no file."""
        return self._one_person or self._edit.corrections.under(name).get(ALL) != REMOVED

    def run(self) -> None:
        for name, _, photos in self._by_identity(*self._routed()):
            self._enrol(name, photos)
        self._move_relabelled()
        self._remove_leaving()
        self._change.failed = [refusal for refusal in self._photos.failed if self._may_be_listed(refusal.identity)]
