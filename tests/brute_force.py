"""The protocols as they are described, one score at a time. Slow, and independent of the product."""

import numpy as np
from sklearn.model_selection import KFold


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def ten_fold(distances, same):
    thresholds, accuracies = np.arange(0, 4, 0.01), []
    for train, test in KFold(10).split(distances):
        on_train = [np.mean((distances[train] < threshold) == same[train]) for threshold in thresholds]
        accuracies.append(np.mean((distances[test] < thresholds[np.argmax(on_train)]) == same[test]))
    return np.array(accuracies)


def tar(genuine, impostor, far):
    if far * len(impostor) < 1 - 1e-9:
        return None
    genuine, impostor = np.array(genuine), np.array(impostor)
    rates = [np.mean(genuine >= t) for t in genuine if np.sum(impostor >= t) <= far * len(impostor) + 1e-9]
    return 100 * max(rates, default=0)


def megaface(probes, people, distractors):
    """The ranks, and the genuine and impostor scores."""
    probes, against = unit(probes), unit(probes) @ unit(distractors).T
    pairs = [(p, g) for p in range(len(probes)) for g in range(len(probes)) if p != g and people[p] == people[g]]
    genuine = [probes[p] @ probes[g] for p, g in pairs]
    return (
        np.array([1 + np.sum(against[p] > score) for (p, _), score in zip(pairs, genuine, strict=True)]),
        genuine,
        against.ravel(),
    )


def algorithm_1(vectors, radius):
    """With a line search in place of the closed form."""

    def distances(point, among):
        return np.linalg.norm(among - point, axis=1)

    left, mean, made = vectors, vectors.mean(axis=0), []
    last = mean
    while len(left):
        first = left[distances(last, left).argmax()]
        near = left[distances(first, left) < 2 * radius - 3e-5]
        middle = (first + near[distances(first, near).argmax()]) / 2
        inliers, low, high = left[distances(middle, left) < radius], 0.0, 1.0
        for _ in range(40):
            half = (low + high) / 2
            low, high = (
                (half, high)
                if (distances(middle + half * (mean - middle), inliers) < radius - 1e-9).all()
                else (low, half)
            )
        made.append(last := middle + low * (mean - middle))
        left = left[distances(last, left) >= radius]
    return np.array(made)
