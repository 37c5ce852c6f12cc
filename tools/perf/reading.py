"""What training reads from a pack: ResNet-34's shuffled batches of 256, with their mirrors and dropout masks."""

import argparse
import tracemalloc
from collections import deque
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import cv2

from insightface_cb.data.manifest import Manifest
from insightface_cb.specs import CROP, Training
from insightface_cb.system.hardware import cores
from insightface_cb.training.batches import Batches
from tools.perf.measuring import best_times, cpu_times, run, show, skip, tell
from tools.perf.samples import add_crops, repeating_pack

_IMAGES = 5120
_FEATURES = 512 * 7 * 7  # that a ResNet's dropout acts on
_TRAINING = Training("r34", steps=_IMAGES // 256, batch_size=256)
cv2.setNumThreads(1)


def _batches(manifest: Manifest, features: int = _FEATURES) -> Batches:
    return Batches(manifest, _TRAINING, features, range(len(_TRAINING.micro_batch_sizes)))


def _streaming(batches: Batches, threads: int) -> Callable[[], object]:
    return lambda: deque(batches.stream(0, threads), maxlen=0)


def _mxnet_readers(batches: Batches, folder: Path) -> tuple[Callable[[], None], Callable[[], None]]:
    """MXNet's own iterator at its fastest, and the loop of InsightFace's. Neither makes dropout masks."""
    from insightface_cb.engines.mxnet.framework import mxnet

    nd, recordio, size = mxnet.nd, mxnet.recordio, _TRAINING.batch_size
    index, records = str(folder / "plain.idx"), str(folder / "plain.rec")
    writer = recordio.MXIndexedRecordIO(index, records, "w")  # the iterator cannot pass over header records
    for row in range(_IMAGES):
        writer.write_idx(row, recordio.pack(recordio.IRHeader(0, 0, row, 0), batches.reader.read(row)))
    writer.close()
    reader = recordio.MXIndexedRecordIO(index, records, "r")
    options = {"shuffle": True, "rand_mirror": True, "dtype": "uint8", "preprocess_threads": 1, "verbose": False}
    iterator = mxnet.io.ImageRecordIter(
        path_imgrec=records, path_imgidx=index, data_shape=(3, CROP, CROP), batch_size=size, **options
    )

    def iterate() -> None:
        iterator.reset()
        for batch in iterator:
            batch.data[0].wait_to_read()

    def loop() -> None:
        for step in range(_TRAINING.steps):
            batch = nd.empty((size, 3, CROP, CROP), dtype="uint8")
            for at, row in enumerate(batches.rows(step).tolist()):
                image = mxnet.image.imdecode(recordio.unpack(reader.read_idx(row))[1])
                batch[at][:] = nd.transpose(nd.flip(image, axis=1) if at % 2 else image, (2, 0, 1))
            batch.wait_to_read()

    return iterate, loop


def _rates(ours: float, theirs: float) -> str:
    return f"{_IMAGES / ours:,.0f} against {_IMAGES / theirs:,.0f} images/s"


def against_mxnet(args: argparse.Namespace) -> None:
    if not find_spec("mxnet"):
        skip("Batches, against MXNet's readers", "needs MXNet")
        return
    manifest = repeating_pack(args, _IMAGES)
    batches = _batches(manifest)
    iterate, loop = _mxnet_readers(batches, args.scratch)
    works = _streaming(batches, 1), _streaming(_batches(manifest, 0), 1), iterate
    ours, unmasked, theirs = cpu_times(*works, rounds=7)
    (looped,) = cpu_times(loop, rounds=1)
    tell("Batches with masks, against `ImageRecordIter` in uint8", _rates(ours, theirs), theirs / ours)
    tell("The same without masks, as for MobileFaceNet", _rates(unmasked, theirs), theirs / unmasked)
    show("Batches with masks, against an NDArray loop", _rates(ours, looped), looped / ours, 8)


def threads(args: argparse.Namespace) -> None:
    """In wall time, so it needs a quiet machine."""
    if cores() < 2:
        skip("Two threads, against one", "needs two cores")
        return
    batches = _batches(repeating_pack(args, _IMAGES))
    one, two, most = best_times(*(_streaming(batches, count) for count in (1, 2, min(cores(), 6))), rounds=7)
    show("Two threads, against one", _rates(two, one), one / two, 1.7)
    show("Images a second, in thousands", f"on {min(cores(), 6)} threads", _IMAGES / most / 1000, 10, "")


def memory(args: argparse.Namespace) -> None:
    manifest = repeating_pack(args, 200_000)
    tracemalloc.start()  # sees NumPy's arrays, and not Arrow's
    batches = Batches(manifest, Training(batch_size=2, device_batch=2), 0, [0])
    for step in range(20):
        batches[step]
    held = tracemalloc.get_traced_memory()[0] + manifest.paths.nbytes + manifest.labels.nbytes
    each = held / len(manifest) + 16  # the .idx, which was read before
    on_disk = (manifest.root / "train.rec").stat().st_size / len(manifest)
    measured = f"{each:.0f} bytes, of {on_disk:,.0f} on disk"
    show("Memory for each image of a pack", measured, 100 * each / on_disk, 2, "%", at_most=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_crops(parser)
    run([against_mxnet, threads, memory], parser)
