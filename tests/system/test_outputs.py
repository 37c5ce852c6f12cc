import os
import shutil
import stat
from pathlib import Path

import pytest

from insightface_cb.errors import UserError
from insightface_cb.system import files, outputs


def write(folder, **contents):
    with outputs.output_folder(Path(folder), "crops") as stage:
        for name, text in contents.items():
            (stage / name).write_text(text)
        return stat.S_IMODE(stage.parent.stat().st_mode)


def test_a_changed_file_is_kept_even_with_its_size_and_time():
    write("out", a="one", b="two")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    write("copy", a="new")
    before = os.stat("out/b")
    Path("out/b").write_text("owt")
    os.utime("out/b", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"changed after we wrote them \(b\)"):
        write("out", a="new")
    assert Path("out/b").read_text() == "owt"


def test_what_has_no_stamp_is_kept():
    Path("out").mkdir()
    Path("out/a").write_text("one")
    files.write_record(Path("out", files.MARKER), "crops", {"files": ["a"]})
    with pytest.raises(UserError, match=r"release 0\.1\.0.*\(a\)"):
        write("out", a="new")
    Path("page.html").write_bytes(b"head, edited")
    with pytest.raises(UserError, match="Move it away"):
        outputs.write_output(Path("page.html"), b"head", b"head")
    assert (Path("out/a").read_text(), Path("page.html").read_text()) == ("one", "head, edited")


def test_a_replacement_is_private_while_written_and_keeps_the_permissions():
    write("out", a="one")
    for path, mode in (("out", 0o750), ("out/a", 0o600), (f"out/{files.MARKER}", 0o640)):
        os.chmod(path, mode)
    assert write("out", a="two", b="new") == 0o700
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in ("out", "out/a", "out/b")] == [0o750, 0o600, 0o640]
    assert os.listdir() == ["out"]


def test_a_sealed_file_cannot_be_claimed_once_it_is_changed():
    for text in ("one", "two"):
        outputs.claim(Path("out"), "results", ["table.md"])
        Path("out/table.md").write_text(text)
        outputs.seal(Path("out"), "results", ["table.md"])
    Path("out/table.md").write_text("mine")
    with pytest.raises(UserError, match="changed after"):
        outputs.claim(Path("out"), "results", ["table.md"])


def test_a_single_file_is_replaced_only_while_it_is_as_written():
    path = Path("list.csv")
    outputs.write_output(path, b"head\na\n", b"head")
    outputs.write_output(path, b"head\nb\n", b"head")
    path.write_bytes(b"head\nb\nmine\n")
    with pytest.raises(UserError, match="changed since"):
        outputs.write_output(path, b"head\nc\n", b"head")
    assert path.read_bytes().endswith(b"mine\n")


def test_a_second_writer_is_refused():
    with (
        files.locked(Path("out")),
        pytest.raises(UserError, match="Another process"),
        files.locked(Path("out"), wait=False),
    ):
        pass
