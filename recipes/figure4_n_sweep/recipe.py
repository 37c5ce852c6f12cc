"""Figure 4 of the class-balanced paper."""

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

SETS = ["lfw", "calfw", "cplfw"]


def design(s: Settings) -> tuple[list[Trained], list[Claim]]:
    values = sorted(s.n_values)
    depth = max(1, s.images // s.identities)
    models = {n: Experiment(Balanced(s.identities, depth, n), s.network) for n in values}
    rows = [Trained(key=str(n), labels={"n": str(n)}, at={"n": n}, experiments=[models[n]]) for n in values]
    if len(values) < 2:
        return rows, []
    # The paper's 60 and 90, or else the two values in the middle.
    low, high = (60, 90) if {60, 90} <= set(values) else values[len(values) // 2 - 1 :][:2]
    rows.append(
        Trained(key="both", labels={"n": f"{low} and {high}, concatenated"}, experiments=[models[low], models[high]])
    )
    claims = [
        Claim(f"n = {low} beats n = {high} on LFW", "lfw", str(low), str(high)),
        Claim(f"n = {low} beats n = {high} on CPLFW", "cplfw", str(low), str(high), primary=True),
        Claim(f"n = {high} beats n = {low} on CALFW", "calfw", str(high), str(low), primary=True),
        Claim(f"Concatenating makes up for n = {low} on CALFW", "calfw", "both", str(low)),
        Claim(f"Concatenating makes up for n = {high} on CPLFW", "cplfw", "both", str(high)),
    ]
    return rows, claims


RECIPE = TrainingRecipe(
    title="Figure 4: which classes to choose",
    needs="a corpus; LFW, CALFW, CPLFW",
    source=f"Figure 4 of {CLASS_BALANCED}",
    paper=Settings(networks=("r34",), images=500_000, identities=10_000, n_values=(20, 40, 60, 75, 90, 120)),
    design=design,
    tables=[Layout("Figure 4's points: accuracy (%)", [*SETS, "avg"])],
    figures=[Sweep("figure4", "Figure 4: accuracy against n", "n", SETS)],
    notes=[
        "The paper prints no numbers for this figure, and names only n = 60 and n = 90.",
        "An identity needs the set's depth too, so all values of n below the depth give one model.",
    ],
)
