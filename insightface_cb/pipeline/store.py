"""Results stored by content, so that tables share models and a rerun does only what is missing."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from insightface_cb.data import image_hashes
from insightface_cb.system import files, outputs

# Raise a step's number when its results change. The keys of the steps after it change with it.
VERSIONS = {"stand-in": 1, "packs": 1, "models": 1, "scores": 2, "embeddings": 1, "trials": 2, "held-out": 1}


@dataclass(frozen=True)
class Store:
    root: Path

    def place(self, step: str, *inputs: object) -> Path:
        """The folder for a step's result. `inputs` are its spec and its inputs' keys: never a path or a device."""
        return self.root / step / files.digest([VERSIONS[step], *inputs])

    @property
    def cache(self) -> Path:
        """For what can be deleted at any time at no cost but time."""
        return self.root / "cache"

    def hashes(self, key: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        """The hashes of the crops that `key` names, from the cache or else from `make`."""
        path = self.cache / f"hashes-{files.digest([image_hashes.VERSION, key])}.npy"
        with files.locked(path):
            if not path.exists():
                with files.atomic_file(path) as file:
                    np.save(file, make())
        return np.load(path)

    def ensure(self, folder: Path, make: Callable[[Path], object]) -> Path:
        """Have `make` fill an empty folder that then becomes `folder`, unless that exists. One process makes it."""
        if not folder.exists():
            with files.locked(folder):
                if not folder.exists():
                    with outputs.staged(folder, folder.parent.name) as stage:
                        make(stage)
        return folder
