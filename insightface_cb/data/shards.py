"""The images of WebDataset shards. A compressed shard can be read only from its start, so they are fetched together."""

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.errors import UserError
from insightface_cb.formats import webdataset
from insightface_cb.system.buffers import Spool
from insightface_cb.system.progress import Progress


class ShardReader(ImageReader):
    """Copies all of a manifest's images to `spool`, in one pass over the shards that hold any."""

    def __init__(self, manifest: Manifest, spool: Spool) -> None:
        super().__init__(manifest)
        if (self.shard_of < 0).any():
            raise UserError("The manifest lists images in shards beside others. List only one kind.")
        self._spool = spool
        progress = Progress("reading shards", len(manifest))
        for index, shard in enumerate(self.shards):
            rows = np.flatnonzero(self.shard_of == index)
            names = (path.removeprefix(f"{shard}#") for path in manifest.paths_at(rows).to_pylist())
            row_of = dict(zip(names, rows.tolist(), strict=True))
            for name, content in webdataset.members(manifest.root / shard, row_of.__contains__):
                if content is not None:
                    self._spool.write(row_of.pop(name), content)
                    progress.advance(1)
            if row_of:
                raise UserError(
                    f"{manifest.root / shard} does not hold {min(row_of)}. The manifest belongs to other shards."
                )

    def read(self, row: int) -> bytes:
        return self._spool.read(row)
