from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.data.exclusions import read_exclusions
from insightface_cb.data.landmark_files import read_landmarks
from insightface_cb.data.longtail import read_counts
from insightface_cb.data.manifest import Manifest, read_manifest
from insightface_cb.data.names import canonical_name
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.evaluation.megaface import read_paths
from insightface_cb.evaluation.pair_lists import read_pair_list
from insightface_cb.faces.alignment import TEMPLATE
from insightface_cb.formats import text

ROWS = [("007", "a b/1.jpg"), ("NA", "NA/2.JPG"), ("Zoë", "Zoë/3.png"), ("7", "7/4.jpg")]
SAVED = {
    "clean": lambda lines: "\n".join(lines) + "\n",
    "windows": lambda lines: "\ufeff" + "\r\n".join(lines),
    "old mac": lambda lines: "\r".join(lines),
    "blank lines": lambda lines: "\n" + "\n\n".join(lines) + "\n \n",
    "title": lambda lines: "\n".join(["Faces of 2026", "", *lines]),
    "comments": lambda lines: "\n".join(["# image list by identity", lines[0], "#", *lines[1:], "# checked, 2026"]),
    "wordy title": lambda lines: "\n".join(["Images and path per identity", *lines]),
    "no header": lambda lines: "\n".join(lines[1:]),
    "upper header": lambda lines: "\n".join([lines[0].upper(), *lines[1:]]),
    "semicolons": lambda lines: "\n".join(lines).replace(",", ";"),
    "tabs": lambda lines: "\n".join(lines).replace(",", "\t"),
    "padded": lambda lines: "\n".join(lines).replace(",", " , "),
    "empty columns": lambda lines: "\n".join(f"{line},," for line in [*lines, ""]),
    "quoted": lambda lines: "\n".join('"' + line.replace(",", '","') + '"' for line in lines),
}


def saved(how, lines, name="file.csv"):
    Path(name).write_bytes(SAVED[how](lines).encode())
    return Path(name)


@pytest.mark.parametrize("how", SAVED)
class TestAsPeopleSaveThem:
    def test_manifest(self, how):
        assert list(open_source(saved(how, ["identity,path", *map(",".join, ROWS)])).rows()) == ROWS

    def test_counts(self, how):
        assert read_counts(saved(how, ["identity,images", "007,12", "NA,3", "b,40"])).tolist() == [12, 3, 40]

    def test_people(self, how):
        listed = saved(how, ["identity,why", "Ann Lee,test", "007,test"])
        assert read_exclusions([listed], ["Ann_Lee", "Bo", "007", "7"]).identities == {"Ann_Lee", "007"}

    def test_pairs(self, how):
        listed = read_pair_list(saved(how, ["1,1", "Ann,1,2", "Ann,1,Bo_B,3"]))
        assert listed.images == ["Ann/Ann_0001", "Ann/Ann_0002", "Ann/Ann_0001", "Bo_B/Bo_B_0003"]
        assert listed.same.tolist() == [True, False]

    @pytest.mark.parametrize("order", ["C", "F"], ids=["interleaved", "planar"])
    def test_landmarks(self, how, order):
        lines = [",".join([f"a/{k}.jpg", *map(str, (TEMPLATE * k).ravel(order))]) for k in (1, 2)]
        names, points, _ = read_landmarks(saved(how, ["file,points", *lines]))
        assert names == ["a/1.jpg", "a/2.jpg"]
        np.testing.assert_allclose(points, [TEMPLATE, 2 * TEMPLATE], rtol=1e-6)


def test_spellings_that_differ_only_in_bytes_are_one():
    Path("Zoë").mkdir()
    Path("Zoë/1.jpg").write_bytes(b"found")
    Path("m.csv").write_text("identity,path\nZoe\u0308 B,Zoe\u0308/1.jpg\nZoë\xa0B,2.jpg\n")
    manifest = open_source(Path("m.csv"))
    assert (manifest.names, ImageReader(manifest).read(0)) == (["Zoë B"], b"found")
    Path("p.csv").write_text("same,why,Image 2,Image 1\n1.0,x,ZOE\u0308/2.jpg,zoë/1.png\n")
    assert read_pair_list(Path("p.csv")).locate(["x/Zoë/2.jpg", "x/Zoë/1.JPG"], "x").tolist() == [1, 0]


def test_a_damaged_first_row_is_not_taken_for_a_title():
    Path("p.txt").write_text("Ann\tl\t2\nBo\t1\t2\n")
    with pytest.raises(UserError, match="line 1"):
        read_pair_list(Path("p.txt"))


def test_columns_go_by_their_names():
    coordinates = [f"{axis}{point}" for axis in "yx" for point in range(1, 6)]
    Path("l.csv").write_text(
        ",".join([*coordinates, "notes,File\n"]) + ",".join([*map(str, TEMPLATE.T[::-1].ravel()), "x,1.jpg"])
    )
    np.testing.assert_allclose(read_landmarks(Path("l.csv"))[1], [TEMPLATE], rtol=1e-6)
    Path("m.csv").write_text("File,notes,Label\na\\1.jpg,x,Ann\n")
    assert list(open_source(Path("m.csv")).rows()) == [("Ann", "a/1.jpg")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"identity,path\na,1.jpg\n,2.jpg\n", "line 3: the identity is empty"),
        (b"identity,path\nLee, Ann,1.jpg\n", "line 2: it has 3 fields"),
        (b"1.jpg\na,2.jpg\n", "line 1"),
        (b"identity,path\na,1.jpg\nb,1.jpg\n", "both as 'a' and as 'b'"),
        (b"identity,path\nZo\xeb,1.jpg\n", "UTF-8"),
        (b"identity,path\n", "lists no images"),
        (b"Lee, Ann;1.jpg\nWu, Bo;2.jpg\n", "line 1: the separator may be ';' or ','"),
        (b"identity,path\na,1.jpg\n#1 Fan,2.jpg\n", "line 3: it may be a row or a comment"),
        (b"# 1 Fan,2.jpg\na,1.jpg\n", "line 1: it may be a row or a comment"),
        (b"a,1.jpg\nidentity,path\nb,2.jpg\n", "line 1: a row lies above the header"),
        (b"a,1.jpg,x\nidentity,path,why\nb,2.jpg,y\n", "line 1: a row lies above the header"),
    ],
)
def test_an_ambiguous_manifest_names_its_cause(cli, content, message):
    Path("m.csv").write_bytes(content)
    assert message in cli.fails("stats", "m.csv")


def test_an_unclosed_quote_does_not_swallow_the_rows_below_it():
    for rows in ('"Bo,2.jpg,x\nCy,3.jpg,x\n', 'Bo,2.jpg,"x\nCy,3.jpg,x\n', '"Bo,2.jpg,x\nCy",3.jpg,x\n'):
        Path("m.csv").write_text(f"identity,path,why\n{rows}")
        with pytest.raises(UserError, match="line 2: a quotation mark is never closed"):
            open_source("m.csv")
    Path("m.csv").write_text('identity,path,why\nAnn,1.jpg,"two\n#lines"\nCy,2.jpg\n')
    assert open_source("m.csv").names == ["Ann", "Cy"]


@pytest.mark.parametrize(
    "content", ["Lee, Ann;1.jpg\nBo;2.jpg", "identity;path\nLee, Ann;1.jpg\nBo;2.jpg", "Lee, Ann\t1.jpg\nBo\t2.jpg"]
)
def test_a_comma_in_a_name_is_no_separator(content):
    Path("m.csv").write_text(content)
    assert list(open_source("m.csv").rows()) == [("Lee, Ann", "1.jpg"), ("Bo", "2.jpg")]


@pytest.mark.parametrize(
    "content",
    [
        "1,200\n35\n",
        "35\n1,200\n",
        "1,200\n2,300\n",
        "a;1,200\nb;35\n",
        "a\t1,200\n",
        "a 1,200\nb 35\n",
        "identity,images\na,1,200\n",
        'identity,images\na,"1,200"\n',
        "images\n1,200\n35\n",
        "a,1,200\nb,35\n",
    ],
)
def test_a_count_of_1_200_is_never_200(content):
    Path("c.csv").write_text(content)
    with pytest.raises(UserError, match="line"):
        read_counts(Path("c.csv"))


def test_numbered_identities_with_hundreds_of_images_are_no_thousands():
    Path("c.csv").write_text("1,200\n2,35\n")
    assert read_counts(Path("c.csv")).tolist() == [200, 35]


def test_a_repeated_row_counts_once(cli):
    Path("m.csv").write_text("identity,path\na,1.jpg\na,2.jpg\na,1.jpg\n")
    assert cli("stats", "m.csv")["images"] == 2


def test_a_thousand_with_a_point_is_not_guessed_and_a_total_is_no_person():
    Path("c.csv").write_text("identity;images\na;1.000\n")
    with pytest.raises(UserError, match=r"line 2: '1\.000'"):
        read_counts(Path("c.csv"))
    Path("c.csv").write_text("identity,images\na,1\nb,2\nc,3\nd,6\nTotal,12\n")
    assert read_counts(Path("c.csv")).tolist() == [1, 2, 3, 6]
    Path("c.csv").write_text("identity,images\na,1\nb,2\nc,3\nd,6\n")
    assert read_counts(Path("c.csv")).tolist() == [1, 2, 3, 6]


def test_both_list_layouts_need_no_grouping():
    planar = "\t".join(map(str, TEMPLATE.T.ravel()))
    Path("a.lst").write_text(f"1\ta b/1.jpg\t3\n0\tc/1.jpg\t0\t0\t0\t0\t0\t{planar}\n1\ta b/2.jpg\t3\n")
    Path("b.lst").write_text("9\t3.000000\ta b/1.jpg\n4\t0.000000\t1.000000\tc/1.jpg\n5\t3.000000\ta b/2.jpg\n")
    for name in ("a.lst", "b.lst"):
        assert list(open_source(Path(name)).rows()) == [("3", "a b/1.jpg"), ("0", "c/1.jpg"), ("3", "a b/2.jpg")]
    np.testing.assert_allclose(open_source(Path("a.lst")).landmarks[1], TEMPLATE, rtol=1e-6)


names = st.text("=+-@'\"#,;|\\ aZë07.\t", min_size=1, max_size=6).map(canonical_name).filter(bool)


@given(st.lists(names, min_size=1, max_size=4))
def test_any_name_survives_our_csv_and_is_no_formula_in_it(people):
    rows = [(name, f"{at}.jpg") for at, name in enumerate(people)]
    Manifest.from_rows(rows, Path()).write(Path("m.csv"))
    assert list(read_manifest(Path("m.csv")).rows()) == rows
    assert not any(row["identity"].startswith(("=", "@")) for row in rows_of("m.csv"))
    assert text.shield("-cmd|x")[0] == text.shield("+A1")[0] == "'"


tokens = ["a", "a.jpg", "b/c.png", "1", "0", "-2", "3.5", "nan", "1e400", "9" * 30, "²", "identity", "path", "images"]
tokens += [",", "\t", " ", ";", "\n", "\r\n", '"', "#", "\ufeff", "\x00", "x.rec#1", "\t1\t2\t3\t4\t5"]
READERS = [
    open_source,
    read_counts,
    read_pair_list,
    read_landmarks,
    read_paths,
    lambda path: read_exclusions([path], ["a", "01"]),
]


@pytest.mark.parametrize("reader", [*READERS, lambda path: text.read_integers(path, "two numbers", 2)])
@given(st.lists(st.sampled_from(tokens), max_size=25), st.sampled_from(["fuzz.csv", "fuzz.lst"]))
def test_parsers_raise_nothing_but_our_error(reader, pieces, name):
    Path(name).write_bytes("".join(pieces).encode())
    with suppress(UserError):
        assert reader(Path(name)) is not None
