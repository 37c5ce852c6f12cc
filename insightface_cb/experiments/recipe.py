"""What all recipes share: finding one, and turning its scores into results."""

import platform
import runpy
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from insightface_cb.errors import UserError, option
from insightface_cb.experiments.options import RunOptions
from insightface_cb.experiments.plots import Plot
from insightface_cb.experiments.results import Advice, JudgedClaim, Results
from insightface_cb.experiments.summary import summarise
from insightface_cb.experiments.tables import Finished, Layout, Paper
from insightface_cb.pipeline.recipe_files import recipe_folder
from insightface_cb.version import __version__

_PACKAGES = ("mxnet", "numpy", "onnxruntime", "opencv", "torch")
# CITATION.bib has them in full.
CLASS_BALANCED = "Zhang and Deng's “Class-Balanced Training for Deep Face Recognition”"
GALLERY_SAMPLING = "Roh, Lim and Shin's “Gallery Sampling for Robust and Fast Face Identification”"


@dataclass(frozen=True)
class Outcome:
    finished: Finished
    stand_in: bool
    data: str
    notes: list[str]
    differences: list[str]
    claims: list[JudgedClaim]
    provenance: dict[str, str] = field(default_factory=dict)
    tables: Sequence[Layout] = ()  # in place of the recipe's
    advice: Advice | None = None
    attached: dict[str, bytes] = field(default_factory=dict)  # further files for the output folder
    size: str = ""  # for the summary: how much was run, as a phrase
    answer: Sequence[str] = ()  # for the summary, in place of its sentences on the claims
    unchecked: Sequence[str] = ()  # for the summary: phrases, beside what the claims and the tables show


@dataclass(frozen=True)
class Step:
    """A piece of work, and whether the store has it. Only a training has the other fields."""

    work: str
    stored: bool
    images: int | None = None  # in its training set
    images_seen: int | None = None  # steps × batch
    hours: float | None = None  # on one device, if it is still to do


@dataclass(frozen=True)
class Plan:
    """What a dry run finds."""

    steps: list[Step]
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{'stored' if step.stored else 'to do '}  {step.work}" for step in self.steps]
        stored = sum(step.stored for step in self.steps)
        return "\n".join([*lines, f"{len(self.steps) - stored} to do, {stored} stored", *self.notes])


@dataclass(frozen=True)
class Price:
    """What a recipe takes at the paper's setting. `hours` are those of training, and None on a cluster."""

    trainings: int = 0
    images_seen: int = 0  # counting every epoch
    hours: float | None = 0.0
    disk_gb: float = 0.0  # in the store, beside the downloads
    needs: list[str] = field(default_factory=list)  # what the data must supply
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return "\n".join([*self.notes, "It needs:", *(f"  {need}" for need in self.needs)])


@dataclass(frozen=True, kw_only=True)
class Recipe:
    title: str
    needs: str  # the real data, in a few words
    source: str = ""  # the part of a paper that it reruns
    tables: Sequence[Layout]
    figures: Sequence[Plot] = ()
    notes: Sequence[str] = ()
    attached: ClassVar[Sequence[str]] = ()  # the further files that it may write

    def run(self, options: RunOptions, paper: Paper) -> Outcome | Plan:
        raise NotImplementedError

    def price(self, options: RunOptions) -> Price:
        raise UserError(f"This recipe's cost depends on your data. Give the data, and {option('dry_run')}.")

    def results(self, name: str, outcome: Outcome, command: str) -> Results:
        versions = {str(found.metadata["Name"]).lower(): found.version for found in metadata.distributions()}
        used = (f"{package} {versions[package]}" for package in sorted(versions) if package.startswith(_PACKAGES))
        software = ", ".join([f"insightface_cb {__version__}", f"Python {platform.python_version()}", *used])
        results: Results = {
            "recipe": name,
            "title": self.title,
            "source": self.source,
            "summary": [],
            "stand_in": outcome.stand_in,
            "data": outcome.data,
            "notes": [*self.notes, *dict.fromkeys(outcome.notes)],
            "differences": outcome.differences,
            "tables": outcome.finished.tables(outcome.tables or self.tables),
            "claims": outcome.claims,
            "figures": [figure for plot in self.figures if (figure := plot.figure(outcome.finished))],
            "provenance": {"Command": command, "Software": software, **outcome.provenance},
        }
        results["summary"] = summarise(results, outcome.size, outcome.answer, outcome.unchecked)
        if outcome.advice:
            results["advice"] = outcome.advice
        return results


def load_recipe(name: str) -> tuple[Path, Recipe]:
    """By the name of one of ours, or the path of a folder with a `recipe.py`."""
    folder = recipe_folder(name)
    recipe = runpy.run_path(str(folder / "recipe.py")).get("RECIPE")
    if not isinstance(recipe, Recipe):
        raise UserError(f"{folder / 'recipe.py'} defines no RECIPE. See docs/adding-a-recipe.md.")
    return folder, recipe
