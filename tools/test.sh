#!/usr/bin/env bash
# Sets up .venv on first use, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
export CUDA_VISIBLE_DEVICES=  # the tests use no GPU, so they are no reason to download a build for one
unset PYTHONDONTWRITEBYTECODE  # or each of the tests' many processes would compile the package anew
# Three processes on two cores, as the tests of Slurm mostly wait.
exec bash tools/python.sh -m pytest --numprocesses 3 --dist loadgroup "$@"
