"""The settings of one `train` call: those that are given, and for the rest the folder's or the defaults."""

import math
from dataclasses import dataclass, replace
from typing import Any

from insightface_cb.errors import UserError, option
from insightface_cb.specs import FINE_TUNING_EPOCHS, Training, effective, steps_for


@dataclass(frozen=True)
class TrainingRequest:
    """`stored` is the training that the folder holds, if it has made progress."""

    given: dict[str, Any]
    epochs: float | None
    stored: Training | None

    def __post_init__(self) -> None:
        if self.epochs is not None and "steps" in self.given:
            raise UserError(f"Give {option('steps')} or {option('epochs')}, not both.")
        if self.epochs is not None and not 0 < self.epochs < math.inf:
            raise UserError(f"{option('epochs', self.epochs)} is not a number above 0.")

    @property
    def engine(self) -> str | None:
        """The engine that must be used, if one must."""
        if "engine" in self.given:
            return str(self.given["engine"])
        if self.stored:
            return self.stored.engine
        return None if self.given.get("precision", "fp32") == "fp32" else "torch"

    def _resumed(self, stored: Training, engine: str) -> Training:
        given = {**effective(self.given, stored.loss), "engine": engine}
        if engine != stored.engine:
            given.setdefault("precision", Training.precision)
        if "device_batch" in given:
            given["device_batch"] = min(given["device_batch"], given.get("batch_size", stored.batch_size))
        return replace(stored, **given)

    def _new(self, engine: str, devices: int) -> Training:
        """By default, the micro-batches are small enough for every device to get one."""
        training = Training.with_defaults(**{**self.given, "engine": engine})
        if "device_batch" in self.given:
            return training
        return replace(training, device_batch=min(training.device_batch, math.ceil(training.batch_size / devices)))

    def settle(self, engine: str, devices: int, images: int) -> Training:
        training = self._resumed(self.stored, engine) if self.stored else self._new(engine, devices)
        if "steps" in self.given or (self.stored and self.epochs is None):
            return training
        epochs = self.epochs or (FINE_TUNING_EPOCHS if training.init else None)
        return replace(training, steps=steps_for(images, training.batch_size, epochs))
