"""A result's tables as LaTeX floats that need no package. Names from users' data stay text."""

import re
import textwrap
import unicodedata
from collections.abc import Sequence

from insightface_cb.experiments.results import Results, Table
from insightface_cb.experiments.summary import overlap_not_checked
from insightface_cb.report import tables
from insightface_cb.report.tables import Grid, one_line

_MATHS = {"×": r"\times", "±": r"\pm", "−": "-", "<": "<", ">": ">", "|": "|", "µ": r"\mu"}
_LETTERS = dict(zip("ßæÆœŒøØłŁı", ["ss", "ae", "AE", "oe", "OE", "o", "O", "l", "L", "i"], strict=True))
_ESCAPES = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},
    **{char: f"${name}$" for char, name in _MATHS.items()},
    **{char: f"{{\\{name}}}" for char, name in _LETTERS.items()},
    **{"“": "``", "”": "''", "‘": "`", "’": "'", "–": "--", "—": "---"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
}
_ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0306": "u",
    "\u0307": ".", "\u0308": '"', "\u030a": "r", "\u030b": "H", "\u030c": "v", "\u0327": "c",
}  # fmt: skip
_WIDE = 70  # characters in a row, at which small type fills the line of a plain article
_BREAKS = re.compile(r" (?=[±(\[]|to )")  # between the parts of a cell
_WIDTHS_OF_CLAIMS = (0.25, 0.17, 0.12)  # of the line, for the columns of words


def _character(char: str) -> str:
    """What LaTeX's own fonts lack would stop pdflatex, so it is shown by its number."""
    if char in _ESCAPES or char.isascii():
        return _ESCAPES.get(char, char)
    decomposed = unicodedata.normalize("NFD", char)
    letter, accent = decomposed[0], decomposed[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        return f"\\{_ACCENTS[accent]}{{{letter}}}"
    return f"(U+{ord(char):04X})"


def latex_text(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFC", one_line(text))))


def _stacked(lines: Sequence[str]) -> str:
    if len(lines) < 2:
        return latex_text("".join(lines))
    return r"\begin{tabular}[t]{@{}r@{}}" + r"\\".join(map(latex_text, lines)) + r"\end{tabular}"


def _tabular(grid: Grid, widths: Sequence[float], *, wide: bool) -> list[str]:
    """The first columns are wrapped to `widths`. In a `wide` table, the parts of a number stand below each other."""

    def text(cell: str, column: int, *, is_title: bool) -> str:
        if column < grid.labels:
            return (r"\raggedright " if column < len(widths) else "") + latex_text(cell)
        if is_title:
            return _stacked(textwrap.wrap(cell, 9, break_long_words=False, break_on_hyphens=False) if wide else [cell])
        number = cell.replace("-", "−")
        return _stacked(_BREAKS.split(number) if wide else [number])

    rows = [[text(cell, column, is_title=False) for column, cell in enumerate(row)] for row in grid.rows]
    for row, column in grid.best:
        rows[row][column] = rf"\textbf{{{rows[row][column]}}}"
    titles = [text(title, column, is_title=True) for column, title in enumerate(grid.header)]
    header, *body = (" & ".join(cells) + r" \tabularnewline" for cells in (titles, *rows))
    columns = "".join(rf"p{{{width}\linewidth}}" for width in widths)
    columns += "l" * (grid.labels - len(widths)) + "r" * (len(grid.header) - grid.labels)
    return [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}%"]


def _float(grid: Grid, caption: list[str], widths: Sequence[float] = ()) -> list[str]:
    """What is still too wide is scaled to the line if the document has graphicx, and else enters both margins."""
    wide = sum(max(map(len, column)) + 2 for column in zip(grid.header, *grid.rows, strict=True)) > _WIDE
    title = re.sub(r"^(?=Tables? \d|Figure \d)", "Our run of the paper's ", grid.title)
    return [
        r"\begin{table*}",
        r"\scriptsize\setlength{\tabcolsep}{3pt}" if wide else r"\small",
        r"\renewcommand{\arraystretch}{1.15}\providecommand{\resizebox}[3]{#3}",
        r"\makebox[\linewidth]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *_tabular(grid, widths, wide=wide),
        "}}",
        rf"\normalsize\caption{{{latex_text(' '.join([f'{title}.', *caption]))}}}",
        r"\end{table*}",
        "",
    ]


def _on_our_run(results: Results) -> list[str]:
    caption = tables.heading(results)
    if results["source"] and results["differences"] and not results["stand_in"]:
        caption.append("Not the paper's setting.")
    return caption


def _caption(table: Table, results: Results) -> list[str]:
    if not tables.is_ours(table):
        return [f"From {results['source']}."] if results["source"] else []
    caption = _on_our_run(results)
    if overlap := overlap_not_checked(results):
        caption.append(f"Not checked: {overlap}.")
    caption += [note for note in results["notes"] if note.startswith("±")]
    return caption + tables.legend([table])


def as_latex(results: Results) -> str:
    """The summary and the notes are comments above the floats."""
    lines = [f"% {one_line(line)}" for line in (results["title"], *results["summary"], *tables.remarks(results))]
    lines.append("")
    for table in results["tables"]:
        lines += _float(tables.table_grid(table, results), _caption(table, results))
    for grid in tables.claim_grids(results):
        lines += _float(grid, _on_our_run(results), _WIDTHS_OF_CLAIMS)
    return "\n".join(lines)
