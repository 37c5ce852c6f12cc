"""A gallery's folder: its database, and lists that are there only while they are true.

Every operation has a connection of its own, so threads and forked processes share none, and a rebuild is noticed.
"""

import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from sqlite3 import Connection

from insightface_cb.errors import UserError
from insightface_cb.gallery.contents import Contents, Refusal
from insightface_cb.gallery.store.database import VERSION, Database, connect, copy_into, transaction
from insightface_cb.gallery.store.lists import FAILED, LISTS, write_failed, write_lists
from insightface_cb.system import files, outputs

KIND = "gallery"
DATABASE, META = "gallery.sqlite", "meta.json"
_OF_EARLIER_VERSIONS = (
    "pruned.png",
    "calibration.json",
    "source/features.npy",
    "source/state.npy",
    "source/order.npy",
    "source/meta.json",
)
_DERIVED = (*LISTS, FAILED, *_OF_EARLIER_VERSIONS)


def _meta(folder: Path) -> dict:
    outputs.recover(folder)
    return files.read_record(folder / META, KIND, newest=VERSION)


def is_gallery(folder: Path) -> bool:
    return (folder / DATABASE).is_file() or bool(_meta(folder))


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._shown = path
        self._lock = threading.RLock()
        self._earlier: Contents | None = None

    def _connect(self, file: Path | None = None, *, wait: bool = True) -> closing[Connection]:
        uri = f"{(self.path / DATABASE).as_uri()}?mode=rw" if file is None else file.as_uri()
        return closing(connect(uri, self._shown, wait=wait))

    def _of_earlier_version(self) -> Contents | None:
        """None if the folder has a database, which may come at any moment."""
        if (self.path / DATABASE).is_file():
            return None
        from insightface_cb.gallery.store.migration import read_earlier

        meta = _meta(self.path)
        try:
            if not meta:
                raise UserError(f"{self._shown} is not a gallery. Make one with `insightface-cb gallery build`.")
            if meta["version"] == VERSION:
                raise UserError(f"{self._shown} has lost its {DATABASE}. Restore that file, or build it again.")
            if not self._earlier or self._earlier.header.revision != meta["revision"]:
                self._earlier = read_earlier(self.path, meta)
        except (UserError, OSError):
            if (self.path / DATABASE).is_file():
                return None
            raise
        return self._earlier

    @contextmanager
    def reading(self) -> Iterator[Contents | Database]:
        earlier = self._of_earlier_version()
        if earlier:
            yield earlier
            return
        with self._connect() as connection, transaction(connection, self._shown):
            yield Database(connection)

    def remember(self, revision: str, fpir: float, threshold: float) -> None:
        """Keep a threshold, unless the folder is busy, read-only or of an earlier version."""
        with (
            suppress(UserError, OSError),
            files.locked(self.path, wait=False),
            self._connect(wait=False) as connection,
            transaction(connection, self._shown),
        ):
            Database(connection).remember(revision, fpir, threshold)

    def check_claim(self) -> None:
        """Refuse a folder that is someone else's, or in which the owner has changed one of our lists."""
        present = [name for name in _DERIVED if (self.path / name).exists()]
        if present or not (self.path / DATABASE).is_file():
            outputs.check_claim(self.path, KIND, present)

    def _clear_leftovers(self) -> None:
        """What a killed writer left, of this release or an earlier one, may hold someone who is to be removed."""
        resolved = self.path.resolve()
        shutil.rmtree(resolved / ".partial", ignore_errors=True)
        for ending in ("partial", "replaced"):
            shutil.rmtree(resolved.with_name(f".{resolved.name}.{ending}"), ignore_errors=True)
        for name in (files.MARKER, META):
            (resolved / f".{name}.partial").unlink(missing_ok=True)
        if (self.path / DATABASE).is_file() and _meta(self.path).get("version") != VERSION:
            self._finish_replacing()

    @contextmanager
    def _staging(self) -> Iterator[Path]:
        """A folder for new files, which nobody else can look into. Only one writer is here at a time."""
        with self._lock, files.locked(self.path):
            outputs.recover(self.path)
            self.check_claim()
            is_new = not self.path.exists()
            if not (self.path / files.MARKER).exists() and not (self.path / DATABASE).exists():
                outputs.claim(self.path, KIND, [DATABASE, META])
            self._clear_leftovers()
            stage = self.path / ".partial"
            try:
                stage.mkdir(mode=0o700)
                yield stage
            finally:
                shutil.rmtree(stage, ignore_errors=True)
                if is_new and not is_gallery(self.path):
                    outputs.remove_ours(self.path, KIND)

    def _remove(self, names: Sequence[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self.path / "source").rmdir()

    def _move_in(self, stage: Path, name: str) -> None:
        """The file takes after the one that it replaces, or else after the others."""
        target = self.path / name
        if not target.parent.exists():
            target.parent.mkdir()
            files.inherit_access(self.path, target.parent)
        models = [path for path in (target, self.path / DATABASE, self.path / META) if path.exists()]
        files.flush(stage / name)
        if models:
            files.inherit_access(models[0], stage / name)
        (stage / name).replace(target)

    def _publish_lists(self, stage: Path) -> None:
        names = [name for name in (*LISTS, FAILED) if (stage / name).exists()]
        if names:
            outputs.claim(self.path, KIND, names, beside=self.path.iterdir())
            for name in names:
                self._move_in(stage, name)
            outputs.seal(self.path, KIND, names)

    def _finish_replacing(self) -> None:
        """The lists go before meta.json is written, as an earlier version there says that some may be left."""
        self._remove(_DERIVED)
        with self._connect() as connection, transaction(connection, self._shown):
            model = Database(connection).header.model
        files.write_record(self.path / META, KIND, {"model": model}, version=VERSION)

    def _publish_database(self, stage: Path) -> None:
        """The one step that replaces a gallery is the rename."""
        if (self.path / DATABASE).is_file():
            self._remove(_DERIVED)
            with suppress(UserError), self.reading():  # plays back a killed change's journal, which must not stay
                pass
        (self.path / f"{DATABASE}-journal").unlink(missing_ok=True)
        self._move_in(stage, DATABASE)
        files.flush(self.path)
        self._finish_replacing()
        self._earlier = None

    @contextmanager
    def writing(self, failed: Sequence[Refusal] | None = None) -> Iterator[Database]:
        """One transaction. `failed`, as it is when the block ends, becomes failed.csv.

        A gallery of an earlier version is changed in a new database, which takes its place only if all goes well.
        """
        self._of_earlier_version()  # says what is wrong, before a lock makes the folders above it
        with self._staging() as stage:
            earlier = self._of_earlier_version()
            with self._connect(stage / DATABASE if earlier else None) as connection:
                if earlier:  # without its scale, so that the robust method of today samples everybody again
                    copy_into(connection, replace(earlier, header=replace(earlier.header, scale=None)), self._shown)
                with transaction(connection, self._shown):
                    database = Database(connection)
                    revision = database.header.revision
                    yield database
                    write_failed(stage, failed or ())
                    if not earlier and database.header.revision != revision:
                        self._remove(_DERIVED)
                    elif not earlier and failed is not None:
                        self._remove([FAILED])
            if earlier:
                self._publish_database(stage)
            self._publish_lists(stage)

    def create(self, contents: Contents) -> None:
        """Unless another process has just done so."""
        with self._staging() as stage:
            if not is_gallery(self.path):
                with self._connect(stage / DATABASE) as connection:
                    copy_into(connection, contents, self._shown)
                self._publish_database(stage)

    def replace_with(self, view: Contents | Database, failed: Sequence[Refusal], check: Callable[[], None]) -> None:
        """Write a whole gallery. `check` runs when nobody else can write, and raises if the old one must stay."""
        with self._staging() as stage:
            check()
            with ThreadPoolExecutor(1) as pool, self._connect(stage / DATABASE) as connection:
                lists = pool.submit(write_lists, stage, view)
                if isinstance(view, Database):  # its connection does one thing at a time
                    lists.result()
                copy_into(connection, view, self._shown)
                lists.result()
            write_failed(stage, failed)
            self._publish_database(stage)
            self._publish_lists(stage)

    def write_lists(self) -> None:
        if self._of_earlier_version():
            return  # such a folder always has them
        with self._staging() as stage:
            with self.reading() as view:
                write_lists(stage, view)
            self._publish_lists(stage)
