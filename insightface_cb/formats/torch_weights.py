"""A `state_dict` that PyTorch saved, read without PyTorch and without running anything in it.

The file is a zip archive with a pickle, whose tensors point at the archive's other members.
"""

import math
import pickle
import zipfile
from collections import OrderedDict
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from insightface_cb.errors import UserError

_BACKBONE = "state_dict_backbone"  # in arcface_torch's checkpoints, beside the class centres and the optimiser
_BFLOAT16 = "<u2"  # the upper half of a float32
_STORAGES = {
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "DoubleStorage": "<f8",
    "BFloat16Storage": _BFLOAT16,
    "LongStorage": "<i8",
}


class _Tensor(NamedTuple):
    """Where a tensor's numbers are. Only the backbone's are read: a checkpoint's class centres can take gigabytes."""

    storage: tuple[Any, ...]  # "storage", the type, the member's name, …
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Skipped:
    """Takes the place of any other class or function that the pickle names, and drops whatever it is given."""

    def __init__(self, *_: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = __init__


class _TensorUnpickler(pickle.Unpickler):
    """It can make nothing but plain containers and stand-ins. Each of those is new, as a pickle can alter it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        return type(f"{module}.{name}", (_Skipped,), {})

    def persistent_load(self, identifier: Any) -> Any:
        return identifier


def _tensors(loaded: object) -> dict[str, _Tensor]:
    if isinstance(loaded, dict):
        loaded = loaded.get(_BACKBONE, loaded)
    if not isinstance(loaded, dict):
        raise ValueError(f"it holds a {type(loaded).__name__}")
    for name, value in loaded.items():
        if not isinstance(value, _Tensor):
            raise ValueError(f"its {name} is {type(value).__name__}, and no tensor")
    return {str(name): tensor for name, tensor in loaded.items()}


def _arrays(archive: zipfile.ZipFile, index: str) -> dict[str, np.ndarray]:
    @cache
    def storage(kind: str, member: str) -> np.ndarray:
        if kind not in _STORAGES.values():
            raise ValueError("it holds a tensor of an unknown type")
        values = np.frombuffer(archive.read(f"{index.removesuffix('.pkl')}/{member}"), kind)
        return (values.astype("<u4") << 16).view("<f4") if kind == _BFLOAT16 else values

    arrays: dict[str, np.ndarray] = {}
    for name, tensor in _tensors(_TensorUnpickler(archive.open(index)).load()).items():
        values = storage(*tensor.storage[1:3])
        if math.prod(tensor.shape) > values.size:
            raise ValueError("a tensor is larger than its storage")
        start = tensor.offset * values.itemsize
        steps = [stride * values.itemsize for stride in tensor.strides]
        arrays[name] = np.ndarray(tensor.shape, values.dtype, values, start, steps)  # checks the bounds
    return arrays


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """A network's arrays, saved alone or as the backbone in a checkpoint of arcface_torch."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > 2 * path.stat().st_size:
                raise ValueError("it is compressed, which PyTorch's files are not")
            indexes = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if len(indexes) != 1:
                raise ValueError("it is another kind of archive")
            return _arrays(archive, indexes[0])
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(
            f"{path} is not a PyTorch state_dict that we can read ({error}). "
            "Save the backbone alone, with torch.save(backbone.state_dict(), path) in PyTorch 1.6 or later."
        ) from None
