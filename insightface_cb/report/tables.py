"""A result's tables as text, Markdown and CSV. Names from users' data stay text in each."""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from insightface_cb.experiments.results import Cell, JudgedClaim, Results, Table
from insightface_cb.experiments.summary import STAND_IN, absent_columns, percent, signed
from insightface_cb.formats.text import csv_bytes
from insightface_cb.metrics.intervals import LEVEL

_CSV_PARTS = ("std", "low", "high", "paper")
_CLAIM_LABELS = 3  # the first columns of a table of claims, which are words
_CLAIM_FIELDS = (
    "claim", "verdict", "difference", "low", "high", "covers", "note",
    "primary", "level", "paper_difference", "against_paper", "seeds_needed",
)  # fmt: skip


@dataclass(frozen=True)
class Grid:
    """A table as plain strings. Its first `labels` columns are words, and the rest numbers."""

    title: str
    labels: int
    header: list[str]
    rows: list[list[str]]
    best: set[tuple[int, int]] = field(default_factory=set)  # the row and the column of each marked cell


def cell_text(cell: Cell, digits: int) -> str:
    parts = [f"{cell['value']:,.{digits}f}" if "value" in cell else cell.get("status", "")]
    if "std" in cell and (digits or cell["std"]):  # a count that is the same for every seed has no spread
        parts.append(f"± {cell['std']:,.{digits}f}")
    if "low" in cell:
        parts.append(f"[{cell['low']:.1f}, {cell['high']:.1f}]")
    if "paper" in cell:
        parts.append(f"({cell['paper']:,.{digits}f})")
    return " ".join(parts).strip()


def _cells(table: Table) -> list[Cell]:
    return [cell for row in table["rows"] for cell in row["cells"].values()]


def is_ours(table: Table) -> bool:
    return any("value" in cell or "status" in cell for cell in _cells(table))


def table_grid(table: Table, results: Results) -> Grid:
    """Without the columns of test sets that were not given."""
    labels = table["labels"]
    absent = absent_columns(table)
    columns = [column for column in table["columns"] if column["key"] not in absent]
    rows = []
    best = set()
    for at, row in enumerate(table["rows"]):
        rows.append(row["labels"] + [cell_text(row["cells"].get(c["key"], {}), c["digits"]) for c in columns])
        best |= {(at, place) for place, c in enumerate(columns, len(labels)) if c["key"] in row.get("best", ())}
    title = _marked(table["title"], results) if is_ours(table) else table["title"]
    return Grid(title, len(labels), labels + [column["title"] for column in columns], rows, best)


def _marked(title: str, results: Results) -> str:
    return f"{title} [stand-in]" if results["stand_in"] else title


def _claim_cells(claim: JudgedClaim) -> dict[str, str]:
    difference, low, high, published = (
        signed(number, claim["digits"])
        for number in (claim["difference"], claim["low"], claim["high"], claim["paper_difference"])
    )
    return {
        "Claim": claim["claim"],
        "Verdict": claim["verdict"],
        "Noise covered": claim["covers"],
        "In its favour": difference,
        f"{percent(claim['level'])} interval": f"{low} to {high}" if low else "",
        "The paper's": published,
        "Ours is": claim["against_paper"],
    }


def _claims_grid(title: str, claims: list[JudgedClaim]) -> Grid:
    every = list(map(_claim_cells, claims))
    header = [name for at, name in enumerate(every[0]) if at < _CLAIM_LABELS or any(cells[name] for cells in every)]
    return Grid(title, _CLAIM_LABELS, header, [[cells[name] for name in header] for cells in every])


def claim_grids(results: Results) -> list[Grid]:
    primary = [claim for claim in results["claims"] if claim["primary"]]
    others = [claim for claim in results["claims"] if not claim["primary"]]
    title = "Further claims" if primary else "Claims"
    if others and others[0]["level"] > LEVEL:
        title += ", corrected for their number"
    groups = {"Primary claims": primary, title: others}
    return [_claims_grid(_marked(name, results), claims) for name, claims in groups.items() if claims]


def grids(results: Results) -> list[Grid]:
    return [table_grid(table, results) for table in results["tables"]] + claim_grids(results)


def heading(results: Results) -> list[str]:
    data = f"Data: {results['data']}."
    return [STAND_IN, data] if results["stand_in"] else [data]


def legend(tables: Sequence[Table], marking: str = "Bold") -> list[str]:
    """What the marks in these tables mean. `marking` is how this output marks the best cells."""
    cells = [cell for table in tables for cell in _cells(table)]
    lines = []
    if any(row.get("best") for table in tables for row in table["rows"]):
        lines.append(f"{marking} marks the best of the rows compared, however small its lead.")
    if any("low" in cell for cell in cells):
        lines.append("Square brackets hold a row's 95% interval.")
    if any("paper" in cell for cell in cells):
        lines.append("Numbers in round brackets are the paper's, on its own data and settings.")
    if any(cell.get("status") == "unresolved" for cell in cells):
        lines.append("Unresolved: too few trials to measure at that rate.")
    return lines


def remarks(results: Results, marking: str = "Bold") -> list[str]:
    """What stands under the tables."""
    lines = legend(results["tables"], marking)
    lines += results["notes"]
    if results["differences"]:
        lines.append(f"Differs from the paper, or from our reading of it: {'; '.join(results['differences'])}.")
    return lines


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)


def _tabulated(grid: Grid, style: str, escape: Callable[[str], str], marked: str) -> str:
    """`style` is one of tabulate's formats, and `marked` has `%s` for a best cell's text."""
    rows = [[escape(cell) for cell in row] for row in grid.rows]
    for row, column in grid.best:
        rows[row][column] = marked % rows[row][column]
    sides = ["left" if at < grid.labels else "right" for at in range(len(grid.header))]
    header = list(map(escape, grid.header))
    return tabulate(rows or [[""] * len(header)], header, style, disable_numparse=True, colalign=sides)


def grid_text(grid: Grid) -> str:
    return f"{one_line(grid.title)}\n{_tabulated(grid, 'plain', one_line, '* %s')}".strip("\n")


def as_text(results: Results) -> str:
    def paragraph(lines: list[str]) -> str:
        return "\n".join(map(one_line, lines))

    blocks = [one_line(results["title"]), paragraph(results["summary"]), *map(grid_text, grids(results))]
    blocks.append(paragraph(remarks(results, "A star")))
    if advice := results.get("advice"):
        blocks += [paragraph(advice["lines"]), "\n".join(advice["commands"])]
    return "\n\n".join(filter(None, blocks))


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]|~$<>&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def as_markdown(results: Results) -> str:
    blocks = [f"# {markdown_text(results['title'])}", *map(markdown_text, results["summary"])]
    for grid in grids(results):
        blocks += [f"## {markdown_text(grid.title)}", _tabulated(grid, "pipe", markdown_text, "**%s**")]
    if notes := remarks(results):
        blocks += ["## Notes", "\n".join(f"- {markdown_text(line)}" for line in notes)]
    if advice := results.get("advice"):
        blocks += ["## What to train on", *map(markdown_text, advice["lines"])]
        blocks.append(textwrap.indent("\n".join(advice["commands"]), "    "))
    blocks += [f"![{markdown_text(figure['title'])}]({figure['name']}.png)" for figure in results["figures"]]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_csv(results: Results) -> bytes:
    """A line for each row of each table, with `KEY` and such as `KEY_std` for each column."""
    records = []
    for table in results["tables"]:
        for row in table["rows"]:
            record: dict[str, object] = {"table": table["title"]}
            record.update(zip(map(str.lower, table["labels"]), row["labels"], strict=True))
            for key, cell in row["cells"].items():
                record[key] = round(cell["value"], 6) if "value" in cell else cell.get("status", "")
                numbers: dict[str, Any] = dict(cell)
                record |= {f"{key}_{part}": round(numbers[part], 6) for part in _CSV_PARTS if part in numbers}
            if row.get("best"):
                record["best_in"] = " ".join(row["best"])
            record["note"] = " ".join(heading(results)) if is_ours(table) else "As published."
            records.append(record)
    header = list(dict.fromkeys(key for record in records for key in record))
    header.sort(key=lambda key: (key == "note", key == "best_in"))
    return csv_bytes(header, ([record.get(key, "") for key in header] for record in records))


def claims_csv(results: Results) -> bytes:
    """A line for each claim, the primary ones first. A positive difference is in its favour."""

    def shown(value: object) -> object:
        if isinstance(value, float):
            return round(value, 6)
        return "" if value is None else value

    records: list[dict[str, object]] = [{**claim, "note": " ".join(heading(results))} for claim in results["claims"]]
    return csv_bytes(_CLAIM_FIELDS, ([shown(record[name]) for name in _CLAIM_FIELDS] for record in records))
