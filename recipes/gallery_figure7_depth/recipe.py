"""Figure 7 of the gallery-sampling paper."""

from insightface_cb.experiments import (
    DET,
    GALLERY_SAMPLING,
    Case,
    Claim,
    Curves,
    GalleryRecipe,
    Input,
    Layout,
    method_cases,
)

METHODS = ("raw", "prunraw", "gen", "prungen")


def design(data: Input) -> tuple[list[Case], list[Claim]]:
    claims = [data.fewer_misses(method, "raw", primary=method == "prungen") for method in METHODS[1:]]
    return method_cases(data, METHODS), claims


RECIPE = GalleryRecipe(
    title="Gallery sampling, Figure 7: models of three depths",
    needs="one set's embeddings from several models",
    source=f"Figure 7 of {GALLERY_SAMPLING}",
    design=design,
    stand_ins=[
        Input(network, f"stand-in through {network}", network, noise=0.05) for network in ("tiny", "tiny2", "tiny3")
    ],
    tables=[Layout("FNIR at FPIR 0.01", ["fnir"], across="Method")],
    figures=[Curves("figure7", "Figure 7: FNIR against FPIR", [DET], by="Data")],
    notes=[
        "The paper prints only Raw's FNIR less PrunGen's, on data that is not public: 0.0943, 0.1616 and 0.2916, "
        "which we read as ResNet-34, 50 and 100."
    ],
)
