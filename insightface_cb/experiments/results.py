"""What a recipe's `results.json` holds. Everything else that it writes is made from this."""

from typing import TypedDict

NOT_CHECKED = "overlap not checked"


class Cell(TypedDict, total=False):
    value: float
    std: float  # over seeds or splits
    low: float  # of the 95% interval
    high: float
    paper: float
    status: str  # why there is no value: "missing", "unresolved" or "trained on"


class TableColumn(TypedDict):
    key: str
    title: str
    digits: int


class TableRow(TypedDict, total=False):
    labels: list[str]
    cells: dict[str, Cell]
    best: list[str]  # the columns in which it is the best


class Table(TypedDict):
    title: str
    labels: list[str]
    columns: list[TableColumn]
    rows: list[TableRow]


class JudgedClaim(TypedDict):
    claim: str
    primary: bool  # fixed in the recipe as one that it stands or falls by
    verdict: str
    difference: float | None  # in the claim's favour when positive
    low: float | None
    high: float | None
    level: float  # of the interval: 0.95, or more where it is corrected for the number of claims
    digits: int
    unit: str  # follows the difference in a sentence
    covers: str
    paper_difference: float | None  # the same difference in the paper's table
    against_paper: str  # "compatible", "smaller" or "larger"; empty where either side or the verdict is lacking
    seeds_needed: int | None  # for the paper's difference; 0 if no number would do, None where we cannot tell
    overlap_not_checked: list[str]  # test sets whose people may have been trained on; `verdict` says so too


class Series(TypedDict, total=False):
    label: str
    x: list[float]  # none for a level line
    y: list[float]
    z: list[float]  # a heat map's values, or a scatter's classes
    error: list[float]
    interval: list[float]  # the ends of a ranking's 95% interval
    marks: list[str]  # a text beside each point
    style: str  # "points", "line", "dashed", "dotted" (untrained), "given" (a user's model), "chosen" or "paper"


class Panel(TypedDict, total=False):
    kind: str  # "lines", "ranking", "scatter" or "heatmap"
    title: str
    x: str
    y: str
    log: str  # the axes that are logarithmic, such as "xy"
    series: list[Series]


class Figure(TypedDict, total=False):
    name: str
    title: str
    panels: list[Panel]
    image: str  # a PNG in base64, in place of panels


class Advice(TypedDict):
    lines: list[str]
    commands: list[str]  # for a shell
    model: str  # the path of the chosen one


class _Optional(TypedDict, total=False):
    advice: Advice


class Results(_Optional):
    recipe: str
    title: str
    source: str  # the part of a paper that it reruns, if any
    summary: list[str]  # the answer, in plain sentences
    stand_in: bool
    data: str
    notes: list[str]
    differences: list[str]  # from the paper's settings
    tables: list[Table]
    claims: list[JudgedClaim]  # the primary ones first
    figures: list[Figure]
    provenance: dict[str, str]
