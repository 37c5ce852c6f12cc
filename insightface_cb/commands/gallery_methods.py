"""Choosing a gallery's method: `gallery evaluate` and `gallery tune`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typing_extensions import Unpack

from insightface_cb.commands.arguments import Fpir
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import option
from insightface_cb.options import COUNT, INPUT, OneOf, Option, checked, taken
from insightface_cb.specs import ALL_GALLERY_METHODS, DEFAULT_FPIR, GALLERY_SPLITS, ManifestOptions, SamplingOptions
from insightface_cb.system.files import AnyPath

if TYPE_CHECKING:
    from insightface_cb.gallery.evaluation import MethodComparison, MethodScores, Tuning

EmbeddingsFolder = Annotated[AnyPath, Option("an embeddings folder, with identities", INPUT)]
MinImages = Annotated[int | None, Option("mates are those with more images than this", COUNT)]


class _EvaluateOptions(SamplingOptions, ManifestOptions):
    pass


@checked
def evaluate_gallery(
    embeddings: EmbeddingsFolder,
    *,
    method: Annotated[str | None, Option("default: all", OneOf(ALL_GALLERY_METHODS))] = None,
    fpir: Fpir = DEFAULT_FPIR,
    min_images: MinImages = None,
    splits: Annotated[int, Option("random splits into a gallery and probes", COUNT)] = GALLERY_SPLITS,
    **options: Unpack[_EvaluateOptions],
) -> "MethodComparison":
    """Score one method, or all, by the paper's protocol."""
    from insightface_cb.gallery.evaluation import MethodComparison, MethodScores, evaluate
    from insightface_cb.gallery.methods.sampling import Sampling
    from insightface_cb.models.embeddings import read_embeddings

    parameters: dict[str, Any] = dict(taken(SamplingOptions, options))
    if method:
        samplings = [Sampling.chosen(method, **parameters)]
    else:
        samplings = [Sampling(name, **parameters) for name in ALL_GALLERY_METHODS]
    data = read_embeddings(embeddings, **taken(ManifestOptions, options))
    summaries = evaluate(
        data.features, data.manifest.labels, samplings, fpir=fpir, min_images=min_images, splits=splits
    )
    return MethodComparison(splits, [MethodScores(**summary) for summary in summaries])


def _compared(title: str, methods: list["MethodScores"]) -> str:
    from insightface_cb.report.tables import Grid, grid_text

    columns = {
        f"FNIR at FPIR {methods[0].fpir:g}": ("fnir", 4),
        "STD": ("fnir_std", 4),
        "Precision": ("precision", 4),
        "Recall": ("recall", 4),
        "Vectors per identity": ("vectors_per_identity", 1),
        "µs per probe": ("search_microseconds", 1),
    }

    def cell(value: float | None, digits: int) -> str:
        return "unresolved" if value is None else f"{value:.{digits}f}"

    rows = [[str(one), *(cell(getattr(one, name), digits) for name, digits in columns.values())] for one in methods]
    return grid_text(Grid(title, 1, ["Method", *columns], rows))


@command(evaluate_gallery, "gallery evaluate", "compare the methods by FNIR at an FPIR", "vectors")
def _evaluate(call: Call["MethodComparison"]) -> Answer:
    compared = call()
    value = {one.method: asdict(one) for one in compared.methods}
    return value, _compared(f"Means over {compared.splits} splits", compared.methods)


@checked
def tune_gallery(
    embeddings: EmbeddingsFolder,
    *,
    fpir: Fpir = DEFAULT_FPIR,
    min_images: MinImages = None,
    **reading: Unpack[ManifestOptions],
) -> "Tuning":
    """Choose the method and its parameters on half of the identities, and report on the other half."""
    from insightface_cb.gallery.evaluation import MethodScores, Tuning, tune
    from insightface_cb.models.embeddings import read_embeddings

    data = read_embeddings(embeddings, **reading)
    best = tune(data.features, data.manifest.labels, fpir=fpir, min_images=min_images)
    return Tuning(**{**best, "held_out": [MethodScores(**summary) for summary in best["held_out"]]})


@command(tune_gallery, "gallery tune", "choose the method and its parameters on held-out identities", "vectors")
def _tune(call: Call["Tuning"]) -> Answer:
    best = call()
    used = ["method"]
    if best.prunes:
        used += ["bandwidth", "prune_ratio"]
    if best.generates:
        used.append("radius")
    flags = " ".join(option(name, getattr(best, name)) for name in used)
    chosen = f"Best of {best.candidates} on {best.tuning_identities:,} identities: {flags}"
    table = _compared(f"On {best.reporting_identities:,} other identities", best.held_out)
    return asdict(best), f"{chosen}\n{table}"
