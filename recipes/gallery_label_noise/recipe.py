"""Our own experiment: how each method of the gallery-sampling paper bears wrong labels."""

from insightface_cb.experiments import Case, Claim, GalleryRecipe, Input, Layout, Sweep
from insightface_cb.gallery import METHODS, Sampling

PERCENTS = (0, 2, 5, 10, 15, 20, 30)


def design(data: Input) -> tuple[list[Case], list[Claim]]:
    cases = [
        Case(
            key=data.row(f"{percent}/{method}"),
            labels=data.labels(**{"Wrong labels": f"{percent}%", "Method": name}),
            at={"wrong labels (%)": percent},
            sampling=Sampling(method),
            noise=percent / 100,
        )
        for percent in PERCENTS
        for method, name in METHODS.items()
    ]
    claims = [
        Claim(
            data.says(f"PrunGen misses fewer than {METHODS[other]} at {percent}% wrong labels"),
            "fnir",
            data.row(f"{percent}/{other}"),
            data.row(f"{percent}/prungen"),
        )
        for percent in (0, 5, 30)
        for other in ("raw", "sgl")
    ]
    return cases, claims


RECIPE = GalleryRecipe(
    title="Gallery sampling under wrong labels",
    needs="labelled embeddings",
    design=design,
    stand_ins=[Input("", "stand-in")],
    tables=[
        Layout("FNIR at FPIR 0.01", ["fnir"], across="Method"),
        Layout("Vectors a person", ["vectors"], across="Method"),
    ],
    figures=[
        Sweep(
            "label_noise",
            "Identification with wrong labels in the gallery",
            "wrong labels (%)",
            ["fnir", "vectors"],
            by="Method",
            log="y",
        )
    ],
    notes=[
        "This experiment is not in the paper. A wrong label is a gallery slot filled by a non-mate's photo, whose "
        "other photos stay among the probes; non-mates with one photo are left out."
    ],
)
