"""A decision in words, how sure it is, and the commands that repeat it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from insightface_cb.errors import option
from insightface_cb.experiments.corpus.candidates import CandidateSet
from insightface_cb.experiments.corpus.decision import LONGER, Decision, Lead
from insightface_cb.experiments.corpus.held_out import REPORTING
from insightface_cb.experiments.options import RunOptions, Settings
from insightface_cb.experiments.tables import Finished, Row
from insightface_cb.specs import Balanced, Training

LEFT_OUT = "left_out.csv"
HELD_OUT = "held_out"
_POWER = 1.43  # (1.96 + 0.84) / 1.96: a true difference of so many half-widths is resolved in four runs of five


def _highest(finished: Finished, rows: Sequence[Row]) -> Row:
    return max(rows, key=lambda row: finished.value(row.key, REPORTING) or 0)


def _given_model_wins(decision: Decision) -> str | None:
    """The sentence that comes first, if a model that the user already has is above all that were trained."""
    finished = decision.finished
    given = [row for row in finished.rows if row.given and finished.measure(row.key, REPORTING)]
    if not given:
        return None
    model = _highest(finished, given)
    trained = _highest(finished, [row for row in finished.rows if not row.aside])
    lead = Lead.of(finished, model.key, trained.key)
    if lead.points <= 0:
        return None
    verb = "beats every row" if lead.clear else "is above every row, though within the noise"
    sentence = (
        f"The given model, {model.name.removeprefix('given: ')}, {verb}: it scores "
        f"{finished.value(model.key, REPORTING):.2f}%, which is {lead} against the best of them."
    )
    if model.key == decision.start:
        return sentence
    return f"{sentence} If its terms allow, use it, or fine-tune it with {option('init')}."


def _what_to_train_on(decision: Decision) -> str:
    first = decision.contests[0]
    leads = [contest.lead(decision.finished) for contest in decision.contests]
    if decision.discards:
        return (
            f"Train on a subset, {first.subset.name}: it beats the whole corpus by {leads[0]}, and by {leads[1]} in a "
            f"training {LONGER} times as long."
        )
    advice = "Train on the whole corpus"
    if first.whole.sampler != Training.sampler:
        advice += ", with the even sampler"
    advice += f". If you must cut, take {first.subset.name}. Against the whole corpus it scores {leads[0]}"
    if len(leads) > 1:
        advice += f", and {leads[1]} in a training {LONGER} times as long"
    return f"{advice}."


def _which_model(decision: Decision, path: str) -> str:
    lead = decision.gain(decision.training)
    if decision.keeps_init:
        return f"Keep the given model, {path}: fine-tuning on the advised set changes its score by {lead}."
    sentence = f"The chosen model is {path}, at {decision.finished.value(decision.choice, REPORTING):.2f}%."
    if decision.fine_tunes and lead.clear:
        return f"{sentence} It beats the model that it started from by {lead}."
    if decision.fine_tunes:
        return f"{sentence} It is not clearly above the model that it started from, at {lead}."
    if lead.clear:
        return sentence
    return (
        f"{sentence} That is not clearly above the untrained network, so this run is no ground for choosing. "
        "Repeat it with more epochs or more images."
    )


def answer(decision: Decision, path: str) -> list[str]:
    """`path` is where the chosen model is."""
    sentences = [_what_to_train_on(decision), _which_model(decision, path)]
    if first := _given_model_wins(decision):
        sentences.insert(0, first)
    return sentences


def how_sure(decision: Decision, candidates: Sequence[CandidateSet], longest: Training) -> list[str]:
    """`longest` is the whole corpus's last training."""
    lines = []
    last = decision.contests[-1]
    if decision.discards:
        images = decision.finished.value(last.whole.name, "images")
        assert images
        lines.append(
            f"The longer training gave the whole corpus {longest.steps * longest.batch_size / images:.1f} epochs. It "
            "gains more from length than a subset does, so before a far longer training, repeat this with more "
            f"{option('epochs')}."
        )
    lead = last.lead(decision.finished)
    if lead.low <= 0 <= lead.high:
        half_width = (lead.high - lead.low) / 2
        lines.append(
            f"Between the subset and the whole corpus, this run could have seen a difference of about {half_width:.1f} "
            f"points, and one of {_POWER * half_width:.1f} four times in five. More seeds and more held-out people "
            "would show smaller ones."
        )
    if not decision.fine_tunes:
        doubtful = [one.name for one in candidates if not decision.gain(one).clear]
        if doubtful:
            lines.append(
                f"Not clearly above the untrained network, and perhaps only short of steps: {'; '.join(doubtful)}."
            )
    if len(decision.finished.scores[decision.training.name]) == 1:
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
    seed: int

    def pack(self, candidate: CandidateSet, folder: str = "pack") -> str:
        subset = candidate.subset
        shape: dict[str, object] = {} if candidate.whole else {"images": self.settings.images}
        shape |= {"depth": subset.depth} if isinstance(subset, Balanced) else {"max_depth": subset.max_depth}
        if candidate.diverse and self.embeddings:
            shape |= {"select": "diverse", "embeddings": _path(self.embeddings)}
        if self.seed and not candidate.whole:
            shape["seed"] = self.seed
        out = self.options.out
        shape |= {**self.options.reading, "exclude": _path(out / LEFT_OUT)}
        return _command("pack", _path(self.corpus), _path(out / folder), **shape)

    def train_and_verify(self, candidate: CandidateSet, training: Training) -> list[str]:
        options = self.options
        pack, model, held_out = (_path(options.out / name) for name in ("pack", "model", HELD_OUT))
        chosen = self.settings.chosen
        if training.engine == Training.engine:
            chosen["engine"] = options.choices.get("engine")
        if candidate.sampler != Training.sampler:
            chosen["sampler"] = candidate.sampler
        if training.seed:
            chosen["seed"] = training.seed
        start: dict[str, object] = {"network": training.network}
        if options.init:
            start = {"init": _path(options.init), "input_range": options.input_range, "channels": options.channels}
        return [
            _command("train", pack, model, **start, steps=training.steps, **chosen),
            _command("verify", held_out, model=model),
        ]
