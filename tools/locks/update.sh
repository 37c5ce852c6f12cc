#!/usr/bin/env bash
# Writes cpu.txt and gpu.txt again from pyproject.toml. Needs uv.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
compile() {
  uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate --extra dev ../../pyproject.toml "$@"
}
compile >cpu.txt
compile cuda.in --constraints cpu.txt --no-emit-package mxnet >gpu.txt
