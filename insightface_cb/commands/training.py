"""`train`: train a model, or resume its training."""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from insightface_cb.commands.arguments import SOURCE
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option
from insightface_cb.options import (
    COUNT,
    PATH,
    SWITCH,
    Bounds,
    Option,
    Paths,
    checked,
    fields_of,
    taken,
)
from insightface_cb.specs import Devices, Epochs, SourceOptions, Training
from insightface_cb.system import files
from insightface_cb.system.files import AnyPath, as_path
from insightface_cb.system.progress import note

if TYPE_CHECKING:
    from insightface_cb.data.manifest import Manifest
    from insightface_cb.engines.job import Job
    from insightface_cb.evaluation.validation import Validation
    from insightface_cb.models.fine_tuning import Pretrained
    from insightface_cb.training.curves import ValidationScore
    from insightface_cb.training.process_group import ProcessGroup
    from insightface_cb.training.request import TrainingRequest

VALIDATIONS = 10  # in a training, by default
_SETTINGS = tuple(one for one in fields_of(Training) if one.name != "init")  # `train` takes a MODEL for that


@dataclass(frozen=True)
class FinishedTraining:
    """A finished training. It can be given wherever a MODEL goes."""

    path: Path
    settings: Training
    steps: int
    loss: float  # the mean over the last 2% of the steps
    validation: list["ValidationScore"]

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class _Validator:
    validation: "Validation"
    devices: str | None

    def __call__(self, model: Path) -> dict[str, float]:
        from insightface_cb.models.embedder import open_model
        from insightface_cb.system.devices import inference_device

        return self.validation(open_model(model, inference_device(self.devices)))


def _trained(folder: Path) -> FinishedTraining:
    from insightface_cb.training import folder as runs
    from insightface_cb.training.curves import read_validation

    result = runs.result(folder)
    assert result
    return FinishedTraining(folder, runs.stored_training(folder), result.steps, result.loss, read_validation(folder))


def _with_init(given: dict[str, Any], pretrained: "Pretrained | None") -> dict[str, Any]:
    if pretrained is None:
        return given
    if given.get("network", pretrained.network) != pretrained.network:
        raise UserError(
            f"The model to start from is {pretrained.network}. Leave out {option('network', given['network'])}."
        )
    return {**given, "network": pretrained.network, "init": pretrained.fingerprint}


def _check_finished(request: "TrainingRequest", source: "Manifest", folder: Path) -> None:
    """Repeating a finished training's call does nothing, and any other call is refused."""
    from insightface_cb.training import folder as runs

    runs.check_settings(folder, request.settle(str(request.engine), 1, runs.trained_images(folder, source)))
    runs.check_images(folder, source)


def _start_from(pretrained: "Pretrained", model: AnyPath, job: "Job", devices: str | None) -> None:
    """The checkpoint of step 0, so that every worker and every resumption finds it."""
    from insightface_cb.models.embedder import open_model
    from insightface_cb.models.fine_tuning import mean_embeddings
    from insightface_cb.system.devices import inference_device
    from insightface_cb.training import folder as runs
    from insightface_cb.training.architectures import architecture
    from insightface_cb.training.state import starting_from

    embedder = open_model(model, inference_device(devices), mirror=False)
    centres = mean_embeddings(job.manifest, embedder, architecture(pretrained.network).size)
    runs.save_checkpoint(job.folder, starting_from(job.training, pretrained.weights, centres), [])


def _announce(training: Training, devices: list[str], group: "ProcessGroup") -> None:
    where = ", ".join(devices) + (f" and {group.size - 1} more workers" if group.size > 1 else "")
    note(f"training {training.network} for {training.steps:,} steps of {training.batch_size} images, on {where}")
    differences = training.differences()
    if differences:
        note(f"differences from the paper: {'; '.join(differences.values())}")


@checked
def train(
    source: Annotated["AnyPath | Manifest", Option(SOURCE, Paths(or_opened=True))],
    out: Annotated[AnyPath, Option("for the model and its checkpoint", PATH)],
    *,
    init: Annotated[
        AnyPath | None, Option("fine-tune this training folder, InsightFace checkpoint or model.pt", PATH, "MODEL")
    ] = None,
    validate: Annotated[
        AnyPath | None, Option("score these pairs during the training; it changes no weight", PATH, "PAIRS")
    ] = None,
    validate_every: Annotated[int | None, Option("default: a tenth of the steps", COUNT, "STEPS")] = None,
    checkpoint_every: Annotated[float, Option("the time between two saves", Bounds(float, 0), "SECONDS")] = 300,
    devices: Devices = None,
    epochs: Epochs = None,
    group: "ProcessGroup | None" = None,
    **options: Annotated[Any, fields_of(SourceOptions) + _SETTINGS],
) -> FinishedTraining:
    """Train on `source` into the folder `out`, or resume what that holds.

    The settings of `Training` that are not given take the folder's stored values, or else the defaults. `group` is for
    the command's distributed mode.
    """
    from insightface_cb.data.manifest import Manifest
    from insightface_cb.data.packing import holds_crops
    from insightface_cb.data.reader import ImageReader
    from insightface_cb.data.sources import open_source
    from insightface_cb.engines import job as launch
    from insightface_cb.engines.choice import check_cpu_can_finish, choose_engine
    from insightface_cb.evaluation.validation import Validation
    from insightface_cb.models.fine_tuning import read_pretrained
    from insightface_cb.system.devices import CPU
    from insightface_cb.training import folder as runs
    from insightface_cb.training.loop import Monitoring
    from insightface_cb.training.process_group import ProcessGroup
    from insightface_cb.training.request import TrainingRequest
    from insightface_cb.training.source_copy import make_copy, remove_copy

    folder = as_path(out)
    group = group or ProcessGroup()
    if validate_every is not None and validate is None:
        raise UserError(f"{option('validate_every')} needs {option('validate')}.")
    reading = taken(SourceOptions, options)
    if isinstance(source, Manifest) and reading:
        raise UserError(f"The source is open already. Give {option(min(reading))} to `open_source`.")
    manifest = source if isinstance(source, Manifest) else open_source(source, **reading)
    pretrained = read_pretrained(init) if init is not None else None
    given = _with_init({name: value for name, value in options.items() if name not in reading}, pretrained)
    request = TrainingRequest(given, epochs, runs.stored_training(folder) if runs.has_progress(folder) else None)
    if runs.result(folder):
        _check_finished(request, manifest, folder)
        return _trained(folder)

    engine, chosen = choose_engine(request.engine, devices)
    chosen = launch.own_share(chosen, group)
    device_count = sum(group.gather(len(chosen)))
    training = request.settle(engine, device_count, len(manifest))
    if chosen[0] == CPU:
        check_cpu_can_finish(training, devices)
    validator = _Validator(Validation(validate), devices) if validate is not None and group.leads else None

    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(files.locked(folder, wait=False))
            stack.enter_context(runs.cleared_if_idle(folder))
        copied = not holds_crops(ImageReader(manifest))
        if copied and group.leads:
            make_copy(manifest, folder)
        group.agree("their source", len(manifest))
        images = open_source(folder / runs.PACK) if copied else manifest
        training = request.settle(engine, device_count, len(images))  # some may have failed
        monitoring = Monitoring(checkpoint_every=checkpoint_every)
        if validate is not None:
            every = validate_every or math.ceil(training.steps / VALIDATIONS)
            monitoring = replace(monitoring, validate=validator, validate_every=every)
        job = launch.Job(images, folder, training, monitoring)
        if group.leads:
            launch.begin(job, manifest if copied else None)
            _announce(training, chosen, group)
            if pretrained and init is not None and not runs.has_progress(folder):
                _start_from(pretrained, init, job, devices)
        group.wait_for_all()
        launch.finish(job, chosen, group)
        if copied and group.leads:
            remove_copy(folder)
    group.wait_for_all()
    return _trained(folder)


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
    value = {
        "steps": trained.steps,
        "loss": trained.loss,
        "settings": asdict(trained.settings),
        "validation": [asdict(score) for score in trained.validation],
    }
    text = f"{trained.path}: {trained.settings.network}, {trained.steps:,} steps, final loss {trained.loss:.3f}"
    last = [score for score in trained.validation if score.step == trained.steps]
    return value, text + "".join(f", {score.name} {score.accuracy:.2f}%" for score in last)
