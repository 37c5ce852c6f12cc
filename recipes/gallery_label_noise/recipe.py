"""Our own experiment: how the methods of the gallery-sampling paper, and ours, bear each kind of wrong label."""

from insightface_cb.experiments import Case, Claim, GalleryRecipe, Input, Layout, Noise, Sweep
from insightface_cb.gallery import METHODS, Sampling

PERCENTS = (0, 2, 5, 10, 15, 20, 30)
SAMPLINGS = {method: (name, Sampling(method)) for method, name in METHODS.items()} | {
    "unit": ("Unit mean", Sampling("sgl", renormalise=True)),
    "robust": ("Robust", Sampling("robust")),
}
PRIMARY = ((5, "prungen", "raw"), (30, "robust", "prungen"))
OTHER_KINDS = {
    "two": Noise(depth=2),
    "three": Noise("random", 0.15, depth=3),
    "look-alikes": Noise("look-alikes", 0.2),
    "bursts": Noise("bursts"),
    **{f"mixed{strangers}": Noise("mixed", strangers / 9) for strangers in (3, 4, 5, 6)},
}


def _cases(data: Input, key: object, label: str, noise: Noise, at: dict[str, float]) -> list[Case]:
    return [
        Case(
            key=data.row(f"{key}/{method}"),
            labels=data.labels(**{"Wrong labels": label, "Method": name}),
            at=at,
            sampling=sampling,
            noise=noise,
        )
        for method, (name, sampling) in SAMPLINGS.items()
    ]


def _fewer_misses(data: Input, key: object, noise: Noise, better: str, worse: str) -> Claim:
    text = f"{SAMPLINGS[better][0]} misses fewer than {SAMPLINGS[worse][0]} at {noise}"
    higher, lower = data.row(f"{key}/{worse}"), data.row(f"{key}/{better}")
    return Claim(data.says(text), "fnir", higher, lower, primary=(key, better, worse) in PRIMARY)


def design(data: Input) -> tuple[list[Case], list[Claim]]:
    at_random = {percent: Noise("random", percent / 100) for percent in PERCENTS}
    cases = []
    for percent, noise in at_random.items():
        cases += _cases(data, percent, f"{percent}%", noise, {"wrong labels (%)": percent, "random": 1})
    for key, noise in OTHER_KINDS.items():
        cases += _cases(data, key, str(noise), noise, {})
    claims = [
        _fewer_misses(data, percent, at_random[percent], "prungen", other)
        for percent in (0, 5, 30)
        for other in ("raw", "sgl")
    ]
    claims += [
        _fewer_misses(data, key, noise, "robust", other)
        for key, noise in [(0, at_random[0]), (30, at_random[30]), *OTHER_KINDS.items()]
        for other in ("prungen", "unit")
        if (key, other) != ("two", "unit")  # of two photos, ours is the unit mean unless contested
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
            "Identification with random wrong labels in the gallery",
            "wrong labels (%)",
            ["fnir", "vectors"],
            by="Method",
            log="y",
            where={"random": 1},
        )
    ],
    notes=[
        "This experiment is not in the paper, nor are Robust and the unit mean, which is Sgl scaled to length 1.",
        "A wrong label is a gallery slot filled by a non-mate's photo, whose other photos stay among the probes; "
        "non-mates with one photo are left out. Look-alikes are the non-mates' photos that are most like each person.",
        "A burst adds ten near-copies of one wrong photo to a tenth of the identities; a near-copy is simulated, as "
        "the photo's vector plus noise. Mixing cuts a tenth of the identities to nine photos, some of which show one "
        "non-mate.",
    ],
)
