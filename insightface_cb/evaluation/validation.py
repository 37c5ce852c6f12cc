"""Scoring a model while it trains."""

from functools import partial

from insightface_cb.data.manifest import Manifest
from insightface_cb.evaluation.discovery import find_pair_sets
from insightface_cb.evaluation.leakage import Leakage, shared_names
from insightface_cb.evaluation.pairs import PairSet
from insightface_cb.faces import detection
from insightface_cb.faces.detection import Detector
from insightface_cb.models.embeddings import Embedder
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note
from insightface_cb.training.history import History


class Validation:
    """The pair sets at `path`, which is whatever `verify` takes.

    They are read, checked and aligned at once, and their crops stay in memory, encoded.
    """

    def __init__(self, path: AnyPath, detector: Detector = detection.detect) -> None:
        self._sets = [PairSet(located.name, located.path) for located in find_pair_sets(as_path(path))]
        self._detector = detector
        for pairs in self._sets:
            pairs.prepare(detector)

    @property
    def names(self) -> list[str]:
        return [pairs.name for pairs in self._sets]

    def check(self, history: History, source: Manifest, *, allow_overlap: bool = False) -> dict[str, Leakage]:
        """Refuse images that the training has in its `history`, and say how many people are in `source` too."""
        found = {}
        for pairs in self._sets:
            leakage = Leakage.of(history, partial(pairs.hashes, self._detector))
            people = shared_names(source, pairs.path, pairs.people())
            if people is None:
                note(f"{pairs.name}: people in both sets are not counted, as the sets do not name them alike")
            else:
                note(f"{pairs.name}: {len(people):,} of its {len(pairs.people()):,} people are in the training set too")
            leakage.check(pairs.path, allow_overlap=allow_overlap)
            found[pairs.name] = leakage
            for remark in leakage.remarks():
                note(f"{pairs.name}: {remark}")
        return found

    def __call__(self, embedder: Embedder) -> dict[str, float]:
        """The 10-fold accuracy in percent, by the set's name."""
        return {pairs.name: pairs.verify(embedder, self._detector).accuracy for pairs in self._sets}
