"""Table 3 of the class-balanced paper."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    RFW,
    Claim,
    Experiment,
    Layout,
    Settings,
    Tail,
    Trained,
    TrainingRecipe,
    fairness_claims,
)


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    rows, claims = [], []
    for paper_network, network in s.each_network():
        for name in ("Long-tail", "Uniform"):
            experiment = Experiment(Tail(s.identities, s.images, s.min_images, uniform=name == "Uniform"), network)
            labels = {"Network": network, "Dataset": name}
            rows.append(Trained(key=f"{paper_network}/{name.lower()}", labels=labels, experiments=[experiment]))
        claims += fairness_claims(f"Uniform against Long-tail, {network}", rows[-1].key, rows[-2].key)
    tail, uniform = ([row.key for row in rows[first::2]] for first in (0, 1))
    return rows, [
        Claim("Uniform is more accurate, averaged over groups and networks", "rfw_avg", uniform, tail, primary=True),
        Claim("Uniform has a lower STD, averaged over the networks", "rfw_std", tail, uniform, primary=True),
        *claims,
    ]


RECIPE = TrainingRecipe(
    title="Table 3: RFW after long-tailed and uniform training",
    needs="a corpus; RFW",
    source=f"Table 3 of {CLASS_BALANCED}",
    paper=Settings(networks=("r18", "mobilenetv2"), images=500_000, identities=10_000, min_images=90),
    design=design,
    tables=[Layout("Table 3: accuracy (%) with {loss}", [*RFW, "rfw_std"], within=["Network"])],
)
