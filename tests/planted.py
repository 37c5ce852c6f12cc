"""Recipes whose trainings are replaced by given scores."""

from insightface_cb.experiments import options
from insightface_cb.experiments.corpus import recipe as corpus_recipe
from insightface_cb.experiments.training import cost, work
from insightface_cb.pipeline.steps import Task


def plant(monkeypatch, scores_of):
    """`scores_of(task)` gives a task's scores, and a step takes 36 seconds. Returns the tasks that are handed over."""
    handed = []

    def runner(tasks, _):
        return lambda packs: handed.extend(tasks)

    for module in (work, corpus_recipe):
        monkeypatch.setattr(module, "runner", runner)
    for module in (options, cost):
        monkeypatch.setattr(module, "choose_engine", lambda engine, devices: (engine or "mxnet", ["cpu"]))
    monkeypatch.setattr(cost, "seconds_per_step", lambda *_: 36.0)
    monkeypatch.setattr(Task, "scores", scores_of)
    return handed
