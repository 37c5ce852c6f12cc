"""The training loop: it logs, saves, validates, resumes and stops safely, with any engine."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.errors import Interrupted, UserError, option
from insightface_cb.specs import Training
from insightface_cb.system.devices import CPU
from insightface_cb.system.files import atomic_file
from insightface_cb.system.hardware import cores
from insightface_cb.system.progress import Progress, note
from insightface_cb.training import folder as runs
from insightface_cb.training import schedule
from insightface_cb.training.architectures import architecture
from insightface_cb.training.batches import Batches
from insightface_cb.training.curves import CurveLog
from insightface_cb.training.engine import DeviceFull, Engine
from insightface_cb.training.layers import is_statistic
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.saved_model import save_model
from insightface_cb.training.state import CENTRES, State, for_micro_batches, initial_state, weights_of

LOG_EVERY_ON_GPU = 20  # steps; reading the losses is the one wait for the device
MOST_READERS = 8


@dataclass(frozen=True)
class Monitoring:
    """How a training is watched. None of it changes a weight."""

    label: str = "training"
    checkpoint_every: float = 300  # seconds
    validate_every: int = 0  # steps, or 0 for never
    validate: Callable[[Path], dict[str, float]] | None = None  # a MODEL -> accuracies by set; only rank 0 needs it


@contextmanager
def _stop_signals() -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a request to stop."""
    asked = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda *_: asked.set()) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _interleaved(by_worker: Sequence[Sequence[object]]) -> np.ndarray:
    """Rows by part, from rows by worker. The workers take the parts in turn."""
    count = len(by_worker)
    parts = sum(map(len, by_worker))
    return np.array([by_worker[part % count][part // count] for part in range(parts)], np.float32)


class _Run:
    """One worker's share of a training, from its checkpoint to its end. Only rank 0 writes."""

    def __init__(
        self,
        manifest: Manifest,
        folder: Path,
        training: Training,
        engine: Engine,
        devices: Sequence[str],
        group: ProcessGroup,
        monitoring: Monitoring,
    ) -> None:
        self.folder = folder
        self.training = training
        self.group = group
        self.monitoring = monitoring
        self.on_cpu = devices[0] == CPU
        self.losses: list[float] = []
        if (folder / runs.CHECKPOINT).exists():
            state, self.losses = runs.load_checkpoint(folder)
        else:
            state = initial_state(training, len(manifest.names))
        self.saved = len(self.losses)
        if self.saved and group.leads:
            note(f"resuming {folder} at step {self.saved:,}")
        group.agree("their checkpoint or their kind of device", [self.saved, self.on_cpu])
        parts = range(group.rank, len(training.micro_batch_sizes), group.size)
        self.learner = engine(training, for_micro_batches(state, parts), devices[: len(parts)], group)
        self.batches = Batches(manifest, training, architecture(training.network).features, parts)

    def _kept(self) -> str:
        return f"The checkpoint of step {self.saved:,} is kept" if self.saved else "There is no checkpoint yet"

    def _diverged(self, what: str) -> UserError:
        return UserError(
            f"{self.folder}: {what} not finite at step {len(self.losses):,}. {self._kept()}. "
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

    def _whole_state(self) -> State:
        """With the running statistics of every worker's parts."""
        state = self.learner.state()
        if self.group.size > 1:
            names = list(filter(is_statistic, state))
            by_worker = self.group.gather({name: state[name].tolist() for name in names})
            state |= {name: _interleaved([rows[name] for rows in by_worker]) for name in names}
        return state

    def _save(self) -> Path:
        """Write a checkpoint or, after the last step, the model. Returns it as a MODEL."""
        state = self._whole_state()
        if not all(np.isfinite(array).all() for array in state.values()):
            raise self._diverged("the weights are")
        finished = len(self.losses) == self.training.steps
        if self.group.leads:
            with self._writing():
                if finished:
                    save_model(self.training.network, weights_of(self.training.network, state), self.folder)
                    with atomic_file(self.folder / runs.CENTRES) as file:
                        np.save(file, state[CENTRES])
                else:
                    runs.save_checkpoint(self.folder, state, self.losses)
                    self.saved = len(self.losses)
                runs.write_losses(self.folder, self.losses)
        return self.folder / (runs.PARAMS if finished else runs.CHECKPOINT)

    def _validate(self, model: Path, curves: CurveLog) -> None:
        if self.group.leads and self.monitoring.validate:
            accuracies = self.monitoring.validate(model)
            scores = ", ".join(f"{name} {accuracy:.2f}" for name, accuracy in accuracies.items())
            note(f"{self.monitoring.label}: step {len(self.losses):,}: {scores}")
            with self._writing():
                curves.add_validation(len(self.losses), accuracies)
        self.group.wait_for_all()  # here, as the engine's own wait may time out

    def _collect(self, stop: bool, save: bool) -> tuple[int, bool, bool]:
        """Wait for the queued steps' losses. Returns their number, and whether any worker would `stop` or `save`."""
        sums, stops, saves = zip(*self.group.gather([self.learner.losses().T.tolist(), stop, save]), strict=True)
        means = _interleaved(sums).sum(axis=0) / np.float32(self.training.batch_size)
        for loss in means.tolist():
            self.losses.append(loss)
            if not math.isfinite(loss):
                raise self._diverged("the loss is")
        return len(means), any(stops), any(saves)

    def _report(self, steps: int, rate: float, progress: Progress, curves: CurveLog) -> None:
        progress.advance(steps, f"loss {np.mean(self.losses[-20:]):.3f}")
        with self._writing():
            curves.add(len(self.losses), {"loss": float(np.mean(self.losses[-steps:])), "learning_rate": rate})

    def loop(self, stop: threading.Event, curves: CurveLog) -> None:
        training = self.training
        monitoring = self.monitoring
        start = len(self.losses)
        progress = Progress(monitoring.label, training.steps, start, unit="steps")
        log_every = 1 if self.on_cpu else LOG_EVERY_ON_GPU
        readers = 1 if self.on_cpu else min(cores(), MOST_READERS)
        last_save = time.monotonic()
        rate = schedule.learning_rate(training, start, self.losses)
        for done, batch in enumerate(self.batches.stream(start, readers), start + 1):
            self.learner.step(batch, rate, schedule.margin(training, done - 1))
            last = done == training.steps
            new_window = _is_multiple(done, training.plateau)
            validating = _is_multiple(done, monitoring.validate_every) or (last and monitoring.validate_every > 0)
            if last or new_window or validating or _is_multiple(done, log_every):
                overdue = time.monotonic() - last_save >= monitoring.checkpoint_every
                steps, stopping, saving = self._collect(stop.is_set(), overdue)
                if self.group.leads:
                    self._report(steps, rate, progress, curves)
                if last or validating or stopping or saving:
                    model = self._save()
                    last_save = time.monotonic()
                    if stopping and not last:
                        raise Interrupted(f"Saved step {done:,} in {self.folder}. Repeat the command to go on.")
                    if validating:
                        self._validate(model, curves)
            if new_window or not training.plateau:
                rate = schedule.learning_rate(training, done, self.losses)


def _is_multiple(step: int, period: int) -> bool:
    return period > 0 and step % period == 0


def train(
    manifest: Manifest,
    folder: Path,
    training: Training,
    engine: Engine,
    devices: Sequence[str],
    group: ProcessGroup,
    monitoring: Monitoring,
) -> runs.Outcome:
    """Train on aligned crops to the end, in a folder that has begun. Rank 0's caller holds the folder's lock."""
    if len(training.micro_batch_sizes) < group.size:
        raise UserError(
            f"A batch has {len(training.micro_batch_sizes)} micro-batches for {group.size} workers. "
            f"Lower {option('device_batch')}."
        )
    group.agree("their settings", asdict(training))
    with _stop_signals() as stop:
        try:
            run = _Run(manifest, folder, training, engine, devices, group, monitoring)
            with CurveLog(folder, len(run.losses)) as curves:
                run.loop(stop, curves)
        except DeviceFull:
            raise UserError(
                f"The GPU's memory is full, with {max(training.micro_batch_sizes)} images at once. "
                f"Lower {option('device_batch')}: the batch size stays the same."
            ) from None
        result = runs.Outcome.of(run.losses)
        if group.leads:
            runs.finish(folder, result)
    return result
