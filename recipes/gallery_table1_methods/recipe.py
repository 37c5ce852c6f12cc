"""Tables 1 to 3 and Figure 4 of the gallery-sampling paper."""

from insightface_cb.experiments import (
    DET,
    GALLERY_SAMPLING,
    Case,
    Claim,
    Curves,
    GalleryRecipe,
    Input,
    Layout,
    Sheet,
    method_cases,
)
from insightface_cb.gallery import METHODS


def design(data: Input) -> tuple[list[Case], list[Claim]]:
    pairs = [("prungen", other) for other in METHODS if other != "prungen"]
    pairs += [("prunraw", "raw"), ("prunsgl", "sgl"), ("gen", "raw")]
    claims = [data.fewer_misses(*pair, primary=pair == ("prungen", "raw")) for pair in pairs]
    text = data.says("PrunGen keeps under a fifth of the vectors")
    claims.append(Claim(text, "vectors", data.row("raw"), data.row("prungen"), times=5, primary=True))
    return method_cases(data), claims


RECIPE = GalleryRecipe(
    title="Gallery sampling, Tables 1 to 3: the six methods",
    needs="labelled embeddings",
    source=f"Tables 1 to 3 of {GALLERY_SAMPLING}",
    design=design,
    tables=[
        Layout("Table 1: FNIR", ["fnir_0.001", "fnir_0.005", "fnir_0.01", "fnir_0.05", "fnir_0.1"]),
        Layout("Table 2: at FPIR 0.01", ["precision", "recall"]),
        Layout("Table 3: size and speed", ["vectors", "search"]),
    ],
    figures=[Curves("curves", "FNIR against FPIR", [DET]), Sheet("figure4", "Figure 4: photos that pruning drops")],
    notes=["The paper's data for these tables is not public."],
)
