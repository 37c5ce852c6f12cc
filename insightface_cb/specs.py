"""Descriptions of what to read, sample and train, with each of their options declared once.

A subset and a `Training` are the keys of stored results. A training setting's flag, its check, its part of a key and
its "differs from the paper" line all follow from its declaration.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from insightface_cb.errors import UserError, option
from insightface_cb.options import (
    COUNT,
    NATURAL,
    PATH,
    POSITIVE,
    RATE,
    SHARE,
    SWITCH,
    TEXT,
    Bounds,
    NamedPaths,
    OneOf,
    Option,
    check_fields,
    fields_of,
)
from insightface_cb.system.files import AnyPath

CROP = 112
SMALL_NETWORKS = ("tiny", "tiny2", "tiny3", "tiny-mobile")
NETWORKS = ("r18", "r34", "r50", "r100", "mobilenetv2", "mobilefacenet", *SMALL_NETWORKS)
IMPORTED = "imported"  # in place of a network's name, where the model that is fine-tuned is none of them
ENGINES = ("mxnet", "torch")
INPUT_RANGES = ("0..255", "0..1", "-1..1")
CHANNELS = ("rgb", "bgr")
GALLERY_METHODS = {name.lower(): name for name in ("Raw", "PrunRaw", "Sgl", "PrunSgl", "Gen", "PrunGen")}  # the paper's
DEFAULT_GALLERY_METHOD = "robust"
ALL_GALLERY_METHODS = {**GALLERY_METHODS, DEFAULT_GALLERY_METHOD: "Robust"}
DEFAULT_FPIR = 0.01
GALLERY_SPLITS = 5
MAX_PAIRS = 20_000  # of a split
DEFAULT_STORE = "results/store"

# The paper gives no length. Our reading is 68,000 steps for its 500,000 images, with three drops of the rate.
FULL_STEPS = 68_000
FULL_DROPS = (40_000, 56_000, 64_000)
PAPER_IMAGES = 500_000
PAPER_BATCH = 256
DEFAULT_EPOCHS = FULL_STEPS * PAPER_BATCH / PAPER_IMAGES

# Defaults that differ from the paper's. docs/results.md has the measurements behind them.
SMALL_NETWORK_DEFAULTS = {"scale": 16.0}
FINE_TUNING_DEFAULTS = {"learning_rate": 5e-4, "weight_decay": 0.0, "batch_size": 64, "batch_norm": "frozen"}
LARS_DEFAULTS = {"learning_rate": 1e-4}
FINE_TUNING_EPOCHS = 2.0


Landmarks = Annotated[AnyPath | None, Option("align by these landmarks, not by MTCNN", PATH, "FILE")]


class ManifestOptions(TypedDict, total=False):
    """How a manifest's rows are read, be it a source's or an embeddings folder's."""

    identity_column: Annotated[str | None, Option("the manifest's column that says who is who", metavar="NAME")]


class SourceOptions(ManifestOptions, total=False):
    """How a source is read. They travel as one value, to `open_source(path, **reading)`."""

    landmarks: Landmarks
    root: Annotated[AnyPath | None, Option("where a list's paths start (default: beside it)", PATH, "DIR")]


class SamplingOptions(TypedDict, total=False):
    """The parameters of a gallery's method, for `Sampling.chosen`."""

    bandwidth: Annotated[float | None, Option("mean shift's b (default: 0.9)", Bounds(float, 0.01))]
    radius: Annotated[float | None, Option("a generated vector's reach r (default: 0.7)", Bounds(float, 0.01))]
    prune_ratio: Annotated[float | None, Option("drop clusters below this share of the largest (default: 1)", SHARE)]
    renormalise: Annotated[bool, Option("scale sampled vectors to length 1", SWITCH)]


InputRange = Annotated[
    str | None, Option("the pixel values that an ONNX model takes (default: found by trying it)", OneOf(INPUT_RANGES))
]
Channels = Annotated[str | None, Option("an ONNX model's colour order (default: rgb)", OneOf(CHANNELS))]
Devices = Annotated[
    str | None, Option("GPU numbers such as 0,1, or cpu (default: all GPUs, or the CPU)", metavar="LIST")
]


@dataclass(frozen=True)
class ModelSpec:
    """A MODEL and how to run it. A command with a model takes all these options, and `as_embedder` opens it."""

    path: AnyPath
    mirror: Annotated[bool, Option("do not add the mirrored image's embedding", SWITCH, flags=("--no-mirror",))] = True
    input_range: InputRange = None
    channels: Channels = None
    devices: Devices = None
    precision: Annotated[
        str, Option("bf16 is faster on a CPU that has it, and needs OpenVINO", OneOf(("fp32", "bf16")))
    ] = "fp32"

    def __post_init__(self) -> None:
        check_fields(self)


Breadth = Annotated[int | None, Option("identities (default: all that are eligible)", COUNT)]
Depth = Annotated[int | None, Option("images of each (default: all)", COUNT)]
MaxDepth = Annotated[int | None, Option("cap each identity, and keep the smaller (not in the paper)", COUNT)]
MinImages = Annotated[int, Option("only identities with more images than this: the paper's n", NATURAL)]
Seed = Annotated[int, Option("of every random choice", NATURAL)]


@dataclass(frozen=True)
class Balanced:
    """`breadth` identities with more than `min_images` images (the paper's n), and `depth` images of each.

    No breadth means every eligible identity. No depth means all their images, or at most `max_depth` of them.
    """

    breadth: Breadth = None
    depth: Depth = None
    min_images: MinImages = 0
    max_depth: MaxDepth = field(default=None, metadata={"since": 2})  # not in the paper


@dataclass(frozen=True)
class LongTail:
    """Identity k gives `quotas[k]` images, largest first.

    With `uniform`, it is the paper's Uniform set: the same identities and total, in equal shares.
    """

    quotas: tuple[int, ...]
    min_images: MinImages = 0
    uniform: bool = False


@dataclass(frozen=True)
class RandomImages:
    """`images` images at random from the identities with more than `min_images`, at most `max_depth` of each.

    It is not in the paper.
    """

    images: Annotated[int, Option("the total", COUNT)]
    max_depth: MaxDepth = None
    min_images: MinImages = 0


Subset = Balanced | LongTail | RandomImages


@dataclass(frozen=True)
class Loss:
    title: str
    margin: float | None = None  # its default; None for a loss with no margin and no scale


LOSSES = {
    "softmax": Loss("Softmax"),
    "arcface": Loss("ArcFace", margin=0.5),
    "cosface": Loss("CosFace", margin=0.35),
    "adaface": Loss("AdaFace", margin=0.4),
}
PAPER_LOSSES = {name: LOSSES[name].title for name in ("softmax", "arcface")}


# Where a setting's default comes from: the paper, our reading of it, or nowhere, as the paper has no such thing.
Origin = Literal["paper", "reading", "addition"]
_AGAINST: dict[Origin, str] = {
    "paper": "paper: {default}",
    "reading": "the paper does not say; our reading is {default}",
    "addition": "not in the paper",
}


@dataclass(frozen=True)
class TrainingSetting(Option):
    """An option of `Training`."""

    _: KW_ONLY
    section: str | None = "training"
    origin: Origin = "paper"
    since: int = 1  # the version of the store keys that first had it: see `key_of`
    per_row: bool = False  # a recipe sets it for each of its rows
    against: str | None = None  # what to say of another value, if not what its origin says


def _network_key(name: str) -> str:
    """The paper's spellings, such as ResNet-34, name our networks too."""
    return name.lower().replace("resnet", "r").replace("-", "").replace("_", "")


NETWORK = OneOf(NETWORKS, _network_key)
_paper = partial(TrainingSetting, origin="paper")
_reading = partial(TrainingSetting, origin="reading")
_addition = partial(TrainingSetting, origin="addition")


@dataclass(frozen=True)
class Training:
    """Everything but the data that decides a model's weights. The defaults are the paper's.

    A new setting has a `since` above 1, and as its default what trainings did before, so that stored keys hold.
    """

    network: Annotated[str, _paper("the backbone", OneOf((*NETWORKS, IMPORTED), _network_key), per_row=True)] = "r34"
    loss: Annotated[str, _paper("the loss", OneOf(LOSSES))] = "arcface"
    steps: Annotated[int, _reading("the length (default: from `epochs`)", COUNT, per_row=True)] = FULL_STEPS
    batch_size: Annotated[int, _paper("images in a step, over all devices", Bounds(int, 2))] = PAPER_BATCH
    device_batch: Annotated[int, _reading("the most images on a device at once", Bounds(int, 2))] = 128
    seed: Annotated[int, _reading("of the initial weights and the data order", NATURAL, per_row=True)] = 0
    learning_rate: Annotated[float, _paper("at the start", POSITIVE, "RATE")] = 0.1
    momentum: Annotated[float, _paper("SGD's momentum", SHARE)] = 0.9
    weight_decay: Annotated[float, _paper("on every parameter", Bounds(float, 0), "DECAY")] = 5e-4
    scale: Annotated[float, _paper("s of a margin loss; 16 for the small networks", POSITIVE)] = 64.0
    margin: Annotated[float, _paper("m of a margin loss; 0.35 for CosFace, 0.4 for AdaFace", Bounds(float, 0, 1.5))] = (
        0.5
    )
    margin_warmup: Annotated[float, _addition("grow the margin over this share of the steps", SHARE, "SHARE")] = 0.0
    sample_rate: Annotated[
        float, _addition("Partial FC: the share of the class centres that a step sees", RATE, "SHARE")
    ] = 1.0
    plateau: Annotated[
        int,
        _reading(
            "drop the rate when the mean loss of so many steps stalls; 0 drops it at fixed steps",
            NATURAL,
            "STEPS",
            against="the paper's rule, with our window of steps",
        ),
    ] = 0
    schedule: Annotated[
        str, _addition("lower the rate in three steps, or along a cosine to 0", OneOf(("steps", "cosine")), since=2)
    ] = "steps"
    warmup: Annotated[float, _addition("raise the rate over this share of the steps", SHARE, "SHARE", since=2)] = 0.0
    sampler: Annotated[
        str, _addition("sample every image, or every identity, equally often", OneOf(("image", "identity")), since=2)
    ] = "image"
    augment: Annotated[
        str,
        _addition(
            "beside the mirror: quality degrades some crops; full mainly shifts, recolours and erases",
            OneOf(("none", "quality", "full")),
            since=2,
        ),
    ] = "none"
    engine: Annotated[
        str, _paper("the framework (default: MXNet wherever it can drive the devices)", OneOf(ENGINES), since=2)
    ] = "mxnet"
    precision: Annotated[
        str, _reading("of the backbone; the others need PyTorch", OneOf(("fp32", "bf16", "fp16")), since=2)
    ] = "fp32"
    init: Annotated[str, _addition("the fingerprint of the model that is fine-tuned", since=2, per_row=True)] = ""
    batch_norm: Annotated[
        str, _addition("its statistics; frozen in a fine-tuning", OneOf(("updated", "frozen")), since=2, per_row=True)
    ] = "updated"
    optimiser: Annotated[
        str,
        _addition(
            "lars moves each array by a share of its norm; it fine-tunes a model whose BatchNorm is folded",
            OneOf(("sgd", "lars")),
            since=2,
            per_row=True,
        ),
    ] = "sgd"

    def __post_init__(self) -> None:
        check_fields(self)
        if min(self.micro_batch_sizes) < 2:
            raise UserError(
                f"A batch of {self.batch_size} in micro-batches of at most {self.device_batch} leaves one with a "
                f"single image, and BatchNorm needs two. Raise {option('batch_size')} or {option('device_batch')}."
            )
        needed = engine_for(self.precision)
        if needed not in (None, self.engine):
            raise UserError(f"MXNet trains in fp32 only. For {self.precision}, add {option('engine', needed)}.")
        if self.plateau and self.schedule == "cosine":
            raise UserError(f"Give {option('plateau')} or {option('schedule', 'cosine')}, not both.")
        for name, value in (("network", IMPORTED), ("batch_norm", "frozen"), ("optimiser", "lars")):
            if getattr(self, name) == value and not self.init:
                raise UserError(f"{option(name, value)} is for fine-tuning a model, so it needs {option('init')}.")

    @classmethod
    def with_defaults(cls, **given: Any) -> "Training":
        """The given settings, and for the rest the defaults that suit the network and the loss."""
        given = effective(given, cls.loss)
        defaults: dict[str, Any] = {}
        loss = LOSSES.get(given.get("loss", cls.loss))
        if loss and loss.margin is not None:
            defaults["margin"] = loss.margin
            if given.get("network") in SMALL_NETWORKS:
                defaults |= SMALL_NETWORK_DEFAULTS
        if given.get("init"):
            defaults |= FINE_TUNING_DEFAULTS
        if given.get("optimiser") == "lars":
            defaults |= LARS_DEFAULTS
        chosen = defaults | given
        batch_size = chosen.get("batch_size", cls.batch_size)
        chosen["device_batch"] = min(chosen.get("device_batch", cls.device_batch), batch_size)
        return cls(**chosen)

    @property
    def small(self) -> bool:
        return self.network in SMALL_NETWORKS

    @property
    def frozen_statistics(self) -> bool:
        """BatchNorm normalises by its running statistics, as in inference, and leaves them as they are."""
        return self.batch_norm == "frozen"

    @property
    def micro_batch_sizes(self) -> list[int]:
        """Devices take a batch's micro-batches in turn, so their number does not change the result."""
        count = math.ceil(self.batch_size / self.device_batch)
        return [self.batch_size // count + (part < self.batch_size % count) for part in range(count)]

    def differences(self) -> dict[str, str]:
        """By setting, a line on how it differs from the paper. Those that a recipe sets for each row are left out."""
        lines = {}
        for name, setting in TRAINING_SETTINGS.items():
            value = getattr(self, name)
            default = getattr(Training, name)
            if setting.per_row or value == default or (name == "loss" and value in PAPER_LOSSES):
                continue
            against = setting.against or _AGAINST[setting.origin].format(default=_shown(default))
            lines[name] = f"{name.replace('_', ' ')} {_shown(value)} ({against})"
        return lines


TRAINING_SETTINGS = {one.name: one.option for one in fields_of(Training) if isinstance(one.option, TrainingSetting)}
# Those that a user may choose for all the rows of a recipe.
RECIPE_SETTINGS = tuple(name for name, setting in TRAINING_SETTINGS.items() if not setting.per_row)
MARGIN_SETTINGS = ("scale", "margin", "margin_warmup")


def engine_for(precision: str | None) -> str | None:
    """The engine that a precision needs, if it needs one: only PyTorch has half precision."""
    return "torch" if precision in ("bf16", "fp16") else None


def effective(given: dict[str, Any], default_loss: str) -> dict[str, Any]:
    """The settings that the loss uses, so that trainings which differ only in unused ones share a key."""
    unknown = given.keys() - TRAINING_SETTINGS.keys()
    if unknown:
        raise UserError(f"There is no training setting {min(unknown)!r}. Choose from {', '.join(TRAINING_SETTINGS)}.")
    loss = LOSSES.get(given.get("loss", default_loss))
    if loss and loss.margin is None:
        return {name: value for name, value in given.items() if name not in MARGIN_SETTINGS}
    return given


def _shown(value: object) -> str:
    return f"{value:,.10g}" if isinstance(value, int | float) else str(value)


def key_of(spec: Training | Subset) -> dict[str, Any]:
    """A spec as it goes into store keys and records.

    A field added since format version 1 is left out at its default, so that adding one changes no earlier key.
    """
    values = asdict(spec)
    for item in fields(spec):
        since = TRAINING_SETTINGS[item.name].since if isinstance(spec, Training) else item.metadata.get("since", 1)
        if since > 1 and values[item.name] == item.default:
            del values[item.name]
    return values


def steps_for(images: int, batch_size: int, epochs: float | None = None) -> int:
    """The length of a training. By default it sees each image as often as 68,000 steps see 500,000."""
    return max(1, round((DEFAULT_EPOCHS if epochs is None else epochs) * images / batch_size))


Epochs = Annotated[
    float | None, Option(f"passes over the images (default: {DEFAULT_EPOCHS:.1f})", POSITIVE, section="training")
]
_size = partial(Option, section="sizes, to run smaller than the paper")
_data = partial(Option, section="data (with none, the recipe runs scaled down on stand-in faces)")
_data_list = partial(_data, many="repeated")


class RecipeSizes(TypedDict, total=False):
    """What a user may change of a recipe's `Settings`, beside the `RECIPE_SETTINGS` of its trainings."""

    images: Annotated[int | None, _size("in each training set", COUNT)]
    identities: Annotated[int | None, _size("in each training set", Bounds(int, 2))]
    depths: Annotated[Sequence[int], _size("images for each identity, such as 14,7,4", COUNT, "LIST", many="commas")]
    n_values: Annotated[Sequence[int], _size("the values of n to compare", NATURAL, "LIST", many="commas")]
    min_images: Annotated[int | None, _size("only identities with more images than this: the paper's n", NATURAL)]
    network: Annotated[Sequence[str], _size(f"from {', '.join(NETWORKS)}", NETWORK, "LIST", many="commas")]
    people: Annotated[int | None, _size("that your_corpus holds out (default: a quarter, 40 to 4,000)", COUNT)]
    epochs: Epochs


@dataclass(frozen=True, kw_only=True)
class RecipeOptions:
    """What a recipe runs on, and how. A recipe reads each as `options.NAME`."""

    seeds: Annotated[int | None, Option("trainings for each row (default 1), or gallery splits (5)", COUNT)] = None
    first_seed: Annotated[int, Option("where those seeds start, to leave out a pilot's", NATURAL)] = 0
    cost: Annotated[bool, Option("only say what the paper's setting takes here; needs no data", SWITCH)] = False
    dry_run: Annotated[bool, Option("only say what is stored, what is to do, and how long it takes", SWITCH)] = False
    devices: Devices = None
    slurm: Annotated[str | None, Option("send the missing trainings out as a job array", metavar="PARTITION")] = None
    slurm_options: Annotated[
        Sequence[str], Option("for sbatch", metavar="NAME=VALUE", flags=("--slurm-option",), many="repeated")
    ] = ()
    corpus: Annotated[Path | None, _data("the images to sample from", PATH, "SOURCE")] = None
    datasets: Annotated[
        Mapping[str, Path], _data_list("casia, ms1m or cbface", NamedPaths(), "NAME=PATH", flags=("--dataset",))
    ] = field(default_factory=dict)
    benchmarks: Annotated[
        Sequence[Path], _data_list("a folder of test sets, or a pair list, .bin or split folder", PATH, "PATH")
    ] = ()
    exclude: Annotated[
        Sequence[tuple[str, Path]],  # each with the data set that it is for, or "" for all
        _data_list("identities to keep out of training, or of one data set", NamedPaths(or_plain=True), "[NAME=]FILE"),
    ] = ()
    reference: Annotated[Path | None, _data("a SOURCE or a file of counts that shapes the long tail", PATH)] = None
    embeddings: Annotated[Sequence[Path], _data_list("for gallery recipes and your_corpus", PATH, "DIR")] = ()
    models: Annotated[
        Sequence[str], _data_list("embeds the corpus, or is scored as an extra row", TEXT, "MODEL", flags=("--model",))
    ] = ()
    init: Annotated[
        Path | None, _data("your_corpus fine-tunes this, and shows it as the row to beat", PATH, "MODEL")
    ] = None
    extra_rows: Annotated[
        Sequence[str] | None,
        Option("for your_corpus: diverse, even-sampler", OneOf(("diverse", "even-sampler")), "LIST", many="commas"),
    ] = None
    input_range: InputRange = None
    channels: Channels = None
    cleaned: Annotated[bool, _data("score MegaFace with InsightFace's noise lists", SWITCH)] = False

    def __post_init__(self) -> None:
        check_fields(self)
        datasets = dict(self.datasets)
        if len(datasets) < len(self.datasets):
            raise UserError(f"{option('datasets', flag='--dataset')} gives one name twice. Give each once.")
        object.__setattr__(self, "datasets", datasets)
