"""Gallery sampling (Roh, Lim and Shin) on plain NumPy arrays. Nothing here imports MXNet.

gallery = Gallery.build(features, names)
answers, distances = gallery.identify(probes)
"""

from insightface_cb.gallery.changes import Change
from insightface_cb.gallery.evaluation import evaluate, tune
from insightface_cb.gallery.gallery import Gallery
from insightface_cb.gallery.methods.algorithm1 import generate
from insightface_cb.gallery.methods.pruning import mean_shift, prune
from insightface_cb.gallery.methods.sampling import Sampling
from insightface_cb.gallery.snapshot import Candidate, Identified
from insightface_cb.specs import GALLERY_METHODS as METHODS

__all__ = [
    "METHODS",
    "Candidate",
    "Change",
    "Gallery",
    "Identified",
    "Sampling",
    "evaluate",
    "generate",
    "mean_shift",
    "prune",
    "tune",
]
