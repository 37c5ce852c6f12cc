"""A training's curves for people to watch: TensorBoard's events, and the validation scores as CSV."""

import csv
import time
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from pathlib import Path

from insightface_cb.errors import UserError
from insightface_cb.formats.text import write_csv
from insightface_cb.system.imports import hidden
from insightface_cb.training import folder as runs

with hidden("torch"):  # tensorboardX would load it, for a type annotation
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter
    from tensorboardX.summary import scalar

_COLUMNS = ("step", "set", "accuracy")


@dataclass(frozen=True)
class ValidationScore:
    step: int
    name: str  # of the pair set
    accuracy: float  # in percent


def read_validation(folder: Path) -> list[ValidationScore]:
    path = folder / runs.VALIDATION
    if not path.exists():
        return []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        return [ValidationScore(int(row["step"]), row["set"], float(row["accuracy"])) for row in rows]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} is not as we wrote it. Move it away.") from None


class CurveLog(AbstractContextManager["CurveLog"]):
    """It replaces what an earlier run logged after step `start`.

    Events are written here, and not on SummaryWriter's thread, where a full disk would hang the training.
    """

    def __init__(self, folder: Path, start: int) -> None:
        self._folder = folder
        self._start = start
        self._scores = [score for score in read_validation(folder) if score.step <= start]
        self._events: RecordWriter | None = None

    def _write(self, step: int, **fields: object) -> None:
        if self._events is None:
            logs = (self._folder / runs.TENSORBOARD).absolute()
            logs.mkdir(exist_ok=True)
            self._events = RecordWriter(str(logs / f"events.out.tfevents.{time.time_ns()}"))
            self._write(0, file_version="brain.Event:2")
            self._write(self._start + 1, session_log=SessionLog(status=SessionLog.START))
        self._events.write(Event(wall_time=time.time(), step=step, **fields).SerializeToString())

    def add(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._write(step, summary=scalar(name, value))
        if self._events:
            self._events.flush()

    def has_validation(self, step: int) -> bool:
        return any(score.step == step for score in self._scores)

    def add_validation(self, step: int, accuracies: dict[str, float]) -> None:
        self._scores += [ValidationScore(step, name, round(accuracy, 4)) for name, accuracy in accuracies.items()]
        write_csv(self._folder / runs.VALIDATION, _COLUMNS, map(astuple, self._scores))
        self.add(step, {f"accuracy/{name}": accuracy for name, accuracy in accuracies.items()})

    def __exit__(self, *_: object) -> None:
        if self._events:
            self._events.close()
