"""A device, uploads to it, and the process group that sums gradients."""

import datetime
import fcntl
import os
import socket
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor, distributed

from insightface_cb.errors import UserError, first_line, option
from insightface_cb.system.devices import CPU, gpu_number
from insightface_cb.system.progress import note
from insightface_cb.training.process_group import ProcessGroup, is_loopback

_SIOCGIFADDR = 0x8915
_PATIENCE = datetime.timedelta(hours=1)  # compiling may take minutes, and the group's own watch notices a dead worker


def open_device(name: str) -> torch.device:
    if name == CPU:
        return torch.device("cpu")
    try:
        device = torch.device("cuda", gpu_number(name))
        torch.cuda.set_device(device)
        torch.ones(1, device=device).add_(1).item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"PyTorch {torch.__version__} cannot use {name} ({first_line(error)}). Its CUDA build must suit "
            f"the driver and the card: see docs/installing.md. Or use {option('devices', CPU)}."
        ) from None
    torch.backends.cudnn.benchmark = True
    return device


@cache
def can_compile(device: torch.device) -> bool:
    """Whether a small function compiles and runs. Triton needs a C compiler and `Python.h`, and refuses a 1080 Ti."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.ones(8, device=device)).sum().item()
    except Exception as error:  # the compilers' errors share no narrower class
        reason = first_line(getattr(error, "inner_exception", error))
        note(
            f"PyTorch cannot compile here ({reason}), so it trains eagerly, which may be slower. Compiling "
            "needs a C compiler, Python.h (`apt install gcc python3-dev`) and a GPU of compute capability 7.0 or later."
        )
        return False
    return True


class Uploader:
    """On a GPU, copies run on a stream of their own, beside the steps that are still queued."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if self._stream is None:
            return tensor
        with torch.cuda.stream(self._stream):
            uploaded = tensor.pin_memory().to(self._device, non_blocking=True)
        computing = torch.cuda.current_stream(self._device)
        computing.wait_stream(self._stream)
        uploaded.record_stream(computing)  # or the next upload could take its memory too early
        return uploaded


def _rendezvous(group: ProcessGroup) -> distributed.Store:
    """Rank 0's store listens on rank 0's address alone. By default it would on all."""
    if not group.leads:
        return distributed.TCPStore(group.host, group.gather(None)[0], group.size, False, _PATIENCE)
    listener = socket.create_server((group.host, 0))
    port = group.gather(listener.getsockname()[1])[0]
    return distributed.TCPStore(group.host, port, group.size, True, _PATIENCE, master_listen_fd=listener.detach())


def _interface_with(address: str) -> str | None:
    """The network interface whose first address this is. Only Linux answers."""
    with socket.socket() as probe:
        for _number, name in socket.if_nameindex():
            with suppress(OSError):  # it has none
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def join_group(group: ProcessGroup, device: torch.device) -> None:
    if is_loopback(group.host):
        _number, loopback = socket.if_nameindex()[0]
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    elif interface := _interface_with(group.address):  # gloo would listen on what this machine's name resolves to
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = _rendezvous(group)
    distributed.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=_PATIENCE)
