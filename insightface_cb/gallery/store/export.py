"""A gallery for other programs: its lists, and a faiss index."""

from dataclasses import dataclass
from pathlib import Path

from insightface_cb.errors import UserError, option
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery.store.folder import Folder
from insightface_cb.gallery.store.lists import write_lists
from insightface_cb.system import files, outputs


@dataclass(frozen=True)
class ExportedGallery:
    folder: Path  # of the lists
    index: Path | None
    identities: int
    vectors: int
    contested: list[str]  # they are in the index, and a match with one of them must get no name


def export(gallery: Path, out: Path | None, source_vectors: bool) -> ExportedGallery:
    """Without `out`, only the lists, in the gallery's own folder."""
    folder = Folder(gallery)
    if out is None or out.resolve() == gallery.resolve():
        if source_vectors:
            raise UserError(f"{option('source_vectors', True)} needs another folder to write them to.")
        folder.write_lists()
        out = None
    elif out.resolve().is_relative_to(gallery.resolve()):
        raise UserError(f"{out} is inside the gallery, where `remove` would not reach it. Choose another folder.")
    with folder.reading() as view:
        snapshot = view.snapshot()
        if out:
            import faiss

            with outputs.output_folder(out, "faiss index", [gallery]) as stage:
                (stage / "index.faiss").write_bytes(faiss.serialize_index(snapshot.to_faiss()).data)
                write_csv(stage / "identities.csv", ("id", "identity"), enumerate(snapshot.names))
                write_lists(stage, view, source_vectors=source_vectors)
                if source_vectors:
                    files.write_record(stage / "source" / "meta.json", "embeddings", {"model": view.header.model})
    contested = [str(name) for name, flag in zip(snapshot.names, snapshot.contested, strict=True) if flag]
    index = out / "index.faiss" if out else None
    return ExportedGallery(out or gallery, index, len(snapshot.names), len(snapshot.vectors), contested)
