"""Everything in a source is accounted for: it is used, is housekeeping by a known name, or is reported."""

import io
import re
import tarfile
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.data.landmark_files import read_landmarks
from insightface_cb.data.longtail import read_counts
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.evaluation.pair_lists import read_pair_list
from insightface_cb.faces.alignment import TEMPLATE
from insightface_cb.formats import recordio

PEOPLE = ["Ann", "Bo Li", "Cy", "Zoë", "007"]
HOUSEKEEPING = ["@eaDir/1.jpg/SYNOPHOTO_THUMB_M.jpg", "#recycle/Gone/1.jpg", "$RECYCLE.BIN/S-1/$R1.jpg", "Thumbs.db"]
HOUSEKEEPING += ["._1.jpg", "__MACOSX/a/1.jpg", ".ipynb_checkpoints/1-checkpoint.jpg", ".@__thumb/s1.jpg", ".DS_Store"]

words = st.text("abcdefgh", min_size=2, max_size=5)
strays = st.one_of(
    st.builds("{}{}".format, words, st.sampled_from(["", ".mp4", ".jgp", ".jpg.part", ".pdf", ".CR2"])),
    st.builds(".{}.jpg".format, words),
)
# Two people or more, with two photos or more each.
corpora = st.dictionaries(st.sampled_from(PEOPLE), st.integers(2, 3), min_size=2).map(
    lambda depths: [person for person, depth in depths.items() for _ in range(depth)]
)


def write(files):
    folder = Path(tempfile.mkdtemp(dir="."))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def with_notes(read, *arguments, **options):
    with redirect_stderr(io.StringIO()) as notes:
        return read(*arguments, **options), notes.getvalue()


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content.encode())
            tar.addfile(info, io.BytesIO(content.encode()))
    return buffer.getvalue()


def pack_of(labels):
    buffer = io.BytesIO()
    for key, label in enumerate(labels):
        recordio.write_record(buffer, recordio.encode(key, label, b"image"))
    return buffer.getvalue()


def table(header, rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in [*filter(None, [header]), *rows])


def laid_out(layout, people):
    """The files that hold or label the images of a source."""
    numbered = list(enumerate(people))
    if layout in ("", "images/"):
        return {f"{layout}{person}/{at}.jpg": "" for at, person in numbered}
    if layout == "shard":
        return {f"{at}.{end}": person for at, person in numbered for end in ("input.jpg", "cls")}
    if layout == "pack":
        listing = table(None, [(at, f"{person}/{at}.jpg") for at, person in numbered], "\t")
        return {"file.rec": pack_of([0] * len(people)), "list.txt": listing}
    listing = table(("file_name", "label"), [(f"{at}.jpg", person) for at, person in numbered])
    return {layout: listing, **{str(Path(layout).with_name(f"{at}.jpg")): "" for at, _ in numbered}}


@pytest.mark.parametrize(
    "layout", ["", "images/", "manifest.csv", "metadata.csv", "train/metadata.csv", "shard", "pack"]
)
@given(corpora, st.data())
def test_each_file_is_used_or_housekeeping_or_reported(layout, people, data):
    used = laid_out(layout, people)
    places = st.sampled_from(sorted({"", *(re.sub(r"[^/]*$", "", name) for name in used)}))
    housekeeping = data.draw(st.sets(st.builds(str.__add__, places, st.sampled_from(HOUSEKEEPING)), max_size=3))
    others = data.draw(st.sets(st.builds(str.__add__, places, strays), max_size=5))
    if layout != "shard":
        others |= data.draw(st.sets(st.builds("{}.png".format, words), max_size=2))  # photos of nobody
    files = {**used, **dict.fromkeys(sorted(housekeeping | others), "")}

    manifest, notes = with_notes(open_source, write({"0.tar": tar_of(files)} if layout == "shard" else files))

    assert sorted(manifest.identities()) == sorted(people)
    reported = sum(map(int, re.findall(r"left out (\d+)", notes)))
    assert len(used) + len(housekeeping) + reported == len(files)


@given(
    corpora,
    st.sampled_from(["{}.jpg", "all/{}.jpg", "part{1}/{0}.jpg"]),
    st.builds(str.__add__, words | st.just("metadata"), st.sampled_from([".csv", ".txt", ".tsv"])),
    st.sampled_from([None, ("image", "label"), ("Filename", "Person ID")]),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_a_file_with_the_labels_is_read_or_stops_the_command(people, place, name, header, separator, whole_paths):
    paths = [place.format(at, at % 2) for at in range(len(people))]
    rows = [(path if whole_paths else Path(path).name, person) for path, person in zip(paths, people, strict=True)]
    folder = write({**dict.fromkeys(paths, ""), name: table(header, rows, separator)})
    try:
        outcome = sorted(open_source(folder, flat=True).identities())
    except UserError as error:
        outcome = name in str(error)
    assert outcome in (True, sorted(people))


POINTS = TEMPLATE.ravel().tolist()
# For each kind of table: its header, row k, and how many rows a reader found.
TABLES = {
    "manifest": (("identity", "path"), lambda k, who: (who, f"{who}/{k}.jpg"), lambda path: len(open_source(path))),
    "counts": (("identity", "images"), lambda k, who: (f"{who}{'x' * k}", 50 + k), lambda path: len(read_counts(path))),
    "pairs": (
        ("image1", "image2", "same"),
        lambda k, who: (f"{who}/{k}.jpg", f"{who}/a.jpg", 1),
        lambda path: len(read_pair_list(path).same),
    ),
    "landmarks": (None, lambda k, who: (f"{k}.jpg", *POINTS), lambda path: len(read_landmarks(path)[0])),
}
DAMAGE = [
    lambda fields: fields[:-1],
    lambda fields: fields[1:],
    lambda fields: [*fields[:-1], "unknown"],
    lambda fields: [*fields, "again"],
    lambda fields: [field.replace("jpg", "jgp") for field in fields],
    lambda fields: [field.replace("5", "S") for field in fields],
    lambda fields: [" ".join(fields).replace(".jpg", "")],
]


@pytest.mark.parametrize("kind", TABLES)
@given(corpora, st.sampled_from(",;\t|"), st.data())
def test_each_line_is_a_row_or_a_comment_or_reported(kind, people, separator, data):
    header, row, count_rows = TABLES[kind]
    rows = [list(map(str, row(k, person))) for k, person in enumerate(people)]
    for at in data.draw(st.sets(st.sampled_from([0, 0, 1, -1]), max_size=2)):
        rows[at] = data.draw(st.sampled_from(DAMAGE))(rows[at])
    titles = data.draw(st.lists(st.sampled_from(["Staff photos", "Export of March 2026"]), max_size=1))
    above = "".join(f"{line}\n" for line in [*titles, *data.draw(st.lists(st.sampled_from(["", "# made by hand"])))])
    path = write({"t.csv": above + table(data.draw(st.sampled_from([header, None])), rows, separator)}) / "t.csv"
    try:
        used, notes = with_notes(count_rows, path)
    except UserError as error:
        refusal = str(error)
    else:
        assert used + len(re.findall(r"line \d+", notes)) == len(rows) + len(titles)
        return
    assert "t.csv" in refusal
    assert rows != [list(map(str, row(k, person))) for k, person in enumerate(people)], "a clean file was refused"


def text_file(content):
    return write({"t.csv": content}) / "t.csv"


@pytest.mark.parametrize("first", ["Ada,Ada/front.jgp", "Ada,front", "path,gender", "Ada,Ada/1.jgp,"])
def test_a_first_line_as_wide_as_a_row_is_no_title(first):
    with pytest.raises(UserError, match="line 1"):
        open_source(text_file(f"{first}\nBo,Bo/1.jpg\nCy,Cy/1.jpg\n"))


@pytest.mark.parametrize("first", ["Staff photos, spring", "Employee,Photo", "identity,Bild", "Staff"])
def test_titles_and_headers_that_name_the_person_are_none_of_the_rows(first):
    assert open_source(text_file(f"{first}\nBo,Bo/1.jpg\nCy,Cy/1.jpg\n")).names == ["Bo", "Cy"]


@pytest.mark.parametrize(
    "content",
    [
        "Row Labels,Count of path\nAnn,1250\nBo,40\nCy,7\nDi,3\nGrand Total,1300\n",
        "identity,images\nTOTAL:,1300\nAnn,1250\nBo,40\nCy,7\nDi,3\n",
        "   1250 0000045\n     40 0000099\n      7 0000100\n      3 0000102\n",
        "1250 45\n  40 99\n   7 100\n   3 102\n",
        "Photos\n   1250 Lee, Ann\n     40 Bo\n      7 Cy\n      3 Di Wu\n",
        "Staff photos\nAnn\t1250\nBo Li\t40\nCy\t7\nDi\t3\n",
        "45 1250\n99 40\n100 7\n102 3\n",
    ],
)
def test_counts_as_programs_write_them(content):
    assert read_counts(text_file(content)).tolist() == [1250, 40, 7, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1250 0000045\n40 0000099\n", "line 1: 0000045 looks like an id"),
        ("3,45\n3,99\n7,100\n", "line 1: the identity 3 has several rows"),
        ("a,1250\nb,40\nc,7\nd,3\nGesamt,1300\n", "line 5: this row may be a total"),
        ("a,1250\nb,40\nTotal,1300\n", "line 3: this row may be a total"),
        ("name,age\na,31\nb,40\n", "line 1: name, age is neither a row nor a header"),
    ],
)
def test_counts_with_two_readings_are_refused(content, message):
    with pytest.raises(UserError, match=message):
        read_counts(text_file(content))


def test_a_pair_list_is_never_read_the_wrong_way_round():
    rows = "a/1.jpg,a/2.jpg,{}\na/1.jpg,b/1.jpg,{}\n".format
    for content in ("image1,image2,different\n" + rows(0, 1), "img_a,img_b,Different\n" + rows("same", "yes")):
        assert read_pair_list(text_file(content)).same.tolist() == [True, False]
    assert read_pair_list(text_file("1 a/0.bmp a/1.bmp\n0 a/2.bmp a/3.bmp\n")).same.tolist() == [True, False]
    with pytest.raises(UserError, match="line 1: image1, image2, distance is neither"):
        read_pair_list(text_file("image1,image2,distance\n" + rows(0, 1)))
    with pytest.raises(UserError, match="Swap its 1 and 0"):
        read_pair_list(text_file("image1,image2,label\n" + rows(0, 1)))


@pytest.mark.parametrize(
    "names",
    [
        [f"{at}_{who}_{20 + at}_f.jpg" for at, who in enumerate(["Ann", "Bea", "Cyd"] * 3)],
        [f"{who}_{pose}.jpg" for who in ("Ann", "Bo") for pose in ("front", "side")],
        [f"{who}-{shot:02d}.jpg" for who in range(1, 4) for shot in range(1, 4)],
    ],
)
def test_file_names_that_hold_the_person_among_other_fields_are_refused(names):
    with pytest.raises(UserError, match="one person or several"):
        open_source(write(dict.fromkeys(names, "")), flat=True)


def test_people_who_share_a_first_or_a_last_name_are_one_a_file():
    names = ["1001_Ann_Lee", "1002_Ann_Wood", "1003_Tom_Lee", "1004_Ann_Lee", "Bo Wood", "Bo Ray", "Cy Ray"]
    files = {**{f"{name}.jpg": "" for name in names}, "notes.txt": "From the badge office", "Bo Ray.json": "Bo Ray.jpg"}
    assert open_source(write(files), flat=True).names == sorted(names)


def test_tables_that_agree_with_the_folders_or_hold_no_identities_stop_nothing():
    paths = [f"{person}/{at}.jpg" for at, person in enumerate(["Ann", "Ann", "Bo", "Bo"])]
    files = {
        "labels.txt": table(None, [(path, ord(path[0])) for path in paths], " "),
        "md5.txt": table(None, [(f"f{at}e", path) for at, path in enumerate(paths)], " "),
        "poses.csv": table(("path", "pose"), zip(paths, ["front", "side"] * 2, strict=True)),
    }
    assert open_source(write({**dict.fromkeys(paths, ""), **files})).names == ["Ann", "Bo"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"images/1.jpg": "", "images/2.jpg": ""}, "nobody's name"),
        ({f"F{family}/MID{member}/1.jpg": "" for family in range(12) for member in (1, 2)}, "made of several folders"),
        ({f"{group}/faces/N{at}/1.jpg": "" for group in "ab" for at in range(50)}, "made of several folders"),
        ({"a/1.gif": "GIF89a", "a/1.happy": "GIF89a", "a/1.sad": "GIF89a"}, "lack an image's extension"),
        ({"a/1.jpg": "", "a/1.cls": "3", "b/2.jpg": ""}, "1.cls may hold its image's class"),
        ({"all/1.jpg": "", "who.xlsx": ""}, "who.xlsx may say who is who"),
        ({"all/1.jpg": "", "all/metadata.jsonl": '{"file_name": "1.jpg", "label": 3}'}, "metadata.jsonl may say"),
        ({"a.rec": pack_of([0, 0]), "list.txt": "0\tAnn/1.jpg\n"}, "does not list just the 2 images"),
        ({"a.rec": pack_of([0, 0]), "labels.csv": "3\n4\n"}, "labels.csv may say who is who"),
        ({"a.tar": tar_of({"a.jpg": "", "a.mask.png": "", "a.cls": "1"})}, "no part of a sample"),
    ],
)
def test_a_layout_that_we_cannot_read_is_refused_with_the_cause(files, message):
    with pytest.raises(UserError, match=message):
        open_source(write(files))


def test_a_shards_names_may_hold_dots():
    files = {f"m.0{who}_{at}.{end}": who for who in "ab" for at in range(2) for end in ("jpg", "cls")}
    assert open_source(write({"a.tar": tar_of(files)})).identities().tolist() == ["a", "a", "b", "b"]


@pytest.mark.parametrize(
    "headers",
    [
        {"size": str(65 << 20)},
        {"GNU.sparse.map": "0,0", "GNU.sparse.size": str(1 << 40)},
        {"comment": "x" * (2 << 20)},
    ],
    ids=["pax", "sparse", "header"],
)
def test_no_kind_of_member_passes_the_limit_on_shards(headers):
    with tarfile.open("a.tar", "w") as tar:
        info = tarfile.TarInfo("a.cls")
        info.pax_headers = headers
        tar.addfile(info)
    with pytest.raises(UserError, match="over the limit"):
        open_source("a.tar")
