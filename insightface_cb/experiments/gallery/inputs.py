"""The labelled embeddings that a gallery recipe runs on: given, made with a model, or made from stand-in faces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader, fingerprint
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, option
from insightface_cb.evaluation import needs_alignment
from insightface_cb.experiments.claims import Claim
from insightface_cb.experiments.inputs import short_name
from insightface_cb.experiments.options import RunOptions, Settings
from insightface_cb.experiments.subsets import resolve, stand_in_for
from insightface_cb.experiments.training.work import execute
from insightface_cb.faces import detection
from insightface_cb.gallery import METHODS
from insightface_cb.models.embeddings import (
    Embeddings,
    embed_source,
    embeddings_fingerprint,
    is_embeddings,
    read_embeddings,
)
from insightface_cb.pipeline.steps import (
    Model,
    PackStep,
    Task,
    generate_stand_in,
    stand_in_corpus,
    stand_in_folder,
    with_alignment,
)
from insightface_cb.specs import ManifestOptions, Training
from insightface_cb.standin import sets
from insightface_cb.system.devices import inference_device


@dataclass(frozen=True)
class Input:
    """A set of embeddings. `key` is the paper's name for it in paper.csv. `noise` is added to a stand-in's labels."""

    key: str
    label: str
    network: str = "tiny"
    noise: float = 0.0

    # A recipe's only input has no key, and then its rows, labels and claims need not name it.

    def row(self, name: str) -> str:
        return f"{self.key}/{name}" if self.key else name

    def labels(self, **others: str) -> dict[str, str]:
        return {"Data": self.label, **others} if self.key else others

    def says(self, claim: str) -> str:
        return f"{claim}: {self.label}" if self.key else claim

    def fewer_misses(self, better: str, worse: str, *, primary: bool = False) -> Claim:
        text = f"{METHODS[better]} misses fewer than {METHODS[worse]} at FPIR 0.01"
        return Claim(self.says(text), "fnir", self.row(worse), self.row(better), primary=primary)


@dataclass(frozen=True)
class Supplied:
    input: Input
    fingerprint: str
    folder: Path
    make: Callable[[], object] = lambda: None
    reading: ManifestOptions = field(default_factory=ManifestOptions)
    training: Training | None = None  # of a stand-in's model

    def read(self) -> Embeddings:
        self.make()
        return read_embeddings(self.folder, **self.reading)


def _given(options: RunOptions, key: str, folder: Path) -> Supplied:
    if not is_embeddings(folder) or not (folder / "manifest.csv").is_file():
        model = option("models", flag="--model")
        raise UserError(f"{folder} has no features.npy and manifest.csv. Give embeddings, or images with {model}.")
    content = embeddings_fingerprint(folder, options.cache)
    for value in options.reading.values():
        content += f" by {value}"
    return Supplied(Input(key, short_name(folder)), content, folder, reading=options.reading)


def _embedded(options: RunOptions, one: Input, data: str, images: Callable[[], Manifest], model: Model) -> Supplied:
    place = options.store.place("embeddings", data, model.key)

    def make(stage: Path) -> None:
        manifest = images()
        embed_source(manifest, model.open(inference_device(options.devices)), detection.detect, stage, place)

    return Supplied(one, place.name, place, partial(options.store.ensure, place, make))


def _stand_ins(options: RunOptions, wanted: Sequence[Input]) -> list[Supplied]:
    """Strangers, through the models that the training recipes make of the stand-in for BUPT-CBFace."""
    store = options.store
    choices = {name: value for name, value in options.choices.items() if name != "min_images"}
    settings = replace(options, choices=choices).settings(Settings().for_stand_in())
    packed = PackStep(stand_in_corpus(store), resolve(stand_in_for("cbface", settings)), 0)
    trainings = [settings.training(one.network, "arcface", settings.images, 0) for one in wanted]
    trained = [Model.trained(store, training.network, packed, training) for training in trainings]

    def images() -> Manifest:
        execute([Task(store, (model,), ()) for model in trained], {model.key: packed for model in trained}, options)
        return open_source(generate_stand_in(store, sets.STRANGERS))

    data = stand_in_folder(store, sets.STRANGERS).name
    return [
        replace(_embedded(options, one, data, images, model), training=training)
        for one, model, training in zip(wanted, trained, trainings, strict=True)
    ]


def supply(options: RunOptions, stand_ins: Sequence[Input]) -> tuple[list[Supplied], bool]:
    """The inputs, and whether they are stand-ins. A user's takes the paper's key only when --dataset names it."""
    paths = {**({"": options.corpus} if options.corpus else {}), **options.datasets}
    if not (paths or options.embeddings):
        options.refuse(f"it needs {option('corpus')} to embed", "models")
        return _stand_ins(options, stand_ins), True
    supplied = [_given(options, "", folder) for folder in options.embeddings]
    for key, path in paths.items():
        if is_embeddings(path) or not options.models:
            supplied.append(_given(options, key, path))
            continue
        manifest = open_source(path, cache=options.cache, **options.reading)
        are_photos = needs_alignment(ImageReader(manifest))
        data = with_alignment(fingerprint(manifest, options.cache), needs_alignment=are_photos)
        for name in options.models:
            through = Input(key, f"{short_name(path)} through {short_name(Path(name))}")
            model = Model.given(options.spec_of(name))
            supplied.append(_embedded(options, through, data, partial(replace, manifest), model))
    if len(supplied) == len(stand_ins) == 1:
        return [replace(supplied[0], input=replace(supplied[0].input, key=stand_ins[0].key))], False
    if len(stand_ins) == 1:
        raise UserError(
            f"This recipe takes one set of embeddings, and {len(supplied)} were given. Run it once for each."
        )
    named = []
    for at, one in enumerate(supplied, 1):
        key, label = one.input.key, one.input.label
        key = key if key and [other.input.key for other in supplied].count(key) == 1 else f"input{at}"
        if [other.input.label for other in supplied].count(label) > 1:
            label += f" #{at}"
        named.append(replace(one, input=Input(key, label)))
    return named, False
