"""What goes on beside the training loop: logging, saving, validating and stopping. None of it changes a weight."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from insightface_cb.errors import Interrupted, UserError, option
from insightface_cb.specs import Training
from insightface_cb.system.files import atomic_file
from insightface_cb.system.progress import Progress, note
from insightface_cb.training import folder as runs
from insightface_cb.training.curves import CurveLog
from insightface_cb.training.engine import DeviceFull, Learner
from insightface_cb.training.layers import is_statistic
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.saved_model import save_model
from insightface_cb.training.state import CENTRES, State, weights_of

LOG_EVERY_ON_GPU = 20  # steps; reading the losses is the one wait for the device


@dataclass(frozen=True)
class Monitoring:
    """How a training is watched."""

    label: str = "training"
    checkpoint_every: float = 300  # seconds
    validate_every: int = 0  # steps, or 0 for never
    validate: Callable[[Path], dict[str, float]] | None = None  # a MODEL -> accuracies by set; only rank 0 needs it
    trained_on: dict[str, int | None] = field(default_factory=dict)  # by set, how many of its images


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def _interleaved(by_worker: Sequence[Sequence[object]]) -> np.ndarray:
    """Rows by micro-batch, from rows by worker. The workers take the micro-batches in turn."""
    workers = len(by_worker)
    count = sum(map(len, by_worker))
    return np.array([by_worker[index % workers][index // workers] for index in range(count)], np.float32)


class Supervisor:
    """Every worker has one, and they act together. Only rank 0 writes."""

    def __init__(
        self, folder: Path, training: Training, group: ProcessGroup, monitoring: Monitoring, on_cpu: bool
    ) -> None:
        self.folder = folder
        self.training = training
        self.network = runs.stored_network(folder)
        self.group = group
        self.monitoring = monitoring
        self.losses: list[float] = []  # of every step that has been waited for
        self.stop_asked = threading.Event()
        self._saved_step = runs.saved_step(folder)
        self._saved_at = time.monotonic()
        self._log_every = 1 if on_cpu else LOG_EVERY_ON_GPU
        self._progress = Progress(monitoring.label, training.steps, self._saved_step, unit="steps")
        self.curves = CurveLog(folder, self._saved_step)
        group.agree("their checkpoint or their kind of device", [self._saved_step, on_cpu])

    @property
    def steps_done(self) -> int:
        return len(self.losses)

    def restore(self) -> State | None:
        """The checkpoint's state, if there is one."""
        if not (self.folder / runs.CHECKPOINT).exists():
            return None
        state, self.losses = runs.load_checkpoint(self.folder)
        if self.steps_done and self.group.leads:
            note(f"resuming {self.folder} at step {self.steps_done:,}")
        if self.steps_done and self._validates(self.steps_done):  # a stop may have come between saving and scoring
            self._validate(self.folder / runs.CHECKPOINT)
        return state

    def after_step(self, done: int, learner: Learner, rate: float) -> None:
        """Do what is due when `done` steps are queued. On a GPU that is mostly nothing, which does not wait for it."""
        last = done == self.training.steps
        validating = self._validates(done)
        if not (last or validating or _is_multiple(done, self._log_every) or _is_multiple(done, self.training.plateau)):
            return
        stopping, overdue = self._collect_losses(learner, rate)
        if not (last or validating or stopping or overdue):
            return
        model = self._save(learner)
        if stopping and not last:
            raise Interrupted(f"Saved step {done:,} in {self.folder}. Repeat the command to go on.")
        if validating:
            self._validate(model)

    def _validates(self, step: int) -> bool:
        every = self.monitoring.validate_every
        return every > 0 and (step % every == 0 or step == self.training.steps)

    def _collect_losses(self, learner: Learner, rate: float) -> tuple[bool, bool]:
        """Wait for the queued steps, and log them. Returns whether any worker would stop, and if any would save."""
        own_sums = learner.losses().T.tolist()
        overdue = time.monotonic() - self._saved_at >= self.monitoring.checkpoint_every
        sums, stops, saves = zip(*self.group.gather([own_sums, self.stop_asked.is_set(), overdue]), strict=True)
        means = (_interleaved(sums).sum(axis=0) / np.float32(self.training.batch_size)).tolist()
        for loss in means:
            self.losses.append(loss)
            if not math.isfinite(loss):
                raise self._diverged("the loss is")
        if self.group.leads:
            self._progress.advance(len(means), f"loss {np.mean(self.losses[-20:]):.3f}")
            with self._writing():
                self.curves.add(self.steps_done, {"loss": float(np.mean(means)), "learning_rate": rate})
        return any(stops), any(saves)

    def _whole_state(self, learner: Learner) -> State:
        """With the running statistics of every worker's micro-batches."""
        state = learner.state()
        if self.group.size > 1:
            names = list(filter(is_statistic, state))
            by_worker = self.group.gather({name: state[name].tolist() for name in names})
            state |= {name: _interleaved([rows[name] for rows in by_worker]) for name in names}
        return state

    def _save(self, learner: Learner) -> Path:
        """Write a checkpoint or, after the last step, the model. Returns it as a MODEL."""
        state = self._whole_state(learner)
        if not all(np.isfinite(array).all() for array in state.values()):
            raise self._diverged("the weights are")
        finished = self.steps_done == self.training.steps
        if self.group.leads:
            with self._writing():
                if finished:
                    save_model(self.network, weights_of(self.network, state), self.folder)
                    with atomic_file(self.folder / runs.CENTRES) as file:
                        np.save(file, state[CENTRES])
                else:
                    runs.save_checkpoint(self.folder, state, self.losses)
                    self._saved_step = self.steps_done
                runs.write_losses(self.folder, self.losses)
        self._saved_at = time.monotonic()
        return self.folder / (runs.PARAMS if finished else runs.CHECKPOINT)

    def _validate(self, model: Path) -> None:
        if self.group.leads and self.monitoring.validate and not self.curves.has_validation(self.steps_done):
            accuracies = self.monitoring.validate(model)
            scores = [
                f"{name} {accuracy:.2f}{overlap_remark(self.monitoring.trained_on.get(name))}"
                for name, accuracy in accuracies.items()
            ]
            note(f"{self.monitoring.label}: step {self.steps_done:,}: {', '.join(scores)}")
            with self._writing():
                self.curves.add_validation(self.steps_done, accuracies)
        self.group.wait_for_all()  # here, as the engine's own wait may time out

    def _kept(self) -> str:
        if not self._saved_step:
            return "There is no checkpoint yet"
        return f"The checkpoint of step {self._saved_step:,} is kept"

    def _diverged(self, what: str) -> UserError:
        return UserError(
            f"{self.folder}: {what} not finite at step {self.steps_done:,}. {self._kept()}. "
            f"Try a lower {option('learning_rate')}, in another folder."
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"{self.folder} cannot be written ({error.strerror or error}). {self._kept()}. "
                "Make room, and repeat the command."
            ) from None


def overlap_remark(trained_on: int | None) -> str:
    """What follows a validation score."""
    return f" (trained on {trained_on:,} of its images)" if trained_on else ""


@contextmanager
def _signals_setting(event: threading.Event) -> Iterator[None]:
    """Turn SIGTERM and Ctrl-C into a request to stop."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: event.set()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def supervised(
    folder: Path, training: Training, group: ProcessGroup, monitoring: Monitoring, on_cpu: bool
) -> Iterator[Supervisor]:
    """The block takes the steps. When it ends well, the folder is finished."""
    group.agree("their settings", asdict(training))
    supervisor = Supervisor(folder, training, group, monitoring, on_cpu)
    with _signals_setting(supervisor.stop_asked):
        try:
            with supervisor.curves:
                yield supervisor
        except DeviceFull:
            raise UserError(
                f"The GPU's memory is full, with {max(training.micro_batch_sizes)} images at once. "
                f"Lower {option('device_batch')}: the batch size stays the same."
            ) from None
        if group.leads:
            runs.finish(folder, runs.TrainingOutcome.of(supervisor.losses))
