"""Where else in a gallery some people probably show. It reads everybody's vectors, but only a few people's photos."""

from collections.abc import Iterator

import numpy as np

from insightface_cb.gallery.changes import Lookalike
from insightface_cb.gallery.contents import blocks_of
from insightface_cb.gallery.duplicates import Centres, alike
from insightface_cb.gallery.methods.robust import Verdict
from insightface_cb.gallery.store.database import Database, Photo
from insightface_cb.metrics.vectors import unit

MAX_PAIRS = 100_000**2 // 2  # of people; beyond this it is a job for `audit`
_NEAREST = 3  # other people whose photos are read, for each one asked about


def _centres(people: list[list[Photo]]) -> Centres:
    kept = [unit(np.stack([photo.vector for photo in photos if photo.kept])) for photos in people]
    return Centres(np.stack([vectors.mean(axis=0) for vectors in kept]), np.array([len(each) for each in kept]))


def _nearest_names(database: Database, names: list[str], means: np.ndarray) -> set[str]:
    """For each of these people, the few others whose vectors are most like their mean."""
    best = np.full((len(names), _NEAREST), -np.inf, np.float32)
    found = np.full((len(names), _NEAREST), "", object)
    row_of = {name: row for row, name in enumerate(names)}
    for owners, vectors in database.scan():
        scores = means @ unit(vectors).T
        for column, owner in enumerate(owners):
            if owner in row_of:
                scores[row_of[owner], column] = -np.inf
        scores = np.hstack([best, scores])
        columns = np.argpartition(scores, -_NEAREST, axis=1)[:, -_NEAREST:]
        best = np.take_along_axis(scores, columns, axis=1)
        earlier = np.take_along_axis(found, columns.clip(max=_NEAREST - 1), axis=1)
        found = np.where(columns < _NEAREST, earlier, np.array(owners, object)[(columns - _NEAREST).clip(min=0)])
    return set(found.ravel()) - {""}


class Lookalikes:
    """Of `people`, each with their photos. They need not be in the gallery, and it must not be empty."""

    def __init__(self, database: Database, people: dict[str, list[Photo]]) -> None:
        self._database = database
        self._names = list(people)
        self._centres = _centres(list(people.values()))
        self._scale = database.header.scale or database.register().scale()
        self._near = sorted(_nearest_names(database, self._names, self._centres.means))

    def identities(self) -> list[Lookalike]:
        if not self._near:
            return []
        others = _centres([self._database.photos(self._database.states(name)) for name in self._near])
        same = alike(self._centres, others, self._scale, len(self._names) * self._database.header.identities)
        pairs = ((self._names[one], self._near[other]) for one, other in np.argwhere(same))
        return [Lookalike(name, other) for name, other in pairs if name != other]

    def everywhere(self) -> list[Lookalike]:
        """Whole identities, and then single photos of the others."""
        whole = self.identities()
        pairs = {(each.identity, each.other) for each in whole}
        return whole + [each for each in self._photos() if (each.identity, each.other) not in pairs]

    def _photos(self) -> Iterator[Lookalike]:
        """Among the photos that no vector stands for, and those of the nearest people."""
        register = self._database.register()
        suspect = ~register.states["kept"]
        if self._database.header.sampling.robust:
            suspect &= register.states["cluster"] != Verdict.COPY
        near = set(self._near)
        suspect |= np.array([name in near for name in register.names])[register.labels]
        for positions in blocks_of(np.flatnonzero(suspect)):
            photos = Centres(unit(register.features[register.states["photo"][positions]]), np.ones(len(positions)))
            same = alike(self._centres, photos, self._scale, len(self._names) * int(suspect.sum()))
            people, columns = np.nonzero(same)
            for person, (other, path) in zip(people, register.rows(positions[columns]), strict=True):
                yield Lookalike(self._names[person], other, path)
