"""The steps from a corpus to scores: pack, train, embed, score. Each finds its result in the store, or makes it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from insightface_cb import standin
from insightface_cb.data.diversity import Diverse
from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.data.packing import holds_crops, pack_subset
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sampling import quotas_of, usable_counts
from insightface_cb.data.sources import find_pack, open_source
from insightface_cb.engines.job import train
from insightface_cb.evaluation import Scores
from insightface_cb.evaluation.class_weights import class_weight_scores
from insightface_cb.evaluation.discovery import Located
from insightface_cb.evaluation.feature_cache import cached_features
from insightface_cb.faces import detection
from insightface_cb.faces.alignment import ALIGNMENT_VERSION
from insightface_cb.models.embedder import Concatenated, as_embedder
from insightface_cb.models.embeddings import Embedder
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import Balanced, ModelSpec, Subset, Training, key_of
from insightface_cb.standin import sets
from insightface_cb.system import files
from insightface_cb.system.devices import CPU, warn_of_scoring_on_cpu
from insightface_cb.system.progress import note
from insightface_cb.training import folder as runs
from insightface_cb.training.saved_model import save_untrained

CLASS_WEIGHTS = "class_weights"  # a test that looks at a model's own training set
_SCORES = "scores.npz"


def with_alignment(fingerprint: str, *, needs_alignment: bool) -> str:
    """Photos give other crops when the alignment changes. What is stored of ready crops stays valid."""
    return files.digest([fingerprint, ALIGNMENT_VERSION]) if needs_alignment else fingerprint


@dataclass(frozen=True)
class Corpus:
    """Images to sample from. `fetch` makes them first, if they are stand-ins."""

    name: str
    path: Path
    manifest: Manifest
    fingerprint: str
    excluded: frozenset[str] = frozenset()
    fetch: Callable[[], object] = lambda: None
    needs_alignment: bool = False
    unchecked: tuple[str, ...] = ()  # the test sets with which it may still share people

    @property
    def key(self) -> str:
        return with_alignment(self.fingerprint, needs_alignment=self.needs_alignment)

    @cached_property
    def counts(self) -> np.ndarray:
        """Each identity's images, and zero for the excluded."""
        return usable_counts(self.manifest, self.excluded)


@dataclass(frozen=True)
class Selection:
    """A diverse choice of each identity's images. `key` names the embeddings that `load` makes it from."""

    key: str
    load: Callable[[], Diverse]


@dataclass(frozen=True)
class PackSize:
    identities: int
    images: int


@dataclass(frozen=True)
class PackStep:
    corpus: Corpus
    subset: Subset
    seed: int
    selection: Selection | None = None

    def place(self, store: Store) -> Path:
        seed = None if self.subset == Balanced() else self.seed  # everything is everything
        inputs = [self.corpus.key, sorted(self.corpus.excluded), key_of(self.subset), seed]
        if self.selection:
            inputs.append(self.selection.key)
        return store.place("packs", *inputs)

    def size(self, store: Store) -> PackSize:
        """As packed, or else as planned: images that turn out to be unusable can change it a little."""
        if meta := files.read_record(self.place(store) / "meta.json", "pack"):
            return PackSize(len(meta["names"]), meta["images"])
        quotas = quotas_of(self.corpus.manifest.names, self.corpus.counts, self.subset, self.seed)
        return PackSize(int(np.count_nonzero(quotas)), int(quotas.sum()))

    def failures(self, store: Store) -> int:
        """How many images packing could not use."""
        listing = self.place(store) / "failed.csv"
        return len(read_manifest(listing)) if listing.exists() else 0

    def ensure(self, store: Store) -> Path:
        """The pack to train on: the corpus itself, if it is one and all of it is wanted."""
        corpus = self.corpus
        place = self.place(store)
        whole = self.subset == Balanced() and not corpus.excluded and find_pack(corpus.path)
        if whole and holds_crops(ImageReader(corpus.manifest)):
            return corpus.path.resolve()

        def make(stage: Path) -> None:
            corpus.fetch()
            diverse = self.selection.load() if self.selection else None
            pack_subset(
                corpus.manifest,
                stage,
                self.subset,
                self.seed,
                detection.detect,
                exclude=corpus.excluded,
                diverse=diverse,
                final=place,
            )

        return store.ensure(place, make)


@dataclass(frozen=True)
class Model:
    """A model that is trained on `source`, left `untrained`, or else given."""

    key: str
    label: str
    place: Path
    training: Training | None = None
    source: Path | None = None
    untrained: str | None = None
    spec: ModelSpec | None = None  # of a given model
    init: ModelSpec | None = None  # of the model that it fine-tunes

    @classmethod
    def trained(
        cls, store: Store, label: str, packed: PackStep, training: Training, init: "Model | None" = None
    ) -> "Model":
        place = store.place("models", packed.place(store).name, key_of(training))
        return cls(place.name, label, place, training, init=init.spec if init else None)

    @classmethod
    def baseline(cls, store: Store, network: str) -> "Model":
        place = store.place("models", "untrained", network)
        return cls(place.name, f"untrained {network}", place, untrained=network)

    @classmethod
    def given(cls, spec: ModelSpec) -> "Model":
        key = as_embedder(replace(spec, mirror=False, devices=CPU)).fingerprint
        place = files.as_path(spec.path).absolute()
        return cls(key, str(spec.path), place, spec=replace(spec, path=place))

    @property
    def ready(self) -> bool:
        if self.training:
            return bool(runs.result(self.place))
        return not self.untrained or self.place.exists()

    def open(self, device: str) -> Embedder:
        return as_embedder(replace(self.spec or ModelSpec(self.place), path=self.place, devices=device))

    def ensure(self, store: Store, devices: list[str]) -> None:
        if self.ready:
            return
        if self.untrained:
            store.ensure(self.place, lambda stage: save_untrained(str(self.untrained), stage))
        elif self.training and self.source:
            with files.locked(self.place):  # whoever comes second finds it done
                if not self.ready:
                    crops = open_source(self.source, cache=store.cache)
                    init = replace(self.init, devices=devices[0]) if self.init else None
                    train(crops, self.place, self.training, devices, self.label, init)


@dataclass(frozen=True)
class Test:
    name: str
    fingerprint: str
    located: Located | None = None
    needs_alignment: bool = False

    @property
    def key(self) -> str:
        return with_alignment(self.fingerprint, needs_alignment=self.needs_alignment)


@dataclass(frozen=True)
class Task:
    """Train the models that are missing, and score them, concatenated if there are several. It can be pickled."""

    store: Store
    models: tuple[Model, ...]
    tests: tuple[Test, ...]

    @property
    def label(self) -> str:
        return " + ".join(model.label for model in self.models)

    @property
    def small(self) -> bool:
        """Whether it trains nothing but networks for CPUs."""
        return all(model.training is None or model.training.small for model in self.models)

    def _place(self, test: Test) -> Path:
        return self.store.place("scores", [model.key for model in self.models], test.name, test.key)

    @property
    def unscored(self) -> list[Test]:
        return [test for test in self.tests if not self._place(test).exists()]

    @property
    def done(self) -> bool:
        return all(model.ready for model in self.models) and not self.unscored

    def _score(self, test: Test, embedder: Embedder) -> Scores:
        if test.located:
            return test.located.open().scores(embedder, detection.detect, self.store.cache)
        manifest = open_source(Path(str(self.models[0].source)), cache=self.store.cache)
        features, _ = cached_features(manifest, embedder, detection.detect, self.store.cache)
        return class_weight_scores(features, manifest, np.load(self.models[0].place / runs.CENTRES))

    def run(self, devices: list[str]) -> None:
        if self.unscored and not all(model.ready for model in self.models):
            warn_of_scoring_on_cpu(devices[0])
        for model in self.models:
            model.ensure(self.store, devices)
        if missing := self.unscored:
            note(f"{self.label}: scoring on {', '.join(test.name for test in missing)}")
            opened = [model.open(devices[0]) for model in self.models]
            embedder = opened[0] if len(opened) == 1 else Concatenated(opened)
            for test in missing:
                self._keep(test, embedder)

    def _keep(self, test: Test, embedder: Embedder) -> None:
        self.store.ensure(self._place(test), lambda stage: np.savez(stage / _SCORES, **self._score(test, embedder)))

    def scores(self) -> Scores:
        """Every test's and, for one trained model, its final loss and its loss curve."""
        scores: Scores = {}
        for test in self.tests:
            with np.load(self._place(test) / _SCORES) as archive:
                scores.update(archive)
        if len(self.models) == 1 and self.models[0].training:
            scores |= _loss_scores(self.models[0].place)
        return scores


def _loss_scores(folder: Path) -> Scores:
    """The final loss, and a curve of at most 200 points that are each the mean of at least eight steps."""
    losses = runs.read_losses(folder)
    points = np.column_stack([np.arange(len(losses)) + 1, losses])
    parts = np.array_split(points, min(math.ceil(len(losses) / 8), 200))
    result = runs.result(folder)
    assert result
    return {"loss": np.array([result.loss]), "curve:loss": np.array([part.mean(axis=0) for part in parts])}


def stand_in_folder(store: Store, name: str) -> Path:
    """Where a stand-in set is, once `generate_stand_in` has made it."""
    return store.place("stand-in", standin.VERSION, name)


def generate_stand_in(store: Store, name: str) -> Path:
    def make(stage: Path) -> None:
        note(f"generating the stand-in {name}")
        sets.write(name, stage)

    return store.ensure(stand_in_folder(store, name), make)


def stand_in_corpus(store: Store) -> Corpus:
    place = stand_in_folder(store, sets.CORPUS)
    manifest = replace(sets.corpus_manifest(), root=place)
    return Corpus("stand-in corpus", place, manifest, place.name, fetch=partial(generate_stand_in, store, sets.CORPUS))
