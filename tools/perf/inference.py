"""Embedding and detecting, each beside its baselines, on one thread and in CPU time."""

import argparse
import os
import subprocess
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import cv2
import numpy as np
import onnxruntime

from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.faces import detection
from insightface_cb.formats import images
from insightface_cb.models.checkpoints import checkpoint_as_onnx, model_files
from insightface_cb.models.embedder import open_model
from tools.perf.measuring import cpu_times, run, show, skip
from tools.perf.samples import add_crops, repeating_pack

Network = Callable[[np.ndarray], np.ndarray]  # float32 planes in 0…255 -> embeddings

_CROPS = 64
_BATCH = 32
cv2.setNumThreads(1)
_WITH_TENSORFLOW = """
import sys, time, cv2, mtcnn
photos = [cv2.imread(line.rstrip("\\n"))[:, :, ::-1].copy() for line in sys.stdin]
detector = mtcnn.MTCNN()
detector.detect_faces(photos[:32])
start = time.process_time()
for at in range(0, len(photos), 32):
    detector.detect_faces(photos[at : at + 32])
print(time.process_time() - start)
"""


def _plain_onnxruntime(files: list[Path]) -> Network:
    """The checkpoint as it is, with onnxruntime's own optimisations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(checkpoint_as_onnx(files), options, providers=["CPUExecutionProvider"])
    return lambda planes: session.run(None, {session.get_inputs()[0].name: planes})[0]


def _mxnet_module(files: list[Path]) -> Network:
    from insightface_cb.engines.mxnet.framework import mxnet

    prefix, _, epoch = str(files[1].with_suffix("")).rpartition("-")
    symbol, weights, statistics = mxnet.model.load_checkpoint(prefix, int(epoch))
    module = mxnet.mod.Module(symbol, label_names=None)
    module.bind([("data", (_BATCH, 3, 112, 112))], for_training=False)
    module.set_params(weights, statistics, allow_extra=True)
    return lambda planes: module.predict(mxnet.nd.array(planes)).asnumpy()


def _in_batches(network: Network, crops: np.ndarray, size: int) -> np.ndarray:
    parts = np.split(crops, len(crops) // size)
    return np.concatenate([network(np.ascontiguousarray(part.transpose(0, 3, 1, 2), np.float32)) for part in parts])


def embedding(args: argparse.Namespace) -> None:
    if not args.model:
        skip("Embedding", "needs --model")
        return
    reader = ImageReader(repeating_pack(args, _CROPS))
    crops = np.array([images.decode(reader.read(row)) for row in range(_CROPS)])
    files = model_files(args.model)
    ours = open_model(args.model, mirror=False)
    plain = _plain_onnxruntime(files)
    baselines = [
        (f"plain onnxruntime at batch {_BATCH}", plain, _BATCH),
        ("plain onnxruntime, image by image", plain, 1),
    ]
    if find_spec("mxnet"):
        baselines.append(("MXNet's `Module`", _mxnet_module(files), _BATCH))
    for name, network, size in baselines:
        theirs = partial(_in_batches, network, crops, size)
        np.testing.assert_allclose(ours(crops), theirs(), atol=1e-3)
        mine, other = (_CROPS / seconds for seconds in cpu_times(partial(ours, crops), theirs))
        show(f"Embedding, against {name}", f"{mine:.0f} against {other:.0f} images/s", mine / other, 2)


def detecting(args: argparse.Namespace) -> None:
    if not (args.photos and args.tensorflow_python):
        skip("MTCNN", "needs --photos and --tensorflow-python")
        return
    manifest = open_source(args.photos)
    photos = [images.decode(data) for data in map(ImageReader(manifest).read, range(len(manifest)))]
    batches = [photos[at : at + _BATCH] for at in range(0, len(photos), _BATCH)]
    detection.detect(batches[0])
    (ours,) = cpu_times(lambda: list(map(detection.detect, batches)), rounds=1)
    listing = "".join(f"{manifest.root / path}\n" for path in manifest.iter_paths())
    command = [args.tensorflow_python, "-c", _WITH_TENSORFLOW]
    printed = subprocess.run(command, input=listing, capture_output=True, text=True, check=True).stdout
    theirs = float(printed.split()[-1])
    measured = f"{1000 * ours / len(photos):.1f} against {1000 * theirs / len(photos):.1f} ms a photo"
    show("MTCNN, against the `mtcnn` package", measured, theirs / ours, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_crops(parser)
    parser.add_argument("--model", help="an InsightFace checkpoint, as prefix,epoch")
    parser.add_argument("--photos", type=Path, help="unaligned photos of one size")
    parser.add_argument("--tensorflow-python", help="a Python that has mtcnn, tensorflow and OpenCV")
    run([embedding, detecting], parser)
