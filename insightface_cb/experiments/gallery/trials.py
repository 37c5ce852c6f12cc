"""The rows of a gallery recipe, and their stored trials."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.evaluation import Scores
from insightface_cb.experiments.gallery.inputs import Input, Supplied
from insightface_cb.experiments.tables import Row
from insightface_cb.gallery.evaluation import CURVE, Trial, halves
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.splits import Noise, split
from insightface_cb.models.embeddings import Embeddings
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import ALL_GALLERY_METHODS, GALLERY_METHODS
from insightface_cb.system import files

_TRIAL = "trial.json"


@dataclass(frozen=True, kw_only=True)
class Case(Row):
    """A sampling, on a gallery with `noise`: a `Noise`, or a share of random wrong labels.

    None leaves the labels as the input has them.
    """

    sampling: Sampling
    noise: Noise | float | None = None


def method_cases(data: Input, methods: Iterable[str] = GALLERY_METHODS) -> list[Case]:
    """A row for each method, with the paper's parameters."""
    return [
        Case(key=data.row(name), labels=data.labels(Method=ALL_GALLERY_METHODS[name]), sampling=Sampling(name))
        for name in methods
    ]


def _scores(stored: dict[str, Any]) -> Scores:
    values = {f"fnir_{fpir}": fnir for fpir, fnir in stored["fnir"].items()}
    values |= {"fnir": stored["fnir"]["0.01"], "precision": stored["precision"], "recall": stored["recall"]}
    values |= {"vectors": stored["vectors_per_identity"], "search": stored["search_microseconds"]}
    curve = [(fpir, fnir) for fpir, fnir in zip(CURVE, stored["curve"], strict=True) if fnir is not None]
    scores = {key: np.array([] if value is None else [value]) for key, value in values.items()}
    return {**scores, "curve:det": np.array(curve).reshape(-1, 2)}


@dataclass(frozen=True)
class Trials:
    """One input's cases. The store keeps together those that share a split, and so share its pruning."""

    store: Store
    supplied: Supplied
    cases: Sequence[Case]
    min_images: int | None

    @cached_property
    def embeddings(self) -> Embeddings:
        return self.supplied.read()

    @cached_property
    def groups(self) -> dict[Noise | None, list[Case]]:
        groups: dict[Noise | None, list[Case]] = {}
        for case in self.cases:
            noise = case.noise
            if noise is None and self.supplied.input.noise:
                noise = self.supplied.input.noise
            groups.setdefault(Noise("random", noise) if isinstance(noise, int | float) else noise, []).append(case)
        return groups

    def place(self, noise: Noise | None, seed: int, half: int | None) -> Path:
        samplings = [asdict(case.sampling) for case in self.groups[noise]]
        noisy = asdict(noise) if noise else None
        return self.store.place("trials", self.supplied.fingerprint, samplings, self.min_images, noisy, seed, half)

    def scores(self, noise: Noise | None, seed: int, half: int | None) -> dict[str, Scores]:
        cases = self.groups[noise]

        def make(stage: Path) -> None:
            features, labels = self.embeddings.features, self.embeddings.manifest.labels
            chosen = split(labels, seed, self.min_images, None if half is None else halves(labels)[half])
            if noise:
                chosen = noise.apply(chosen, features, labels, seed)
            trial = Trial(features, labels, chosen)
            outcomes = [asdict(trial.run(case.sampling)) for case in cases]
            files.write_record(stage / _TRIAL, "trial", {"outcomes": outcomes})

        stored = files.read_record(self.store.ensure(self.place(noise, seed, half), make) / _TRIAL, "trial")
        return {case.key: _scores(one) for case, one in zip(cases, stored["outcomes"], strict=True)}
