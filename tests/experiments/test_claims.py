"""Primary claims, the correction of the others, and the paper's difference beside ours."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, rows_of, write_bin, write_embeddings
from planted import plant
from scipy import stats

from insightface_cb.errors import UserError
from insightface_cb.experiments import Claim, TrainingRecipe, pooled_claim
from insightface_cb.experiments.claims import check_primary, judge, judge_all, paper_difference
from insightface_cb.experiments.recipe import load_recipe
from insightface_cb.experiments.tables import Finished, Row, read_paper
from insightface_cb.metrics import intervals
from insightface_cb.report import results_folder

SIZES = ("--network=tiny", "--images=24", "--depths=12,8", "--min-images=0", "--epochs=1", "--batch-size=8")


def finished(matrices, paper=None):
    """Each row's LFW scores are a matrix of seeds × items."""
    scores = {key: [{"lfw": seed} for seed in matrix] for key, matrix in matrices.items()}
    return Finished([Row(key=key, labels={}) for key in matrices], scores, paper or {})


@pytest.mark.parametrize(
    ("name", "differences"),
    [
        ("table2_longtail", [0.195]),
        ("table3_rfw", [0.77375, 0.125]),
        ("table4_breadth", [2.76, 0.10]),
        ("table5_training_sets", [1.65, 2.10]),
        ("table6_megaface", [2.13, 1.97]),
        ("table7_fairness", [4.7425, 1.35]),
        ("table8_weights", [1.28, 0.10]),
        ("gallery_table1_methods", [0.2916, 115.9 - 5 * 17.7]),
        ("gallery_table4_public", [0.0659, 0.4132]),
    ],
)
def test_the_primary_claims_have_the_papers_differences(name, differences):
    folder, recipe = load_recipe(name)
    designed = [recipe.paper] if isinstance(recipe, TrainingRecipe) else recipe.stand_ins
    claims = [claim for one in designed for claim in recipe.design(one)[1] if claim.primary]
    published = Finished([], {}, read_paper(folder / "paper.csv"))
    assert [paper_difference(claim, published) for claim in claims] == pytest.approx(differences)


def test_a_recipe_has_at_most_two_primary_claims():
    with pytest.raises(UserError, match="3 primary claims"):
        check_primary([Claim("", "lfw", "a", "b", primary=True)] * 3)


def test_the_primary_claim_on_three_inputs_is_their_mean(rng, cli, monkeypatch):
    monkeypatch.setattr(results_folder, "draw", lambda *_: b"")
    for name in "abc":
        write_embeddings(Path(name), *clustered_people(rng, people=110, each=5, width=8))
    inputs = [f"--embeddings={name}" for name in "abc"]
    first, *others = cli("run", "gallery_figure7_depth", *inputs, "--seeds=1", "--first-seed=4")["claims"]
    assert first["claim"] == "PrunGen misses fewer than Raw at FPIR 0.01: averaged over the 3 inputs"
    assert [claim["primary"] for claim in (first, *others)] == [True] + [False] * 9
    each = [claim["difference"] for claim in others if claim["claim"].startswith("PrunGen")]
    assert first["difference"] == pytest.approx(np.mean(each))


@pytest.mark.parametrize("seeds", [2, 3])
def test_with_no_true_difference_few_runs_get_any_verdict(seeds):
    """Trainings are the larger noise here, which is the hard case: a few of them may agree by chance."""
    rng = np.random.default_rng(seeds)
    keys = list("abcdefghijk")
    claims = [Claim("", "lfw", "a", "k", primary=True)]
    claims += [Claim("", "lfw", higher, lower) for higher, lower in pairwise(keys)]
    runs = 200
    primary = further = uncorrected = 0
    for _ in range(runs):
        noise = [rng.normal(0, std, (len(keys), *shape)) for std, shape in ((1, (seeds, 1)), (3, (1, 40)))]
        done = finished(dict(zip(keys, sum(noise) + rng.normal(0, 2, (len(keys), seeds, 40)), strict=True)))
        first, *others = judge_all(claims, done, repeats="trainings", withheld=lambda _: None)
        primary += first["verdict"] != "not resolved"
        further += any(claim["verdict"] != "not resolved" for claim in others)
        uncorrected += any(judge(claim, done, repeats="trainings")["verdict"] != "not resolved" for claim in claims[1:])
    allowed = stats.binom.ppf(0.99, runs, 0.05)
    assert primary <= allowed
    assert further <= allowed
    assert uncorrected > allowed or seeds == 2  # two seeds resolve next to nothing


def test_with_one_source_of_noise_the_correction_is_bonferronis(rng):
    matrices = dict(zip("ab", rng.normal(size=(2, 6, 1)), strict=True))
    claims = [Claim("", "lfw", "a", "b")] * 4 + [Claim("not measured", "calfw", "a", "b")]
    found = judge_all(claims, finished(matrices), repeats="splits", withheld=lambda _: None)[0]
    expected = stats.ttest_rel(matrices["a"].ravel(), matrices["b"].ravel()).confidence_interval(1 - 0.05 / 4)
    assert (found["low"], found["high"]) == pytest.approx(expected)


def test_pooling_counts_each_test_item_once(rng):
    first, second = rng.normal(size=(2, 1, 50))
    done = finished({"a": first, "b": second, "a again": first, "b again": second})
    single = Claim("", "lfw", "a", "b")
    pooled = pooled_claim("", [single, Claim("", "lfw", "a again", "b again")])
    assert judge(pooled, done, repeats="trainings")["low"] == pytest.approx(judge(single, done, repeats="")["low"])


@pytest.mark.parametrize(("published", "against"), [(0.2, "larger"), (1, "compatible"), (3, "smaller")])
def test_our_interval_may_rule_out_the_papers_difference(rng, published, against):
    matrices = {"a": rng.normal(81, 0.1, (5, 30)), "b": rng.normal(80, 0.1, (5, 30))}
    done = finished(matrices, {"a": {"lfw": str(90 + published)}, "b": {"lfw": "90"}})
    claim = Claim("", "lfw", "a", "b")
    assert judge(claim, done, repeats="trainings")["against_paper"] == against
    assert judge(claim, done, repeats="trainings", withheld="no verdict")["against_paper"] == ""


def test_the_seeds_needed_are_those_of_a_t_tests_power(rng):
    noise = rng.normal(size=(8, 1))
    noise /= noise.std(ddof=1)
    for effect in (0.3, 0.5, 1.0):
        exact = next(n for n in range(2, 200) if stats.nct.sf(stats.t.ppf(0.975, n - 1), n - 1, effect * n**0.5) >= 0.8)
        assert intervals.seeds_needed([noise], [0 * noise], effect) == pytest.approx(exact, abs=1)
    few_items = noise + rng.normal(0, 3, (1, 20))
    assert intervals.seeds_needed([few_items], [0 * few_items], 0.5) is None


def test_a_run_opens_with_its_answer(crops, cli, monkeypatch):
    def scores(task):
        training = task.models[0].training
        if not training:
            return {"lfw": np.full(20, 50.0)}
        is_peak = "depth 12" in task.label
        return {"lfw": np.full(20, 70 + is_peak * (-1 + 0.01 * training.seed))}

    handed = plant(monkeypatch, scores)
    monkeypatch.setattr(results_folder, "draw", lambda *_: b"")
    write_bin(Path("bench/lfw.bin"))
    command = ("run", "table4_breadth", *SIZES, "--corpus", crops, "--benchmarks=bench", "--seeds=3", "--first-seed=3")
    terminal = cli.text(*command)
    assert {task.models[0].training.seed for task in handed if task.models[0].training} == {3, 4, 5}
    cli("report")
    folder = Path("results/table4_breadth")
    for shown in (terminal, (folder / "table.md").read_text(), Path("results/report.html").read_text()):
        opening, _, tables = shown.partition("Table 4: accuracy")
        for words in (
            "This reruns Table 4 of Zhang and Deng",
            "tiny on 24 images, with 3 seeds a row, where the paper trains the network r34 on 500,000 images",
            "Contradicted; overlap not checked with lfw",
            "we measured -0.96 points",
            "The paper has +0.05, which our interval rules out",  # on LFW: 99.63 − 99.58
            "needs about 3 seeds",
            "whether people of lfw were trained on; CALFW, CPLFW (not given)",
        ):
            assert words in opening
        assert "CALFW" not in tables.partition("untrained")[0]
    (row,) = rows_of(folder / "claims.csv")
    assert (row["primary"], row["paper_difference"], row["against_paper"]) == ("True", "0.05", "smaller")
