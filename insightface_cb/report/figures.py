"""Draw a stored figure as a PNG or a PDF."""

import base64
import io
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure as Canvas
from matplotlib.image import imread
from matplotlib.ticker import FuncFormatter, NullFormatter

from insightface_cb.experiments.results import Figure, Panel, Results, Series
from insightface_cb.report.tables import heading

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX"
_PAPER = "#6A3D9A"
_BASELINE = "0.45"
_DASHES = {"dashed": "--", "dotted": ":", "given": (0, (6, 2, 1, 2))}
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
_NO_METADATA = {"png": {"Software": None}, "pdf": {"Creator": None, "Producer": None, "CreationDate": None}}


def _look(series: Series, at: int) -> dict[str, Any]:
    """The colour and the dashes of a panel's series number `at`."""
    style = series.get("style", "line")
    colour = {"dotted": _BASELINE, "paper": _PAPER}.get(style, _COLOURS[at % len(_COLOURS)])
    dashes = _DASHES.get(style, "-" if at < len(_COLOURS) else "--")
    return {"color": colour, "linestyle": dashes, "label": series["label"]}


def _level(axes: Any, panel: Panel, series: Series, look: dict[str, Any]) -> None:
    """A level line, or only its value where it lies so far off that it would flatten the rest."""
    level = series["y"][0]
    others = [y for other in panel["series"] if other.get("style") not in ("dotted", "given") for y in other["y"]]
    if len(others) > 1 and max(min(others) - level, level - max(others)) > 2 * np.ptp(others):
        axes.plot([], [], **{**look, "label": f"{series['label']}: {level:.1f}, off the scale"})
    else:
        axes.axhline(level, **look)


def _points(axes: Any, series: Series, look: dict[str, Any], marker: str) -> None:
    shape = {"marker": marker, "markersize": 5, "fillstyle": "none", "capsize": 2}
    axes.errorbar(series["x"], series["y"], series.get("error"), **shape, **look)
    if "marks" in series:
        axes.margins(0.08)
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.5}
        for text, *point in zip(series["marks"], series["x"], series["y"], strict=True):
            axes.annotate(text, point, (5, -10), textcoords="offset points", size=8, color=look["color"], bbox=backing)


def _logarithmic(axes: Any, name: str) -> None:
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    axes.set(**{f"{name}scale": "log"})
    axis = axes.xaxis if name == "x" else axes.yaxis
    axis.set_major_formatter(plain)
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(plain if high < 8 * low else NullFormatter())


def _lines(axes: Any, panel: Panel) -> None:
    for at, series in enumerate(panel["series"]):
        look = _look(series, at)
        if "x" not in series:
            _level(axes, panel, series, look)
        elif series.get("style") in ("points", "paper"):
            _points(axes, series, look, _MARKERS[at % len(_MARKERS)])
        else:  # each thinner than the last, so that curves which coincide all show
            marker = "o" if len(series["x"]) == 1 else None
            axes.plot(series["x"], series["y"], marker=marker, linewidth=max(1, 3 - 0.4 * at), **look)
    xs = [x for series in panel["series"] for x in series.get("x", ())]
    ys = [y for series in panel["series"] for y in series["y"]]
    for name, values in (("x", xs), ("y", ys)):
        if name in panel.get("log", "") and max(values, default=0) > 0:
            _logarithmic(axes, name)
    axes.grid(alpha=0.25)
    if len(panel["series"]) > 1:
        axes.legend(fontsize=8, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, handlelength=3)


def _ranking(axes: Any, panel: Panel) -> None:
    for at, series in enumerate(panel["series"]):
        colour = {"dotted": _BASELINE, "given": _COLOURS[1]}.get(series["style"], _COLOURS[0])
        bars: Any = series.get("error")
        if "interval" in series:
            bars = np.abs(np.subtract(series["interval"], series["y"]))[:, None]
        axes.errorbar(series["y"], [at], xerr=bars, marker="o", capsize=2, color=colour)
        if series["style"] == "chosen":
            axes.axhspan(at - 0.45, at + 0.45, color=_COLOURS[2], alpha=0.15, linewidth=0)
            axes.plot(series["y"], [at], marker="*", markersize=15, color=_COLOURS[2], zorder=3)
    axes.set_yticks(range(len(panel["series"])), [series["label"] for series in panel["series"]])
    axes.tick_params(labelleft=axes.get_subplotspec().is_first_col())
    axes.invert_yaxis()
    axes.grid(alpha=0.25)


def _scatter(axes: Any, panel: Panel) -> None:
    series = panel["series"][0]
    axes.scatter(series["x"], series["y"], s=5, c=matplotlib.colormaps["tab20"](np.array(series["z"], int) % 20))
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="0.7")


def _heatmap(axes: Any, panel: Panel) -> None:
    series = panel["series"][0]
    (xs, columns), (ys, rows) = (np.unique(values, return_inverse=True) for values in (series["x"], series["y"]))
    values = np.full((len(ys), len(xs)), np.nan)
    values[rows, columns] = series["z"]
    image = axes.imshow(values, origin="lower", aspect="auto", cmap="viridis")
    for row, column, value in zip(rows, columns, series["z"], strict=True):
        colour = "black" if image.norm(value) > 0.55 else "white"
        axes.text(column, row, f"{value:.3f}", ha="center", va="center", size=7, color=colour)
    axes.set_xticks(range(len(xs)), [f"{x:g}" for x in xs])
    axes.set_yticks(range(len(ys)), [f"{y:g}" for y in ys])


_KINDS = {"lines": _lines, "ranking": _ranking, "scatter": _scatter, "heatmap": _heatmap}


def draw(figure: Figure, results: Results, file_type: str = "png") -> bytes:
    panels = figure.get("panels", [])
    with matplotlib.rc_context(_STYLE):
        width = max(7.0, 4.2 * len(panels))
        canvas = Canvas((width, 4.6), layout="constrained")
        if "image" in figure:
            pixels = imread(io.BytesIO(base64.b64decode(figure["image"])))
            width = 10
            canvas.set_size_inches(width, 1 + 10 * min(pixels.shape[0] / pixels.shape[1], 1))
            canvas.add_subplot().imshow(pixels)
            canvas.axes[0].set_axis_off()
        for at, panel in enumerate(panels, 1):
            axes = canvas.add_subplot(1, len(panels), at)
            _KINDS[panel.get("kind", "lines")](axes, panel)
            axes.set(title=panel.get("title", ""), xlabel=panel.get("x", ""), ylabel=panel.get("y", ""))
        canvas.suptitle(figure["title"], weight="bold")
        remarks = heading(results)
        if any("error" in series for panel in panels for series in panel["series"]):
            remarks.append("Bars: the standard deviation over seeds or splits.")
        if any("interval" in series for panel in panels for series in panel["series"]):
            remarks.append("Bars: each row's 95% interval. Rows whose bars overlap may still differ, pair by pair.")
        if any(series.get("style") == "chosen" for panel in panels for series in panel["series"]):
            remarks.append("The green band marks the choice.")
        caption = textwrap.fill(" ".join(remarks), int(16 * width))
        canvas.supxlabel(caption, size=8, color="#B00020" if results["stand_in"] else "0.3")
        buffer = io.BytesIO()
        canvas.savefig(buffer, format=file_type, dpi=120, metadata=_NO_METADATA[file_type])
    return buffer.getvalue()
