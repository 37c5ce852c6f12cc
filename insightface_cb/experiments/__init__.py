"""The words that recipes are written in, and what runs them."""

from insightface_cb.experiments.claims import Claim, fairness_claims, pooled_claim
from insightface_cb.experiments.columns import PAIR_SETS, RFW
from insightface_cb.experiments.corpus.recipe import CorpusRecipe
from insightface_cb.experiments.datasets import DatasetRecipe, Shape
from insightface_cb.experiments.gallery.inputs import Input
from insightface_cb.experiments.gallery.recipe import DET, GalleryRecipe
from insightface_cb.experiments.gallery.trials import Case, method_cases
from insightface_cb.experiments.options import Settings
from insightface_cb.experiments.plots import Curves, Heatmap, Ranking, Scatter, Sheet, Sweep
from insightface_cb.experiments.recipe import CLASS_BALANCED, GALLERY_SAMPLING
from insightface_cb.experiments.subsets import DATASETS, Tail
from insightface_cb.experiments.tables import Layout
from insightface_cb.experiments.training.feasibility import Experiment, Trained
from insightface_cb.experiments.training.recipe import TrainingRecipe
from insightface_cb.gallery.splits import Noise
from insightface_cb.specs import PAPER_LOSSES as LOSSES

__all__ = [
    "CLASS_BALANCED", "DATASETS", "DET", "GALLERY_SAMPLING", "LOSSES", "PAIR_SETS", "RFW", "Case", "Claim",
    "CorpusRecipe", "Curves", "DatasetRecipe", "Experiment", "GalleryRecipe", "Heatmap", "Input", "Layout", "Noise",
    "Ranking", "Scatter", "Settings", "Shape", "Sheet", "Sweep", "Tail", "Trained", "TrainingRecipe",
    "fairness_claims", "method_cases", "pooled_claim",
]  # fmt: skip
