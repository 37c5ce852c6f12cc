"""A result's tables as LaTeX floats that need no package. Names from users' data stay text."""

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
# The most characters in a row that each size of type fits into the text of a plain article.
_SIZES = {r"\small": 68, r"\footnotesize": 74, r"\scriptsize": 80}
_WIDTHS_OF_CLAIMS = (0.27, 0.17, 0.11)  # of the line, for the columns of words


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


def _tabular(grid: Grid, widths: Sequence[float]) -> list[str]:
    """The first columns are wrapped to `widths`."""

    def line(cells: list[str], best: set[int]) -> str:
        texts = [latex_text(cell if at < grid.labels else cell.replace("-", "−")) for at, cell in enumerate(cells)]
        return joined([rf"\textbf{{{text}}}" if at in best else text for at, text in enumerate(texts)])

    def joined(texts: list[str]) -> str:
        wrapped = [rf"\raggedright {text}" if at < len(widths) else text for at, text in enumerate(texts)]
        return " & ".join(wrapped) + r" \tabularnewline"

    columns = "".join(rf"p{{{width}\linewidth}}" for width in widths)
    columns += "l" * (grid.labels - len(widths)) + "r" * (len(grid.header) - grid.labels)
    header = joined(list(map(latex_text, grid.header)))
    rows = [line(cells, {column for row, column in grid.best if row == at}) for at, cells in enumerate(grid.rows)]
    return [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}%"]


def _float(grid: Grid, caption: list[str], widths: Sequence[float] = ()) -> list[str]:
    """A wide table gets smaller type and, where the document has graphicx, is scaled to the line."""
    length = sum(max(map(len, column)) + 1 for column in zip(grid.header, *grid.rows, strict=True))
    size = next((name for name, most in _SIZES.items() if length <= most), r"\tiny")
    return [
        r"\begin{table*}",
        rf"\centering{size}\setlength{{\tabcolsep}}{{3pt}}\providecommand{{\resizebox}}[3]{{#3}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        *_tabular(grid, widths),
        "}",
        rf"\normalsize\caption{{{latex_text(' '.join([f'{grid.title}.', *caption]))}}}",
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
