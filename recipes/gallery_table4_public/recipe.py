"""Tables 4 to 6 of the gallery-sampling paper."""

from insightface_cb.experiments import GALLERY_SAMPLING, Case, Claim, GalleryRecipe, Input, Layout, method_cases


def design(data: Input) -> tuple[list[Case], list[Claim]]:
    pairs = [("prungen", "raw"), ("prungen", "sgl"), ("prunraw", "raw"), ("gen", "raw")]
    return method_cases(data), [data.fewer_misses(*pair, primary=pair == ("prungen", "raw")) for pair in pairs]


RECIPE = GalleryRecipe(
    title="Gallery sampling, Tables 4 to 6: MS1MV2 and CASIA-WebFace",
    needs="ms1m (MS1MV2) and casia, and a model",
    source=f"Tables 4 to 6 of {GALLERY_SAMPLING}",
    design=design,
    stand_ins=[Input("ms1m", "cleaner stand-in", noise=0.01), Input("casia", "noisier stand-in", noise=0.1)],
    tables=[Layout("Tables 4 to 6: at FPIR 0.01", ["fnir", "precision", "recall"], within=["Data"])],
    notes=["The paper's captions of Tables 5 and 6 are swapped; its numbers here are under the right data set."],
)
