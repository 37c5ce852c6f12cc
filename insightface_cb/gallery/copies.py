"""Telling by its vector that a gallery has a photo already, wherever the file now lies."""

from collections.abc import Iterator

import numpy as np

from insightface_cb.gallery.search import nearest
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.vectors import unit

# Distances between unit vectors of one photo, embedded twice.
ROUNDING, OTHER_DEVICE = 1e-4, 1e-2


def closest_arrivals(
    old: np.ndarray, old_labels: np.ndarray, new: np.ndarray, new_labels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each person in both: their old rows, the nearest of their new rows to each, and the distances.

    `new_labels` count as `old_labels` do, with -1 for a new person.
    """
    arrivals = {int(new_labels[rows[0]]): rows for rows in rows_by_label(new_labels + 1)}
    concerned = np.flatnonzero(np.isin(old_labels, list(arrivals)))
    if not len(concerned):
        return
    for mine in rows_by_label(old_labels[concerned]):
        rows = concerned[mine]
        theirs = arrivals[int(old_labels[rows[0]])]
        closest, distances = nearest(unit(new[theirs]), unit(old[rows]))
        yield rows, theirs[closest], distances
