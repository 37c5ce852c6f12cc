"""Frozen descriptions of what to sample and how to train. They are the keys of stored results."""

import math
from dataclasses import dataclass

from insightface_cb.errors import UserError

CROP = 112
NETWORKS = ("r18", "r34", "r50", "r100", "mobilenetv2", "tiny", "tiny2", "tiny3", "tiny-mobile")
GALLERY_METHODS = {name.lower(): name for name in ("Raw", "PrunRaw", "Sgl", "PrunSgl", "Gen", "PrunGen")}
LOSSES = {"softmax": "Softmax", "arcface": "ArcFace"}
PAPER_STEPS, PAPER_IMAGES, PAPER_BATCH, PAPER_DEVICE_BATCH = 68_000, 500_000, 256, 128
PAPER_DROPS = (40_000, 56_000, 64_000)
PAPER_EPOCHS = PAPER_STEPS * PAPER_BATCH / PAPER_IMAGES


@dataclass(frozen=True)
class Balanced:
    """`breadth` identities with more than `min_images` images (the paper's n), `depth` images of each.

    No breadth means every eligible identity, and no depth all their images.
    """

    breadth: int | None = None
    depth: int | None = None
    min_images: int = 0


@dataclass(frozen=True)
class LongTail:
    """Identity k gives `quotas[k]` images, largest first.

    With `uniform`, it is the paper's Uniform set: the same identities and total, in equal shares.
    """

    quotas: tuple[int, ...]
    min_images: int = 0
    uniform: bool = False


Subset = Balanced | LongTail


@dataclass(frozen=True)
class Training:
    """Everything but the data that decides a model's weights. The defaults are the paper's."""

    network: str = "r34"
    loss: str = "arcface"
    steps: int = PAPER_STEPS
    batch_size: int = PAPER_BATCH
    device_batch: int = PAPER_DEVICE_BATCH  # the most images that BatchNorm sees at once
    seed: int = 0
    learning_rate: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    scale: float = 64.0
    margin: float = 0.5
    margin_warmup: float = 0.0  # the share of the steps over which the margin grows from 0
    sample_rate: float = 1.0  # the share of the class centres that a step sees
    plateau: int = 0  # if set, drop the rate when the mean loss of this many steps stops falling

    def __post_init__(self) -> None:
        if self.network not in NETWORKS:
            raise UserError(f"There is no network {self.network!r}. Choose from {', '.join(NETWORKS)}.")
        if self.loss not in LOSSES:
            raise UserError(f"There is no loss {self.loss!r}. Choose from {', '.join(LOSSES)}.")
        if min(self.shards) < 2:
            raise UserError(
                f"A batch of {self.batch_size} in parts of at most {self.device_batch} leaves a part with one image, "
                "and BatchNorm needs two. Raise --batch-size or --device-batch."
            )

    @property
    def shards(self) -> list[int]:
        """The sizes of a batch's parts. Devices take them in turn, so their number does not change the result."""
        count = math.ceil(self.batch_size / self.device_batch)
        return [self.batch_size // count + (part < self.batch_size % count) for part in range(count)]


def steps_for(images: int, batch_size: int, epochs: float | None = None) -> int:
    """The length of a training. By default it sees each image as often as the paper's: 68,000 steps for 500k."""
    return max(1, round((PAPER_EPOCHS if epochs is None else epochs) * images / batch_size))
