"""Table 2 and Figure 3 of the class-balanced paper."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    LOSSES,
    PAIR_SETS,
    Claim,
    Curves,
    Experiment,
    Layout,
    Settings,
    Tail,
    Trained,
    TrainingRecipe,
    pooled_claim,
)


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    rows, claims = [], []
    for paper_network, network in s.each_network():
        for loss, loss_name in LOSSES.items():
            tail, uniform = (f"{paper_network}/{loss}/{shape}" for shape in ("long-tail", "uniform"))
            for key, name in ((tail, "Long-tail"), (uniform, "Uniform")):
                data = Tail(s.identities, s.images, s.min_images, uniform=key == uniform)
                labels = {"Network": network, "Loss": loss_name, "Dataset": name}
                baseline = tail if key == uniform else None
                experiment = Experiment(data, network, loss)
                rows.append(Trained(key=key, labels=labels, baseline=baseline, experiments=[experiment]))
            claims.append(Claim(f"Uniform beats Long-tail: {network}, {loss_name}", "avg", uniform, tail))
            if loss == "arcface":
                claims.append(Claim(f"Uniform ends at a lower ArcFace loss: {network}", "loss", tail, uniform))
    gains = [claim for claim in claims if claim.column == "avg"]
    return rows, [pooled_claim("Uniform beats Long-tail, averaged over the networks and losses", gains), *claims]


RECIPE = TrainingRecipe(
    title="Table 2: a long-tailed against a uniform training set",
    needs="a corpus; LFW, CALFW, CPLFW, CFP, AgeDB",
    source=f"Table 2 of {CLASS_BALANCED}",
    paper=Settings(networks=("r18", "mobilenetv2"), images=500_000, identities=10_000, min_images=90),
    design=design,
    tables=[Layout("Table 2: accuracy (%)", [*PAIR_SETS, "avg", "gain"], within=["Network", "Loss"])],
    figures=[Curves("figure3", "Figure 3: training loss", [("loss", "step", "loss", "")], by="Loss")],
)
