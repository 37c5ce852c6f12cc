"""Our own experiment: which part of a corpus is best to train on, for a budget of images."""

from insightface_cb.experiments import CorpusRecipe, Layout, Ranking, Settings

HALVES = ["choosing_half", "reporting_half"]

RECIPE = CorpusRecipe(
    title="Your corpus: what to train on",
    needs="a corpus, and a budget of images",
    defaults=Settings(networks=("r34",)),
    tables=[Layout("Accuracy (%) on held-out people", ["identities", "images", *HALVES], intervals=["reporting_half"])],
    figures=[Ranking("accuracy", "Accuracy on held-out people", HALVES)],
    notes=["This experiment is not in the paper. Of its rows, only the balanced ones are the paper's method."],
)
