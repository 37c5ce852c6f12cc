"""Table 7 and Figures 3, 5 and 6 of the gallery-sampling paper."""

from itertools import product

from insightface_cb.experiments import GALLERY_SAMPLING, Case, Claim, GalleryRecipe, Heatmap, Input, Layout, Sweep
from insightface_cb.gallery import Sampling

BANDWIDTHS, RADII = (0.6, 0.7, 0.8, 0.9, 1.0, 1.1), (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2)
GRID = [*product((0.0, 0.2, 0.4), BANDWIDTHS, [0.7]), *product((0.6, 0.8, 1.0), BANDWIDTHS, RADII)]


def design(data: Input) -> tuple[list[Case], list[Claim]]:
    cases = [
        Case(
            key=data.row(f"{pr}/{b}/{r}"),
            labels=data.labels(pr=str(pr), b=str(b), r=str(r)),
            at={"prune ratio": pr, "bandwidth": b, "radius": r},
            sampling=Sampling("prungen", b, r, pr),
        )
        for pr, b, r in GRID
    ]
    others = {
        "no pruning": "0.0/0.9/0.7",
        "pr = 0.6": "0.6/0.9/0.7",
        "b = 0.6": "1.0/0.6/0.7",
        "r = 1.2": "1.0/0.9/1.2",
    }
    return cases, [
        Claim(
            data.says(f"pr = 1, b = 0.9, r = 0.7 misses fewer than {name}"),
            "fnir",
            data.row(key),
            data.row("1.0/0.9/0.7"),
            primary=name in ("no pruning", "pr = 0.6"),
        )
        for name, key in others.items()
    ]


RECIPE = GalleryRecipe(
    title="Gallery sampling, Table 7: PrunGen's parameters",
    needs="labelled embeddings",
    source=f"Table 7 of {GALLERY_SAMPLING}",
    design=design,
    held_out=True,
    tables=[Layout("Table 7: the ten best settings", ["fnir_tuning", "fnir", "vectors"], top="fnir_tuning")],
    figures=[
        Sweep("figure3", "Figure 3: pruning, at r = 0.7", "prune ratio", ["fnir"], by="b", where={"radius": 0.7}),
        Sweep(
            "figure5",
            "Figure 5: the radius, at b = 0.9 and pr = 1",
            "radius",
            ["recall", "vectors"],
            where={"bandwidth": 0.9, "prune ratio": 1},
        ),
        Heatmap("figure6", "Figure 6: 1 − FNIR at pr = 1", "radius", "bandwidth", "recall", where={"prune ratio": 1}),
    ],
    notes=[
        "Settings are ranked on half of the identities. All else is measured on the other half; "
        "the paper ranks on its test data.",
        "The paper's data for this table is not public.",
    ],
)
