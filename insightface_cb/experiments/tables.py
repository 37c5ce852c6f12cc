"""From rows and their scores to tables."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from insightface_cb.evaluation import Scores
from insightface_cb.experiments.columns import COLUMNS, RFW, Column
from insightface_cb.experiments.results import Cell, Table, TableColumn, TableRow
from insightface_cb.metrics import intervals
from insightface_cb.metrics.intervals import Measure

Paper = dict[str, dict[str, str]]  # the lines of a paper.csv, by row key
_TOP_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class Row:
    key: str  # its name in claims and in paper.csv
    labels: dict[str, str]
    at: dict[str, float] = field(default_factory=dict)  # where figures put it
    baseline: str | None = None  # the row that its "gain" is over
    aside: bool = False  # an untrained baseline or a user's model: shown, but no part of the design
    given: bool = False  # a user's model
    chosen: bool = False  # the one that the recipe advises
    trained_on: Sequence[str] = ()  # the test sets on which it is not scored, as it has seen their images
    unchecked: Sequence[str] = ()  # the test sets whose people it may have been trained on

    @property
    def name(self) -> str:
        return ", ".join(filter(None, self.labels.values()))


@dataclass(frozen=True)
class Layout:
    """A table. In its title, `{loss}` stands for the loss that the rows were trained with."""

    title: str
    columns: Sequence[str]
    across: str | None = None  # this label's values become the columns
    top: str | None = None  # only the ten rows that are lowest in this column show
    within: Sequence[str] = ()  # the best is marked among the rows that share these labels
    intervals: Sequence[str] = ()  # the columns that show their 95% interval


@dataclass
class Finished:
    """A recipe's rows, each with the scores of every seed or split. A row whose data is missing has none."""

    rows: Sequence[Row]
    scores: dict[str, list[Scores]]
    paper: Paper
    averaged: Sequence[str] = ()  # what "avg" is over in the paper
    sheet: bytes | None = None
    at_paper_size: bool = False  # only then do the paper's numbers stand beside ours
    added: Mapping[str, Column] = field(default_factory=dict)  # the columns of the user's own test sets

    def column(self, key: str) -> Column:
        return self.added.get(key) or COLUMNS[key]

    def present(self) -> list[str]:
        """What "avg" is over here: those of the paper's sets that were measured, or else the user's own."""
        measured = [key for key in self.averaged if any(key in each[0] for each in self.scores.values())]
        return measured or list(self.added)

    @property
    def averages_all(self) -> bool:
        return self.present() == list(self.averaged)

    def _tests_of(self, column: str) -> list[str]:
        columns = self.present() if column in ("avg", "gain") else [column]
        return [test for key in columns for test in self.column(key).tests]

    def unchecked(self, keys: Sequence[str], column: str) -> list[str]:
        """The test sets behind a column whose people any of these rows may have been trained on."""
        doubtful = {test for row in self.rows if row.key in keys for test in row.unchecked}
        return [test for test in self._tests_of(column) if test in doubtful]

    def measure(self, key: str, column: str) -> Measure | None:
        if column == "gain":
            baseline = next(row.baseline for row in self.rows if row.key == key)
            ours = self.measure(key, "avg")
            theirs = self.measure(baseline or "", "avg")
            return [one - other for one, other in zip(ours, theirs, strict=True)] if ours and theirs else None
        if column in ("avg", "rfw_avg", "rfw_std"):
            parts = [self.measure(key, part) for part in (self.present() if column == "avg" else RFW)]
            combine = intervals.spread if column == "rfw_std" else intervals.average
            return combine([part for part in parts if part]) if parts and all(parts) else None
        values = [scores.get(column, ()) for scores in self.scores.get(key, [])]
        return [np.stack(values)] if values and all(map(len, values)) else None

    def value(self, key: str, column: str) -> float | None:
        measure = self.measure(key, column)
        return float(intervals.by_seed(measure).mean()) if measure else None

    def published(self, key: str, column: str) -> float | None:
        """The paper's number. An average is over the sets that ours is over, unless those are the user's own."""
        line = self.paper.get(key, {})
        parts = [column]
        if column == "rfw_avg":
            parts = list(RFW)
        elif column == "fnir" and "fnir" not in line:
            parts = ["fnir_0.01"]
        elif column == "avg" and not self.averages_all:
            parts = [part for part in self.present() if part in self.averaged] or parts
        if not all(line.get(part) for part in parts):
            return None
        return float(np.mean([float(line[part]) for part in parts]))

    def _is_partial(self, column: str) -> bool:
        return column in ("avg", "gain") and not self.averages_all

    def title(self, column: str) -> str:
        title = self.column(column).title
        if not self._is_partial(column):
            return title
        if self.added and self.present() == list(self.added):
            return f"{title} (your sets)"
        return f"{title} ({len(self.present())} of {len(self.averaged)} sets)"

    def _status(self, row: Row, column: str) -> str | None:
        """Why a cell has no value. None where none is to be expected."""
        if column == "gain":
            return None
        if row.key not in self.scores:
            return "missing"
        if set(row.trained_on) & set(self._tests_of(column)):
            return "trained on"
        if column in self.scores[row.key][0]:
            return "unresolved"
        described = self.column(column)
        if described.of_training or (row.aside and not (described.tests or described.accuracy)):
            return None
        return "missing"

    def cell(self, row: Row, column: str) -> Cell:
        cell: Cell = {}
        if measure := self.measure(row.key, column):
            values = intervals.by_seed(measure)
            cell["value"] = float(values.mean())
            if len(values) > 1:
                cell["std"] = float(values.std(ddof=1))
        elif status := self._status(row, column):
            cell["status"] = status
        published = self.paper.get(row.key, {}).get(column)
        if published and self.at_paper_size and not self._is_partial(column):
            cell["paper"] = float(published)
        return cell

    def interval(self, row: Row, column: str) -> Cell:
        measure = self.measure(row.key, column)
        if not measure:
            return {}
        interval = intervals.of_measure(measure, self.column(column).most)
        if interval.low is None or interval.high is None:
            return {}
        return {"low": interval.low, "high": interval.high}

    def _best(self, layout: Layout, column: str) -> set[str]:
        """The rows that are best in a column, as far as its digits show. None of a group in which all are equal."""
        described = self.column(column)
        if described.best is None or layout.top not in (None, column):
            return set()
        shared = layout.within
        if layout.across:
            shared = [label for label in self.rows[0].labels if label != layout.across]
        groups: dict[tuple[str, ...], dict[str, float]] = {}
        for row in self.rows:
            value = self.value(row.key, column)
            if value is not None and not row.aside:
                group = groups.setdefault(tuple(row.labels.get(label, "") for label in shared), {})
                group[row.key] = round(value, described.digits)
        best: set[str] = set()
        for group in groups.values():
            if len(set(group.values())) > 1:
                extreme = max(group.values()) if described.best == "highest" else min(group.values())
                best.update(key for key, value in group.items() if value == extreme)
        return best

    def _shown(self, layout: Layout) -> Sequence[Row]:
        if layout.top is None:
            return self.rows
        order = (layout.top, "vectors")
        return sorted(self.rows, key=lambda row: [self.cell(row, c).get("value", np.inf) for c in order])[:_TOP_ROWS]

    def table(self, layout: Layout) -> Table:
        labels = list(dict.fromkeys(name for row in self.rows for name in row.labels if name != layout.across))
        best = {column: self._best(layout, column) for column in layout.columns}
        columns: dict[str, TableColumn] = {}
        lines: dict[tuple[str, ...], TableRow] = {}
        for row in self._shown(layout):
            texts = [row.labels.get(label, "") for label in labels]
            place = tuple(texts) if layout.across else (row.key,)
            line = lines.setdefault(place, {"labels": texts, "cells": {}, "best": []})
            for column in layout.columns:
                key = row.labels[layout.across] if layout.across else column
                title = key if layout.across else self.title(column)
                columns[key] = {"key": key, "title": title, "digits": self.column(column).digits}
                line["cells"][key] = self.cell(row, column)
                if column in layout.intervals:
                    line["cells"][key].update(self.interval(row, column))
                if row.key in best[column]:
                    line["best"].append(key)
        return {
            "title": layout.title,
            "labels": labels,
            "columns": list(columns.values()),
            "rows": list(lines.values()),
        }

    def tables(self, layouts: Sequence[Layout]) -> list[Table]:
        """The recipe's tables, then those of the paper's rows that do not stand beside ours."""
        tables = [self.table(layout) for layout in layouts]
        beside = {row.key for layout in layouts for row in self._shown(layout)} if self.at_paper_size else set()
        apart = [line for key, line in self.paper.items() if key not in beside]
        if apart:
            title = "Further rows of the paper" if beside else "The paper's numbers, on its own data and at its sizes"
            tables.append(_published(title, apart))
        return tables


def _published(title: str, lines: list[dict[str, str]]) -> Table:
    keys = [key for key in COLUMNS if any(line.get(key) for line in lines)]
    columns: list[TableColumn] = [{"key": k, "title": COLUMNS[k].title, "digits": COLUMNS[k].digits} for k in keys]
    rows: list[TableRow] = [
        {"labels": [line["label"]], "cells": {key: {"paper": float(line[key])} for key in keys if line[key]}}
        for line in lines
    ]
    return {"title": title, "labels": ["Row"], "columns": columns, "rows": rows}


def read_paper(path: Path) -> Paper:
    """A recipe's `paper.csv`: the columns `row` and `label`, and the published numbers under their columns' keys."""
    if not path.is_file():
        return {}
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {line["row"]: line for line in csv.DictReader(file)}
