"""Table 5 and Figure 7 of the class-balanced paper."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    DATASETS,
    LOSSES,
    PAIR_SETS,
    Claim,
    Curves,
    Experiment,
    Layout,
    Settings,
    Trained,
    TrainingRecipe,
)

MEASURES = {"avg": "on average", "ijbc_id": "in IJB-C rank 1", "ijbc_ver": "in IJB-C verification"}


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    rows = [
        Trained(
            key=f"{loss}/{data}",
            labels={"Loss": loss_name, "Dataset": name},
            experiments=[Experiment(data, s.network, loss)],
        )
        for loss, loss_name in LOSSES.items()
        for data, name in DATASETS.items()
    ]
    claims = [
        Claim(
            f"BUPT-CBFace beats {DATASETS[other]} {measure}: {loss_name}",
            column,
            f"{loss}/cbface",
            f"{loss}/{other}",
            primary=(loss, column) == ("arcface", "avg"),
        )
        for loss, loss_name in LOSSES.items()
        for other in ("casia", "ms1m")
        for column, measure in MEASURES.items()
    ]
    return rows, claims


RECIPE = TrainingRecipe(
    title="Table 5: CASIA-WebFace, MS1M-IBUG and BUPT-CBFace as training sets",
    needs="casia, ms1m, cbface; the five pair sets, IJB-C",
    source=f"Table 5 of {CLASS_BALANCED}",
    paper=Settings(networks=("r50",)),
    design=design,
    tables=[Layout("Table 5: accuracy (%)", [*PAIR_SETS, "avg", "ijbc_id", "ijbc_ver"], within=["Loss"])],
    figures=[
        Curves(
            "figure7",
            "Figure 7: IJB-C",
            [("ijbc_cmc", "rank, merged gallery", "identified (%)", "x"), ("ijbc_roc", "FAR", "TAR (%)", "x")],
        )
    ],
)
