"""Embedding and detecting, each beside its baselines. On one thread and in CPU time, but for `command`."""

import argparse
import os
import subprocess
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import cv2
import numpy as np
import onnxruntime

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.evaluation.validation import Validation
from insightface_cb.faces import detection
from insightface_cb.formats import images
from insightface_cb.metrics.vectors import unit
from insightface_cb.models import bf16
from insightface_cb.models.checkpoints import checkpoint_as_onnx, model_files
from insightface_cb.models.embedder import open_model
from insightface_cb.system.hardware import cores
from insightface_cb.training.saved_model import save_untrained
from tools.perf.measuring import best_times, children_time, cpu_times, run, run_python, show, skip, tell
from tools.perf.samples import add_crops, repeating_pack

Network = Callable[[np.ndarray], np.ndarray]  # float32 planes in 0…255 -> embeddings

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


def _openvino(files: list[Path]) -> Network:
    """In fp32, which we do not use."""
    session = bf16.Bf16Session(checkpoint_as_onnx(files), threads=1)
    session.settings["INFERENCE_PRECISION_HINT"] = "f32"
    return lambda planes: session(planes)[0]


def _decoded(source: Manifest) -> np.ndarray:
    return np.array([images.decode(data) for data in map(ImageReader(source).read, range(len(source)))])


def _has_bf16(what: str) -> bool:
    found = bool(find_spec("openvino")) and bf16.cpu_has_bf16()
    if not found:
        skip(what, "needs OpenVINO, and a CPU with bf16 instructions")
    return found


def _against_peers(name: str, model: Path, crops: np.ndarray, bf16_target: float) -> None:
    files = model_files(model)
    ours = open_model(model, mirror=False)
    exact = unit(ours(crops))
    plain = _plain_onnxruntime(files)
    peers = {
        f"plain onnxruntime at batch {_BATCH}": partial(_in_batches, plain, crops, _BATCH),
        "plain onnxruntime, image by image": partial(_in_batches, plain, crops, 1),
    }
    if find_spec("openvino"):
        peers["OpenVINO in fp32 at batch 4"] = partial(_in_batches, _openvino(files), crops, 4)
    if find_spec("mxnet"):
        peers["MXNet's `Module`"] = partial(_in_batches, _mxnet_module(files), crops, _BATCH)
    for work in peers.values():
        np.testing.assert_allclose(unit(work()), exact, atol=1e-3)
    works = [partial(ours, crops), *peers.values()]
    mine, *others = (len(crops) / seconds for seconds in cpu_times(*works, rounds=2))
    for peer, other in zip(peers, others, strict=True):
        tell(f"{name}, against {peer}", f"{mine:.1f} against {other:.1f} images/s", mine / other)
    if _has_bf16(f"{name} in bf16"):
        fast = partial(open_model(model, mirror=False, precision="bf16"), crops)
        mine, other = (len(crops) / seconds for seconds in cpu_times(fast, works[1]))
        measured = f"{mine:.1f} against {other:.1f} images/s"
        show(f"{name} in bf16, against plain onnxruntime", measured, mine / other, bf16_target)
        lowest = float((unit(fast()) * exact).sum(axis=1).min())
        show("Its lowest cosine with fp32, in percent", f"{lowest:.5f}", 100 * lowest, 99.9, "")


def mobilefacenet(args: argparse.Namespace) -> None:
    if not args.model:
        skip("MobileFaceNet", "needs --model")
        return
    _against_peers("MobileFaceNet", args.model, _decoded(repeating_pack(args, 2 * _BATCH)), 6)


def r50(args: argparse.Namespace) -> None:
    """Untrained, which takes as long."""
    save_untrained("r50", args.scratch)
    _against_peers("`r50`", args.scratch / "model,0", _decoded(repeating_pack(args, _BATCH)), 2)


def accuracy_in_bf16(args: argparse.Namespace) -> None:
    if not (args.model and args.pairs):
        skip("Accuracy in bf16", "needs --model and --pairs")
    elif _has_bf16("Accuracy in bf16"):
        score = Validation(args.pairs)
        exact, fast = (score(open_model(args.model, precision=precision)) for precision in ("fp32", "bf16"))
        for name in exact:
            measured = f"{fast[name]:.2f} against {exact[name]:.2f}"
            show(f"{name} in bf16, against fp32", measured, abs(fast[name] - exact[name]), 0.05, "", at_most=True)


def command(args: argparse.Namespace) -> None:
    """`embed` from Python's start, against its model on crops in memory. On all cores, so it needs a quiet machine."""
    if not (args.model and args.crops):
        skip("`embed`", "needs --model and --crops")
        return
    os.environ["OMP_NUM_THREADS"] = str(cores())
    crops = _decoded(open_source(args.crops))
    model = open_model(args.model)
    arguments = ["-m", "insightface_cb", "embed", args.crops.absolute(), "out", "--model", args.model.absolute()]
    start = time.process_time() + children_time()
    (bare,) = best_times(lambda: [model(crops[at : at + _BATCH]) for at in range(0, len(crops), _BATCH)], rounds=1)
    between = time.process_time() + children_time()
    (whole,) = best_times(lambda: run_python(args.scratch, *arguments), rounds=1)
    bare_cpu, whole_cpu = between - start, time.process_time() + children_time() - between
    what = f"`embed` of {len(crops):,} files on {cores()} cores, against its bare model"
    show(what, f"{whole:.1f} against {bare:.1f} s", bare / whole, 0.9)
    tell("The same in CPU time", f"{whole_cpu:.1f} against {bare_cpu:.1f} s", bare_cpu / whole_cpu)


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
    parser.add_argument("--model", type=Path, help="InsightFace's MobileFaceNet, as prefix,epoch")
    parser.add_argument("--pairs", type=Path, help="a test set, such as LFW's pairs.txt")
    parser.add_argument("--photos", type=Path, help="unaligned photos of one size")
    parser.add_argument("--tensorflow-python", help="a Python that has mtcnn, tensorflow and OpenCV")
    run([mobilefacenet, r50, accuracy_in_bf16, command, detecting], parser)
