"""The learning rate and the margin at a step. Both depend only on what a checkpoint holds."""

from collections.abc import Iterator
from statistics import fmean

from insightface_cb.specs import FULL_DROPS, FULL_STEPS, Training


def learning_rate(training: Training, step: int, losses: list[float]) -> float:
    """Divided by 10 three times: at 40, 56 and 64 of 68 parts of the run, or else whenever the loss plateaus."""
    if training.plateau:
        drops = _plateaus(losses[: step - step % training.plateau], training.plateau)
    else:
        drops = sum(step * FULL_STEPS >= drop * training.steps for drop in FULL_DROPS)
    return training.learning_rate * 0.1**drops


def learning_rates(training: Training, start: int, losses: list[float]) -> Iterator[float]:
    """From step `start` on. `losses` grows meanwhile, and must be up to date at the end of each plateau's window."""
    for step in range(start, training.steps):
        if step == start or not training.plateau or step % training.plateau == 0:
            rate = learning_rate(training, step, losses)
        yield rate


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
