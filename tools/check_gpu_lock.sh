#!/usr/bin/env bash
# Without a GPU: sets up MXNet's CUDA build under a fake nvidia-smi, and imports it against a stub driver library.
# Then it checks that the onnxruntime beside it finds its libraries, and runs our models.
# It downloads about 2.5 GB, and needs a C compiler and binutils.
set -euo pipefail
root="$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
printf '#!/bin/sh\necho "Tesla V100, 7.0"\n' >"$work/nvidia-smi"
chmod +x "$work/nvidia-smi"
export PATH="$work:$PATH" INSIGHTFACE_CB_VENV="$work/venv"
unset LD_LIBRARY_PATH INSIGHTFACE_CB_BUILD INSIGHTFACE_CB_ENGINE CUDA_VISIBLE_DEVICES

choose='from insightface_cb.engines.choice import choose_engine; choose_engine(None, "0")'
if bash "$root/tools/python.sh" -c "$choose" 2>"$work/log" || ! grep -q "needs an NVIDIA driver" "$work/log"; then
  cat "$work/log" >&2
  echo "error: without a driver, the CUDA build should say that it needs one." >&2
  exit 1
fi

# Every driver function that MXNet links to, answering "no device".
nm --dynamic --undefined-only "$work"/venv/lib/python*/site-packages/mxnet/libmxnet.so |
  awk '$2 ~ /^cu[A-Z]/ { print "int " $2 "(void) { return 100; }" }' >"$work/stub.c"
cc -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$work/libcuda.so.1" "$work/stub.c"
LD_LIBRARY_PATH="$work" bash "$root/tools/python.sh" -c '
from insightface_cb.engines.mxnet.framework import mxnet
features = mxnet.runtime.Features()
assert all(map(features.is_enabled, ("CUDA", "CUDNN", "NCCL", "DIST_KVSTORE")))
loaded = {line.split()[-1] for line in open("/proc/self/maps") if "/libcu" in line or "/libnv" in line or "/libnccl" in line}
strays = [path for path in loaded if "/nvidia/" not in path and "/site-packages/" not in path and "libcuda.so" not in path]
assert not strays, strays
print("mxnet-cu112", mxnet.__version__, "imports, with", sum("/nvidia/" in path for path in loaded), "libraries from the wheels")'

bash "$root/tools/python.sh" -c '
import re, subprocess, sys
from pathlib import Path
import numpy, onnxruntime
from insightface_cb.faces.detection import detect
from insightface_cb.models.embedder import open_model
from insightface_cb.system import devices, hardware, runtime
from insightface_cb.training.saved_model import save_untrained

assert runtime.has_cuda_build() and devices.inference_device() == "cpu"
hardware.preload_cuda11()
provider = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
needed = re.findall(r"NEEDED.*\[(lib(?:cu|nv).*)\]", subprocess.check_output(["readelf", "-d", provider], text=True))
loaded = {Path(line.split()[-1]).name for line in open("/proc/self/maps") if "/nvidia/" in line}
assert needed and loaded >= set(needed), (needed, loaded)
folder = Path(sys.argv[1])
folder.mkdir()
save_untrained("tiny", folder)
assert numpy.isfinite(open_model(folder)(numpy.zeros((1, 112, 112, 3), numpy.uint8))).all()
assert detect([numpy.zeros((200, 200, 3), numpy.uint8)]) == [[]]
print("onnxruntime-gpu", onnxruntime.__version__, "finds", *needed)' "$work/model"
