"""We read back whatever we write, or refuse it before anything changes."""

import csv
import os
import shutil
import tempfile
import unicodedata
from pathlib import Path

import pytest
from helpers import face
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from insightface_cb.data.exclusions import read_exclusions
from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.formats import images

# All of Unicode, and more often what means something to a table, a path or a spreadsheet.
TRICKY = [*" \t\xa0\u2028\x85\ufeff\u0308,;|\"'#=+-@.0", "identity", "path", "name", ".jpg", ".tar#", "#recycle"]
UNLISTABLE = "\n\r\\"
letters = st.characters(codec="utf-8", exclude_characters="/\0")
texts = st.lists(st.sampled_from(TRICKY) | st.sampled_from(TRICKY) | letters, min_size=1, max_size=4).map("".join)
file_names = texts | st.builds("{}{}a".format, texts, st.sampled_from(UNLISTABLE))


def spelled(name):
    """A name by the rule in docs/formats.md."""
    composed = unicodedata.normalize("NFC", name)
    return "".join(" " if each.isspace() or each < " " or each == "\x7f" else each for each in composed).strip()


@given(st.lists(st.tuples(texts | file_names, file_names, texts), min_size=1, max_size=4))
@settings(max_examples=150)
def test_a_manifest_comes_back_as_it_was_or_is_refused_at_once(rows):
    rows = [(name, f"{folder}/{stem}.jpg") for name, folder, stem in rows if folder != "."]
    assume(rows)
    if any(sign in path for _, path in rows for sign in UNLISTABLE):
        with pytest.raises(UserError, match="Rename it"):
            Manifest.from_rows(rows, Path())
        return
    Manifest.from_rows(rows, Path()).write(Path("m.csv"))
    assert list(read_manifest(Path("m.csv"), complete=False).rows()) == [(spelled(name), path) for name, path in rows]
    with Path("m.csv").open(newline="") as file:
        assert not any(cell.startswith(("=", "@", "\t")) for row in csv.reader(file) for cell in row)


@given(st.lists(texts.map(spelled).filter(bool), min_size=1, max_size=4))
@settings(max_examples=150)
def test_everybody_in_a_list_of_ours_is_left_out(names):
    Manifest.from_rows(((name, "1.jpg") for name in names), Path()).write(Path("m.csv"))
    assert read_exclusions([Path("m.csv")], [*names, "somebody else"]).identities == set(names)


def photos_of(source, **options):
    manifest = open_source(source, **options)
    return sorted(zip(manifest.identities(), map(ImageReader(manifest).read, range(len(manifest))), strict=True))


@given(people=st.lists(texts, min_size=3, max_size=3, unique_by=spelled), stem=texts, project=texts)
@example(people=[" Ann", "Bo ", "=Cy"], stem=" 1", project="a.tar#b")
@settings(max_examples=5)
def test_people_keep_their_photos_through_every_command_and_a_move(cli, onnx_model, people, stem, project):
    assume(not any(name.startswith(".") or name == "#recycle" or not spelled(name) for name in [*people, f"{stem}x"]))
    assume(not any(sign in name for name in [*people, stem, project] for sign in UNLISTABLE))
    old, new = Path(tempfile.mkdtemp(dir="."), f"p{project}").resolve(), Path(tempfile.mkdtemp(dir="."), "moved")
    expected = []
    for person, name in enumerate(people):
        (old / "photos" / name).mkdir(parents=True)
        expected.append((spelled(name), images.encode(face(person, 1))))
        (old / "photos" / name / f"{stem}.jpg").write_bytes(expected[-1][1])
    expected.sort()

    cli("align", old / "photos", old / "crops")
    cli("pack", old / "crops", old / "pack")
    cli("embed", old / "photos", old / "vectors", "--model", onnx_model)
    cli("audit", old / "vectors", old / "audit")
    for written in ("crops", "pack", "pack/manifest.csv", "vectors/manifest.csv", "audit/kept.csv"):
        assert photos_of(old / written) == expected, written

    shutil.move(old, new)
    cli("audit", new / "vectors", new / "again", "--images", new / "photos")
    assert photos_of(new / "again/kept.csv") == expected
    for root in (new, new / "photos"):
        assert photos_of(new / "audit/kept.csv", root=root) == expected


@pytest.mark.parametrize(
    ("name", "cause"), [("a\nb", "line break"), ("a\\b", "backslash"), (os.fsdecode(b"Zo\xeb"), "not UTF-8")]
)
def test_a_name_that_no_list_can_hold_is_refused_before_anything_is_written(cli, own_crops, onnx_model, name, cause):
    shutil.copy(next(own_crops.glob("*/*.jpg")), own_crops / "Person_A" / f"{name}.jpg")
    assert cause in cli.fails("audit", own_crops, "out", "--model", onnx_model)
    assert not Path("out").exists()


def test_a_root_never_gives_one_person_anothers_photo():
    Path("new/Ann").mkdir(parents=True)
    Path("new/Ann/1.jpg").write_bytes(b"Ann's")
    Path("m.csv").write_text("identity,path\nAnn,/old/Ann/1.jpg\nBo,/old/Bo/1.jpg\n")
    assert list(open_source("m.csv", root="new").iter_paths()) == ["Ann/1.jpg", "Bo/1.jpg"]
    with pytest.raises(UserError, match="does not hold the photos"):
        open_source("m.csv", root="new/Ann")
