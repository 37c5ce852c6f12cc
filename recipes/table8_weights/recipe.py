"""Table 8 and Figure 9 of the class-balanced paper."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    DATASETS,
    Claim,
    Experiment,
    Layout,
    Scatter,
    Settings,
    Trained,
    TrainingRecipe,
)

MEASURES = {"angle": "centres lie closer to their images", "norm_std": "centres' lengths vary less"}


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    rows = [
        Trained(key=data, labels={"Dataset": name}, experiments=[Experiment(data, s.network)])
        for data, name in DATASETS.items()
    ]
    claims = [
        Claim(f"BUPT-CBFace's {measure} than {DATASETS[other]}'s", column, other, "cbface", primary=other == "casia")
        for column, measure in MEASURES.items()
        for other in ("casia", "ms1m")
    ]
    return rows, claims


RECIPE = TrainingRecipe(
    title="Table 8: the class centres after training",
    needs="casia, ms1m, cbface",
    source=f"Table 8 of {CLASS_BALANCED}",
    paper=Settings(networks=("r50",)),
    design=design,
    tables=[Layout("Table 8: the weight matrix, with {loss}", list(MEASURES))],
    figures=[Scatter("figure9", "Figure 9: t-SNE of up to 50 training classes", "tsne")],
    notes=["These measures have no test items, so an interval needs two seeds or more."],
)
