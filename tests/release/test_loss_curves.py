"""Training gives the released code's loss curves, bit for bit.

Processors round differently, so the released code runs here too, from the repository's history.
"""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import ROOT, rows_of

RELEASE = "f5f0ad2"
HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "v1/loss_curves.json").read_text())
SAMPLED = "--network tiny-mobile --learning-rate 0.001 --loss softmax --device-batch 4 --sample-rate 0.5"
ADDITIONS = "--network tiny-mobile --loss cosface --plateau 2 --margin-warmup 0.5 --sampler identity --device-batch 3"
TRAININGS = {
    "tiny": ("mxnet", ["--network", "tiny", "--learning-rate", "0.01", "--scale", "16"]),
    "tiny-mobile": ("mxnet", SAMPLED.split()),
    "additions": ("mxnet", ADDITIONS.split()),
    "fine-tuning": ("mxnet", ["--init", str(HERE / "v2/tuned"), "--steps", "4"]),
    "pytorch": ("torch", ["--network", "tiny", "--device-batch", "4", "--sample-rate", "0.5"]),
}
_SCRIPT = """
import json, os, sys
import insightface_cb.cli
assert insightface_cb.__file__.startswith(os.getcwd())
sys.exit(max(map(insightface_cb.cli.main, json.loads(sys.argv[1]))))
"""


def command(name):
    engine, options = TRAININGS[name]
    return ["train", str(HERE / "v1/pack"), name, "--engine", engine, "--steps", "12", "--batch-size", "8", *options]


def losses(folder):
    return [float(row["loss"]) for row in rows_of(Path(folder, "loss.csv"))]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A folder with the released code's trainings."""
    folder = tmp_path_factory.mktemp("released").resolve()
    try:
        code = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASE, "insightface_cb"])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and commit {RELEASE} in the repository's history")
    subprocess.run(["tar", "-x"], input=code, cwd=folder, check=True)
    commands = [command(name) for name, (engine, _) in TRAININGS.items() if find_spec(engine)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", _SCRIPT, json.dumps(commands)], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=getattr(pytest.mark, engine)) for name, (engine, _) in TRAININGS.items()]
)
def test_the_whole_curve_is_the_released_codes(released, cli, name):
    cli(*command(name))
    if name == "fine-tuning":  # the release froze BatchNorm in another way, for which MXNet may pick other kernels
        assert losses(name) == pytest.approx(losses(released / name), rel=1e-3)
    else:
        assert losses(name) == losses(released / name)
        assert Path(name, "centres.npy").read_bytes() == (released / name / "centres.npy").read_bytes()


@pytest.mark.mxnet
@pytest.mark.parametrize("name", ["tiny", "tiny-mobile"])
def test_the_curve_starts_as_the_one_that_the_first_release_recorded(cli, name):
    cli(*command(name), "--steps", 4)  # the rate first drops after the third
    assert losses(name)[:3] == pytest.approx(RECORDED[name][:3], rel=0.01)
