#!/usr/bin/env bash
# Builds a wheel, installs it with pip in a clean environment outside the checkout, and runs a short Table 4 there.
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
venv/bin/pip install --quiet dist/*.whl
venv/bin/insightface-cb check cbface
venv/bin/insightface-cb run table4_breadth --depths 12 --epochs 1 --network tiny-mobile
venv/bin/insightface-cb report
test -s results/table4_breadth/figure5.png
