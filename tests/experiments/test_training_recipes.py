"""What a recipe makes of its options and its scores. Nothing is trained here."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, rows_of, write_bin, write_onnx
from planted import plant

from insightface_cb import specs
from insightface_cb.commands.recipes import list_recipes, run_recipe
from insightface_cb.errors import UserError
from insightface_cb.experiments import RFW, Settings
from insightface_cb.experiments.options import RunOptions
from insightface_cb.experiments.recipe import load_recipe
from insightface_cb.experiments.training import cost
from insightface_cb.pipeline.steps import Model, Task
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import ModelSpec, Training, key_of

SMALL = ("--epochs", 2, "--batch-size", 8, "--min-images", 0)
TABLE4 = ("run", "table4_breadth", "--network", "tiny", "--images", 40, "--depths", "10,5", *SMALL)
BELOW = "no verdict (not above the untrained baseline)"
SUPPORTED = "provisionally supported (one seed)"


def level(task, value):
    return {test.name: np.full(20, float(value)) for test in task.tests}


@pytest.fixture
def handed(monkeypatch):
    return plant(monkeypatch, lambda task: level(task, 50 + 10 * bool(task.models[0].training)))


def trainings(tasks):
    return [model.training for task in tasks for model in task.models if model.training]


def test_options_reach_every_training_and_the_table(crops, cli, handed):
    chosen = {"loss": "cosface", "margin": 0.2, "weight_decay": 0.0, "sampler": "identity"}
    chosen |= {"engine": "torch", "precision": "bf16"}
    results = cli(*TABLE4, "--corpus", crops, *(f"--{k.replace('_', '-')}={v}" for k, v in chosen.items()))
    assert set(trainings(handed)) == {Training("tiny", steps=10, batch_size=8, device_batch=8, scale=16, **chosen)}
    assert results["tables"][0]["title"] == "Table 4: accuracy (%) with CosFace"
    assert {"loss cosface (paper: arcface)", "sampler identity (not in the paper)"} < set(results["differences"])
    assert (results["provenance"]["Engine"], results["provenance"]["Precision"]) == ("torch", "bf16")


def test_the_engine_and_the_precision_are_in_a_models_key(crops, cli, handed):
    for options in ((), ("--engine", "torch"), ("--precision", "bf16")):
        cli(*TABLE4, "--corpus", crops, *options)
    assert len({task.models[0].key for task in handed}) == 6


def test_a_setting_that_no_row_would_use_is_refused(crops, cli, handed):
    assert "does not take --loss: it sets the loss of each row" in cli.fails("run", "table2_longtail", "--loss=cosface")
    assert "does not take --margin" in cli.fails(*TABLE4, "--corpus", crops, "--loss=softmax", "--margin=0.3")
    assert "does not take --channels" in cli.fails(*TABLE4, "--corpus", crops, "--channels=bgr")
    assert not handed


def test_stand_in_table4_trains_as_release_1_did():
    settings = load_recipe("table4_breadth")[1].paper.for_stand_in()
    assert json.dumps(key_of(settings.training("tiny", None, 1200, 0))) == (
        '{"network": "tiny", "loss": "arcface", "steps": 225, "batch_size": 32, "device_batch": 32, "seed": 0, '
        '"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.0005, "scale": 16.0, "margin": 0.5, '
        '"margin_warmup": 0.0, "sample_rate": 1.0, "plateau": 0}'
    )


def test_a_new_loss_changes_no_table_of_the_paper(monkeypatch):
    monkeypatch.setitem(specs.LOSSES, "new", specs.Loss("New", margin=0.1))
    for name in ("table2_longtail", "table5_training_sets", "table7_fairness"):
        recipe = load_recipe(name)[1]
        assert {row.experiments[0].loss for row in recipe.design(recipe.paper)[0]} == {"softmax", "arcface"}


def test_our_readings_are_called_ours():
    settings = Settings(epochs=6, plateau=5)
    assert settings.training_differences([settings.training("r34", None, 1000, 0)]) == [
        "epochs 6 (the paper does not say; our reading is 34.8)",
        "plateau 5 (the paper's rule, with our window of steps)",
    ]


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({}, True),
        ({"depths": (12, 10), "batch_size": 512}, True),
        ({"depths": (12, 7)}, False),
        ({"images": 400_000}, False),
        ({"networks": ("r18",)}, False),
        ({"epochs": 10}, False),
        ({"loss": "softmax"}, False),
    ],
)
def test_the_papers_sizes(change, same):
    paper = load_recipe("table4_breadth")[1].paper
    assert replace(paper, **change).has_sizes_of(paper) == same


def test_a_scaled_down_copy_of_a_public_set_has_the_papers_numbers_apart(cli):
    Path("few.csv").write_text("identity,images\na,3\nb,5\n")
    Path("all.csv").write_text("identity,images\n" + "".join(f"p{n},{46 + (n < 7964)}\n" for n in range(10_575)))
    for name, beside in (("few.csv", None), ("all.csv", 494_400)):
        ours = cli("run", "table1_datasets", "--dataset", f"casia={name}")["tables"][0]
        assert ours["rows"][2]["cells"]["images"].get("paper") == beside


def test_the_baseline_guards_every_column_with_the_rows_own_network(crops, cli, monkeypatch):
    for group in ("African", "Asian", "Caucasian", "Indian"):
        write_bin(Path(f"bench/{group}_test.bin"))

    def scores(task):
        untrained = task.models[0].untrained
        if untrained:
            return level(task, 50) | ({"rfw_asian": np.full(20, 65.0)} if untrained == "tiny2" else {})
        return level(task, 70 if "Uniform" in task.label else 60)

    plant(monkeypatch, scores)
    sizes = ("--network", "tiny,tiny2", "--images", 12, "--identities", 4, *SMALL)
    results = cli("run", "table3_rfw", "--corpus", crops, "--benchmarks", "bench", *sizes)
    verdicts = [claim["verdict"].partition("; overlap not checked")[0] for claim in results["claims"]]
    assert verdicts[:2] == [BELOW] * 2  # pooled over both networks
    assert verdicts[2:7] == [SUPPORTED] * 4 + ["not resolved"]
    assert verdicts[7:] == [BELOW if column == "rfw_asian" else SUPPORTED for column in RFW] + [BELOW]
    assert [row["best"] for row in results["tables"][0]["rows"]] == [[], list(RFW), [], list(RFW), [], []]


def test_the_users_own_test_sets_are_columns(crops, cli, handed):
    for name in ("bench/lfw.bin", "bench/agedb_30.bin", "bench/staff.bin", "other/cfp_fp.bin"):
        write_bin(Path(name))

    def titles(*benchmarks):
        results = cli(*TABLE4, "--corpus", crops, *(f"--benchmarks={path}" for path in benchmarks))
        table = results["tables"][0]
        return [column["title"] for column in table["columns"] if "value" in table["rows"][0]["cells"][column["key"]]]

    assert titles("bench") == ["LFW", "Avg. (1 of 3 sets)", "staff"]
    assert titles("bench", "other/cfp_fp.bin") == ["LFW", "Avg. (1 of 3 sets)", "staff", "CFP-FP"]
    assert titles("bench/staff.bin") == ["Avg. (your sets)", "staff"]
    assert rows_of("results/table4_breadth/claims.csv")[0]["claim"].endswith("(on staff only)")


def test_a_test_set_that_cannot_be_aligned_stops_the_run_before_any_training(own_crops, crops, cli, handed):
    Path("mine.txt").write_text("\n".join(["Person_L\t1\t2", "Person_L\t3\tPerson_K\t1"] * 5))
    (own_crops / "Person_K/Person_K_0001.jpg").write_bytes(b"no image")
    assert "Person_K_0001.jpg" in cli.fails(*TABLE4, "--corpus", crops, "--benchmarks", "mine.txt")
    assert not handed


def test_a_dry_run_counts_images_hours_and_excluded_people(crops, cli, handed):
    Path("out.txt").write_text("person j\nNobody\n")
    command = (*TABLE4, "--corpus", crops, "--exclude", "out.txt", "--seeds", 3, "--dry-run")
    text = cli.text(*command)
    assert "1 of the 2 people in out.txt" in text
    assert "train on 480 images" in text  # 2 rows × 3 seeds × 2 epochs × 40 images
    assert "about 0.60 hours" in text  # 60 steps of 36 seconds
    assert {(step["images"], step["images_seen"], step["hours"]) for step in cli(*command)} == {(40, 80, 0.1)}
    assert [path.name for path in Path().iterdir()] == ["out.txt"]


def test_a_million_classes_are_estimated_from_fewer(handed, monkeypatch):
    timed = []
    monkeypatch.setattr(
        cost, "seconds_per_step", lambda _, classes, __, _network: timed.append(classes) or 2 + classes / 1e5
    )
    found = cost.estimate({"model": (Training(steps=3600), 1_000_000)}, RunOptions(Store(Path("store"))))
    assert found.hours == {"model": pytest.approx(12)}
    assert max(timed) <= 50_000


def test_the_identity_column_decides(crops, cli, handed):
    files = sorted(crops.glob("*/*.jpg"))
    Path("list.csv").write_text("name,class,path\n" + "".join(f"{f.parent.name},7,{f}\n" for f in files))
    assert "--identity-column" in cli.fails(*TABLE4, "--corpus", "list.csv")
    assert "12 identities" in cli(*TABLE4, "--corpus", "list.csv", "--identity-column", "name")["data"]


def test_what_a_given_model_takes_is_in_its_key():
    model = str(write_onnx(Path("model.onnx")))
    inputs = [("-1..1", "rgb"), ("-1..1", "bgr"), ("0..1", "rgb")]
    assert len({Model.given(ModelSpec(model, True, *takes)).key for takes in inputs}) == 3


@pytest.mark.torch
def test_a_model_of_arcface_torch_is_a_row(crops, cli, monkeypatch):
    import torch

    from tools.perf.plain_torch import SIZES, ResNet

    torch.manual_seed(0)
    Path("run").mkdir()
    torch.save(ResNet(*SIZES["r18"]).state_dict(), "run/model.pt")
    write_bin(Path("bench/lfw.bin"), pairs=10)
    stored_scores = Task.scores

    def scores(task):
        if task.label != "run/model.pt":
            return level(task, 0)
        task.run(["cpu"])
        return stored_scores(task)

    plant(monkeypatch, scores)
    row = cli(*TABLE4, "--corpus", crops, "--benchmarks", "bench", "--model", "run/model.pt")["tables"][0]["rows"][-1]
    assert row["labels"][0] == "given: run/model.pt"
    assert row["cells"]["lfw"]["value"] == pytest.approx(cli("verify", "bench/lfw.bin", "--model", "run")["accuracy"])


def test_a_rerun_spares_a_changed_table(crops, cli, handed):
    command = (*TABLE4, "--corpus", crops)
    cli(*command)
    cli(*command)
    table = Path("results/table4_breadth/table.tex")
    table.write_text(table.read_text() + "% my caption")
    handed.clear()
    assert "table.tex" in cli.fails(*command)
    assert table.read_text().endswith("% my caption")
    assert not handed


def test_a_folder_of_release_2_is_rewritten(cli):
    shutil.copytree(ROOT / "tests/release/v2/results/table4_breadth", "results")
    Path("counts.csv").write_text("identity,images\na,3\nb,5\n")
    cli("run", "table1_datasets", "--dataset", "casia=counts.csv", "--out", "results")
    assert rows_of("results/table.csv")[2]["images"] == "8.0"


def test_from_python(crops, handed):
    sizes = {"network": "tiny", "images": 40, "depths": [10, 5], "min_images": 0, "batch_size": 8}
    done = run_recipe("table4_breadth", corpus=str(crops), out="out", **sizes)
    assert json.loads((done.folder / "results.json").read_text())["tables"] == done.tables
    assert done.claims[0]["claim"] in str(done)
    assert "depths=[10, 5]" in done.results["provenance"]["Command"]
    assert len(run_recipe("table4_breadth", corpus=crops, dry_run=True, **sizes).steps) == 2
    assert "your_corpus" in [info.recipe for info in list_recipes()]
    for wrong, message in (({"images": 0}, "`images=0` is not"), ({"depth": 3}, "no option 'depth'")):
        with pytest.raises(UserError, match=message):
            run_recipe("table4_breadth", **wrong)
    with pytest.raises(UserError, match="works with `images=57`"):
        run_recipe("table4_breadth", corpus=crops, **sizes | {"images": 100})
