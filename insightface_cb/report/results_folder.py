"""A recipe's output folder, and the one page over all of them."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import jinja2

from insightface_cb.errors import UserError
from insightface_cb.experiments.recipe import load_recipe
from insightface_cb.experiments.results import NOT_CHECKED, Results
from insightface_cb.experiments.summary import summarise
from insightface_cb.metrics.intervals import LEVEL
from insightface_cb.pipeline.recipe_files import recipe_folders
from insightface_cb.report import tables
from insightface_cb.report.figures import draw
from insightface_cb.report.latex import as_latex
from insightface_cb.system import files, outputs

KIND = "results"
RESULTS = "results.json"
VERSION = 2  # has the summary, and corrects the claims for their number
_TABLES = ("table.md", "table.csv", "table.tex", "claims.csv")
_FIGURE_TYPES = ("png", "pdf")
_LEADS = ("supported", "contradicted", "provisionally", "not resolved", "no verdict", "not checked")  # stand out
_SIGNATURE = b'<meta name="generator" content="insightface_cb">'


def check_folder(folder: Path, figures: Iterable[str], attached: Iterable[str], beside: Sequence[Path]) -> None:
    """Refuse, before the work, a folder in which a recipe's files would replace anything but their earlier selves."""
    pictures = [f"{name}.{file_type}" for name in figures for file_type in _FIGURE_TYPES]
    outputs.check_claim(folder, KIND, [*_TABLES, RESULTS, *pictures, *attached], beside)


def write_results(
    results: Results, folder: Path, beside: Sequence[Path] = (), attached: Mapping[str, bytes] | None = None
) -> None:
    """`attached` are further files, by their paths in the folder."""
    contents = {
        "table.md": tables.as_markdown(results).encode(),
        "table.tex": as_latex(results).encode(),
        "table.csv": tables.as_csv(results),
        "claims.csv": tables.claims_csv(results),
        **(attached or {}),
    }
    for figure in results["figures"]:
        for file_type in _FIGURE_TYPES:
            contents[f"{figure['name']}.{file_type}"] = draw(figure, results, file_type)
    names = [*contents, RESULTS]
    with files.locked(folder):
        earlier = outputs.claim(folder, KIND, [], beside)
        stale = [name for name in earlier.difference(names) if folder.resolve() in (folder / name).resolve().parents]
        outputs.claim(folder, KIND, [*names, *stale], beside)
        for name in stale:  # an earlier run's figure would pass for this one's
            (folder / name).unlink(missing_ok=True)
        for name, content in contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with files.atomic_file(folder / name) as file:
                file.write(content)
        files.write_record(folder / RESULTS, KIND, dict(results), version=VERSION)
        outputs.seal(folder, KIND, names)


def _upgraded(record: dict[str, Any]) -> Results:
    """Version 1 has no summary and no primary claims, and says only in a note that overlap was not checked.

    Its verdicts stay uncorrected, as it does not keep the scores behind them.
    """
    unchecked = any(NOT_CHECKED in note for note in record["notes"])
    for claim in record["claims"]:
        claim.update(primary=False, level=LEVEL, unit="", paper_difference=None, against_paper="", seeds_needed=None)
        if "overlap_not_checked" not in claim:
            claim["overlap_not_checked"] = []
            claim["verdict"] += f"; {NOT_CHECKED}" if unchecked else ""
    record["source"] = load_recipe(record["recipe"])[1].source if record["recipe"] in recipe_folders() else ""
    results = cast(Results, record)
    sizes = [line for line in record["differences"] if line.startswith(("network ", "images "))]
    results["summary"] = summarise(results, ", ".join(sizes), corrected=False)
    return results


def read_results(folders: Sequence[Path]) -> list[Results]:
    paths = sorted(
        {path for folder in folders for pattern in (RESULTS, f"*/{RESULTS}") for path in folder.glob(pattern)}
    )
    records = filter(None, (files.read_record(path, KIND, newest=VERSION) for path in paths))
    found = [cast(Results, record) if record["version"] == VERSION else _upgraded(record) for record in records]
    if not found:
        raise UserError(
            f"{', '.join(map(str, folders))} holds no finished table. Run a recipe, or name the folder that it wrote."
        )
    return sorted(found, key=lambda results: (results["recipe"].startswith("gallery"), results["recipe"]))


def write_page(every: Sequence[Results], path: Path) -> None:
    """One self-contained HTML file."""
    template = jinja2.Environment(autoescape=True).from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    sections = [
        {
            **results,
            "grids": tables.grids(results),
            "remarks": tables.remarks(results),
            "pictures": [(f["title"], base64.b64encode(draw(f, results)).decode()) for f in results["figures"]],
        }
        for results in every
    ]
    outputs.write_output(path, template.render(sections=sections, verdicts=_LEADS).encode(), _SIGNATURE)
