"""What a table can show of a row, and which test sets each column needs."""

import math
from dataclasses import dataclass
from typing import Literal

from insightface_cb.evaluation.discovery import RFW_GROUPS
from insightface_cb.gallery.evaluation import FPIRS

PAIR_SETS = ("lfw", "calfw", "cplfw", "cfp_fp", "agedb_30")
RFW = tuple(f"rfw_{group}" for group in RFW_GROUPS)


@dataclass(frozen=True)
class Column:
    title: str
    digits: int = 2
    best: Literal["highest", "lowest"] | None = None  # which row is marked
    tests: tuple[str, ...] = ()  # the test sets that it is measured on
    accuracy: bool = False  # a trained model must beat its untrained baseline in it
    of_training: bool = False  # only a model that the recipe trained has it
    needs_centres: bool = False
    most: float = math.inf  # of a share, for its intervals


def accuracy_on(test: str, title: str) -> Column:
    return Column(title, best="highest", tests=(test,), accuracy=True, most=100)


COLUMNS = {
    "lfw": accuracy_on("lfw", "LFW"),
    "calfw": accuracy_on("calfw", "CALFW"),
    "cplfw": accuracy_on("cplfw", "CPLFW"),
    "cfp_fp": accuracy_on("cfp_fp", "CFP-FP"),
    "cfp_ff": accuracy_on("cfp_ff", "CFP-FF"),
    "agedb_30": accuracy_on("agedb_30", "AgeDB-30"),
    **{test: accuracy_on(test, group.title()) for test, group in zip(RFW, RFW_GROUPS, strict=True)},
    **{f"fnir_{fpir:g}": Column(f"FPIR {fpir:g}", 4, "lowest", most=1) for fpir in FPIRS},
    "avg": Column("Avg.", best="highest", accuracy=True, most=100),  # over the table's PAIR_SETS
    "gain": Column("U. − L."),
    "rfw_avg": Column("RFW's groups, on average", tests=RFW, most=100),
    "rfw_std": Column("STD", best="lowest", tests=RFW, most=50),
    "loss": Column("Final loss", of_training=True),
    "ijbc_id": accuracy_on("ijbc", "IJB-C rank 1 (merged)"),
    "ijbc_ver": accuracy_on("ijbc", "IJB-C TAR at FAR 1e-4"),
    "megaface_id": accuracy_on("megaface", "Rank 1"),
    "megaface_ver": accuracy_on("megaface", "TAR at FAR 1e-6"),
    "angle": Column("Angle (mean)", 2, "lowest", of_training=True, needs_centres=True),
    "norm_std": Column("Norm (STD)", 3, "lowest", of_training=True, needs_centres=True),
    "choosing_half": accuracy_on("choosing_half", "Choosing half"),
    "reporting_half": accuracy_on("reporting_half", "Reporting half"),
    "images": Column("Photos", 0),
    "identities": Column("Subjects", 0),
    "std": Column("STD", 1),
    "fnir": Column("FNIR at FPIR 0.01", 4, "lowest", most=1),
    "fnir_tuning": Column("FNIR, tuning half", 4, "lowest", most=1),
    "precision": Column("Precision", 4, "highest", most=1),
    "recall": Column("Recall", 4, "highest", most=1),
    "vectors": Column("Vectors per identity", 1),
    "search": Column("Search, µs per probe", 1),
}
