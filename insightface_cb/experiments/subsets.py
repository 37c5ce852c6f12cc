"""The training sets that recipes ask for, and how they become subsets of a corpus."""

from dataclasses import dataclass, replace

import numpy as np

from insightface_cb.data.longtail import fitted_counts, long_tail_quotas
from insightface_cb.experiments.options import Settings
from insightface_cb.specs import Balanced, LongTail, Subset

CORPUS = "corpus"
DATASETS = {"casia": "CASIA-WebFace", "ms1m": "MS1M-IBUG", "cbface": "BUPT-CBFace"}
CBFACE_DEPTH = 12
SHAPED = "Each named training set is a subset of the stand-in corpus, shaped like the real one."


@dataclass(frozen=True)
class Tail:
    """The paper's Long-tail set, shaped by the reference curve, or its Uniform set of the same people."""

    identities: int
    images: int
    min_images: int
    uniform: bool = False


def resolve(wanted: Balanced | Tail, reference: np.ndarray | None = None) -> Subset:
    if isinstance(wanted, Balanced):  # an n below the depth asks for nothing more, so such subsets share their models
        return replace(wanted, min_images=max(wanted.min_images, (wanted.depth or 1) - 1))
    quotas = long_tail_quotas(fitted_counts() if reference is None else reference, wanted.identities, wanted.images)
    return LongTail(quotas, wanted.min_images, wanted.uniform)


def stand_in_for(dataset: str, settings: Settings) -> Balanced | Tail:
    """A subset of the stand-in corpus shaped like a public set: long-tailed, larger and long-tailed, or balanced."""
    images = settings.images
    if dataset == "cbface":
        return Balanced(max(2, round(images / CBFACE_DEPTH)), CBFACE_DEPTH, 60)
    factor = 2 if dataset == "ms1m" else 1
    return Tail(max(2, round(factor * images / 50)), factor * images, 90 // factor)
