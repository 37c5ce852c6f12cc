"""The one check that no score is reported on images that the model was trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from insightface_cb.data import names, splitting
from insightface_cb.data.image_hashes import shared_images
from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import UserError, option
from insightface_cb.training.history import History


@dataclass(frozen=True)
class Leakage:
    """How many of a test set's images a model was trained on."""

    trained_on: int | None  # None if nothing could be compared
    not_checked: str | None  # why there may be more
    images: int = 0  # that were compared

    @classmethod
    def of(cls, history: History, hashes: Callable[[], np.ndarray]) -> "Leakage":
        """`hashes` makes those of the test set's crops, which is spared where there is nothing to compare them with."""
        if not history.is_known:
            return cls(None, history.gap)
        trained, _ = shared_images(hashes(), history.hashes)
        return cls(int(trained.sum()), history.gap, len(trained))

    def check(self, test_set: Path, *, allow_overlap: bool) -> None:
        if self.trained_on and not allow_overlap:
            raise UserError(
                f"{self.trained_on:,} of the {self.images:,} images of {test_set} are among the model's training "
                "images, so a score would flatter it. Score on people who are kept out of training, as "
                f"`insightface-cb split` keeps them, or give {option('allow_overlap')} to score anyway."
            )

    def remarks(self) -> list[str]:
        """What stands beside the score."""
        lines = []
        if self.trained_on:
            lines.append(f"trained on {self.trained_on:,} of these {self.images:,} images, so the score flatters it")
        if self.not_checked:
            extent = "not checked" if self.trained_on is None else "checked only in part"
            lines.append(f"overlap with training {extent}: {self.not_checked}")
        return lines


def shared_names(corpus: Manifest, test_set: Path, people: list[str]) -> set[str] | None:
    """The corpus's identities who are among a test set's `people` by name. None where names cannot tell.

    A set's own numbers mean nothing in another, but a split has the names of its corpus, whatever they are.
    """
    if names.naming(corpus.names) == names.naming(people) != "number" or splitting.is_split_of(test_set, corpus):
        return names.matching(corpus.names, people)
    return None
