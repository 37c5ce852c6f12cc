from pathlib import Path

import numpy as np
import pytest
from helpers import write_bin
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from sklearn.metrics import roc_curve

from insightface_cb.evaluation.leakage import Leakage
from insightface_cb.evaluation.pair_scores import score_pairs
from insightface_cb.formats import images


@given(st.integers(10, 2500), st.floats(-0.1, 0.9), st.sampled_from([1, 2, 9]), st.integers(0, 99))
def test_thresholds_and_rates_equal_scikit_learns_even_on_ties(impostors, gap, decimals, seed):
    rng = np.random.default_rng(seed)
    same = rng.permutation(np.arange(impostors + 40) < 40)
    scores = score_pairs(2 - 2 * (rng.normal(gap * same, 0.1).round(decimals)), same, Leakage(0, None))
    cosines = scores.cosines
    far, tar, _ = roc_curve(same, cosines, drop_intermediate=False)
    assert list(scores.tar) == [rate for rate in (0.1, 0.01, 0.001) if rate * impostors >= 1]
    for rate, threshold in scores.threshold_at_far.items():
        assert scores.tar[rate] == pytest.approx(100 * tar[far <= rate + 1e-12].max())
        assert scores.tar[rate] == pytest.approx(100 * (cosines[same] > threshold).mean())
        assert (cosines[~same] > threshold).mean() <= rate + 1e-12
    assert scores.eer == pytest.approx(100 * brentq(lambda x: 1 - x - np.interp(x, far, tar), 0, 1), abs=1e-6)
    assert ((cosines > scores.threshold) == same).sum() == round((40 * tar + impostors * (1 - far)).max())


def test_a_threshold_lies_halfway_between_separate_kinds():
    same = np.arange(20) % 2 == 0
    scores = score_pairs(2 - 2 * np.where(same, 0.75, 0.25), same, Leakage(0, None))
    assert (scores.threshold, scores.eer) == (0.5, 0)


def test_the_figure_replaces_only_itself(cli, onnx_model):
    command = ("verify", write_bin(Path("door.bin")), "--model", onnx_model, "--roc")
    result = cli(*command, "roc.png")
    assert list(result["tar"]) == ["0.1"]
    assert result["sets"]["door"] == {key: value for key, value in result.items() if key != "sets"}
    assert images.decode(Path("roc.png").read_bytes()).std() > 0
    for name in ("roc.pdf", "roc.svg"):
        cli(*command, name)
        cli(*command, name, "--no-mirror")
    Path("roc.png").write_bytes(b"mine")
    assert "did not write it" in cli.fails(*command, "roc.png")
    assert ".png, .pdf or .svg" in cli.fails(*command, "roc.gif")
