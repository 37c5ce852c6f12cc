"""Table 4 and Figure 5 of the class-balanced paper."""

from itertools import pairwise

from insightface_cb.experiments import (
    CLASS_BALANCED,
    Claim,
    Experiment,
    Layout,
    Settings,
    Sweep,
    Trained,
    TrainingRecipe,
)
from insightface_cb.specs import Balanced

PEAK = 11.5  # the paper's accuracy is highest at depths 12 to 10


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    depths = sorted(s.depths, reverse=True)
    rows = []
    for depth in depths:
        breadth = round(s.images / depth)
        experiment = Experiment(Balanced(breadth, depth, s.min_images), s.network)
        labels = {"Breadth": f"{breadth:,}", "Depth": str(depth)}
        rows.append(Trained(key=str(depth), labels=labels, at={"breadth": breadth}, experiments=[experiment]))
    peak = min(depths, key=lambda depth: abs(depth - PEAK))

    def beats(why: str, better: int, worse: int, primary: bool = False) -> Claim:
        return Claim(f"{why}: depth {better} beats {worse}", "avg", str(better), str(worse), primary=primary)

    claims = []
    if peak < depths[0]:
        claims.append(beats("Breadth helps", peak, depths[0], primary=True))
    if peak > depths[-1]:
        claims.append(beats("Too little depth hurts", peak, depths[-1], primary=True))
    neighbours = [(deep, broad) for deep, broad in pairwise(depths) if broad >= peak]
    if len(neighbours) > 1:  # a single pair is the first claim again
        claims += [beats("Breadth helps", broad, deep) for deep, broad in neighbours]
    return rows, claims


RECIPE = TrainingRecipe(
    title="Table 4: breadth against depth at one number of images",
    needs="a corpus; LFW, CALFW, CPLFW",
    source=f"Table 4 of {CLASS_BALANCED}",
    paper=Settings(networks=("r34",), images=500_000, depths=(100, 50, 25, 16, 12, 10, 8), min_images=60),
    design=design,
    tables=[Layout("Table 4: accuracy (%) with {loss}", ["lfw", "calfw", "cplfw", "avg", "loss"])],
    figures=[
        Sweep("figure5", "Figure 5: accuracy and final loss against breadth", "breadth", ["avg", "loss"], mark="Depth")
    ],
)
