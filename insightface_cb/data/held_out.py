"""Who is held out of a corpus: people as they were before any cleaning, and who are in it under one name only."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, compress
from pathlib import Path

import numpy as np

from insightface_cb.data import cfp, names
from insightface_cb.data.image_hashes import hash_crops, shared_images
from insightface_cb.data.landmark_files import with_landmarks
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.paths import with_root
from insightface_cb.data.sampling import random_keys, usable_counts
from insightface_cb.data.splitting import MIN_PEOPLE
from insightface_cb.errors import UserError, option
from insightface_cb.faces import detection
from insightface_cb.formats import text
from insightface_cb.system.progress import note

_KEPT, _FINDINGS = "kept.csv", "findings.csv"  # of `audit`
_FINDING_COLUMNS = [("finding",), ("identity",), ("path",), ("otheridentity",), ("kept",)]


@dataclass(frozen=True)
class Population:
    """The people to choose from, with all their images."""

    manifest: Manifest
    duplicates: frozenset[str] = frozenset()  # identities who are known to be there under another name too

    @classmethod
    def before_cleaning(cls, manifest: Manifest, source: Path, root: Path | None = None) -> "Population":
        """`audit` removes hard photos with the wrong ones, so its `kept.csv` gets them back, but for near-copies."""
        if source.name != _KEPT:
            return cls(manifest)
        findings = source.with_name(_FINDINGS)
        if not findings.is_file():
            raise UserError(
                f"{source} lists what cleaning left, and a test without the hard photos would flatter a model. "
                f"Give the corpus as it was before, or put the {_FINDINGS} of `audit` beside this file."
            )
        removed = []
        duplicates = set()
        for fields in text.read_rows(findings, "the findings of `audit`", list, _FINDING_COLUMNS):
            finding, identity, path, other, kept = map(text.unshield, fields)
            if finding == "same_person":
                duplicates |= {identity, other}
            elif kept == "no" and finding != "near_duplicate":
                removed.append((identity, path))
        if not removed:
            return cls(manifest, frozenset(duplicates))
        note(f"Held-out people get back their photos among the {len(removed):,} that `audit` removed.")
        restored = with_root(Manifest.from_rows(removed, source.parent), root)
        whole = Manifest.from_rows(chain(manifest.rows(), restored.rows()), manifest.root)
        landmarks = manifest.landmark_file
        return cls(with_landmarks(whole, landmarks) if landmarks else cfp.with_fiducials(whole), frozenset(duplicates))

    def hold_out(
        self, people: int, seed: int = 0, exclude: Collection[str] = (), hashes: Callable[[], np.ndarray] | None = None
    ) -> list[str]:
        """A random choice among the identities with at least two images. Asking for more keeps the earlier ones.

        A duplicate identity is passed over, so it stays in training with its twin. Where `hashes` makes those of
        the images, so is anyone who shares an image with an identity that stays.
        """
        duplicates = self.duplicates | _namesakes(self.manifest.names)
        chosen = _choose(self.manifest, people, seed, exclude, duplicates)  # a wrong number shows before the hashing
        if hashes:
            hashed = hashes()
            while sharing := _sharing_an_image(self.manifest, hashed, chosen):
                duplicates |= sharing
                chosen = _choose(self.manifest, people, seed, exclude, duplicates)
        if duplicates:
            note(f"{len(duplicates):,} identities seem to be duplicates, such as {min(duplicates)}. None is held out.")
        return chosen


def _namesakes(identities: list[str]) -> set[str]:
    spellings = [names.plain(name) or name for name in identities]
    uses = Counter(spellings)
    return set(compress(identities, (uses[spelling] > 1 for spelling in spellings)))


def _sharing_an_image(manifest: Manifest, hashes: np.ndarray, people: list[str]) -> set[str]:
    """Those of `people` with an image that is also someone's outside them."""
    inside = (usable_counts(manifest, people) == 0)[manifest.labels]
    found_inside, found_outside = shared_images(hashes[inside], hashes[~inside])
    if not found_inside.any():
        return set()
    ours = manifest.take(np.flatnonzero(inside)[found_inside])
    theirs = manifest.take(np.flatnonzero(~inside)[found_outside])
    # Whole photos are alike also where they show one room, or two people. Their crops decide.
    confirmed, _ = shared_images(hash_crops(ours, detection.detect), hash_crops(theirs, detection.detect))
    return set(ours.identities()[confirmed])


def _choose(manifest: Manifest, people: int, seed: int, exclude: Collection[str], unfit: Collection[str]) -> list[str]:
    counts = usable_counts(manifest, {*exclude, *unfit})
    # Other keys than a subset's of this seed, whose first people would otherwise be just these.
    order = np.argsort(random_keys([f"held out {name}" for name in manifest.names], seed), kind="stable")
    able = order[counts[order] >= 2]
    most = min(len(able), int(np.count_nonzero(usable_counts(manifest, exclude))) - 2)
    supply = f"{len(able):,} identities with at least two images"
    if unfit:
        supply += f" and no duplicate (`audit` shows the {len(unfit):,} that have one)"
    if most < MIN_PEOPLE:
        raise UserError(
            f"{manifest.root} has {supply}. Ten folds that share no one need {MIN_PEOPLE}, "
            "and two more must be left to train on. Add people."
        )
    if not MIN_PEOPLE <= people <= most:
        raise UserError(
            f"{people:,} people cannot be held out: ten folds that share no one need {MIN_PEOPLE}, there are {supply}, "
            f"and two must be left to train on. Give {option('people')} from {MIN_PEOPLE} to {most:,}."
        )
    return [manifest.names[label] for label in able[:people]]
