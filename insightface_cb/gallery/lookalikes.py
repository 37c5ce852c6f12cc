"""Where else in a gallery some people probably show. It reads everybody's sketch, but only a few people's photos."""

from collections.abc import Iterator

import numpy as np

from insightface_cb.gallery.changes import Lookalike
from insightface_cb.gallery.duplicates import Centres, alike, beyond_chance, similarities
from insightface_cb.gallery.store.database import Database, Photo
from insightface_cb.metrics.vectors import unit

MAX_PAIRS = 100_000**2 // 2  # of people; beyond this it is a job for `audit`
_AT_ONCE = 256  # people
_WORTH_A_LOOK = 0.7  # of the similarity that is needed, as one vector of a person is less alike than their centre


def _centres(people: list[list[Photo]]) -> Centres:
    kept = [unit(np.stack([photo.vector for photo in photos if photo.kept])) for photos in people]
    return Centres(np.stack([vectors.mean(axis=0) for vectors in kept]), np.array([len(each) for each in kept]))


def _singly(units: np.ndarray) -> Centres:
    return Centres(units, np.ones(len(units)))


class Lookalikes:
    """Of `people`, each with their photos. They need not be in the gallery, and it must not be empty."""

    def __init__(self, database: Database, people: dict[str, list[Photo]]) -> None:
        self._database = database
        self._names = list(people)
        self._centres = _centres(list(people.values()))
        self._scale = database.header.scale or database.register().scale()
        self._comparisons = len(people) * database.header.identities
        self._near = self._near_names()

    def _near_names(self) -> list[str]:
        least = _WORTH_A_LOOK * beyond_chance(self._comparisons, self._scale)
        near: set[int] = set()
        for owners, vectors in self._database.sketched():
            close = similarities(self._centres, _singly(vectors), self._scale) >= least
            near.update(owners[close.any(axis=0)].tolist())
        return sorted(self._database.names_at(near))

    def _blocks(self) -> Iterator[dict[str, list[Photo]]]:
        """The near people, each with their photos."""
        for start in range(0, len(self._near), _AT_ONCE):
            names = self._near[start : start + _AT_ONCE]
            yield {name: self._database.photos(self._database.states(name)) for name in names}

    def _shown_in(self, others: Centres) -> Iterator[tuple[str, int]]:
        """Each of the people's names with each row of `others` that shows them."""
        same = alike(self._centres, others, self._scale, self._comparisons)
        return ((self._names[person], row) for person, row in np.argwhere(same).tolist())

    def identities(self) -> list[Lookalike]:
        found = []
        for block in self._blocks():
            others = list(block)
            shown = self._shown_in(_centres(list(block.values())))
            found += [Lookalike(name, others[row]) for name, row in shown if name != others[row]]
        return found

    def everywhere(self) -> list[Lookalike]:
        """Whole identities, and then single photos of the others."""
        found = self.identities()
        whole = set(found)
        for block in self._blocks():
            photos = [(other, photo) for other in block for photo in block[other]]
            vectors = unit(np.stack([photo.vector for _, photo in photos]))
            for name, row in self._shown_in(_singly(vectors)):
                other, photo = photos[row]
                if Lookalike(name, other) not in whole:
                    found.append(Lookalike(name, other, photo.path))
        return found
