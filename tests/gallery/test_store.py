"""Changing a gallery folder loses nothing and leaks nothing."""

import os
import resource
import shutil
import signal
import sqlite3
import stat
import sys
import threading
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, clustered_people, contents, face, rows_of, write_embeddings, write_onnx

import insightface_cb as cb
from insightface_cb import add_to_gallery, build_gallery, remove_from_gallery
from insightface_cb.errors import UserError
from insightface_cb.formats import images
from insightface_cb.gallery import Gallery, changes
from insightface_cb.gallery.enrolment import source_embeddings
from insightface_cb.gallery.store import folder
from insightface_cb.specs import ALL_GALLERY_METHODS
from insightface_cb.system import files

V1 = ROOT / "tests" / "release" / "v1"


@pytest.fixture
def people(rng):
    """Twenty people in the gallery `g`, from the embeddings `early`, and five more in `late`."""
    features, names = clustered_people(rng, people=25, each=6, width=128)
    build_gallery(write_embeddings(Path("early"), features[:120], names[:120]), "g")
    write_embeddings(Path("late"), features[120:], names[120:])
    return features, names


def enrolled(gallery="g"):
    return [(identity, Path(path).name) for identity, path in source_embeddings(Path(gallery))[0].manifest.rows()]


@pytest.mark.parametrize("change", [("add", "g", "late"), ("remove", "g", "p003")])
def test_build_does_not_undo_a_change_and_resample_keeps_it(people, cli, change):
    cli("gallery", "build", "early", "g")
    cli("gallery", *change)
    before, rows = contents("g"), enrolled()
    assert "gallery resample" in cli.fails("gallery", "build", "early", "g", "--method", "raw")
    assert contents("g") == before
    assert cli("gallery", "resample", "g", "--method", "raw")["vectors"] == len(rows)
    assert enrolled() == rows
    assert "--discard-changes" in cli.fails("gallery", "build", "early", "g")
    assert cli("gallery", "build", "early", "g", "--discard-changes")["sources"] == 120


@pytest.mark.parametrize("way", ["command", "python"])
@pytest.mark.parametrize("rows", [slice(120, 126), slice(1, 150)])
def test_a_gallery_is_not_replaced_by_one_that_lacks_its_photos(people, way, rows):
    features, names = people[0][rows], people[1][rows]
    source = write_embeddings(Path("other"), features, names, [f"{row}.jpg" for row in range(150)[rows]])

    def replace(**options):
        if way == "command":
            return build_gallery(source, "g", **options)
        return Gallery.build(features, names).save("g", **options)

    before = contents("g")
    with pytest.raises(UserError, match=r"photos of p000.* would lack"):
        replace()
    assert contents("g") == before
    replace(discard_changes=True)
    assert len(enrolled()) == len(names)


def test_a_rebuild_needs_no_option_if_it_loses_nothing_or_follows_its_source(people):
    features, names = people
    assert build_gallery(write_embeddings(Path("more"), features, names), "g").identities == 25
    for first, allowed in ((12, True), (144, False)):
        shutil.rmtree("more")
        write_embeddings(Path("more"), features[first:], names[first:])
        if allowed:
            assert build_gallery("more", "g").identities == 23
        else:
            with pytest.raises(UserError, match="would lack"):
                build_gallery("more", "g")
    Gallery.build(features[:, ::-1], names).save("g")  # as under a new model


@pytest.mark.parametrize("released", ["v1/gallery", "v2/gallery", "v2/edited-gallery"])
def test_a_released_gallery_opens_whole_and_migrates_at_its_first_change(released, cli):
    shutil.copytree(V1.parent / released, "g", copy_function=shutil.copyfile)
    before, photos = contents("g"), enrolled()
    cb.export_gallery("g", "lists", source_vectors=True)
    for name in ("features.npy", "manifest.csv", "kept.csv", "source/features.npy", "source/manifest.csv"):
        assert Path("lists", name).read_bytes() == before[name]
    copy = Gallery.load("g")
    assert "has no Nobody" in cli.fails("gallery", "remove", "g", "Nobody")
    assert contents("g") == before

    shutil.copytree("g", ".g.partial")  # as a killed change of that release left it
    assert remove_from_gallery("g", "Zoë").method == copy.sampling.method
    assert sorted(contents("g")) == [files.MARKER, "gallery.sqlite", "meta.json"]
    assert not Path(".g.partial").exists()
    assert enrolled() == [photo for photo in photos if photo[0] != "Zoë"]
    assert Gallery.open("g").header.model == copy.header.model is not None
    copy.save("copy")
    assert enrolled("copy") == photos


def test_a_gallery_of_the_first_release_may_have_been_changed(cli):
    for name in ("gallery", "embeddings"):
        shutil.copytree(V1 / name, name, copy_function=shutil.copyfile)
    assert "--discard-changes" in cli.fails("gallery", "build", "embeddings", "gallery")
    assert cli("gallery", "build", "embeddings", "gallery", "--discard-changes")["sources"] == 60
    assert not Path("gallery/pruned.png").exists()


def state(path="g"):
    """All that the gallery answers by, or None where there is none."""
    if not folder.is_gallery(Path(path)):
        return None
    gallery = Gallery.open(path)
    return sorted(enrolled(path)), gallery.vectors.tobytes(), gallery.header.strangers_at


def in_child(work, prepare):
    """0 if the work ended, 1 if it was refused, and something else if it was killed."""
    child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 70
    try:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        prepare()
        work()
        code = 0
    except (UserError, OSError):
        code = 1
    finally:
        os._exit(code)


def dying_at(count):
    """Before that file is removed, renamed, or opened for writing."""
    remaining = [count]

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event == "os.rename" or (event == "os.remove" and os.path.exists(arguments[0])):
            remaining[0] -= 1
            if not remaining[0]:
                os._exit(9)

    return lambda: sys.addaudithook(hook)


def limited_to(size, action):
    """A write past `size` fails as on a full disk or, by default, ends the process in the middle of its work."""

    def prepare():
        signal.signal(signal.SIGXFSZ, action)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return prepare


OPERATIONS = {
    "first build": lambda: build_gallery("early", "g"),
    "build": lambda: build_gallery("early", "g", method="raw"),
    "save": lambda: Gallery.build(np.eye(128)[:3], list("abc")).save("g", discard_changes=True),
    "add": lambda: add_to_gallery("g", "late"),
    "sync": lambda: add_to_gallery("g", "early", sync=True),
    "remove": lambda: remove_from_gallery("g", "p001"),
    "rename": lambda: cb.rename_in_gallery("g", "p001", "Ada"),
    "merge": lambda: cb.merge_in_gallery("g", "p001", "p002"),
    "apply": lambda: cb.apply_to_gallery("g", "decisions.csv"),
    "resample": lambda: cb.resample_gallery("g", method="gen"),
    "calibrate": lambda: Gallery.open("g").calibrate(0.1, strangers=np.random.default_rng(0).normal(size=(200, 128))),
    "export": lambda: cb.export_gallery("g"),
    "migrate": lambda: remove_from_gallery("g", "Zoë"),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_kill_or_a_full_disk_leaves_the_gallery_before_or_after(people, operation):
    work = OPERATIONS[operation]
    Path("decisions.csv").write_text("action,identity,path,to\ndrop,p003,,\nmove,p000,p000/0.jpg,p001\n")
    if operation == "sync":
        shutil.rmtree("early")
        write_embeddings(Path("early"), people[0][:60], people[1][:60])
    if operation in ("first build", "migrate"):
        shutil.rmtree("g")
    if operation == "migrate":
        shutil.copytree(V1 / "gallery", "g", copy_function=shutil.copyfile)
    before = state()
    if before:
        shutil.copytree("g", "pristine")
    work()
    after = state()

    def stopped(prepare):
        shutil.rmtree("g", ignore_errors=True)
        if before:
            shutil.copytree("pristine", "g")
        code = in_child(work, prepare)
        now = state()
        assert code != 70
        assert now in {0: [after], 1: [before]}.get(code, [before, after])
        if Path("g/source/manifest.csv").exists() and operation != "migrate":
            assert len(rows_of("g/source/manifest.csv")) == len(now[0])
        if code:  # the next change goes through, and clears what is left
            if now == before:
                work()
            assert state() == after
            last = Gallery.open("g").names[-1]
            remove_from_gallery("g", last)
            assert sorted(contents("g")) == [files.MARKER, "gallery.sqlite", "meta.json"]
        return code

    count = 1
    while stopped(dying_at(count)):
        count += 1 if operation in ("migrate", "remove") else 3
    assert count > 1
    sizes = (2_000, 150_000, 330_000)
    assert 1 in [stopped(limited_to(size, signal.SIG_IGN)) for size in sizes]
    assert -signal.SIGXFSZ in [stopped(limited_to(size, signal.SIG_DFL)) for size in sizes]


@pytest.mark.parametrize("size", [4096, 8192, 10_400])
def test_an_export_that_does_not_fit_leaves_the_old_one_whole(people, size):
    cb.export_gallery("g", "out")
    before = contents("out")
    assert len(before["index.faiss"]) > size
    assert in_child(lambda: cb.export_gallery("g", "out"), limited_to(size, signal.SIG_IGN)) == 1
    assert contents("out") == before


def test_a_list_that_the_owner_edited_is_not_lost(people, cli):
    Path("g/notes.txt").write_text("mine")
    with open("g/kept.csv", "a") as file:
        file.write("Ada,ada.jpg\n")
    assert "kept.csv" in cli.fails("gallery", "remove", "g", "p001")
    Path("g/kept.csv").rename("kept.csv")
    cli("gallery", "remove", "g", "p001")
    assert Path("g/notes.txt").read_text() == "mine"
    assert "no part of any gallery" in cli.fails("gallery", "build", "early", "late")


def test_a_damaged_or_later_database_is_refused(people, cli):
    with closing(sqlite3.connect("g/gallery.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 4")
    assert "format version 4" in cli.fails("gallery", "calibrate", "g")
    Path("g/gallery.sqlite").write_bytes(b"not a database" * 100)
    assert "Restore the gallery" in cli.fails("gallery", "calibrate", "g")
    assert cli("gallery", "build", "early", "g", "--discard-changes")["identities"] == 20
    assert "is not a gallery" in cli.fails("gallery", "remove", "nowhere/g", "p001")
    assert not Path("nowhere").exists()


def test_the_gallery_owns_its_data(people):
    features, names = people
    probes = features.copy()
    np.save("mapped.npy", features)
    for given in (features, np.load("mapped.npy", "r+")):
        gallery = Gallery.build(given[:120], names[:120])
        gallery.add(given[120:126], names[120:126])
        later = Gallery.build(given[:120], names[:120])
        given[:] = given[::-1].copy()
        for each in (gallery, later):
            each.add(probes[120:], names[120:])
            assert each.identify(probes)[0] == names
    with pytest.raises(ValueError, match="read-only"):
        gallery.vectors[0] = 0


@pytest.mark.parametrize("opened", [Gallery.open, Gallery.load])
def test_a_search_during_changes_never_gives_another_name(people, opened):
    features, names = people
    gallery = opened("g")
    answers, done = [], threading.Event()

    def search():
        while not done.is_set():
            answers.append(gallery.identify(features[:120], threshold=1)[0])

    threads = [threading.Thread(target=search) for _ in range(2)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        for number in range(8):
            gallery.add(features[120:126], f"a{number}")  # sorts first, so that every label moves
            gallery.remove(f"a{number}")
    finally:
        done.set()
        sys.setswitchinterval(interval)
        for thread in threads:
            thread.join()
    assert len(answers) > 1
    assert all(answer == names[:120] for answer in answers)


def test_a_served_gallery_starts_empty_and_follows_other_processes(people, spawn):
    features, names = people
    gallery = Gallery.open("served")
    assert gallery.identify(features[:1], threshold=1)[0] == [None]
    assert gallery.rank(features[:1], threshold=1)[0].status == "unknown"
    for first in (0, 6):
        with pytest.raises(UserError, match="it takes 3 people"):
            gallery.identify(features[:1])
        gallery.add(features[first : first + 6], names[first])
    adding = [spawn("gallery", "add", "served", source) for source in ("early", "late")]
    assert [process.wait() for process in adding] == [0, 0]
    assert gallery.identify(features)[0] == names
    remove_from_gallery("served", "p000")
    assert gallery.identify(features[:6])[0] == [None] * 6
    build_gallery("late", "served", discard_changes=True)
    assert gallery.names == sorted(set(names[120:]))
    gallery.remove(gallery.names)
    assert Gallery.load("served").names == []


def test_identify_does_not_wait_for_a_change_that_is_being_prepared(people, cli):
    with files.locked(Path("g")):
        assert cli("gallery", "identify", "g", "early")[0]["identity"] == "p000"
    assert not Gallery.open("g").header.thresholds


def test_a_threshold_of_an_earlier_revision_is_not_kept(people):
    earlier = Gallery.open("g").header.revision
    add_to_gallery("g", "late")
    folder.Folder(Path("g")).remember(earlier, 0.01, 2.0)
    assert Gallery.open("g").header.thresholds == {}


def test_a_large_gallery_samples_only_who_changed_until_it_has_drifted(rng, monkeypatch):
    monkeypatch.setattr(changes, "_SMALL", 100)
    features, names = clustered_people(rng, people=260, each=3, width=64)
    gallery = Gallery.build(features[:600], names[:600])
    threshold = gallery.calibrate()
    assert gallery.add(features[600:603], names[600:603]).resampled_identities == 1
    assert gallery.header.thresholds == {0.01: threshold}
    assert gallery.identify(features[600:603])[0] == names[600:603]
    gallery.add(features[603:], names[603:])
    assert gallery.header.thresholds == {}


def test_one_file_name_serves_two_people(own_crops, cli, onnx_model):
    model = ("--model", onnx_model)
    cli("gallery", "build", own_crops, "g", *model)
    for person, name in ((40, "Ada"), (41, "Bo")):
        Path("capture.jpg").write_bytes(images.encode(face(person)))
        assert cli("gallery", "add", "g", "capture.jpg", "--identity", name, *model)["replaced"] == 0
    assert enrolled()[-2:] == [("Ada", "capture.jpg"), ("Bo", "capture.jpg")]
    before = contents("g")
    assert "as a photo of Bo" in cli.fails("gallery", "add", "g", "capture.jpg", "--identity", "Cy", *model)
    Path("capture.jpg").write_bytes(images.encode(np.full((200, 200, 3), 128, np.uint8)))
    assert "no face" in cli.fails("gallery", "add", "g", "capture.jpg", "--identity", "Bo", *model)
    assert contents("g") == before


def test_a_corrected_label_moves_the_photo(own_crops, cli, onnx_model):
    cli("gallery", "build", own_crops, "g", "--model", onnx_model)
    photo = own_crops / "Person_A/Person_A_0001.jpg"
    assert cli("gallery", "add", "g", photo, "--identity", "Person_B", "--model", onnx_model)["sources"] == 114
    assert [name for name, file in enrolled() if file == photo.name] == ["Person_B"]


def test_a_moved_folder_doubles_nothing(own_crops, cli, onnx_model):
    model = ("--model", onnx_model)
    cli("gallery", "build", own_crops, "g", *model)
    moved = own_crops.rename("moved")
    (moved / "Person_A/Person_A_0001.jpg").rename(moved / "Person_A/renamed.jpg")
    assert cli("gallery", "add", "g", moved, *model)["sources"] == 114
    cli("gallery", "export", "g")
    assert all(Path(row["path"]).is_file() for row in rows_of("g/source/manifest.csv"))
    cli("embed", moved, "vectors", *model)
    moved.rename("again")
    assert cli("gallery", "add", "g", "vectors")["sources"] == 114


def test_a_change_keeps_permissions_and_group_and_is_staged_in_private(people, cli, monkeypatch):
    others = [group for group in os.getgroups() if group != os.getgid()]
    group = 4242 if os.geteuid() == 0 else next(iter(others), os.getgid())
    for path in [Path("g"), *Path("g").rglob("*")]:
        os.chown(path, -1, group)
        path.chmod(0o750 if path.is_dir() else 0o640)
    real, modes = folder.write_lists, []

    def watching(stage, view):
        modes.append(stat.S_IMODE(stage.stat().st_mode))
        return real(stage, view)

    monkeypatch.setattr(folder, "write_lists", watching)
    for change in (("add", "g", "late"), ("remove", "g", "p001"), ("export", "g"), ("calibrate", "g"), None):
        cli("gallery", *change) if change else Gallery.load("g").save("g")
        for path in [Path("g"), *Path("g").rglob("*")]:
            assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (0o750 if path.is_dir() else 0o640, group)
    assert modes == [0o700] * 2


@pytest.mark.parametrize("added", ["crops", "vectors"])
def test_an_anonymous_gallery_learns_its_model(own_crops, cli, onnx_model, added):
    fingerprint = cli("embed", own_crops, "vectors", "--model", onnx_model)["model"]
    Path("vectors/meta.json").unlink()
    cli("gallery", "build", "vectors", "g")
    cli("gallery", "add", "g", added, "--model", onnx_model)
    assert Gallery.open("g").header.model == fingerprint
    other = write_onnx(Path("other.onnx"), seed=1)
    assert "the gallery's from" in cli.fails("gallery", "identify", "g", own_crops, "--model", other)


def test_many_photos_are_removed_at_once(people):
    paths = [row["path"] for row in rows_of("early/manifest.csv")]
    assert remove_from_gallery("g", photos=paths[::3]).removed == 40
    assert [file for _, file in enrolled()] == [Path(path).name for at, path in enumerate(paths) if at % 3]


@pytest.mark.parametrize("method", ALL_GALLERY_METHODS)
def test_python_and_the_command_change_a_folder_alike(people, method):
    features, names = people
    for name in ("g", "theirs"):
        build_gallery("early", name, method=method)
    gallery = Gallery.load("g")
    gallery.calibrate()
    gallery.add(features[120:], names[120:])
    gallery.add(features[149], names[149])
    gallery.remove("p003")
    assert gallery.identify(features[[18, 30, 140]])[0] == [None, "p005", "p023"]
    gallery.save("g")
    add_to_gallery("theirs", "late")
    remove_from_gallery("theirs", ["p003"])
    ours, theirs = Gallery.load("g"), Gallery.load("theirs")
    assert ours.names == theirs.names
    np.testing.assert_array_equal(ours.vectors, theirs.vectors)
    assert ours.header.thresholds == {0.01: theirs.calibrate()}
    assert enrolled("g")[:114] == enrolled("theirs")[:114]
    with pytest.raises(UserError, match="changed since it was built"):
        build_gallery("early", "g")


def test_saving_does_not_undo_someone_elses_change(people):
    gallery = Gallery.load("g")
    gallery.remove(["p001", "p002"])
    gallery.save("g")
    gallery.save("g")
    add_to_gallery("g", "late")
    with pytest.raises(UserError, match="has changed since"):
        gallery.save("g")
    with pytest.raises(UserError, match="changed since it was built"):
        Gallery.build(*people).save("g")
    assert len(Gallery.load("g").names) == 23
    gallery.save("g", discard_changes=True)
    assert len(Gallery.load("g").names) == 18


@pytest.mark.parametrize("names", [[10, 9, -1, 200], ["10", "9", "007", "b"], ["=1+1", "#a", 'Lee, "Bo"', "Zoë"]])
def test_names_survive_a_folder(rng, names):
    features = clustered_people(rng, people=4, each=3, width=128)[0]
    identities = [name for name in names for _ in range(3)]
    Gallery.build(features, identities, "raw").save("g")
    assert Gallery.load("g").identify(features, threshold=0.1)[0] == identities
    remove_from_gallery("g", [names[0]])
    assert Gallery.load("g").identify(features, threshold=0.1)[0] == [None] * 3 + identities[3:]


def test_a_refused_change_leaves_the_gallery_as_it_was(people):
    features, names = people
    gallery = Gallery.load("g")
    for change, message in (
        (lambda: gallery.add(features[:2, :64], "new"), "64 dimensions"),
        (lambda: gallery.add(features[:2] * np.nan, "new"), "NaN"),
        (lambda: gallery.add(features[:2], 7), "another type"),
        (lambda: gallery.remove(["p001", "nobody"]), "has no nobody"),
        (lambda: gallery.add(features[:2], " \n"), "is empty"),
        (lambda: gallery.rename("p001", "p002"), "merge the two"),
        (lambda: gallery.merge("p001", ["p002", "nobody"]), "has no nobody"),
    ):
        with pytest.raises(UserError, match=message):
            change()
    assert gallery.identify(features[:120])[0] == names[:120]
