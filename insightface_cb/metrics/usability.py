"""Which vectors come from faces that the model could not read.

A model maps such faces to a few places, whoever they show, so that they all match each other. A vector close to one of
those places is unusable. Milder faults make two faces somewhat alike, so that a match between them needs a margin.
`models/usability.py` measures the model.
"""

import io
from dataclasses import dataclass

import numpy as np

from insightface_cb.errors import UserError
from insightface_cb.metrics.vectors import unit

_VERSION = 2
_BLOCK = 1 << 14
_GOOD_LENGTH = 0.9  # as a share of the usual one
_MARGIN = 0.8  # in cosine, for two vectors of no length at all
_USUAL_QUANTILE = 0.95  # of the enrolled vectors
_SAMPLE = 512  # of them
_GAIN = 3  # drawn faces show only a part of what a fault does to real ones


def lengths_of(features: np.ndarray) -> np.ndarray:
    """NaN for a vector that was scaled to length 1, which tells nothing."""
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float32, casting="same_kind"))
    return np.where(abs(lengths - 1) < 1e-3, np.nan, lengths)


def length_margins(first: np.ndarray, second: np.ndarray, usual: float) -> np.ndarray:
    """How much higher a cosine must be to count, between vectors of these lengths.

    A model gives short vectors for faces that it can only half read, and two of those are alike whoever they show.
    """
    poorness = [np.nan_to_num(_GOOD_LENGTH - lengths / usual).clip(min=0) for lengths in (first, second)]
    return _MARGIN * np.sqrt(poorness[0] * poorness[1])


@dataclass(frozen=True, eq=False)
class Usability:
    """A property of one model. It holds nothing of any person. With no places, it finds every face usable."""

    places: np.ndarray  # (k, d) unit vectors
    cuts: np.ndarray  # (k,): a vector whose cosine with a place is above its cut is unusable
    faults: tuple[str, ...]  # what is wrong with the crops at each place, such as "too dark"
    directions: np.ndarray  # (j, d) orthonormal rows, along which faults move a vector

    def reasons(self, features: np.ndarray) -> dict[int, str]:
        """For each unusable row of the (N, d) `features`, why. They are read a block at a time."""
        found: dict[int, str] = {}
        if not self.faults:
            return found
        for start in range(0, len(features), _BLOCK):
            excess = unit(features[start : start + _BLOCK]) @ self.places.T - self.cuts
            for row in np.flatnonzero(excess.max(axis=1) > 0).tolist():
                found[start + row] = f"the model cannot read the face (perhaps {self.faults[excess[row].argmax()]})"
        return found

    def direction_margins(self, probes: np.ndarray, matches: np.ndarray, enrolled: np.ndarray) -> np.ndarray:
        """How much higher the cosine of each probe with its match must be to count.

        Two faces with one fault owe much of their cosine to the faults' directions. `enrolled` shows how much is usual.
        """
        sample = unit(enrolled[:: -(-len(enrolled) // _SAMPLE)])
        common = sample.mean(axis=0)  # under some models all cosines run high
        shares = ((unit(sample - common) @ self.directions.T) ** 2).sum(axis=1)
        usual = np.quantile(shares, _USUAL_QUANTILE)
        probes = unit(probes) - common
        matches = unit(matches) - common
        whole = np.einsum("ij,ij->i", probes, matches)
        owed = np.einsum("ij,ij->i", probes @ self.directions.T, matches @ self.directions.T)
        return _GAIN * (owed - usual * whole).clip(min=0)

    def to_bytes(self) -> bytes:
        """An `.npz` file."""
        file = io.BytesIO()
        faults = np.array(self.faults, str)
        np.savez(file, version=_VERSION, places=self.places, cuts=self.cuts, faults=faults, directions=self.directions)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, source: object = "The check of faces") -> "Usability":
        """`source` names the bytes in an error."""
        try:
            with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
                version = int(arrays["version"])
                if version <= _VERSION:
                    places = arrays["places"]
                    directions = arrays["directions"] if version > 1 else places[:0]
                    return cls(places, arrays["cuts"], tuple(arrays["faults"].tolist()), directions)
        except Exception:  # those of a damaged archive share no narrower class
            raise UserError(f"{source} is damaged. Restore it from a copy, or embed the photos again.") from None
        raise UserError(f"{source} has format version {version}, which this release cannot read. Upgrade.")
