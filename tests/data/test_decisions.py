from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from insightface_cb.data.decisions import COLUMNS, Decision, decide, names_in, read_decisions
from insightface_cb.data.names import canonical_name
from insightface_cb.errors import UserError
from insightface_cb.formats.text import write_csv

FILE = Path("d.csv")
ROWS = [("A", "/p/A/1.jpg"), ("A", "/p/A/2.jpg"), ("B", "/p/B/1.jpg"), ("C", "/p/C/é.jpg"), ("C", "")]


def ruling(lines, rows=ROWS):
    FILE.write_text("action,identity,path,to\n" + lines.replace(" | ", "\n"), "utf-8")
    return decide(read_decisions(FILE), rows, FILE)


def summary(result):
    """A letter for each row: its identity, in lower case if it is confirmed, or - if it is dropped."""
    pairs = zip(result.identities, result.confirmed, strict=True)
    return "".join(name.lower() if confirmed else name or "-" for name, confirmed in pairs)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", "AABCC"),
        ("drop,C", "AAB--"),
        ("Keep,A | drop,A,2.jpg", "a-BCC"),
        ("drop,A | keep,A,1.jpg", "a-BCC"),
        ("drop,A | move,A,A\\1.jpg,B", "b-BCC"),
        ("merge,B,,C | merge,A,,B", "CCCCC"),
        ("merge,A,,B | merge,A,,C | merge,B,,C", "CCCCC"),
        ("merge,A,,N | merge,B,,N | move,C,../C/e\u0301.jpg,A", "NNNnC"),
        ("merge,A,,B | keep,B", "bbbCC"),
        ("merge,A,,B | keep,A", "bbBCC"),
        ("merge,A,,B | drop,A,1.jpg | drop,A,/p/A/1.jpg", "-BBCC"),
        ("# drop,A | merge,A,,A", "AABCC"),
    ],
)
def test_what_a_file_means(lines, expected):
    assert summary(ruling(lines)) == expected


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("delete,A", "line 2: the action 'delete'"),
        ("drop,,1.jpg", "line 2: the identity is empty"),
        ("drop,A,,B", "line 2: `drop` takes nothing"),
        ("merge,A,B", "line 2: `merge` needs a name"),
        ("merge,A,1.jpg,B", "line 2: `merge` takes no path"),
        ("move,A,,B", "line 2: `move` needs a path"),
        ("drop,A,1.jpg | drop,B | keep,A,/p/A/1.jpg", "lines 2 and 4 contradict"),
        ("move,A,1.jpg,B | move,A,1.jpg,C", "lines 2 and 3 contradict"),
        ("drop,A | keep,A", "lines 2 and 3 contradict"),
        ("merge,A,,B | drop,B", "lines 2 and 3 contradict"),
        ("drop,B | move,A,1.jpg,B", "lines 2 and 3 contradict"),
        ("merge,A,,B | merge,A,,C", "lines 2 and 3 contradict"),
        ("merge,C,,A | merge,A,,B | merge,B,,A", "lines 3, 4 merge A in a circle"),
        ("merge,A,,B | drop,B,2.jpg", "line 3 is about 2.jpg of B, and line 2"),
        ("keep,A,3.jpg", "line 2: there is no photo 3.jpg of A"),
        ("move,A,3.jpg,B", "line 2: there is no photo"),
        ("merge,X,,Y", "line 2: there is no identity X"),
    ],
)
def test_what_is_unclear_is_refused_with_its_lines(lines, message):
    with pytest.raises(UserError, match=message):
        ruling(lines)


def test_paths_that_repeat_or_end_alike():
    rows = [("A", "x"), ("A", "x"), ("B", "x"), ("A", "/p/1.jpg"), ("A", "/q/1.jpg"), ("A", "old/x")]
    assert summary(ruling("drop,A,x | keep,A,q/1.jpg", rows)) == "--BAaA"
    with pytest.raises(UserError, match="Give the whole path"):
        ruling("drop,A,1.jpg", rows)


def test_what_a_typing_mistake_could_hide_is_reported():
    result = ruling("drop,X | drop,A,9.jpg | merge,Y,,A | merge,B,,New")
    assert ([decision.line for decision in result.absent], result.new_names) == ([2, 3, 4], ["New"])


def test_a_file_without_the_path_column_drops_nobody():
    FILE.write_text("action,identity,photo,to\ndrop,A,1.jpg,\n")
    with pytest.raises(UserError):
        read_decisions(FILE)


people = st.sampled_from("ABCD")
paths = st.sampled_from(["1", "2", "/p/1", "/p/3"])
lines = st.one_of(
    st.tuples(st.sampled_from(["drop", "keep"]), people, paths | st.just(""), st.just("")),
    st.tuples(st.just("move"), people, paths, people),
    st.tuples(st.just("merge"), people, st.just(""), people),
)


def attempt(lines, rows):
    try:
        return decide([Decision(*fields, line) for line, fields in enumerate(lines)], rows, FILE)
    except UserError:
        return None


@settings(max_examples=max(400, settings().max_examples))
@given(st.lists(lines, max_size=4), st.lists(st.tuples(people, paths | st.just("")), min_size=6, max_size=12))
def test_order_does_not_matter_and_a_second_time_changes_nothing(lines, rows):
    once, backwards = attempt(lines, rows), attempt(lines[::-1], rows)
    assert (once and summary(once)) == (backwards and summary(backwards))
    if once:
        left = [row for row, name in enumerate(once.identities) if name]
        twice = attempt(lines, [(once.identities[row], rows[row][1]) for row in left])
        assert twice.identities == [once.identities[row] for row in left]
        assert all(once.confirmed[row] for row, again in zip(left, twice.confirmed, strict=True) if again)
        named = names_in(Decision(*fields) for fields in lines)
        assert all(now == name for now, (name, _) in zip(once.identities, rows, strict=True) if name not in named)


@given(st.text(min_size=1).map(canonical_name).filter(bool), st.text(min_size=1).map(canonical_name).filter(bool))
def test_any_name_and_path_read_back(name, path):
    write_csv(FILE, COLUMNS, [("move", name, path, name)])
    assert read_decisions(FILE) == [Decision("move", name, path, name, 2)]
