"""The kinds of argument that commands share."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from insightface_cb.specs import NETWORKS

SOURCE = "a folder of identity folders, a RecordIO pack, a .lst or a manifest"
MODEL = "a training folder, an InsightFace `prefix,epoch`, or an .onnx file"
_NETWORK_NAMES = {"resnet": "r", "-": "", "_": ""}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")


def command(commands: Any, name: str, handler: str, does: str, example: str) -> argparse.ArgumentParser:
    """`handler` is `module:function` under `cli`."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=does,
        description=f"{does[0].upper()}{does[1:]}.",
        epilog=f"example:\n  insightface-cb {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--json", action="store_true", help="print one JSON value, and nothing else")
    parser.set_defaults(handler=handler)
    return parser


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def bounded(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[str], Any]:
    """A number from `low`, or `above` it, to `high`."""

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not (low <= value <= high and value < 2**63) or (above and value == low):
            span = f"{'above' if above else 'from'} {low:g}" + (f" to {high:g}" if high < math.inf else "")
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {span}")
        return value

    return parse


positive, natural, amount = bounded(int, 1), bounded(int, 0), bounded(float, 0, above=True)
share, rate = bounded(float, 0, 1), bounded(float, 0, 1, above=True)


def listed(each: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(dict.fromkeys(each(item.strip()) for item in text.split(",")))


def network(text: str) -> str:
    """A network's name, also as the paper spells it: ResNet-34."""

    def key(name: str) -> str:
        name = name.lower()
        for old, new in _NETWORK_NAMES.items():
            name = name.replace(old, new)
        return name

    known = {key(name): name for name in NETWORKS}
    if key(text) not in known:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(NETWORKS)}")
    return known[key(text)]


def named_path(text: str) -> tuple[str, Path]:
    name, equals, location = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=PATH, such as casia=/data/casia")
    return name.lower(), path(location)


def scoped_path(text: str) -> tuple[str, Path]:
    """NAME=PATH, or a path alone."""
    return named_path(text) if "=" in text and not path(text).exists() else ("", path(text))


def add_source(parser: argparse.ArgumentParser, out: str | None = None) -> None:
    parser.add_argument("source", type=path, metavar="SOURCE", help=SOURCE)
    if out:
        parser.add_argument("out", type=path, metavar="OUT", help=out)
        parser.add_argument("--landmarks", type=path, metavar="FILE", help="align by these landmarks, not by MTCNN")
        parser.add_argument("--root", type=path, metavar="DIR", help="where a list's paths start (default: beside it)")


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices", metavar="LIST", help="GPU numbers such as 0,1, or cpu (default: all GPUs, or the CPU)"
    )


def add_model(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    parser.add_argument("--model", required=required, help=MODEL)
    parser.add_argument("--no-mirror", action="store_true", help="do not add the mirrored image's embedding")
    add_devices(parser)


def add_store(parser: argparse.ArgumentParser) -> None:
    text = "where finished work is kept (default: results/store)"
    parser.add_argument("--store", type=path, default=Path("results/store"), metavar="DIR", help=text)


def add_training(parser: argparse.ArgumentParser) -> None:
    """Options that `train` and recipes share. One that is not given stays None."""
    add = parser.add_argument_group("training (the paper's setting in brackets)").add_argument
    add("--epochs", type=amount, help="passes over the images [34.8: 68,000 steps for 500,000 images]")
    add("--batch-size", type=bounded(int, 2), metavar="N", help="images a step, over all devices [256]")
    add("--device-batch", type=bounded(int, 2), metavar="N", help="the most images on a device at once [128]")
    add("--learning-rate", type=amount, metavar="RATE", help="at the start [0.1]")
    add("--scale", type=amount, help="ArcFace's s [64]")
    add("--margin-warmup", type=share, metavar="SHARE", help="grow ArcFace's margin over this share of the steps [0]")
    add("--sample-rate", type=rate, metavar="SHARE", help="Partial FC: the share of the class centres a step sees [1]")
    add("--plateau", type=natural, metavar="STEPS", help="drop the rate when the mean loss of so many steps stalls")
    add_devices(parser)


TRAINING = ("batch_size", "device_batch", "learning_rate", "scale", "margin_warmup", "sample_rate", "plateau")


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}
