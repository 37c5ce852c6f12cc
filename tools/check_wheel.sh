#!/usr/bin/env bash
# Builds a wheel, installs it with pip in a clean environment outside the checkout, and runs a short Table 4 there.
# Then it adds PyTorch and OpenVINO, runs the table in both engines, and runs the tests that need either.
set -euo pipefail
root="$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
mkdir "$work/source"
cp -r "$root"/{insightface_cb,recipes,data_manifests,setup.py,pyproject.toml,README.md,LICENSE} "$work/source"
bash "$root/tools/python.sh" -m venv "$work/venv"
cd "$work"
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
rm -r source
wheel="$(echo dist/*.whl)"
table4=(venv/bin/insightface-cb run table4_breadth --depths 12 --epochs 1 --network tiny-mobile)

venv/bin/pip install --quiet "$wheel"
venv/bin/python -c 'from importlib.util import find_spec; assert find_spec("mxnet") and not find_spec("torch")'
venv/bin/insightface-cb check cbface
"${table4[@]}"
venv/bin/insightface-cb report
test -s results/table4_breadth/figure5.png

venv/bin/pip install --quiet "$wheel[torch,openvino,dev]" torch==2.13.0
rm -r results/store/models  # so that MXNet builds its MobileNetV2 again, now that gluoncv can see PyTorch
"${table4[@]}" --engine mxnet
"${table4[@]}" --engine torch
venv/bin/python -c 'from importlib.util import find_spec; assert find_spec("openvino")'
cd "$root"
"$work/venv/bin/python" -m pytest --numprocesses 2 --dist loadgroup -m "torch or openvino"
