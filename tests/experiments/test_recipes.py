import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, rows_of, write_bin, write_embeddings

from insightface_cb.experiments.claims import paper_difference
from insightface_cb.experiments.recipe import load_recipe
from insightface_cb.experiments.tables import Finished, read_paper
from insightface_cb.pipeline.recipe_files import recipe_folders
from insightface_cb.standin import sets

QUICK = ("--network", "tiny", "--epochs", 0.5, "--batch-size", 8)
TABLE4 = ("run", "table4_breadth", *QUICK, "--images", 40, "--depths", "10,5", "--min-images", 0)
pytestmark = pytest.mark.xdist_group("recipes")


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def few_stand_ins(monkeypatch):
    for name, value in {
        "_IDENTITIES": 50,
        "_IMAGES": 2500,
        "_PAIRS_EACH_FOLD": 1,
        "_STRANGERS": 40,
        "_SUBJECTS": 6,
        "_DISTRACTORS": 30,
    }.items():
        monkeypatch.setattr(sets, name, value)


def cells(results, column, table=0):
    return [row["cells"][column] for row in results["tables"][table]["rows"]]


@pytest.mark.mxnet
@pytest.mark.parametrize("name", recipe_folders())
def test_every_recipe_runs_on_stand_ins_and_says_so(name, cli, store, few_stand_ins):
    sizes = ("--images", 48, "--identities", 4, "--depths", "12,6", "--n-values", "20,60", "--min-images", 9)
    options = ("--images", 48, "--seeds", 2) if name.startswith("gallery") else sizes
    if name == "gallery_figure7_depth":
        options += ("--seeds", 1)
    if name == "your_corpus":
        options = ("--images", 48, "--depths", 6)
    results = cli("run", name, *QUICK, *options, "--store", store)
    out = Path("results", name)
    assert results["stand_in"]
    assert "no evidence about the paper" in results["summary"][0]
    assert [claim["primary"] for claim in results["claims"]][:3].count(True) in (1, 2)
    assert not any(claim["against_paper"] for claim in results["claims"])
    assert {claim["verdict"] for claim in results["claims"]} == {"no verdict (stand-in)"}
    assert any(
        cell.get("value") is not None or cell.get("status") == "unresolved"
        for row in results["tables"][0]["rows"]
        for cell in row["cells"].values()
    )
    assert not any(
        cell.get("status") == "missing" for row in results["tables"][0]["rows"] for cell in row["cells"].values()
    )
    for file in ("table.md", "table.csv", "table.tex", "claims.csv"):
        assert "no evidence about the paper" in (out / file).read_text()
    for figure in results["figures"]:
        assert (out / f"{figure['name']}.png").read_bytes().startswith(b"\x89PNG")
        assert (out / f"{figure['name']}.pdf").read_bytes().startswith(b"%PDF")
    assert not any("paper" in cell for row in results["tables"][0]["rows"] for cell in row["cells"].values())
    assert all(item["stored"] for item in cli("run", name, *QUICK, *options, "--store", store, "--dry-run"))
    assert (recipe_folders()[name] / "README.md").is_file()


@pytest.mark.parametrize("name", [name for name in recipe_folders() if name.startswith("table")])
def test_the_papers_numbers_are_self_consistent_and_each_row_has_them(name):
    folder, recipe = load_recipe(name)
    paper = read_paper(folder / "paper.csv")
    rows, claims = recipe.design(recipe.paper)
    assert {row.key for row in rows} <= paper.keys()
    for line in paper.values():
        if "avg" in line:
            scores = [float(line[key]) for key in ("lfw", "calfw", "cplfw", "cfp_fp", "agedb_30") if key in line]
            assert np.mean(scores) == pytest.approx(float(line["avg"]), abs=0.011)
        if "rfw_std" in line:
            assert np.std(
                [float(v) for k, v in line.items() if k.startswith("rfw_") and k != "rfw_std"]
            ) == pytest.approx(float(line["rfw_std"]), abs=0.011)
    published = Finished(rows, {}, paper)
    for claim in claims:  # each claim holds in the paper's own table
        difference = paper_difference(claim, published)
        assert difference is None or difference > 0, claim.text


@pytest.mark.mxnet
def test_table4_on_a_corpus(own_crops, cli):
    write_bin(Path("bench/lfw.bin"))
    command = (*TABLE4, "--corpus", own_crops, "--benchmarks", "bench")
    assert not any(item["stored"] for item in cli(*command, "--dry-run"))
    assert not Path("results").exists()
    results = cli(*command)
    assert [row["labels"] for row in results["tables"][0]["rows"]] == [["4", "10"], ["8", "5"], ["untrained tiny", ""]]
    assert cells(results, "lfw", table=1)[5] == {"paper": 99.50}
    assert cells(results, "calfw")[0] == {"status": "missing"}
    assert (results["provenance"]["Engine"], results["provenance"]["Precision"]) == ("mxnet", "fp32")
    assert cells(results, "avg")[0] == {"value": cells(results, "lfw")[0]["value"]}
    text = Path("results/table4_breadth/table.md").read_text()
    for expected in (
        "overlap not checked",
        "Avg. (1 of 3 sets)",
        "network tiny (paper: r34)",
        "batch size 8 (paper: 256)",
        "scale 16 (paper: 64)",
        "epochs 0.5 (the paper does not say; our reading is 34.8)",
        "crops (12 identities",
    ):
        assert expected in text
    scores = [
        cli("verify", "bench/lfw.bin", "--model", folder)["accuracy"]
        for folder in Path("results/store/models").iterdir()
    ]
    assert sorted(scores) == pytest.approx(sorted(cell["value"] for cell in cells(results, "lfw")))

    stamps = [path.stat().st_mtime_ns for path in Path("results/store/models").rglob("*")]
    assert cli(*command) == results
    assert [path.stat().st_mtime_ns for path in Path("results/store/models").rglob("*")] == stamps
    shutil.copytree(own_crops, "moved")
    assert all(item["stored"] for item in cli(*TABLE4, "--corpus", "moved", "--benchmarks", "bench", "--dry-run"))
    (own_crops / "Person_L/Person_L_0001.jpg").unlink()
    assert [item["stored"] for item in cli(*command, "--dry-run")] == [False] * 4 + [True]


@pytest.mark.mxnet
def test_people_of_the_test_sets_and_of_a_list_are_left_out(crops, cli):
    Path("bench").mkdir()
    lines = ["Person_L\t1\t2", "Person_L\t3\tPerson_K\t1"] * 5
    Path("bench/pairs.txt").write_text("\n".join(lines))
    Path("bench/images").symlink_to(crops)
    Path("out.txt").write_text("person j\nNobody\n")
    results = cli(*TABLE4, "--depths", 5, "--corpus", crops, "--benchmarks", "bench", "--exclude", "out.txt")
    notes = " ".join(results["notes"])
    assert "1 of the 2 people in out.txt" in notes
    assert "2 people are in lfw by name; 3 are left out" in notes
    assert "not checked" not in notes
    (chosen,) = Path("results/store/packs").glob("*/manifest.csv")
    assert {row["identity"][-1] for row in rows_of(chosen)} == set("BCDEFGHI")


@pytest.mark.mxnet
def test_rows_that_cannot_be_had_stop_the_run_with_sizes_that_work(crops, cli):
    error = cli.fails(*TABLE4, "--corpus", crops, "--images", 100)
    assert "only 6 identities have at least 10 images" in error
    assert "Every row works with --images 57." in error
    assert not Path("results/store/packs").exists()
    assert cli(*TABLE4, "--corpus", crops, "--images", 57, "--dry-run")
    remedy = cli.fails("run", "table4_breadth", "--corpus", crops).rpartition("works with ")[2].strip(".\n").split()
    assert remedy == ["--images", "54", "--depths", "12,10,8", "--min-images", "0"]
    assert cli("run", "table4_breadth", "--corpus", crops, *remedy, "--dry-run")


@pytest.mark.mxnet
def test_two_recipes_at_once_share_a_model(crops, spawn):
    command = (*TABLE4, "--depths", 5, "--epochs", 4, "--corpus", crops)
    for process in [spawn(*command, "--out", out) for out in "ab"]:
        _, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
    assert len(list(Path("results/store/models").iterdir())) == 1
    assert Path("a/table.csv").read_text() == Path("b/table.csv").read_text()


@pytest.mark.mxnet
def test_a_corpus_from_ms1m_gets_no_verdict_on_rfw_and_a_missing_set_no_row(pack, cli):
    for group in ("African", "Asian", "Caucasian", "Indian"):
        write_bin(Path(f"bench/{group}_test.bin"))
    results = cli(
        "run",
        "table7_fairness",
        *QUICK,
        "--dataset",
        f"casia={shutil.copytree(pack, 'glint')}",
        "--benchmarks",
        "bench",
    )
    assert {claim["verdict"] for claim in results["claims"]} == {"no verdict (RFW's people are in MS1M)"}
    assert [cell.get("status") for cell in cells(results, "rfw_asian")] == [None, "missing", None, "missing", None]
    assert any("where 10,575 and 494,414 are expected" in note for note in results["notes"])


def test_a_gallery_recipe_gives_verdicts_on_given_embeddings(rng, cli):
    write_embeddings(Path("vectors"), *clustered_people(rng, people=150, each=10, width=64))
    results = cli("run", "gallery_label_noise", "--embeddings", "vectors", "--seeds", 3)
    verdicts = {claim["claim"]: claim["verdict"] for claim in results["claims"]}
    assert verdicts["PrunGen misses fewer than Raw at 5% wrong labels"] == "supported"
    assert verdicts["PrunGen misses fewer than Sgl at 0% wrong labels"] == "not resolved"


def test_a_gallery_recipe_embeds_a_corpus_with_each_model(crops, cli, onnx_model, trained):
    results = cli(
        "run", "gallery_figure7_depth", "--corpus", crops, "--model", onnx_model, "--model", trained, "--seeds", 1
    )
    assert [row["labels"][0].partition(" through ")[2] for row in results["tables"][0]["rows"]] == [
        "model.onnx",
        "tiny",
    ]
    assert "does not take --corpus" in cli.fails("run", "table5_training_sets", "--corpus", crops)


@pytest.mark.mxnet
def test_a_list_of_class_numbers_is_for_one_data_set(pack, cli):
    for name in ("a", "b"):
        (shutil.copytree(pack, Path(name)) / "meta.json").unlink()
    Path("out.csv").write_text("identity\n3\n")
    command = ("run", "table7_fairness", *QUICK, "--dataset", "casia=a", "--dataset", "cbface=b", "--dry-run")
    assert "--exclude casia=out.csv" in cli.fails(*command, "--exclude", "out.csv")
    assert len(cli(*command, "--exclude", "cbface=out.csv")) == 4
