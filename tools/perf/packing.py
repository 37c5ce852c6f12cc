"""Sampling from a manifest of the real size, and packing."""

import argparse
import filecmp
import shutil
from importlib.util import find_spec

import numpy as np

from insightface_cb.data.sampling import sample, sample_rows
from insightface_cb.data.sources import open_source
from insightface_cb.specs import Balanced
from tools.perf.measuring import best_times, children_time, run, run_python, show, skip, tell, watched
from tools.perf.samples import add_crops, repeating_pack

# It finds the identities, and is then handed our choice of images, so that both write the same pack.
_WITH_MXNET = """
import sys, numpy
vars(numpy).setdefault("bool", bool)
from mxnet import recordio
source, labels_from = sys.argv[1:]
reader = recordio.MXIndexedRecordIO(f"{source}/train.idx", f"{source}/train.rec", "r")
label = lambda key: recordio.unpack(reader.read_idx(key))[0].label
end_of_images, end = map(int, label(0))
labels = list(map(label, range(1, end_of_images) if labels_from == "images" else range(end_of_images, end)))
chosen = numpy.load("chosen.npy").tolist()
writer = recordio.MXIndexedRecordIO("theirs.idx", "theirs.rec", "w")
def write(key, label, image=b""):
    writer.write_idx(key, recordio.pack(recordio.IRHeader(0, label, key, 0), image))
key = 1
for identity, keys in enumerate(chosen):
    for old in keys:
        write(key, identity, recordio.unpack(reader.read_idx(old))[1])
        key += 1
write(0, [key, key + len(chosen)])
for identity, keys in enumerate(chosen):
    write(key + identity, [1 + identity * len(keys), 1 + (identity + 1) * len(keys)])
writer.close()
"""


def packing(args: argparse.Namespace) -> None:
    """Whole commands, from Python's start, in CPU time."""
    if not find_spec("mxnet"):
        skip("Packing", "needs MXNet")
        return
    manifest = repeating_pack(args, args.images)
    source, folder = manifest.root, args.scratch
    np.save(folder / "chosen.npy", 1 + sample_rows(manifest, Balanced(depth=12)).reshape(-1, 12))

    def pack() -> None:
        shutil.rmtree(folder / "ours", ignore_errors=True)
        run_python(folder, "-m", "insightface_cb", "pack", source, "ours", "--depth=12")

    ours, by_images, by_ranges = best_times(
        pack,
        lambda: run_python(folder, "-c", _WITH_MXNET, source, "images"),
        lambda: run_python(folder, "-c", _WITH_MXNET, source, "ranges"),
        rounds=2,
        clock=children_time,
    )
    assert filecmp.cmp(folder / "ours/train.rec", folder / "theirs.rec", shallow=False)
    what = f"`pack` of 12 images in 50 of {args.images:,}, against MXNet's reader and writer"
    show(what, f"{ours:.2f} against {by_images:.2f} s", by_images / ours, 2)
    tell("The same, if they trust the identity ranges", f"{ours:.2f} against {by_ranges:.2f} s", by_ranges / ours)


def sampling(args: argparse.Namespace) -> None:
    """From the CSV file to the subset. The rows are not grouped by identity."""
    rng = np.random.default_rng(0)
    path = args.scratch / "manifest.csv"
    seconds = []
    for share in (4, 1):
        images = 20_000_000 // share
        with path.open("w") as file:
            file.write("identity,path\n")
            for start in range(0, images, 500_000):
                people = (rng.random(500_000) ** 2 * 640_000 / share).astype(int).tolist()
                file.writelines(
                    f"m.0{who:06x},m.0{who:06x}/{at}-FaceId-0.jpg\n" for at, who in enumerate(people, start)
                )
        with watched() as seen:
            sample(open_source(path), Balanced(41_667 // share, 12, 60))
        seconds.append(seen["seconds"])
    show(
        "Sampling 41,667 × 12 from 20M images: memory",
        f"{seconds[1]:.0f} s, reading included",
        seen["gigabytes"],
        3,
        " GB",
        at_most=True,
    )
    show(
        "The same, time for an image against 5M",
        f"{seconds[0]:.0f} s for 5M",
        seconds[1] / seconds[0] / 4,
        1.3,
        at_most=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_crops(parser)
    parser.add_argument("--images", type=int, default=200_000, help="in the pack that is read (default: 200000)")
    run([packing, sampling], parser)
