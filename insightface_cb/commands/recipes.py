"""Recipes: `run`, `list` and `report`."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, overload

from insightface_cb.commands.arguments import StoreFolder
from insightface_cb.commands.parser import PROGRAM, Answer, Call, command
from insightface_cb.errors import option
from insightface_cb.options import (
    PATH,
    Option,
    checked,
    fields_of,
    listed,
)
from insightface_cb.pipeline.recipe_files import RecipeInfo, recipe_folder, recipe_folders, recipe_info
from insightface_cb.specs import DEFAULT_STORE, RECIPE_SETTINGS, ManifestOptions, RecipeOptions, RecipeSizes, Training
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note

if TYPE_CHECKING:
    from insightface_cb.experiments.recipe import Plan, Price
    from insightface_cb.experiments.results import Advice, JudgedClaim, Results, Table

_CHOICES = fields_of(RecipeSizes) + tuple(one for one in fields_of(Training) if one.name in RECIPE_SETTINGS)


@dataclass(frozen=True)
class RecipeRun:
    """A finished recipe. `print` shows its tables."""

    folder: Path
    results: "Results"  # as in the folder's results.json

    @property
    def summary(self) -> list[str]:
        return self.results["summary"]

    @property
    def tables(self) -> list["Table"]:
        return self.results["tables"]

    @property
    def claims(self) -> list["JudgedClaim"]:
        return self.results["claims"]

    @property
    def advice(self) -> "Advice | None":
        """What `your_corpus` chose: the path of the `model`, and the `commands` that repeat its training."""
        return self.results.get("advice")

    def __str__(self) -> str:
        from insightface_cb.report import tables

        return tables.as_text(self.results)


@dataclass(frozen=True)
class Report:
    path: Path
    recipes: list[str]


def _literal(value: Any, sequence: type = list) -> Any:
    """A checked option as a caller would write it. Within a list, a tuple is a name and a path."""
    if isinstance(value, tuple):
        return sequence(_literal(item, tuple) for item in value)
    return os.fspath(value) if isinstance(value, Path) else value


def _as_call(recipe: AnyPath, arguments: dict[str, Any]) -> str:
    given = (f", {name}={_literal(value)!r}" for name, value in arguments.items() if value is not None)
    return f"insightface_cb.run_recipe({recipe!r}{''.join(given)})"


@overload
def run_recipe(recipe: AnyPath, *, cost: Literal[True], **options: Any) -> "Price": ...
@overload
def run_recipe(recipe: AnyPath, *, dry_run: Literal[True], cost: Literal[False] = False, **options: Any) -> "Plan": ...
@overload
def run_recipe(
    recipe: AnyPath, *, dry_run: Literal[False] = False, cost: Literal[False] = False, **options: Any
) -> RecipeRun: ...
@checked
def run_recipe(
    recipe: Annotated[AnyPath, Option("a name from `list`, or a folder with a recipe.py")],
    *,
    out: Annotated[
        AnyPath | None, Option("for the table and the figures (default: results/RECIPE)", PATH, "DIR")
    ] = None,
    store: StoreFolder = DEFAULT_STORE,
    command: str | None = None,
    **options: Annotated[Any, fields_of(RecipeOptions) + fields_of(ManifestOptions) + _CHOICES],
) -> "RecipeRun | Plan | Price":
    """Rerun one table and write it to `out`. Without data, on stand-in faces.

    A dry run returns its plan, and `cost` the price of the paper's setting.
    `command` is what the table names as the way to rerun it. By default, this call.
    """
    folder = recipe_folder(os.fspath(recipe))  # a wrong name need not wait for the imports

    from insightface_cb.experiments import CorpusRecipe
    from insightface_cb.experiments.options import RunOptions
    from insightface_cb.experiments.recipe import Plan, load_recipe
    from insightface_cb.experiments.tables import read_paper
    from insightface_cb.pipeline.store import Store
    from insightface_cb.report import results_folder

    command = command or _as_call(recipe, {"out": out, "store": store, **options})
    _, loaded = load_recipe(str(folder))
    run = RunOptions.of(
        options, Store(as_path(store).resolve()), as_path(out) if out else Path("results") / folder.name
    )
    if not isinstance(loaded, CorpusRecipe):
        run.refuse("only your_corpus has that", "init", "extra_rows")
    if run.cost:
        if run.corpus or run.datasets or run.benchmarks:
            note(f"{option('cost')} does not look at your data or the store. {option('dry_run')} alone does.")
        return loaded.price(run)
    beside = [run.store.root]
    results_folder.check_folder(run.out, [figure.name for figure in loaded.figures], loaded.attached, beside)
    outcome = loaded.run(run, read_paper(folder / "paper.csv"))
    if isinstance(outcome, Plan):
        return outcome
    results = loaded.results(folder.name, outcome, command)
    results_folder.write_results(results, run.out, beside, outcome.attached)
    return RecipeRun(run.out, results)


@command(run_recipe, "run", "rerun one table of a paper, or compare subsets of your corpus", "table4_breadth")
def _run(call: Call["RecipeRun | Plan | Price"]) -> Answer:
    done = call(command=shlex.join([PROGRAM, *call.typed]))

    from insightface_cb.experiments.recipe import Price

    if isinstance(done, Price):
        return asdict(done), str(done)
    if isinstance(done, RecipeRun):
        note(f"The table and its figures are in {done.folder}.")
        return done.results, str(done)
    if call.json:
        for line in done.notes:
            note(line)
    steps = [{name: value for name, value in asdict(step).items() if value is not None} for step in done.steps]
    return steps, str(done)


@checked
def list_recipes() -> list[RecipeInfo]:
    """The recipes that come with the package."""
    return list(map(recipe_info, recipe_folders().values()))


@command(list_recipes, "list", "list the recipes")
def _list(call: Call[list[RecipeInfo]]) -> Answer:
    from tabulate import tabulate

    every = call()
    return list(map(asdict, every)), tabulate(map(astuple, every), ("Recipe", "Result", "Real data"), "plain")


@checked
def write_report(
    folders: Annotated[
        AnyPath | Sequence[AnyPath], Option("with the results", PATH, "DIR", many="repeated")
    ] = "results",
    *,
    out: Annotated[AnyPath | None, Option("default: report.html in the first folder", PATH, "FILE")] = None,
) -> Report:
    """One self-contained HTML page of the finished recipes in or just below `folders`."""
    from insightface_cb.report import results_folder

    paths = list(map(as_path, listed(folders)))
    every = results_folder.read_results(paths)
    page = as_path(out) if out else paths[0] / "report.html"
    results_folder.write_page(every, page)
    return Report(page, [results["recipe"] for results in every])


@command(write_report, "report", "write one HTML page of all finished tables", "results")
def _report(call: Call[Report]) -> Answer:
    made = call()
    return {"path": str(made.path), "recipes": made.recipes}, f"{made.path} shows {len(made.recipes)} results"
