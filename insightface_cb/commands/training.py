"""`train`: train a model, or resume its training."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from insightface_cb.commands.arguments import SOURCE
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option
from insightface_cb.options import NATURAL, PATH, SWITCH, Bounds, Option, Paths, checked, fields_of, taken
from insightface_cb.specs import Channels, Devices, Epochs, InputRange, SourceOptions, Training
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.training.request import TrainingRequest

if TYPE_CHECKING:
    from insightface_cb.data.manifest import Manifest
    from insightface_cb.training.curves import ValidationScore
    from insightface_cb.training.process_group import ProcessGroup

_SETTINGS = tuple(one for one in fields_of(Training) if one.name != "init")  # `train` takes a MODEL for that


@dataclass(frozen=True)
class FinishedTraining:
    """A finished training. It can be given wherever a MODEL goes."""

    path: Path
    settings: Training
    steps: int
    loss: float  # the mean over the last 2% of the steps
    validation: list["ValidationScore"]
    overlap: dict[str, int | None]  # by validation set, its images that were trained on; None where that is not known

    @property
    def trained_on(self) -> int | None:
        """How many images of the validation were trained on. None if there was none, or nothing is known."""
        counts = [count for count in self.overlap.values() if count is not None]
        return sum(counts) if counts else None

    def __fspath__(self) -> str:
        return str(self.path)


def _absolute(value: Any) -> Any:
    """A path as a later call finds it from any folder, and anything else as it is."""
    return str(as_path(value).absolute()) if isinstance(value, os.PathLike) else value


@checked
def train(
    source: Annotated["AnyPath | Manifest", Option(SOURCE, Paths(or_opened=True, exists=True))],
    out: Annotated[AnyPath, Option("for the model and its checkpoint", PATH)],
    *,
    init: Annotated[AnyPath | None, Option("fine-tune this model", PATH, "MODEL")] = None,
    input_range: InputRange = None,
    channels: Channels = None,
    validate: Annotated[
        AnyPath | None, Option("score these pairs during the training; it changes no weight", PATH, "PAIRS")
    ] = None,
    validate_every: Annotated[
        int | None, Option("default: a tenth of the steps; 0 resumes without validating", NATURAL, "STEPS")
    ] = None,
    allow_overlap: Annotated[bool, Option("`validate` also on images that are trained on, and say so", SWITCH)] = False,
    checkpoint_every: Annotated[
        float | None, Option("the time between two saves (default: 300)", Bounds(float, 0), "SECONDS")
    ] = None,
    devices: Devices = None,
    epochs: Epochs = None,
    group: "ProcessGroup | None" = None,
    **options: Annotated[Any, fields_of(SourceOptions) + _SETTINGS],
) -> FinishedTraining:
    """Train on `source` into the folder `out`, or resume what that holds.

    Options that are not given take the folder's stored values, or else the defaults. `group` is for the command's
    distributed mode.
    """
    reading = taken(SourceOptions, options)
    opened = not isinstance(source, str | os.PathLike)
    if opened and reading:
        raise UserError(f"The source is open already. Give {option(min(reading))} to `open_source`.")
    if validate is not None and validate_every == 0:
        raise UserError(f"Give {option('validate')} or {option('validate_every', 0)}, not both.")
    request = TrainingRequest(
        source=None if opened else _absolute(source),
        reading={name: _absolute(value) for name, value in reading.items()},
        settings={name: value for name, value in options.items() if name not in reading},
        epochs=epochs,
        init=_absolute(init),
        input_range=input_range,
        channels=channels,
        devices=devices,
        validate=_absolute(validate),
        validate_every=validate_every,
        allow_overlap=allow_overlap or None,
        checkpoint_every=checkpoint_every,
    )

    from insightface_cb.pipeline import training
    from insightface_cb.training import folder as runs
    from insightface_cb.training.curves import read_validation
    from insightface_cb.training.process_group import ProcessGroup

    folder = as_path(out)
    training.train(source, folder, request, group or ProcessGroup())
    outcome = runs.result(folder)
    assert outcome
    settings = runs.stored_training(folder)
    scores = read_validation(folder)
    return FinishedTraining(folder, settings, outcome.steps, outcome.loss, scores, runs.overlap(folder))


@command(train, "train", "train a model, or resume", "balanced model --network r34")
def _train(
    call: Call[FinishedTraining],
    *,
    distributed: Annotated[bool, Option("one of several workers, started by srun or torchrun", SWITCH)] = False,
) -> Answer:
    from insightface_cb.training.process_group import ProcessGroup, read_ranks, started_among_others

    if started_among_others() and not distributed:
        raise UserError("This is one of several workers. Add --distributed to train together, or start just one.")
    group = ProcessGroup.join(read_ranks()) if distributed else ProcessGroup()
    if group.size > 1:
        call.prints = group.leads
        call.leave = group.leave
    trained = call(group=group)

    from insightface_cb.training.supervisor import overlap_remark  # only now, so that a refusal is quick

    value = {
        "steps": trained.steps,
        "loss": trained.loss,
        "settings": asdict(trained.settings),
        "validation": [asdict(score) for score in trained.validation],
        "trained_on": trained.trained_on,
    }
    text = f"{trained.path}: {trained.settings.network}, {trained.steps:,} steps, final loss {trained.loss:.3f}"
    for score in trained.validation:
        if score.step == trained.steps:
            text += f", {score.name} {score.accuracy:.2f}%{overlap_remark(trained.overlap.get(score.name))}"
    return value, text
