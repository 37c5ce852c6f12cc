"""The ROC figure of `verify`."""

import io
from collections.abc import Mapping

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from insightface_cb.evaluation.pair_scores import PairScores
from insightface_cb.metrics.verification import roc_points

SIGNATURE = "insightface-cb verify"
FORMATS = ("png", "pdf", "svg")
_LINES = ("-", "--", "-.")
_STYLE = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "svg.hashsalt": SIGNATURE}
# Without a date, so that the same scores give the same file.
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": SIGNATURE},
    "pdf": {"Creator": SIGNATURE, "CreationDate": None},
    "svg": {"Creator": SIGNATURE, "Date": None},
}


def draw_roc(sets: Mapping[str, PairScores], file_format: str) -> bytes:
    """Each curve starts at one false accept, the lowest rate that its pairs resolve."""
    with matplotlib.style.context(["tableau-colorblind10", _STYLE]):
        figure = Figure((6.4, 4.2 + 0.2 * len(sets)), layout="constrained")
        axes = figure.add_subplot()
        for at, (name, scores) in enumerate(sets.items()):
            far, tar = roc_points(scores.cosines[scores.same], scores.cosines[~scores.same])
            label = f"{name}: accuracy {scores.accuracy:.2f}%, EER {scores.eer:.2f}%, {scores.pairs:,} pairs"
            if scores.leakage.trained_on:
                label += f"\ntrained on {scores.leakage.trained_on:,} of its images"
            axes.plot(
                far[far > 0],
                100 * tar[far > 0],
                drawstyle="steps-post",
                linestyle=_LINES[at % len(_LINES)],
                label=label,
            )
        axes.set(xscale="log", xlabel="False accept rate (FAR)", ylabel="True accept rate (TAR, %)", title="ROC")
        axes.set_xlim(right=1)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.tick_params(which="minor", labelbottom=False)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.grid(alpha=0.25)
        figure.legend(frameon=False, loc="outside lower center")
        buffer = io.BytesIO()
        figure.savefig(buffer, format=file_format, dpi=120, metadata=_METADATA[file_format])
    return buffer.getvalue()
