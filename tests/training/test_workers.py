"""One training in several processes: on loopback, or in network namespaces that lead nowhere else."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from engine_helpers import ENGINES, SMALL, assert_identical
from helpers import free_ports, wait_for, write_bin

from insightface_cb.errors import INTERRUPTED, PEER_STOPPED
from insightface_cb.training import folder as runs
from insightface_cb.training import process_group

OUT = Path("out")


def workers(spawn, pack, *options):
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_ports())}
    command = ("train", pack, OUT, *SMALL, "--distributed", *options)
    return [spawn(*command, env={**meeting, "RANK": rank}) for rank in "01"]


@pytest.mark.parametrize("engine", ENGINES)
def test_two_workers_give_one_devices_model_and_survive_a_death_by_resuming(pack, cli, spawn, engine):
    killed = 0 if engine == "mxnet" else 1
    for victim, number in ((killed, signal.SIGKILL), (1, signal.SIGTERM)):
        reached = runs.saved_step(OUT)
        group = workers(spawn, pack, "--engine", engine, "--checkpoint-every", 0)
        wait_for(lambda: runs.saved_step(OUT) >= reached + 3)  # noqa: B023
        group[victim].send_signal(number)
        error = group[1 - victim].communicate(timeout=60)[1]
        assert ("has stopped" if number == signal.SIGKILL else "Saved step") in error
        assert group[1 - victim].returncode == (PEER_STOPPED if number == signal.SIGKILL else INTERRUPTED)
        assert group[victim].wait(60) != 0
    assert [process.wait(240) for process in workers(spawn, pack)] == [0, 0]
    cli("train", pack, "alone", *SMALL, "--engine", engine)
    assert_identical(OUT, "alone")


@pytest.mark.torch
def test_our_command_starts_a_process_for_each_device_and_stops_them_saved(crops, pack, cli, spawn):
    write_bin(Path("pairs.bin"))
    command = ("train", crops, OUT, *SMALL, "--engine", "torch", "--devices", "0,1", "--validate", "pairs.bin")
    process = spawn(*command)
    wait_for(lambda: runs.saved_step(OUT), seconds=240)
    process.terminate()
    assert f"Saved step {process.wait(60) == 130 and runs.saved_step(OUT)} " in process.stderr.read()
    assert len(cli(*command)["validation"]) >= 9
    cli("train", pack, "alone", *SMALL, "--engine", "torch")
    assert_identical(OUT, "alone")


@pytest.mark.torch
def test_torchrun_starts_the_workers(pack, cli):
    options = [*map(str, SMALL), "--steps", "3", "--engine", "torch"]
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports()}",
    ]
    command = [sys.executable, "-m", *launcher, "-m", "insightface_cb", "train", pack, OUT, "--distributed", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("3 steps")) == (0, 1), done.stderr
    cli("train", pack, "alone", *options)
    assert_identical(OUT, "alone")


@pytest.fixture
def on_node(tmp_path):
    """Start a command on node 0 or 1. They share one cable, and each maps its own name to 127.0.1.1, as Debian does."""
    if not (shutil.which("ip") and shutil.which("unshare")):
        pytest.skip("needs iproute2 and unshare")
    spaces = [f"insightface-cb-{os.getpid()}-{node}" for node in (0, 1)]
    steps = [f"netns add {space}" for space in spaces]
    steps.append(f"-n {spaces[0]} link add cable type veth peer name cable netns {spaces[1]}")
    for node, space in enumerate(spaces):
        steps += [f"-n {space} address add 192.0.2.{node + 1}/24 dev cable"]
        steps += [f"-n {space} link set {link} up" for link in ("lo", "cable")]
        hosts = f"127.0.0.1 localhost\n127.0.1.1 node{node}\n192.0.2.{2 - node} node{1 - node}\n"
        (tmp_path / f"hosts{node}").write_text(hosts)
    started = []

    def start(node, *command, env):
        private = ["ip", "netns", "exec", spaces[node], "unshare", "--uts", "--mount", "--propagation", "private"]
        script = f'mount --bind hosts{node} /etc/hosts && hostname node{node} && exec "$@"'
        arguments = [*private, "sh", "-c", script, "sh", *map(str, command)]
        started.append(subprocess.Popen(arguments, env={**os.environ, **env}))
        return started[-1]

    try:
        for step in steps:
            done = subprocess.run(["ip", *step.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"cannot make network namespaces: {done.stderr.strip()}")
        if start(0, "true", env={}).wait():
            pytest.skip("cannot give a namespace its own name and /etc/hosts")
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space], capture_output=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_nodes_meet_though_rank_0s_name_is_loopback_to_itself(on_node, pack, engine):
    options = ["--network=tiny", "--steps=2", "--batch-size=6", "--distributed", f"--engine={engine}"]
    command = [sys.executable, "-m", "insightface_cb", "train", pack, OUT, *options]
    meeting = {"WORLD_SIZE": "3", "MASTER_ADDR": "node0"}
    group = [on_node(node, *command, env={**meeting, "RANK": str(rank)}) for rank, node in enumerate((0, 0, 1))]
    assert [worker.wait(240) for worker in group] == [0, 0, 0]
    assert len(runs.read_losses(OUT)) == 2


@pytest.mark.parametrize(
    "variables",
    [
        "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=node0",
        "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID=7 SLURM_STEP_NUM_NODES=1 SLURM_STEP_NODELIST=node0",
    ],
)
def test_workers_known_to_share_a_machine_meet_on_loopback(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(item.split("=") for item in variables.split()))
    assert process_group.read_ranks().host == "127.0.0.1"


def test_one_of_several_workers_does_not_train_alone(pack, cli, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Add --distributed" in cli.fails("train", pack, OUT, *SMALL)


_STOPPED_EARLY = """
import sys
from insightface_cb.errors import INTERRUPTED, exit_code_of
from insightface_cb.training.process_group import Ranks
from insightface_cb.training.process_group import ProcessGroup
rank, stopped, port = map(int, sys.argv[1:])
group = ProcessGroup.join(Ranks(rank, 2, port=port))
group.leave(INTERRUPTED if rank == stopped else exit_code_of(group.wait_for_all))
"""


@pytest.mark.parametrize("stopped", "01")
def test_a_worker_that_is_stopped_before_the_loop_ends_the_others(stopped):
    port = str(free_ports())
    group = [subprocess.Popen([sys.executable, "-c", _STOPPED_EARLY, rank, stopped, port]) for rank in "01"]
    try:
        assert [worker.wait(60) for worker in group] == [130, 130]
    finally:
        for worker in group:
            worker.kill()
