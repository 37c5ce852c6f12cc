"""Every command and its options."""

import argparse
from pathlib import Path
from typing import Any

from insightface_cb import __version__
from insightface_cb.cli import arguments as a
from insightface_cb.specs import GALLERY_METHODS, LOSSES, NETWORKS


def _recipes(commands: Any) -> None:
    run = a.command(commands, "run", "recipes:run", "rerun one table of a paper", "run table4_breadth")
    add = run.add_argument
    add("recipe", metavar="RECIPE", help="a name from `list`, or a folder with a recipe.py")
    add("--out", type=a.path, metavar="DIR", help="for the table and the figures (default: results/RECIPE)")
    a.add_store(run)
    add("--seeds", type=a.positive, metavar="N", help="trainings for each row (default 1), or gallery splits (5)")
    add("--dry-run", action="store_true", help="list what would be done and what is stored")
    add("--slurm", metavar="PARTITION", help="send the missing trainings out as a job array")
    add("--slurm-option", action="append", default=[], metavar="NAME=VALUE", help="for sbatch; repeatable")
    add = run.add_argument_group("data (with none, the recipe runs scaled down on stand-in faces)").add_argument
    add("--corpus", type=a.path, metavar="SOURCE", help="the images to sample from")
    add(
        "--dataset",
        type=a.named_path,
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="casia, ms1m or cbface; repeatable",
    )
    add("--benchmarks", type=a.path, metavar="DIR", help="searched for every test set")
    add(
        "--exclude",
        type=a.scoped_path,
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="identities to keep out of training, or out of one --dataset",
    )
    add("--reference", type=a.path, help="a SOURCE or a file of counts that shapes the long tail")
    add("--embeddings", type=a.path, action="append", default=[], metavar="DIR", help="for gallery recipes; repeatable")
    add("--model", action="append", default=[], help="embeds a gallery recipe's corpus, or is scored as an extra row")
    add("--cleaned", action="store_true", help="score MegaFace with InsightFace's noise lists")
    add = run.add_argument_group("sizes, to run smaller than the paper").add_argument
    add("--images", type=a.positive, metavar="N", help="in each training set")
    add("--identities", type=a.bounded(int, 2), metavar="N")
    add("--depths", type=a.listed(a.positive), metavar="LIST", help="images for each identity, such as 14,7,4")
    add("--n-values", type=a.listed(a.natural), metavar="LIST")
    add("--min-images", type=a.natural, metavar="N", help="only identities with more images than this: the paper's n")
    add("--network", dest="networks", type=a.listed(a.network), metavar="LIST", help=f"from {', '.join(NETWORKS)}")
    a.add_training(run)

    a.command(commands, "list", "recipes:list_recipes", "list the recipes", "list")
    report = a.command(
        commands, "report", "recipes:report", "write one HTML page of all finished tables", "report results"
    )
    report.add_argument(
        "folders", nargs="*", type=a.path, default=[Path("results")], metavar="DIR", help="default: results"
    )
    report.add_argument("--out", type=a.path, metavar="FILE", help="default: report.html in the first folder")


def _data(commands: Any) -> None:
    a.add_source(a.command(commands, "stats", "data:stats", "describe a data set", "stats photos"))
    check = a.command(
        commands, "check", "data:check", "check a copy of a public data set", "check cbface BUPT-CBFace-12"
    )
    check.add_argument("name", metavar="NAME", help="a file's name in data_manifests/, such as casia or lfw")
    check.add_argument("source", nargs="?", type=a.path, metavar="PATH", help="without it, say where to get the set")
    a.add_source(
        a.command(commands, "align", "data:align", "write aligned 112×112 crops", "align photos crops"), "for the crops"
    )
    example = "pack photos balanced --breadth 41667 --depth 12 --min-images 60"
    pack = a.command(commands, "pack", "data:pack", "write a class-balanced RecordIO pack", example)
    a.add_source(pack, "for the pack")
    add = pack.add_argument
    add("--breadth", type=a.positive, metavar="N", help="identities (default: all that are eligible)")
    add("--depth", type=a.positive, metavar="N", help="images of each (default: all)")
    add("--min-images", type=a.natural, default=0, metavar="N", help="only identities with more images than this")
    add("--seed", type=a.natural, default=0)
    add(
        "--long-tail",
        type=a.path,
        metavar="REFERENCE",
        help="in place of --depth: a SOURCE or counts to imitate, or `fit`",
    )
    add("--images", type=a.positive, metavar="M", help="the long tail's total")
    add("--exclude", type=a.path, action="append", default=[], metavar="FILE", help="identities to leave out")


def _models(commands: Any) -> None:
    train = a.command(
        commands, "train", "models:train", "train a model, or resume", "train balanced model --network r34"
    )
    a.add_source(train, "for the model and its checkpoint")
    add = train.add_argument
    add("--network", type=a.network, help=f"{', '.join(NETWORKS)} (default: r34)")
    add("--loss", type=str.lower, choices=LOSSES, help="default: arcface")
    add("--steps", type=a.positive, metavar="N", help="in place of --epochs")
    add("--seed", type=a.natural)
    add("--checkpoint-every", type=a.bounded(float, 0), default=300, metavar="SECONDS", help="default: 300")
    add("--distributed", action="store_true", help="one of several workers, with ranks from Slurm or the environment")
    a.add_training(train)

    embed = a.command(
        commands, "embed", "models:embed", "write an embeddings folder", "embed photos vectors --model model"
    )
    a.add_source(embed, "for features.npy and manifest.csv")
    a.add_model(embed, required=True)
    export = a.command(commands, "export", "models:export", "write a model as ONNX", "export model model.onnx")
    export.add_argument("model", metavar="MODEL", help="a training folder, or an InsightFace `prefix,epoch`")
    export.add_argument("out", type=a.path, metavar="OUT.onnx")


def _benchmarks(commands: Any) -> None:
    verify = a.command(
        commands, "verify", "scoring:verify", "10-fold verification accuracy", "verify lfw.bin --model model"
    )
    add = verify.add_argument
    add("pairs", type=a.path, metavar="PAIRS", help="a .bin, a pair list, or a folder of test sets")
    a.add_model(verify)
    add("--images", type=a.path, metavar="DIR", help="the list's images (default: near the list)")
    add("--landmarks", type=a.path, metavar="FILE", help="align the images by these landmarks, not by MTCNN")
    add("--embeddings", type=a.path, metavar="DIR", help="in place of --model")
    add("--groups", type=a.path, metavar="FILE", help="accuracy by group too, from identity,group or pair,group")

    ijbc = a.command(commands, "ijbc", "scoring:ijbc", "IJB-C, 1:1 and 1:N", "ijbc IJBC --model model")
    megaface = a.command(
        commands, "megaface", "scoring:megaface", "MegaFace challenge 1", "megaface megaface --model model"
    )
    for parser in (ijbc, megaface):
        parser.add_argument("folder", type=a.path, metavar="DIR", help="the lists and the images")
        a.add_model(parser, required=True)
        a.add_store(parser)
    megaface.add_argument("--cleaned", action="store_true", help="apply InsightFace's noise lists, found in DIR")
    megaface.add_argument("--devkit-features", type=a.path, metavar="OUT", help="also write the devkit's feature files")

    example = "overlap corpus lfw --model model --out shared.csv"
    overlap = a.command(commands, "overlap", "scoring:overlap", "find people in both sets by their faces", example)
    overlap.add_argument("first", type=a.path, metavar="SOURCE", help="the training set, or its embeddings")
    overlap.add_argument("second", type=a.path, metavar="SOURCE", help="the test set, or its embeddings")
    a.add_model(overlap)
    overlap.add_argument("--threshold", type=a.rate, default=0.5, help="the lowest cosine of a match (default: 0.5)")
    overlap.add_argument("--out", type=a.path, metavar="FILE", help="a CSV that --exclude takes")


def _gallery(commands: Any) -> None:
    does = "build, search and tune a gallery that is robust to wrong labels"
    parent = a.command(commands, "gallery", "", does, "gallery build vectors gallery")
    group = parent.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, does: str, example: str, first: str = "gallery") -> argparse.ArgumentParser:
        parser = a.command(group, name, f"gallery:{name}", does, f"gallery {name} {example}")
        parser.add_argument(first, type=a.path, metavar=first.upper())
        return parser

    build = command(
        "build", "sample a gallery from embeddings, or from photos with --model", "vectors gallery", "embeddings"
    )
    build.add_argument("out", type=a.path, metavar="OUT")
    identify = command("identify", "name each probe, or answer unknown", "gallery probes --model model")
    identify.add_argument("probes", type=a.path, metavar="PROBES", help="embeddings, or photos with --model")
    identify.add_argument("--threshold", type=a.bounded(float, 0), help="a distance (default: calibrated for --fpir)")
    calibrate = command("calibrate", "find the threshold for a target FPIR", "gallery --fpir 0.01")
    add = command("add", "add people or photos", "gallery newcomers --model model")
    add.add_argument("embeddings", type=a.path, metavar="EMBEDDINGS", help="embeddings, or photos with --model")
    remove = command("remove", "remove people or photos", "gallery Ada")
    remove.add_argument("identities", nargs="*", metavar="IDENTITY")
    remove.add_argument("--photo", action="append", default=[], metavar="PATH", help="one photo; repeatable")
    evaluate = command("evaluate", "compare the methods by FNIR at an FPIR", "vectors", "embeddings")
    evaluate.add_argument("--splits", type=a.positive, default=5, metavar="N", help="default: 5")
    tune = command("tune", "choose the method and its parameters on held-out identities", "vectors", "embeddings")
    command("export", "write a faiss index", "gallery gallery-faiss").add_argument("out", type=a.path, metavar="OUT")

    for parser in (build, evaluate):
        default = "prungen" if parser is build else "all six"
        parser.add_argument("--method", type=str.lower, choices=GALLERY_METHODS, help=f"default: {default}")
        parser.add_argument("--bandwidth", type=a.amount, help="mean shift's b (default: 0.9)")
        parser.add_argument("--radius", type=a.amount, help="a generated vector's reach r (default: 0.7)")
        parser.add_argument("--prune-ratio", type=a.share, help="drop clusters below this share of the largest (1)")
        parser.add_argument("--renormalise", action="store_true", help="scale sampled vectors to length 1")
    for parser in (build, add, identify):
        a.add_model(parser)
    for parser in (build, add):
        parser.add_argument("--images", type=a.path, metavar="DIR", help="where the embeddings' photos are")
    for parser in (identify, calibrate, evaluate, tune):
        parser.add_argument("--fpir", type=a.rate, default=0.01, help="the share of strangers that get a name (0.01)")
    for parser in (evaluate, tune):
        parser.add_argument(
            "--min-images", type=a.positive, metavar="N", help="mates are those with more images than this"
        )


def build_parser() -> argparse.ArgumentParser:
    parser = a.Parser(
        prog="insightface-cb",
        description="Class-balanced training and gallery sampling for face recognition.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for add_commands in (_recipes, _data, _models, _benchmarks, _gallery):
        add_commands(commands)
    parser.epilog = "examples:\n" + "\n".join(str(each.epilog).splitlines()[1] for each in commands.choices.values())
    return parser
