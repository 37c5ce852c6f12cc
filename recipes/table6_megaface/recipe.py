"""Table 6 and Figure 8 of the class-balanced paper."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    DATASETS,
    Claim,
    Curves,
    Experiment,
    Layout,
    Settings,
    Trained,
    TrainingRecipe,
)

MEASURES = {"megaface_id": "identification", "megaface_ver": "verification"}


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    networks = s.each_network()
    rows = [
        Trained(
            key=f"{data}/{paper}",
            labels={"Dataset": DATASETS[data], "Network": network},
            experiments=[Experiment(data, network)],
        )
        for data, (paper, network) in [("casia", networks[0]), *(("cbface", network) for network in networks)]
    ]
    pairs = [("BUPT-CBFace beats CASIA-WebFace", rows[1], rows[0])]
    if len(networks) > 1:
        pairs.append((f"{networks[-1][1]} beats {networks[0][1]}", rows[-1], rows[1]))
    return rows, [
        Claim(f"{text} in {measure}", column, higher.key, lower.key, primary=lower is rows[0])
        for text, higher, lower in pairs
        for column, measure in MEASURES.items()
    ]


RECIPE = TrainingRecipe(
    title="Table 6: MegaFace challenge 1",
    needs="casia, cbface; MegaFace",
    source=f"Table 6 of {CLASS_BALANCED}",
    paper=Settings(networks=("r34", "r50", "r100")),
    design=design,
    tables=[Layout("Table 6: FaceScrub probes (%), with {loss}", list(MEASURES))],
    figures=[
        Curves(
            "figure8",
            "Figure 8: MegaFace",
            [("megaface_cmc", "rank", "identified (%)", "x"), ("megaface_roc", "FAR", "TAR (%)", "x")],
        )
    ],
    notes=["The official scorer's source is not public, so these scores are no entries for its leaderboard."],
)
