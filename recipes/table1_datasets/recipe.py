"""Table 1, Figure 2 and Figure 6 of the class-balanced paper."""

from insightface_cb.experiments import (
    CLASS_BALANCED,
    Claim,
    Curves,
    DatasetRecipe,
    Layout,
    Settings,
    Shape,
    Sheet,
    Tail,
)


def design(s: Settings) -> tuple[list[Shape], list[Claim]]:
    sets: dict[str, tuple[str, Tail | str]] = {
        "corpus": ("Corpus", "corpus"),
        "ms1m": ("MS1M-IBUG", "ms1m"),
        "casia": ("CASIA-WebFace", "casia"),
        "long-tail": ("Long-tail", Tail(s.identities, s.images, s.min_images)),
        "uniform": ("Uniform", Tail(s.identities, s.images, s.min_images, uniform=True)),
        "cbface": ("BUPT-CBFace", "cbface"),
    }
    claims = [
        Claim("BUPT-CBFace is more even than CASIA-WebFace", "std", "casia", "cbface", primary=True),
        Claim("BUPT-CBFace has more people than CASIA-WebFace", "identities", "cbface", "casia", primary=True),
        Claim("MS1M-IBUG has over seven times BUPT-CBFace's images", "images", "ms1m", "cbface", times=7),
    ]
    return [Shape(key=key, labels={"Dataset": label}, data=data) for key, (label, data) in sets.items()], claims


RECIPE = DatasetRecipe(
    title="Table 1: the data sets",
    needs="any of a corpus, casia, ms1m, cbface",
    source=f"Table 1 of {CLASS_BALANCED}",
    paper=Settings(images=500_000, identities=10_000, min_images=90),
    design=design,
    tables=[Layout("Table 1", ["images", "identities", "std"])],
    figures=[
        Curves(
            "figure2",
            "Figure 2: images for each identity",
            [("counts", "identities, largest first", "share of the largest", "")],
        ),
        Sheet("figure6", "Figure 6: five classes of a balanced set"),
    ],
)
