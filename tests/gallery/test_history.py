"""A gallery equals a build from its history: every operation, against a plain dictionary."""

import sqlite3
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
from helpers import clustered_people, contents, rows_of, write_embeddings
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import insightface_cb as cb
from insightface_cb.formats.text import write_csv
from insightface_cb.gallery import Gallery
from insightface_cb.gallery.enrolment import source_embeddings

PEOPLE, EACH = 6, 4
FEATURES = clustered_people(np.random.default_rng(1), people=PEOPLE, each=EACH, width=256, spread=0.6)[0]
NAMES = ["Ada Lovelace", "=Bo+1+1", "Zoë Smith", "No. 0000007", 'Lee, "Cy"', "李小龍 Li"]
TYPED = [
    lambda name: name,
    lambda name: f" {name}\n",
    lambda name: name.replace(" ", "\xa0").replace("ë", "e\u0308"),
]
ARCHIVE = {f"shots/{row:02d}.jpg": NAMES[row // EACH] for row in range(PEOPLE * EACH)}
VECTOR = dict(zip(ARCHIVE, FEATURES, strict=True))
picks = st.integers(0, 10_000)


class History(RuleBasedStateMachine):
    """`owner` says whose each photo of the archive is, or "dropped" or "removed", whether or not it is enrolled."""

    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.root = Path(self.scratch.name)
        self.folder = self.root / "g"
        self.counter = 0

    def teardown(self):
        self.scratch.cleanup()

    @initialize(method=st.sampled_from(["robust", "prungen", "raw"]))
    def build(self, method):
        self.method = method
        self.enrolled = {path: name for path, name in ARCHIVE.items() if name in NAMES[:4] and path[-5] != "3"}
        self.corrected = {}  # path -> an identity, "dropped" or "removed"
        self.former = {}  # a name of the archive -> its successor, or "removed"
        self.confirmed = set()
        self.ever = set(NAMES)
        cb.build_gallery(self.source(self.enrolled), self.folder, method=method)
        self.served = Gallery.open(self.folder)

    def source(self, paths):
        self.counter += 1
        paths = list(paths)
        features = np.stack([VECTOR[path] for path in paths])
        return write_embeddings(self.root / f"s{self.counter}", features, [ARCHIVE[path] for path in paths], paths)

    def pick(self, items, number):
        items = sorted(set(items))
        return items[number % len(items)]

    def new_name(self):
        self.counter += 1
        self.ever.add(f"Newly Named {self.counter} x")
        return f"Newly Named {self.counter} x"

    def arrive(self, paths):
        alone = len({ARCHIVE[path] for path in paths}) == 1
        present = set(self.enrolled.values())
        destinations = {}
        for path in paths:
            name = ARCHIVE[path]
            to = self.corrected.get(path) or (self.former.get(name) if name not in present else None) or name
            if to == "removed" and alone:
                self.corrected.pop(path, None)
                to = name
            if to not in ("removed", "dropped"):
                destinations[path] = to if to in present else name
        for path, to in destinations.items():
            self.enrolled[path] = to
            self.former.pop(to, None)

    def add(self, paths):
        change = cb.add_to_gallery(self.folder, self.source(paths))
        held = {refusal.path for refusal in change.held_back}
        assert not held or self.confirmed, "only an identity that the owner has mixed may hold its own photos back"
        self.arrive([path for path in paths if path not in held])

    @rule()
    def add_the_archive(self):
        self.add(list(ARCHIVE))

    @rule(number=picks)
    def add_one_person(self, number):
        name = self.pick(NAMES, number)
        self.add([path for path in ARCHIVE if ARCHIVE[path] == name])

    def redirect(self, name, to):
        for table in (self.corrected, self.former):
            table.update({key: to for key, value in table.items() if value == name})
        self.former[name] = to
        for path in [path for path, owner in self.enrolled.items() if owner == name]:
            self.corrected[path] = self.enrolled[path] = to
            if to == "removed":
                del self.enrolled[path]
                self.confirmed.discard(path)

    @precondition(lambda self: self.enrolled)
    @rule(number=picks, typed=st.sampled_from(TYPED), way=st.sampled_from(["command", "served", "copy"]))
    def remove_a_person(self, number, typed, way):
        name = self.pick(self.enrolled.values(), number)
        if way == "command":
            cb.remove_from_gallery(self.folder, typed(name))
        elif way == "served":
            self.served.remove(typed(name))
        else:
            copy = Gallery.load(self.folder)
            copy.remove([typed(name)])
            copy.save(self.folder)
        self.redirect(name, "removed")

    @precondition(lambda self: self.enrolled)
    @rule(number=picks)
    def drop_a_photo(self, number):
        path = self.pick(self.enrolled, number)
        assert cb.remove_from_gallery(self.folder, photos=[path]).removed == 1
        del self.enrolled[path]
        self.corrected[path] = "dropped"
        self.confirmed.discard(path)

    @precondition(lambda self: self.enrolled)
    @rule(number=picks, typed=st.sampled_from(TYPED))
    def rename(self, number, typed):
        name, new = self.pick(self.enrolled.values(), number), self.new_name()
        cb.rename_in_gallery(self.folder, typed(name), typed(new))
        self.redirect(name, new)

    @precondition(lambda self: len(set(self.enrolled.values())) > 1)
    @rule(first=picks, second=picks)
    def merge(self, first, second):
        keep = self.pick(self.enrolled.values(), first)
        other = self.pick(set(self.enrolled.values()) - {keep}, second)
        self.served.merge(keep, other)
        self.redirect(other, keep)
        self.confirmed.update(path for path, owner in self.enrolled.items() if owner == keep)

    @precondition(lambda self: len(set(self.enrolled.values())) > 1)
    @rule(first=picks, second=picks)
    def move_a_photo(self, first, second):
        path = self.pick(self.enrolled, first)
        to = self.pick(set(self.enrolled.values()) - {self.enrolled[path]}, second)
        file = self.root / "decisions.csv"
        write_csv(file, ("action", "identity", "path", "to"), [("move", self.enrolled[path], path, to)])
        cb.apply_to_gallery(self.folder, file)
        self.corrected[path] = self.enrolled[path] = to
        self.confirmed.update(path for path, owner in self.enrolled.items() if owner == to)

    @rule(method=st.sampled_from(["robust", "prungen", "raw"]))
    def resample(self, method):
        cb.resample_gallery(self.folder, method=method)
        self.method = method

    @rule()
    def reopen_and_export(self):
        self.served = Gallery.open(self.folder)
        cb.export_gallery(self.folder)
        assert (self.folder / "kept.csv").exists()

    @invariant()
    def holds_what_the_dictionary_does(self):
        assert Counter(self.served.names) == Counter(set(self.enrolled.values()))
        if not self.enrolled:
            return
        embeddings, confirmed = source_embeddings(self.folder)
        rows = list(embeddings.manifest.rows())
        assert sorted(rows) == sorted((name, path) for path, name in self.enrolled.items())
        np.testing.assert_array_equal(embeddings.features, [VECTOR[path] for _, path in rows])
        assert {path for (_, path), flag in zip(rows, confirmed, strict=True) if flag} <= self.confirmed
        assert self.served.kept[confirmed].all()

        features = np.stack([VECTOR[path] for path in self.enrolled])
        built = Gallery.build(features, list(self.enrolled.values()), self.method)
        assert built.names == self.served.names
        overruled = {self.enrolled[path] for path in self.confirmed}
        for label, name in enumerate(built.names):
            if name not in overruled:
                ours = self.served.vectors[self.served.labels == label]
                np.testing.assert_array_equal(ours, built.vectors[built.labels == label])

    @invariant()
    def no_list_is_stale(self):
        if (self.folder / "source" / "manifest.csv").exists():
            assert {row["path"] for row in rows_of(self.folder / "source" / "manifest.csv")} == set(self.enrolled)

    @invariant()
    def nothing_is_left_of_what_has_gone(self):
        everything = b"".join(contents(self.folder).values())
        for name in self.ever - set(self.enrolled.values()):
            assert name.encode() not in everything or (self.folder / "failed.csv").exists()
        for path in ARCHIVE.keys() - self.enrolled.keys():
            assert VECTOR[path][:4].tobytes() not in everything
            assert path.encode() not in everything or (self.folder / "failed.csv").exists()
        with closing(sqlite3.connect(self.folder / "gallery.sqlite")) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            (photos,) = connection.execute("SELECT count(vector) FROM photos").fetchone()
            query = "SELECT count(vectors) FROM sketches WHERE id NOT IN (SELECT id FROM identities WHERE key)"
            assert connection.execute(query).fetchone() == (0,)
        assert photos == self.served.header.photos == len(self.enrolled)


class TestHistory(History.TestCase):
    settings = settings(max_examples=settings().max_examples // 5, stateful_step_count=14, phases=[Phase.generate])


def test_no_copy_of_a_removed_person_is_left_between_the_pages(rng):
    """Plain deletion leaves one now and then, when SQLite moves rows to other pages."""
    gallery = Gallery.open("g")
    gallery.resample("sgl")
    vectors, sampled = {}, {}
    for number in range(12):
        for person in range(40):
            vectors[f"NAME{number}-{person}X"] = rng.normal(size=(rng.integers(1, 9), 128)).astype(np.float32)
        newest = list(vectors)[-40:]
        names = [name for name in newest for _ in vectors[name]]
        gallery.add(np.concatenate([vectors[name] for name in newest]), names)
        sampled |= dict(zip(np.array(gallery.names)[gallery.labels], gallery.vectors, strict=True))
        gallery.remove(rng.permutation(gallery.names)[:30].tolist(), compare=True)
    content, staying = Path("g/gallery.sqlite").read_bytes(), set(gallery.names)
    for name, mine in vectors.items():
        assert (name.encode() in content) == (mine[0, :4].tobytes() in content) == (name in staying)
        sketch = np.rint(sampled[name] / abs(sampled[name]).max() * 127).astype(np.int8)
        assert (sketch[:8].tobytes() in content) == (name in staying)
    assert len(content) < 4 * 512 * gallery.header.photos + 700_000
