"""Table 7 of the class-balanced paper. MS1M is left out, as RFW is taken from it."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    DATASETS,
    LOSSES,
    RFW,
    Claim,
    Experiment,
    Layout,
    Settings,
    Trained,
    TrainingRecipe,
    fairness_claims,
)


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    rows, claims = [], []
    for loss, loss_name in LOSSES.items():
        for data in ("casia", "cbface"):
            labels = {"Loss": loss_name, "Dataset": DATASETS[data]}
            rows.append(Trained(key=f"{loss}/{data}", labels=labels, experiments=[Experiment(data, s.network, loss)]))
        claims += fairness_claims(f"BUPT-CBFace against CASIA-WebFace, {loss_name}", f"{loss}/cbface", f"{loss}/casia")
    casia, cbface = ([f"{loss}/{data}" for loss in LOSSES] for data in ("casia", "cbface"))
    return rows, [
        Claim("BUPT-CBFace is more accurate, averaged over groups and losses", "rfw_avg", cbface, casia, primary=True),
        Claim("BUPT-CBFace has a lower STD, averaged over the losses", "rfw_std", casia, cbface, primary=True),
        *claims,
    ]


RECIPE = TrainingRecipe(
    title="Table 7: RFW after training on CASIA-WebFace and on BUPT-CBFace",
    needs="casia, cbface; RFW",
    source=f"Table 7 of {CLASS_BALANCED}",
    paper=Settings(networks=("r50",)),
    design=design,
    tables=[Layout("Table 7: accuracy (%)", [*RFW, "rfw_std"], within=["Loss"])],
)
