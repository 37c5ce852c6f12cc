"""WebDataset shards: tar files in which `<key>.jpg` is an image and the adjacent `<key>.cls` its class."""

import gzip
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path
from typing import IO, Any

from insightface_cb.errors import UserError
from insightface_cb.formats import text

SUFFIXES = (".tar", ".tar.gz", ".tgz")
MAX_MEMBER = 64 << 20
_MAX_HEADERS = 1 << 20
_GZIP = b"\x1f\x8b"
_Member = tuple[str, bytes | None]  # a name, and the content if it was wanted


class _StrictMember(tarfile.TarInfo):
    """Python's reader would take a cut or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if str(error) == "end of file header":
                raise
            raise tarfile.ReadError(str(error)) from None


class _Metered:
    """A stream that gives only `allowed` more bytes. Python's reader would hold names and sparse maps of any size."""

    def __init__(self, stream: IO[bytes] | gzip.GzipFile) -> None:
        self.allowed = _MAX_HEADERS
        self.seek = stream.seek
        self.tell = stream.tell
        self._stream = stream

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowed:
            raise tarfile.ReadError(f"a file's headers are over the limit of {_MAX_HEADERS >> 20} MiB")
        self.allowed -= size
        return self._stream.read(size)


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def _files(path: Path, stream: Any, wanted: Callable[[str], bool]) -> Iterator[_Member]:
    metered: Any = _Metered(stream)
    with tarfile.TarFile(path, fileobj=metered, tarinfo=_StrictMember) as tar:
        for member in iter(tar.next, None):
            tar.members.clear()  # type: ignore[attr-defined]
            name = member.name.removeprefix("./")
            if not 0 <= member.size <= MAX_MEMBER:  # only now is a PAX or a sparse member's real size known
                raise UserError(f"{path}: {name} is over the limit of {MAX_MEMBER >> 20} MiB. Remove it.")
            metered.allowed = member.size + _MAX_HEADERS
            if not (member.isdir() or any(map(text.is_housekeeping, name.split("/")))):
                if not member.isfile():
                    raise UserError(f"{path}: {name} is a link, and no file. Make the shard with `tar -h`.")
                content = tar.extractfile(member) if wanted(name) else None
                yield name, content.read() if content else None
            metered.allowed = _MAX_HEADERS


def members(path: Path, wanted: Callable[[str], bool]) -> Generator[_Member, None, None]:
    """The name of each file in a shard, and its content if the name is `wanted`. One is in memory at a time."""
    with path.open("rb") as file:
        compressed = file.read(2) == _GZIP  # downloads are often unpacked on the way, and keep their name
    try:
        with gzip.open(path) if compressed else path.open("rb") as stream:
            yield from _files(path, stream, wanted)
            while block := stream.read(1 << 20):  # gzip checks its sum at the end
                if block.strip(b"\0"):
                    raise tarfile.ReadError("there is data after its end")
    except UserError:
        raise
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is cut off or damaged ({error}). Copy it again.") from None


def _is_class(name: str) -> bool:
    return name.lower().endswith(".cls")


def has_classes(path: Path) -> bool:
    """Whether an archive starts like a shard."""
    try:
        with closing(members(path, lambda _: False)) as files:
            return any(_is_class(name) for name, _ in islice(files, 8))
    except UserError:
        return False


def _key(member: _Member) -> tuple[str, str]:
    """WebDataset's own: `a.input.jpg` and `a.cls` share it."""
    folder, _, name = member[0].rpartition("/")
    return folder, name.partition(".")[0]


def _groups(files: Iterable[_Member]) -> Iterator[list[_Member]]:
    """The files of each sample. Where many share a key, as `m.0a_1.jpg` and `m.0a_2.jpg` do, whole names count."""
    for _, sharing in groupby(files, key=_key):
        first = list(islice(sharing, 3))
        if len(first) < 3:
            yield first
            continue
        for _, group in groupby(chain(first, sharing), key=lambda member: member[0].rpartition(".")[0]):
            yield list(islice(group, 3))


def samples(path: Path, left_out: Callable[[str], None]) -> Iterator[tuple[str, str]]:
    """The class and the member name of each image. `left_out` gets the name of every other file."""

    def images_and_classes() -> Iterator[_Member]:
        for name, content in members(path, _is_class):
            if (_is_class(name) or text.is_image(name)) and not name.rpartition("/")[2].startswith("."):
                yield name, content
            else:
                left_out(f"{path.name}#{name}")

    seen: set[int] = set()
    for files in _groups(images_and_classes()):
        pictures = [name for name, content in files if content is None]
        classes = [content.decode(errors="replace").strip() for _, content in files if content is not None]
        if len(pictures) != 1 or len(classes) != 1 or not classes[0].isprintable() or not classes[0]:
            raise UserError(
                f"{path}: {files[0][0]} is no part of a sample of one image and its class. In a WebDataset shard, "
                "`a.jpg` lies next to `a.cls`, with its class. If this is an archive of folders, unpack it first."
            )
        if hash(pictures[0]) in seen:
            raise UserError(f"{path} holds {pictures[0]} twice. Give each sample a name of its own.")
        seen.add(hash(pictures[0]))
        yield classes[0], pictures[0]
