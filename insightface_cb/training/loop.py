"""The paper's training procedure (its section 3.1). `supervisor` logs, saves, validates and stops beside it."""

from collections.abc import Sequence
from pathlib import Path

from insightface_cb.data.manifest import Manifest
from insightface_cb.specs import Training
from insightface_cb.system.devices import CPU
from insightface_cb.system.hardware import cores
from insightface_cb.training import schedule
from insightface_cb.training.batches import Batches
from insightface_cb.training.engine import Engine
from insightface_cb.training.process_group import ProcessGroup
from insightface_cb.training.state import for_micro_batches, initial_state
from insightface_cb.training.supervisor import Monitoring, supervised

MOST_READERS = 8


def train(
    crops: Manifest,
    folder: Path,
    training: Training,
    engine: Engine,
    devices: Sequence[str],
    group: ProcessGroup,
    monitoring: Monitoring,
) -> None:
    """This worker's share of a training, to its end. The folder has begun, and rank 0's caller holds its lock."""
    on_cpu = devices[0] == CPU
    readers = 1 if on_cpu else min(cores(), MOST_READERS)
    mine = range(group.rank, len(training.micro_batch_sizes), group.size)

    with supervised(folder, training, group, monitoring, on_cpu) as supervisor:
        # The network and a centre for each identity: at random, or as a checkpoint has them.
        network = supervisor.network
        state = supervisor.restore() or initial_state(training, classes=len(crops.names))
        learner = engine(training, for_micro_batches(state, mine), devices[: len(mine)], group, network)
        del state  # the learner has a copy
        start = supervisor.steps_done

        # The images in a random order, each mirrored with probability 0.5.
        batches = Batches(crops, training, network.features, mine).stream(start, readers)
        # The rate is divided by 10 three times.
        rates = schedule.learning_rates(training, start, supervisor.losses)

        for step, batch, rate in zip(range(start, training.steps), batches, rates, strict=True):
            # Embed the batch, take the loss of Eq. 1 or Eq. 2, and descend by SGD with momentum and weight decay.
            learner.step(batch, rate, schedule.margin(training, step))
            supervisor.after_step(step + 1, learner, rate)
