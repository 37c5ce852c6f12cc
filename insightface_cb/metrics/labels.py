"""Rows grouped by their labels."""

import numpy as np


def rows_by_label(labels: np.ndarray) -> list[np.ndarray]:
    """The rows of each label that occurs, by ascending label."""
    if not len(labels):
        return []
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def rank_in_sorted(labels: np.ndarray) -> np.ndarray:
    """For ascending labels, how many rows with the same label come before each."""
    return np.arange(len(labels)) - np.searchsorted(labels, labels)


def rank_within_label(labels: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Each row's rank, from 0, among the rows with its label: by `keys`, and else in the rows' order."""
    order = np.argsort(labels, kind="stable") if keys is None else np.lexsort((keys, labels))
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = rank_in_sorted(labels[order])
    return ranks
