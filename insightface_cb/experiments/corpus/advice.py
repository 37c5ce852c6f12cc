"""From the scores of the candidates to a choice, how sure it is, and the commands that act on it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from insightface_cb.experiments.corpus.candidates import CandidateSet
from insightface_cb.experiments.corpus.held_out import CHOOSING, REPORTING
from insightface_cb.experiments.options import RunOptions, Settings
from insightface_cb.experiments.tables import Finished
from insightface_cb.metrics.intervals import paired
from insightface_cb.specs import Balanced, Training

LEFT_OUT = "left_out.csv"
HELD_OUT = "held_out"
_POWER = 1.43  # (1.96 + 0.84) / 1.96: a true difference of so many half-widths is resolved in four runs of five


@dataclass(frozen=True)
class Lead:
    """How far one row is ahead of another on the reporting half, with the 95% interval."""

    points: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.points:+.2f} points ({self.low:+.2f} to {self.high:+.2f})"


def _lead(finished: Finished, first: str, second: str) -> Lead:
    ahead = finished.measure(first, REPORTING)
    behind = finished.measure(second, REPORTING)
    assert ahead and behind
    interval = paired(ahead, behind, most=100)
    assert interval.low is not None and interval.high is not None  # ten folds are ten items at least
    return Lead(interval.estimate, interval.low, interval.high)


def choose(finished: Finished, candidates: Sequence[CandidateSet]) -> CandidateSet:
    """The best on the choosing half, and the first of equals. The reporting half plays no part."""
    return max(candidates, key=lambda candidate: finished.value(candidate.name, CHOOSING) or 0)


def _against_baseline(
    finished: Finished, candidates: Sequence[CandidateSet], choice: CandidateSet, baseline: str
) -> str:
    leads = {candidate.name: _lead(finished, candidate.name, baseline) for candidate in candidates}
    doubtful = [name for name, lead in leads.items() if lead.low <= 0]
    if choice.name in doubtful:
        return (
            "The choice is not clearly above the untrained network, so this run is no ground for choosing. "
            "Repeat it with more epochs or more images."
        )
    if doubtful:
        return f"Not clearly above the untrained network, and perhaps only short of steps: {'; '.join(doubtful)}."
    weakest = min(leads, key=lambda name: leads[name].low)
    return f"Every row is clearly above the untrained network. The closest is {weakest}, at {leads[weakest]}."


def _against_others(finished: Finished, candidates: Sequence[CandidateSet], choice: CandidateSet) -> list[str]:
    leads = {other.name: _lead(finished, choice.name, other.name) for other in candidates if other != choice}
    groups = {
        "On the reporting half it beats": [name for name, lead in leads.items() if lead.low > 0],
        "On the reporting half it loses to": [name for name, lead in leads.items() if lead.high < 0],
        "It cannot be told apart from": [name for name, lead in leads.items() if lead.low <= 0 <= lead.high],
    }
    lines = [f"{words}: {'; '.join(names)}." for words, names in groups.items() if names]
    widths = sorted((lead.high - lead.low) / 2 for lead in leads.values() if lead.low <= 0 <= lead.high)
    if widths:
        typical = widths[len(widths) // 2]
        lines.append(
            f"Against those, this run could have seen a difference of about {typical:.1f} points, and one of "
            f"{_POWER * typical:.1f} four times in five. More seeds and more held-out people would show smaller ones."
        )
    return lines


def findings(finished: Finished, candidates: Sequence[CandidateSet], choice: CandidateSet, baseline: str) -> list[str]:
    """`baseline` is the row of the untrained network."""
    lines = [f"Choice: {choice.name}, the best on the choosing half."]
    if choice.whole:
        subset = choose(finished, [candidate for candidate in candidates if not candidate.whole])
        lines.append(f"It keeps every image. Within the budget, the best there is {subset.name}.")
    lines += _against_others(finished, candidates, choice)
    lines.append(_against_baseline(finished, candidates, choice, baseline))
    if len(finished.scores[choice.name]) == 1:
        lines.append("This is one seed, so the intervals leave out how much trainings vary. Use three or more.")
    return lines


def _path(path: Path) -> str:
    """No path may read as an option, or as a home folder."""
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)


def _command(*words: str, **options: object) -> str:
    flags = [(f"--{name.replace('_', '-')}", str(value)) for name, value in options.items() if value is not None]
    spelled = [[f"{flag}={value}"] if value.startswith("-") else [flag, value] for flag, value in flags]
    return shlex.join(["insightface-cb", *words, *(word for pair in spelled for word in pair)])


@dataclass(frozen=True)
class Commands:
    """The lines for a shell that repeat a candidate's first seed."""

    options: RunOptions
    corpus: Path
    settings: Settings
    embeddings: Path | None

    def pack(self, candidate: CandidateSet, folder: str = "pack") -> str:
        subset = candidate.subset
        shape: dict[str, object] = {} if candidate.whole else {"images": self.settings.images}
        shape |= {"depth": subset.depth} if isinstance(subset, Balanced) else {"max_depth": subset.max_depth}
        if candidate.diverse and self.embeddings:
            shape |= {"select": "diverse", "embeddings": _path(self.embeddings)}
        out = self.options.out
        shape |= {**self.options.reading, "exclude": _path(out / LEFT_OUT)}
        return _command("pack", _path(self.corpus), _path(out / folder), **shape)

    def train_and_verify(self, candidate: CandidateSet, training: Training) -> list[str]:
        pack, model, held_out = (_path(self.options.out / name) for name in ("pack", "model", HELD_OUT))
        chosen = self.settings.chosen
        if training.engine == Training.engine:
            chosen["engine"] = self.options.choices.get("engine")
        if candidate.sampler != Training.sampler:
            chosen["sampler"] = candidate.sampler
        return [
            _command("train", pack, model, network=training.network, steps=training.steps, **chosen),
            _command("verify", held_out, model=model),
        ]
