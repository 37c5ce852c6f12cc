"""What the calls of `train` on one folder have asked for, and the settings that follow from it."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from insightface_cb.errors import UserError, option
from insightface_cb.specs import FINE_TUNING_EPOCHS, Training, effective, engine_for, steps_for

_CHANGEABLE = ("engine", "precision")  # the settings that may change in the middle of a training


@dataclass(frozen=True)
class TrainingRequest:
    """It is in the folder before any long work, so that a later call may leave out any of it.

    Paths are absolute, and None means that an option was not given.
    """

    source: str | None = None  # None for a manifest that a Python caller opened
    reading: dict[str, Any] = field(default_factory=dict)  # the source's options
    settings: dict[str, Any] = field(default_factory=dict)  # fields of `Training`
    epochs: float | None = None
    init: str | None = None
    input_range: str | None = None  # of `init`, as are the channels
    channels: str | None = None
    devices: str | None = None
    validate: str | None = None
    validate_every: int | None = None
    allow_overlap: bool | None = None
    checkpoint_every: float | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and "steps" in self.settings:
            raise UserError(f"Give {option('steps')} or {option('epochs')}, not both.")

    def options(self) -> dict[str, Any]:
        """Those that were given, by name."""
        own = asdict(self)
        del own["source"]
        named = {**own.pop("reading"), **own.pop("settings")}
        return named | {name: value for name, value in own.items() if value is not None}

    def _outdated(self, earlier: "TrainingRequest") -> set[str]:
        """The earlier options that do not go with the ones given now."""
        names = set(self.options())
        if self.source != earlier.source:
            names.update(earlier.reading)
        if names & {"steps", "epochs"}:
            names.update(("steps", "epochs"))
        if self.init:
            names.add("network")
            if earlier.init not in (None, self.init):
                names.update(("input_range", "channels"))
            if "init" not in earlier.options():  # the settings of a training from scratch would ruin the model
                names.update(earlier.settings.keys() - _CHANGEABLE)
        needed = engine_for(earlier.settings.get("precision"))
        if needed and self.settings.get("engine", needed) != needed:
            names.add("precision")
        if self.validate not in (None, earlier.validate):
            names.add("allow_overlap")
        return names

    def after(self, earlier: "TrainingRequest") -> "TrainingRequest":
        """With the earlier values of the options that this one leaves out."""
        outdated = self._outdated(earlier)
        kept = {name: value for name, value in earlier.options().items() if name not in outdated}
        settings = {name: kept.pop(name) for name in earlier.settings if name in kept}
        reading = {name: kept.pop(name) for name in earlier.reading if name in kept}
        whole = replace(self, settings=settings | self.settings, reading=reading | self.reading, **kept)
        if whole.validate_every == 0:
            return replace(whole, validate=None, validate_every=None, allow_overlap=None)
        for name in ("validate_every", "allow_overlap"):
            if whole.validate is None and getattr(whole, name) is not None:
                raise UserError(f"{option(name)} needs {option('validate')}.")
        return whole

    def once_begun(self) -> "TrainingRequest":
        """What a later call takes over once there is a checkpoint: the settings are fixed, and the devices free."""
        settings = {name: value for name, value in self.settings.items() if name in _CHANGEABLE}
        return replace(self, settings=settings, epochs=None, init=None, devices=None)

    def continued_by(self, later: "TrainingRequest") -> "TrainingRequest":
        """A later request, with what the checkpoint has fixed of this one."""
        fixed = {name: value for name, value in self.settings.items() if name not in _CHANGEABLE}
        return replace(later, settings=fixed | later.once_begun().settings, epochs=self.epochs, init=self.init)

    def starting_from(self, settings: dict[str, str]) -> "TrainingRequest":
        """With the `settings` that follow from the model to fine-tune, where this one has none."""
        wanted = self.settings.get("network", settings["network"])
        if wanted != settings["network"]:
            raise UserError(f"The model to start from is {settings['network']}. Leave out {option('network', wanted)}.")
        return replace(self, settings=settings | self.settings)

    def engine(self, stored: Training | None) -> str | None:
        """The engine that must be used, if one must. `stored` is the training that is being resumed."""
        if "engine" in self.settings:
            return str(self.settings["engine"])
        return stored.engine if stored else engine_for(self.settings.get("precision"))

    def training(self, stored: Training | None, engine: str, devices: int, images: int) -> Training:
        """The settings that were asked for, and for the rest the `stored` ones or the defaults."""
        training = self._resumed(stored, engine) if stored else self._new(engine, devices)
        if "steps" in self.settings or (stored and self.epochs is None):
            return training
        epochs = self.epochs or (FINE_TUNING_EPOCHS if training.init else None)
        return replace(training, steps=steps_for(images, training.batch_size, epochs))

    def _resumed(self, stored: Training, engine: str) -> Training:
        given = {**effective(self.settings, stored.loss), "engine": engine}
        if engine != stored.engine:
            given.setdefault("precision", Training.precision)
        if "device_batch" in given:
            given["device_batch"] = min(given["device_batch"], given.get("batch_size", stored.batch_size))
        return replace(stored, **given)

    def _new(self, engine: str, devices: int) -> Training:
        """By default, the micro-batches are small enough for every device to get one."""
        training = Training.with_defaults(**{**self.settings, "engine": engine})
        if "device_batch" in self.settings:
            return training
        return replace(training, device_batch=min(training.device_batch, math.ceil(training.batch_size / devices)))
