"""The kvstore that sums gradients over devices and machines. Run as a module, it is the server or the scheduler."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from insightface_cb.engines.mxnet.framework import mxnet
from insightface_cb.training.process_group import ProcessGroup, free_port

_Controller = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)


def _start(role: str, group: ProcessGroup) -> None:
    """Start a process that ends with this one, and whose end ends this one."""
    process = subprocess.Popen([sys.executable, "-m", __name__, role], stdin=subprocess.PIPE)

    def watch() -> None:
        process.wait()
        group.abort(f"The kvstore's {role}")

    threading.Thread(target=watch, daemon=True).start()


def create(group: ProcessGroup, devices: int) -> Any:
    """None for one device alone. For several workers, the server and the scheduler run beside rank 0."""
    if group.size == 1:
        return mxnet.kv.create("device") if devices > 1 else None
    port = group.gather(free_port(group.host) if group.leads else None)[0]
    os.environ.update(
        DMLC_ROLE="worker",
        DMLC_PS_ROOT_URI=group.host,
        DMLC_PS_ROOT_PORT=str(port),
        DMLC_NUM_SERVER="1",
        DMLC_NUM_WORKER=str(group.size),
        DMLC_NODE_HOST=group.address,  # listen only where the others reach us
    )
    if group.leads:
        _start("scheduler", group)
        _start("server", group)
    return mxnet.kv.create("dist_sync")


def _end_with_parent() -> None:
    os.read(0, 1)  # sys.stdin would hold its lock, and Python then aborts at a normal exit
    os._exit(0)


def _serve(role: str) -> None:
    """MXNet's own server starts on import, and unpickles the commands that it is sent. This one ignores them."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["DMLC_ROLE"] = role
    store = mxnet.kv.create("dist")
    ignore = _Controller(lambda *_: None)
    mxnet.base.check_call(mxnet.base._LIB.MXKVStoreRunServer(store.handle, ignore, None))


if __name__ == "__main__":
    _serve(sys.argv[1])
