"""`--cost`, and the hours on several GPUs. A step is planted to take 36 seconds on one device."""

from pathlib import Path

import pytest
from planted import plant

from insightface_cb.experiments.options import RunOptions
from insightface_cb.experiments.training import cost
from insightface_cb.pipeline.recipe_files import recipe_folders
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import Training


@pytest.fixture(autouse=True)
def planted(monkeypatch):
    plant(monkeypatch, None)


def test_the_price_of_table4_needs_no_data_and_writes_nothing(cli):
    price = cli("run", "table4_breadth", "--cost", "--seeds", 2)
    assert (price["trainings"], price["images_seen"]) == (14, 14 * 68_000 * 256)
    assert price["hours"] == pytest.approx(14 * 680)
    assert 14 * 3 < price["disk_gb"] < 14 * 4
    text = cli.text("run", "table4_breadth", "--cost", "--corpus", "not-downloaded")
    assert "62,500 identities, none of them in a test set, with 61 images" in text
    assert "5,000 of them with 100 images" in text
    assert not list(Path().iterdir())


def test_every_recipe_of_the_papers_has_a_price(cli):
    trainings = {name: cli("run", name, "--cost")["trainings"] for name in recipe_folders() if name != "your_corpus"}
    assert [count for count in trainings.values() if count] == [5, 8, 4, 7, 6, 4, 4, 3]  # as their READMEs say


def test_the_price_agrees_with_a_dry_run(crops, cli):
    sizes = ("--network=tiny,tiny2", "--images=12", "--identities=4", "--min-images=0", "--batch-size=4", "--seeds=2")
    steps = cli("run", "table2_longtail", *sizes, "--corpus", crops, "--dry-run")
    price = cli("run", "table2_longtail", *sizes, "--cost")
    assert price["trainings"] == len(steps)
    for name in ("images_seen", "hours"):
        assert price[name] == pytest.approx(sum(step[name] for step in steps))


@pytest.mark.parametrize(
    ("trainings", "gpus", "device_batch", "hours", "working"),
    [(1, 8, 128, 1 / 2, 2), (1, 8, 32, 1 / 8, 8), (7, 8, 128, 1, 7), (7, 2, 128, 4, 2), (1, 3, 64, 1 / 2, 3)],
)
def test_the_hours_count_the_gpus_that_work(monkeypatch, trainings, gpus, device_batch, hours, working):
    monkeypatch.setattr(cost, "choose_engine", lambda *_: ("mxnet", [f"gpu:{n}" for n in range(gpus)]))
    to_do = {str(seed): (Training(steps=100, device_batch=device_batch, seed=seed), 10) for seed in range(trainings)}
    found = cost.estimate(to_do, RunOptions(Store(Path("store"))))
    assert found.total == pytest.approx(hours)
    assert f"on {working} of the {gpus} GPUs" in found.notes[-1]
