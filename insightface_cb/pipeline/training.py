"""One call of `train`: from its request to a job that has begun, and on to the finished folder."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.packing import holds_crops, pack_subset
from insightface_cb.data.reader import ImageReader, fingerprint
from insightface_cb.data.sources import open_source
from insightface_cb.engines.choice import check_cpu_can_finish, choose_engine
from insightface_cb.engines.job import Job, own_share
from insightface_cb.errors import UserError, option
from insightface_cb.evaluation.validation import Validation
from insightface_cb.faces import detection
from insightface_cb.models.checkpoints import model_files
from insightface_cb.models.embedder import open_model
from insightface_cb.models.fine_tuning import Pretrained, read_pretrained
from insightface_cb.specs import Balanced, ModelSpec, Training
from insightface_cb.system import files, outputs
from insightface_cb.system.devices import CPU, inference_device, warn_of_scoring_on_cpu
from insightface_cb.system.files import AnyPath
from insightface_cb.system.progress import note
from insightface_cb.training import folder as runs
from insightface_cb.training import history
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.request import TrainingRequest
from insightface_cb.training.supervisor import Monitoring

VALIDATIONS = 10  # in a training, by default


@dataclass(frozen=True)
class _Validator:
    """It can be pickled, for a worker."""

    validation: Validation
    devices: str | None

    def __call__(self, model: Path) -> dict[str, float]:
        return self.validation(open_model(model, inference_device(self.devices)))


def train(source: AnyPath | Manifest, folder: Path, request: TrainingRequest, group: ProcessGroup) -> None:
    """Bring `folder` to the end of its training. Every worker of the group calls this."""
    if runs.result(folder):
        _repeat_finished(source, folder, request, group)
        return
    with ExitStack() as stack:
        if group.leads:
            stack.enter_context(files.locked(folder, wait=False))
        request = _completed(request, folder, group)
        group.wait_for_all()  # all have read the earlier request
        with ExitStack() as preparation:
            if group.leads:
                preparation.enter_context(runs.requested(folder, request))
            job, devices = _prepare(source, folder, request, group)
        group.wait_for_all()
        job.finish(devices, group)
    group.wait_for_all()


def _opened(source: AnyPath | Manifest, request: TrainingRequest) -> Manifest:
    return source if isinstance(source, Manifest) else open_source(source, **request.reading)


def _with_init(request: TrainingRequest, stored: Training | None) -> tuple[TrainingRequest, Pretrained | None]:
    """The request with the settings that follow from its model, and that model if the training is new."""
    if request.init is None:
        for name in ("input_range", "channels"):
            if getattr(request, name) and not stored:
                raise UserError(f"{option(name)} describes the model to fine-tune, so it needs {option('init')}.")
        return request, None
    if stored and stored.init and not _is_there(request.init):
        note(f"{request.init} is no longer there. The training has what it needs of the model that it started from.")
        return request, None
    spec = ModelSpec(request.init, input_range=request.input_range, channels=request.channels, devices=request.devices)
    pretrained = read_pretrained(spec)
    if stored:  # it keeps the optimiser that it began with
        return request.starting_from(pretrained.settings | {"optimiser": stored.optimiser}), None
    return request.starting_from(pretrained.settings), pretrained


def _is_there(model: str) -> bool:
    try:
        return bool(model_files(model))
    except UserError:
        return False


def _repeat_finished(source: AnyPath | Manifest, folder: Path, request: TrainingRequest, group: ProcessGroup) -> None:
    """Repeating a finished training's call only completes its clean-up, and any other call is refused."""
    if group.leads and runs.has_leftovers(folder):
        with files.locked(folder):
            runs.clean_up(folder)
    stored = runs.stored_training(folder)
    request, _ = _with_init(request, stored)
    manifest = _opened(source, request)
    engine = request.engine(stored) or stored.engine
    runs.check_settings(folder, request.training(stored, engine, 1, runs.trained_images(folder, manifest)))
    runs.check_images(folder, manifest)


def _completed(request: TrainingRequest, folder: Path, group: ProcessGroup) -> TrainingRequest:
    """With what earlier calls asked for, and this one leaves out."""
    earlier = runs.stored_request(folder)
    completed = request.after(earlier.once_begun() if runs.has_progress(folder) else earlier)
    if "init" in completed.settings:
        raise UserError(f"{folder} holds a fine-tuning with no checkpoint. Give {option('init')} again.")
    given = request.options()
    inherited = [option(name, value) for name, value in completed.options().items() if name not in given]
    if inherited and group.leads:
        note(f"as asked before for {folder}: {' '.join(inherited)}")
    return completed


def _prepare(
    source: AnyPath | Manifest, folder: Path, request: TrainingRequest, group: ProcessGroup
) -> tuple[Job, list[str]]:
    """The job, begun, and this worker's devices. What is quick to refuse comes before what is slow."""
    stored = runs.stored_training(folder) if runs.has_progress(folder) else None
    request, pretrained = _with_init(request, stored)
    engine, devices = choose_engine(request.engine(stored), request.devices)
    devices = own_share(devices, group)
    device_count = sum(group.gather(len(devices)))
    manifest = _opened(source, request)
    training = request.training(stored, engine, device_count, len(manifest))
    if devices[0] == CPU:
        check_cpu_can_finish(training, request.devices)
    validation = _validation(request) if group.leads else None
    if validation:
        warn_of_scoring_on_cpu(devices[0])

    copied = not holds_crops(ImageReader(manifest))
    if group.leads:
        if copied:
            _make_copy(manifest, folder)
        elif not (runs.has_progress(folder) or manifest.root.resolve().is_relative_to(folder.resolve())):
            runs.remove_copy(folder)  # of the source of an earlier call
    group.agree("their source", len(manifest))
    crops = open_source(folder / runs.PACK) if copied else manifest
    training = request.training(stored, engine, device_count, len(crops))  # some may have failed

    job = Job(crops, folder, training, _monitoring(request, training))
    if group.leads:
        job.begin(manifest if copied else None, pretrained)
        if validation:
            job = _validating(job, validation, manifest, request)
        _announce(training, devices, group)
        if pretrained:
            job.start_from(pretrained)
    return job, devices


def _make_copy(source: Manifest, folder: Path) -> None:
    """Check, align and pack the source once, inside the training's folder."""
    if runs.names_images(runs.copy_record(folder).get("source"), source):
        return
    if (folder / runs.PACK).exists() and runs.has_progress(folder):
        raise runs.refuse_other(folder, "other images")
    (folder / runs.FAILED).unlink(missing_ok=True)
    with outputs.output_folder(folder / runs.PACK, "pack") as stage:
        details = {"source": fingerprint(source)}
        copy = pack_subset(source, stage, Balanced(), 0, detection.detect, final=folder, details=details)
        if len(copy) < len(source):
            (stage / runs.FAILED).rename(folder / runs.FAILED)


def _validation(request: TrainingRequest) -> Validation | None:
    if request.validate is None:
        return None
    if not Path(request.validate).exists():
        raise UserError(
            f"{request.validate} does not exist. Give {option('validate')} the pairs' place, or go on without them "
            f"with {option('validate_every', 0)}."
        )
    return Validation(request.validate)


def _monitoring(request: TrainingRequest, training: Training) -> Monitoring:
    """What all workers must agree on."""
    monitoring = Monitoring()
    if request.checkpoint_every is not None:
        monitoring = replace(monitoring, checkpoint_every=request.checkpoint_every)
    if request.validate is None:
        return monitoring
    return replace(monitoring, validate_every=request.validate_every or math.ceil(training.steps / VALIDATIONS))


def _validating(job: Job, validation: Validation, source: Manifest, request: TrainingRequest) -> Job:
    """The job with its validation, unless that would score images that are trained on."""
    found = validation.check(history.of_folder(job.folder), source, allow_overlap=bool(request.allow_overlap))
    trained_on = {name: leakage.trained_on for name, leakage in found.items()}
    runs.note_overlap(job.folder, trained_on)
    validator = _Validator(validation, request.devices)
    return replace(job, monitoring=replace(job.monitoring, validate=validator, trained_on=trained_on))


def _announce(training: Training, devices: list[str], group: ProcessGroup) -> None:
    where = ", ".join(devices)
    if group.size > 1:
        where += f" and {group.size - 1} more workers"
    what = f"fine-tuning by {training.optimiser.upper()}" if training.init else f"training {training.network}"
    note(f"{what} for {training.steps:,} steps of {training.batch_size} images, on {where}")
    differences = training.differences()
    if differences:
        note(f"differences from the paper: {'; '.join(differences.values())}")
