"""The processes of one training: their ranks, small messages between them, and a watch that ends all when one dies.

The engine carries the gradients, but may hang when a worker goes. So every worker also keeps a plain connection to
rank 0, and exits when that breaks.
"""

import ipaddress
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from insightface_cb.errors import INTERRUPTED, PEER_STOPPED, Interrupted, UserError, option
from insightface_cb.system.progress import note

LOOPBACK = "127.0.0.1"
_DEFAULT_PORT = 29500
JOIN_SECONDS = 300
_BYE = b"bye\n"
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}  # notices a dead machine in about 25 seconds


@dataclass(frozen=True)
class Ranks:
    """Worker `rank` of `size`. They meet at rank 0's `host`, on the port after `port`, which torchrun itself uses."""

    rank: int = 0
    size: int = 1
    host: str = LOOPBACK
    port: int = _DEFAULT_PORT


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def free_port(host: str) -> int:
    with socket.create_server((host, 0)) as server:
        return server.getsockname()[1]


def ranks_on_this_machine(size: int) -> list[Ranks]:
    port = free_port(LOOPBACK) - 1
    return [Ranks(rank, size, LOOPBACK, port) for rank in range(size)]


def started_among_others() -> bool:
    """Whether a launcher started several copies of this process."""
    size = os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or ""
    return size.isdigit() and int(size) > 1


def _from_slurm() -> Ranks:
    env = os.environ
    rank = int(env["SLURM_PROCID"])
    host = env.get("MASTER_ADDR")
    if not host and env.get("SLURM_STEP_NUM_NODES") == "1":
        host = LOOPBACK
    if not host:
        nodes = env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]
        host = subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]
    port = 20000 + 2 * (int(env["SLURM_JOB_ID"]) % 5000)
    return Ranks(rank, int(env["SLURM_NTASKS"]), host, int(env.get("MASTER_PORT", port)))


def read_ranks() -> Ranks:
    env = os.environ
    try:
        if "WORLD_SIZE" in env:
            port = int(env.get("MASTER_PORT", _DEFAULT_PORT))
            on_one_machine = env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]
            host = LOOPBACK if on_one_machine else env["MASTER_ADDR"]
            ranks = Ranks(int(env["RANK"]), int(env["WORLD_SIZE"]), host, port)
        else:
            ranks = _from_slurm()
    except (KeyError, ValueError) as error:
        raise UserError(
            f"{option('distributed', True)} finds no ranks ({error}). "
            "Start it with srun or torchrun, or set RANK, WORLD_SIZE and MASTER_ADDR."
        ) from None
    if not 0 <= ranks.rank < ranks.size:
        raise UserError(f"Rank {ranks.rank} is not among {ranks.size} workers. Number them from 0.")
    return ranks


@dataclass
class ProcessGroup:
    """By default, one process alone. `host` is rank 0's address."""

    rank: int = 0
    size: int = 1
    host: str = LOOPBACK
    _links: list[socket.socket] = field(default_factory=list)
    _inboxes: list[queue.Queue[bytes]] = field(default_factory=list)
    _leaving: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def address(self) -> str:
        """Where the others reach this worker."""
        own = self._links[0].getsockname()[0]
        return self.host if is_loopback(own) else own

    @classmethod
    def join(cls, ranks: Ranks) -> "ProcessGroup":
        if ranks.size == 1:
            return cls()
        port = ranks.port + 1
        try:
            group = cls(ranks.rank, ranks.size, socket.gethostbyname(ranks.host))
            if group.leads:
                group._links = _accept(_listening_address(ranks.host, group.host), port, group.size - 1)
            else:
                group._links = [_connect(group.host, port)]
        except OSError as error:
            raise UserError(
                f"Worker {ranks.rank} of {ranks.size} could not meet the others at {ranks.host}:{port} ({error}). "
                "Start them all together, and check MASTER_ADDR and MASTER_PORT."
            ) from None
        for link in group._links:
            group._watch(link)
        # Rank 0's address is the one at which other machines have reached it.
        ends = [link.getsockname()[0] for link in group._links]
        group.host = group.gather(min(ends, key=is_loopback))[0]
        return group

    def _watch(self, link: socket.socket) -> None:
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            if hasattr(socket, name):
                link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        inbox: queue.Queue[bytes] = queue.Queue()
        self._inboxes.append(inbox)

        def watch() -> None:
            try:
                for line in link.makefile("rb"):
                    inbox.put(line)
                    if line == _BYE and not self.leads:
                        return
            except OSError:
                pass
            self.abort("Another worker")

        threading.Thread(target=watch, daemon=True).start()

    def abort(self, who: str) -> None:
        """End this process because `who` has ended, unless the training is over."""
        if not self._leaving:
            note(f"error: {who} has stopped, so worker {self.rank} stops too. Repeat the command to resume.")
            os._exit(PEER_STOPPED)  # the main thread may be stuck inside the engine

    def _send(self, value: object) -> None:
        for link in self._links:
            link.sendall(json.dumps(value).encode() + b"\n")

    def gather(self, value: Any) -> list[Any]:
        """Wait for every worker, and return their values by rank. They travel as JSON."""
        if not self.leads:
            self._send([self.rank, value])
            return _receive(self._inboxes[0])
        by_rank = {0: value, **dict(map(_receive, self._inboxes))}
        if sorted(by_rank) != list(range(self.size)):
            raise UserError(f"Two of the {self.size} workers have the same rank. Number them from 0.")
        values = [by_rank[rank] for rank in range(self.size)]
        self._send(values)
        return values

    def wait_for_all(self) -> None:
        self.gather(None)

    def agree(self, what: str, value: object) -> None:
        """Wait for every worker, and stop unless all hold the same `value`."""
        if len({json.dumps(other) for other in self.gather(value)}) > 1:
            raise UserError(f"The workers differ in {what}. Give all the same command, and one shared output folder.")

    def leave(self, code: int) -> NoReturn:
        """End the process: with the others, or at once after an error. An ordinary exit would wait in the engine."""
        sys.stdout.flush()
        if code in (0, INTERRUPTED):
            if self.leads:
                for inbox in self._inboxes:
                    inbox.get()
                self._leaving = True
            for link in self._links:
                with suppress(OSError):
                    link.sendall(_BYE)
            if not self.leads:
                self._inboxes[0].get()
        os._exit(code)


def _receive(inbox: queue.Queue[bytes]) -> Any:
    line = inbox.get()
    if line == _BYE:  # it was stopped outside the loop, where the workers stop together
        inbox.put(line)
        raise Interrupted("Another worker was stopped. Repeat the command to go on.")
    return json.loads(line)


def _listening_address(name: str, resolved: str) -> str:
    """Debian maps a machine's own name to 127.0.1.1, which the others do not see. Then listen on all addresses."""
    means_loopback = name in (resolved, "localhost")
    return "" if is_loopback(resolved) and not means_loopback else resolved


def _accept(host: str, port: int, count: int) -> list[socket.socket]:
    with socket.create_server((host, port)) as server:
        server.settimeout(JOIN_SECONDS)
        return [server.accept()[0] for _ in range(count)]


def _connect(host: str, port: int) -> socket.socket:
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            return socket.create_connection((host, port), timeout=10)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
