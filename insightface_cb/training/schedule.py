"""The learning rate and the margin at a step. Both depend only on what a checkpoint holds."""

import math
from collections.abc import Iterator
from statistics import fmean

from insightface_cb.specs import FULL_DROPS, FULL_STEPS, Training


def learning_rate(training: Training, step: int, losses: list[float]) -> float:
    """Divided by 10 three times: at 40, 56 and 64 of 68 parts of the run, or else whenever the loss plateaus.

    The cosine and the warm-up are not in the paper.
    """
    return _decayed(training, step, losses) * _warmed(training, step)


def learning_rates(training: Training, start: int, losses: list[float]) -> Iterator[float]:
    """From step `start` on. `losses` grows meanwhile, and must be up to date at the end of each plateau's window."""
    for step in range(start, training.steps):
        if step == start or not training.plateau or step % training.plateau == 0:
            rate = _decayed(training, step, losses)
        yield rate * _warmed(training, step)


def _decayed(training: Training, step: int, losses: list[float]) -> float:
    if training.schedule == "cosine":
        return training.learning_rate * (1 + math.cos(math.pi * step / training.steps)) / 2
    if training.plateau:
        drops = _plateaus(losses[: step - step % training.plateau], training.plateau)
    else:
        drops = sum(step * FULL_STEPS >= drop * training.steps for drop in FULL_DROPS)
    return training.learning_rate * 0.1**drops


def _warmed(training: Training, step: int) -> float:
    """A factor that rises in a line to 1, at the warm-up's last step."""
    return (step + 1) / max(step + 1, training.warmup * training.steps)


def _plateaus(losses: list[float], window: int) -> int:
    """How many windows' mean loss was not 1% below the window before. The one after a drop starts afresh."""
    drops, previous = 0, float("inf")
    for start in range(0, len(losses), window):
        mean = fmean(losses[start : start + window])
        drops, previous = (drops + 1, float("inf")) if mean > 0.99 * previous else (drops, mean)
    return min(drops, len(FULL_DROPS))


def margin(training: Training, step: int) -> float:
    warmup = training.margin_warmup * training.steps
    return training.margin * (step / warmup if step < warmup else 1)
