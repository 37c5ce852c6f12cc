"""Every network, loss and training option in each engine, and the commands at two sizes: the slowest first.

A step is held against its multiplications at this machine's rate for a large matrix product. A command is held against
its bare work: copying its records, decoding and embedding its images, or multiplying its vectors.
All on one thread, in CPU time.
"""

import argparse
import os
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.engines.choice import installed_engines, open_engine
from insightface_cb.formats import images
from insightface_cb.formats.text import write_csv
from insightface_cb.models.embedder import open_model
from insightface_cb.specs import CROP, LOSSES, NETWORKS, SMALL_NETWORKS, Training
from insightface_cb.training.architectures import architecture
from insightface_cb.training.batches import Batches
from insightface_cb.training.layers import Block, Conv, Dense, Layer
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import for_micro_batches, initial_state
from tools.perf.measuring import children_time, cpu_times, run, run_python, skip, tell
from tools.perf.samples import add_crops, repeating_pack, write_crops

Line = tuple[float, str, str]  # times as long as its arithmetic, the work, and what was measured

_CLASSES = 1000
_MANY_CLASSES = 40_000
_DEPTH = 10  # images of an identity
_FROZEN = {"init": "a model", "batch_norm": "frozen"}
# One at a time, on `tiny` unless they name a network.
_SETTINGS: list[dict[str, Any]] = [
    *({"network": network} for network in NETWORKS),
    *({"loss": loss} for loss in LOSSES if loss != Training.loss),
    *({"loss": loss, "classes": _MANY_CLASSES} for loss in LOSSES),
    {"classes": _MANY_CLASSES, "sample_rate": 0.1},
    {"device_batch": 8},
    {"sampler": "identity"},
    {"augment": "quality"},
    {"augment": "full"},
    _FROZEN,
    {"optimiser": "lars", **_FROZEN},
    {"network": "tiny-mobile", **_FROZEN},
    {"network": "mobilefacenet", **_FROZEN},
]
_TORCH_SETTINGS: list[dict[str, Any]] = [{"precision": "bf16"}, {"precision": "fp16"}]


def _products_a_second() -> float:
    square = np.ones((1024, 1024), np.float32)
    return 1024**3 / cpu_times(lambda: square @ square, rounds=5)[0]


def _products(layers: Iterable[Layer], side: int) -> tuple[int, int]:
    """The multiplications for one image, and the side of the last maps."""
    total = 0
    for layer in layers:
        if isinstance(layer, Block):
            total += _products(layer.shortcut or (), side)[0]
            body, side = _products(layer.body, side)
            total += body
        elif isinstance(layer, Conv):
            side = (side + 2 * layer.padding - layer.kernel) // layer.stride + 1
            total += (side * layer.kernel) ** 2 * layer.width * layer.inputs // layer.groups
        elif isinstance(layer, Dense):
            total += layer.inputs * layer.width
    return total, side


def _report(lines: Iterable[Line]) -> None:
    for ratio, what, measured in sorted(lines, reverse=True):
        tell(what, measured, ratio)


def _step(pack: Manifest, engine: str, settings: dict[str, Any], rate: float) -> Line:
    """With the making of its batch."""
    given = {"network": "tiny", "classes": _CLASSES, "engine": engine, **settings}
    classes = given.pop("classes")
    small = given["network"] in SMALL_NETWORKS
    training = Training.with_defaults(**given, batch_size=32 if small else 8)
    network = architecture(training.network)
    everything = range(len(training.micro_batch_sizes))
    crops = pack.take(np.arange(classes))
    state = for_micro_batches(initial_state(training, classes), everything)
    learner = open_engine(engine)(training, state, ["cpu"], ProcessGroup())
    batches = Batches(crops, training, network.features, everything)

    def work() -> None:
        learner.step(batches[0], 1e-5, training.margin)
        learner.losses()

    (seconds,) = cpu_times(work, rounds=4 if small else 2)  # the first allocates
    forward = _products(network.layers, CROP)[0] + classes * training.sample_rate * network.size
    what = ", ".join([engine, *(f"{name} {value}" for name, value in settings.items() if name != "init")])
    return seconds * rate / (3 * forward * training.batch_size), what, f"{training.batch_size / seconds:.1f} images/s"


def _steps(args: argparse.Namespace, engine: str, settings: list[dict[str, Any]]) -> None:
    if engine not in installed_engines():
        skip(f"Steps in {engine}", "it is not installed")
        return
    pack = repeating_pack(args, _MANY_CLASSES, depth=1)
    rate = _products_a_second()
    _report(_step(pack, engine, one, rate) for one in settings)


def mxnet_steps(args: argparse.Namespace) -> None:
    _steps(args, "mxnet", _SETTINGS)


def torch_steps(args: argparse.Namespace) -> None:
    _steps(args, "torch", _SETTINGS + _TORCH_SETTINGS)


def _write_vectors(folder: Path, count: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((count // _DEPTH, 512), np.float32)
    vectors = centres.repeat(_DEPTH, axis=0) + rng.standard_normal((count, 512), np.float32)
    folder.mkdir()
    np.save(folder / "features.npy", vectors)
    rows = ((f"person{row // _DEPTH}", f"{row}.jpg") for row in range(count))
    write_csv(folder / "manifest.csv", ("identity", "path"), rows)
    return vectors


def _commands(args: argparse.Namespace, count: int) -> Iterator[tuple[str, float, float]]:
    """Each command on `count` crops, or on more records or vectors: its seconds, and those of its bare work."""
    folder = args.scratch / str(count)
    write_crops(folder / "crops", args.crops, count // 2)
    (folder / "records").symlink_to(repeating_pack(args, 200 * count).root)
    vectors = _write_vectors(folder / "vectors", 40 * count)
    model = open_model(args.model)
    files = sorted(folder.glob("crops/*/*"))
    crops = np.array([images.decode(file.read_bytes()) for file in files])
    centres = vectors[::_DEPTH].copy()
    copying, decoding, embedding, searching = cpu_times(
        lambda: shutil.copyfile(folder / "records/train.rec", folder / "copy"),
        lambda: [images.decode(file.read_bytes()) for file in files],
        partial(model, crops),
        lambda: [block @ centres.T for block in np.array_split(vectors, len(vectors) // 1000)],
        rounds=1,
    )
    bare = {
        "stats records": copying,
        "pack records subset --depth 25": copying / 2,
        "pack crops packed": decoding,
        "align crops aligned": decoding,
        "split crops split --people MOST": decoding,
        "embed crops embedded --model MODEL": decoding + embedding,
        "verify split --model MODEL": 0.8 * (decoding + embedding),
        "overlap crops embedded --model MODEL": decoding + embedding,
        "audit crops crops-audit --model MODEL": decoding + embedding,
        "gallery build crops crops-gallery --model MODEL": decoding + embedding,
        "gallery identify crops-gallery crops --model MODEL": decoding + embedding,
        "audit vectors vectors-audit": searching,
        "gallery build vectors vectors-gallery": searching,
        "gallery identify vectors-gallery vectors": searching,
    }
    values = {"MODEL": args.model.absolute(), "MOST": count * 2 // 5}
    for command, bare_seconds in bare.items():
        start = children_time()
        run_python(folder, "-m", "insightface_cb", *(values.get(word, word) for word in command.split()))
        yield command, children_time() - start, bare_seconds


def commands(args: argparse.Namespace) -> None:
    """The ratio is for what the larger size adds, which leaves out the start. That shows in the first time."""
    if not (args.crops and args.model):
        skip("The commands", "needs --crops and --model")
        return
    lines = []
    for small, large in zip(list(_commands(args, args.images)), _commands(args, 10 * args.images), strict=True):
        command, first, bare_first = small
        _, second, bare_second = large
        measured = f"{first:.1f} s, and {second:.1f} s at ten times the size"
        lines.append(((second - first) / (bare_second - bare_first), f"`{command}`", measured))
    _report(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_crops(parser)
    parser.add_argument("--model", type=Path, help="for the commands")
    parser.add_argument("--images", type=int, default=50, help="the commands' small size (default: 50)")
    run([mxnet_steps, torch_steps, commands], parser)
