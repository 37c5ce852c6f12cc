"""The figures that recipes ask for, as data that the report can draw."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from insightface_cb.experiments.results import Figure, Panel, Series
from insightface_cb.experiments.tables import Finished, Row


@dataclass(frozen=True)
class Plot:
    """`where` keeps the rows whose coordinates have these values."""

    name: str
    title: str
    where: dict[str, float] = field(default_factory=dict, kw_only=True)

    def rows(self, finished: Finished) -> list[Row]:
        scored = (row for row in finished.rows if row.key in finished.scores)
        return [row for row in scored if all(row.at.get(name) == value for name, value in self.where.items())]

    def panels(self, finished: Finished) -> list[Panel]:
        raise NotImplementedError

    def figure(self, finished: Finished) -> Figure | None:
        """None when nothing that it shows was measured."""
        panels = [panel for panel in self.panels(finished) if panel["series"]]
        return {"name": self.name, "title": self.title, "panels": panels} if panels else None


def _grouped(rows: Sequence[Row], label: str | None) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.labels.get(label or "", ""), []).append(row)
    return groups


def _style(row: Row, otherwise: str) -> str:
    if row.chosen:
        return "chosen"
    if row.given:
        return "given"
    return "dotted" if row.aside else otherwise


@dataclass(frozen=True)
class Sweep(Plot):
    """A panel for each column against the coordinate `x`, with a line for each value of the label `by`.

    Rows without that coordinate are level lines, and the paper's numbers get a panel where paper.csv has it.
    The label `mark` is written beside each point; paper.csv has it in lower case.
    """

    x: str
    columns: Sequence[str]
    by: str | None = None
    log: str = ""
    mark: str | None = None

    def _series(self, finished: Finished, column: str) -> list[Series]:
        cells = {row.key: finished.cell(row, column) for row in self.rows(finished)}
        rows = [row for row in self.rows(finished) if "value" in cells[row.key]]
        series: list[Series] = []
        for label, group in _grouped([row for row in rows if self.x in row.at], self.by).items():
            group.sort(key=lambda row: row.at[self.x])
            mine = [cells[row.key] for row in group]
            line: Series = {
                "label": f"{self.by} {label}" if label[:1].isdigit() else label or "ours",
                "x": [row.at[self.x] for row in group],
                "y": [cell["value"] for cell in mine],
                "style": "points",
            }
            if "std" in mine[0] and not self.by:  # several lines' bars would hide each other
                line["error"] = [cell["std"] for cell in mine]
            if self.mark:
                line["marks"] = [row.labels[self.mark] for row in group]
            series.append(line)
        for row in rows:
            if self.x not in row.at:
                series.append({"label": row.name, "y": [cells[row.key]["value"]], "style": _style(row, "dashed")})
        return series

    def _published(self, finished: Finished) -> list[Panel]:
        column = self.columns[0]
        lines = [line for line in finished.paper.values() if line.get(self.x) and line.get(column)]
        if not lines:
            return []
        xs, ys = ([float(line[key]) for line in lines] for key in (self.x, column))
        series: Series = {"label": "the paper's", "x": xs, "y": ys, "style": "paper"}
        if self.mark:
            series["marks"] = [line.get(self.mark.lower(), "") for line in lines]
        title = finished.column(column).title
        return [{"title": "The paper's, on its own data", "x": self.x, "y": title, "series": [series]}]

    def panels(self, finished: Finished) -> list[Panel]:
        panels: list[Panel] = [
            {"x": self.x, "y": finished.title(column), "log": self.log, "series": self._series(finished, column)}
            for column in self.columns
        ]
        published = self._published(finished)
        if published:
            for panel in panels:
                panel["title"] = "Ours"
            panels[1:1] = published  # beside ours of the same column
        if self.mark:
            for panel in panels:
                panel["x"] = f"{self.x} ({self.mark.lower()} beside each point)"
        return panels


@dataclass(frozen=True)
class Ranking(Plot):
    """A panel for each column, with the rows one below the other and their 95% intervals."""

    columns: Sequence[str]

    def _series(self, finished: Finished, column: str) -> list[Series]:
        series: list[Series] = []
        for row in self.rows(finished):
            cell = finished.cell(row, column) | finished.interval(row, column)
            if "value" in cell:
                label = next(iter(row.labels.values()))
                series.append({"label": label, "y": [cell["value"]], "style": _style(row, "points")})
                if "low" in cell:
                    series[-1]["interval"] = [cell["low"], cell["high"]]
        return series

    def panels(self, finished: Finished) -> list[Panel]:
        return [
            {"kind": "ranking", "x": f"{finished.title(column)} (%)", "series": self._series(finished, column)}
            for column in self.columns
        ]


@dataclass(frozen=True)
class Curves(Plot):
    """Each row's stored curves, averaged over seeds. Each is (key, x title, y title, logarithmic axes).

    With `by`, each value of that label gets its own panel.
    """

    curves: Sequence[tuple[str, str, str, str]]
    by: str | None = None

    def panels(self, finished: Finished) -> list[Panel]:
        panels: list[Panel] = []
        for key, x, y, log in self.curves:
            for title, rows in _grouped(self.rows(finished), self.by).items():
                series: list[Series] = []
                for row in rows:
                    curves = [scores.get(f"curve:{key}", np.empty((0, 2))) for scores in finished.scores[row.key]]
                    if shared := min(map(len, curves)):  # a split may resolve fewer of the lowest rates
                        xs, ys = np.mean([curve[-shared:] for curve in curves], axis=0).T.tolist()
                        label = ", ".join(text for name, text in row.labels.items() if name != self.by and text)
                        series.append({"label": label, "x": xs, "y": ys, "style": _style(row, "line")})
                panels.append({"title": title, "x": x, "y": y, "log": log, "series": series})
        return panels


@dataclass(frozen=True)
class Scatter(Plot):
    """A panel for each row, of its first seed's stored (x, y, class) points."""

    curve: str

    def panels(self, finished: Finished) -> list[Panel]:
        points = {row.name: finished.scores[row.key][0].get(f"curve:{self.curve}") for row in self.rows(finished)}
        columns = {name: table.round(2).T.tolist() for name, table in points.items() if table is not None}
        return [
            {"kind": "scatter", "title": name, "series": [{"x": x, "y": y, "z": z}]}
            for name, (x, y, z) in columns.items()
        ]


@dataclass(frozen=True)
class Heatmap(Plot):
    x: str
    y: str
    column: str

    def panels(self, finished: Finished) -> list[Panel]:
        cells = [(row.at, finished.cell(row, self.column)) for row in self.rows(finished)]
        points = [(at[self.x], at[self.y], cell["value"]) for at, cell in cells if "value" in cell]
        if not points:
            return []
        x, y, z = map(list, zip(*points, strict=True))
        title = finished.title(self.column)
        return [{"kind": "heatmap", "title": title, "x": self.x, "y": self.y, "series": [{"x": x, "y": y, "z": z}]}]


@dataclass(frozen=True)
class Sheet(Plot):
    """The recipe's sheet of faces, when it has the images."""

    def figure(self, finished: Finished) -> Figure | None:
        image = finished.sheet and base64.b64encode(finished.sheet).decode()
        return {"name": self.name, "title": self.title, "image": image} if image else None
