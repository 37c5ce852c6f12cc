"""What a gallery lets in, and what its owner can make of that."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, contents, rows_of, write_embeddings

import insightface_cb as cb
from insightface_cb.gallery import Gallery, lookalikes
from insightface_cb.metrics.usability import Usability
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import USABILITY, read_embeddings


@pytest.fixture
def faces(rng):
    """Ten photos each of 400 people. The gallery `g` has the first five of the first thirty, from `archive`."""
    features = clustered_people(rng, people=400, width=128, spread=0.7)[0].reshape(400, 10, 128)
    cb.build_gallery(source("archive", {f"p{person}": features[person, :5] for person in range(30)}), "g")
    return features


def source(folder, people):
    shutil.rmtree(folder, ignore_errors=True)
    names = [name for name, features in people.items() for _ in features]
    paths = [f"{folder}/{name}/{at}.jpg" for name, features in people.items() for at in range(len(features))]
    return write_embeddings(Path(folder), np.concatenate(list(people.values())), names, paths)


def named(probes):
    return set(Gallery.open("g").identify(probes)[0])


@pytest.mark.parametrize("method", ["robust", "prungen", "raw"])
@pytest.mark.parametrize("count", [3, 5, 7])
def test_someone_elses_photos_under_an_enrolled_name_are_held_back(faces, cli, method, count):
    cli("gallery", "resample", "g", "--method", method)
    new = source("new", {"p3": np.concatenate([faces[50, :count], faces[3, 5:6]])})
    change = cli("gallery", "add", "g", new)
    assert (change["added"], len(change["held_back"])) == (1, count)
    assert all("--confirm" in row["reason"] for row in rows_of("g/failed.csv"))
    assert (named(faces[3, 6:]), named(faces[50, 7:])) == ({"p3"}, {None})

    assert cli("gallery", "add", "g", new, "--confirm")["held_back"] == []
    assert not Path("g/failed.csv").exists()
    assert named(faces[3, 6:]) == named(faces[50, 7:]) == {"p3"}
    assert cli("gallery", "add", "g", new)["held_back"] == []


def test_a_name_cannot_be_taken_one_photo_at_a_time(faces):
    gallery = Gallery.open("g")
    for photo in faces[50, :8]:
        gallery.add(photo, "p3")
    gallery.add(faces[40, 0], "single")
    assert gallery.add(faces[50, 0], "single").held_back
    assert (named(faces[3, 5:]), named(faces[50, 8:])) == ({"p3"}, {None})


def test_add_reports_a_face_that_has_another_name(faces, cli):
    new = source("new", {"twin": faces[7, 5:7], "other": faces[60, :2]})
    assert cli("gallery", "add", "g", new)["same_person"] == [["twin", "p7"]]


def test_remove_lists_where_else_the_person_shows(faces, cli):
    people = {"twin": faces[7, 5:8], "host": np.concatenate([faces[60, :6], faces[7, 8:9]])}
    cli("gallery", "add", "g", source("new", people))
    found = cli("gallery", "remove", "g", "p7", "p8")["still_shown"]
    assert [tuple(each.values()) for each in found] == [("p7", "twin", None), ("p7", "host", "new/host/6.jpg")]


@pytest.mark.parametrize("method", ["robust", "prungen", "raw"])
def test_the_sketches_find_what_reading_every_photo_finds(faces, rng, monkeypatch, method):
    """Also among the people who came after the gallery was built, and after its tables were written again."""
    shown = np.repeat(np.arange(150), 6).reshape(150, 6)
    shown[:, 5] = rng.integers(150, size=150)
    shown[140:] = shown[:10]
    photos = faces[shown, rng.integers(10, size=shown.shape)] + 0.1 * faces[200:350, :6]
    names = np.repeat(np.arange(150), 6)

    def found():
        gallery = Gallery.build(photos[:100].reshape(-1, 128), names[:600], method)
        gallery.add(photos[100:].reshape(-1, 128), names[600:])
        gallery.remove(range(30, 135))
        return gallery.remove(range(20), compare=True).still_shown

    quickly = found()
    assert {each.path is None for each in quickly} == {True, False}
    monkeypatch.setattr(lookalikes, "_WORTH_A_LOOK", -10)
    assert quickly == found()


@pytest.mark.parametrize("decision", ["keep,Ada,new/Ada/0.jpg,", "drop,Ada,new/Ada/1.jpg,"])
def test_a_match_is_contested_until_the_owner_decides(faces, cli, decision):
    new = source("new", {"Ada": np.stack([faces[50, 0], -faces[50, 0] * 0.2 + faces[51, 0]])})
    assert cli("gallery", "add", "g", new)["contested"] == ["Ada"]
    probes = source("probes", {"a": faces[50, 1:2], "b": faces[51, 1:2], "c": faces[0, 9:], "d": faces[99, :1]})
    answers = [(answer["status"], answer["identity"]) for answer in cli("gallery", "identify", "g", probes)]
    assert answers == [("contested", None), ("contested", None), ("known", "p0"), ("unknown", None)]
    assert cli("gallery", "export", "g", "out")["contested"] == ["Ada"]
    assert len(rows_of("out/contested.csv")) == 2

    Path("decisions.csv").write_text(f"action,identity,path,to\n{decision}\n")
    for command in (("apply", "g", "decisions.csv"), ("add", "g", new), ("apply", "g", "decisions.csv")):
        cli("gallery", *command)
        assert (named(faces[50, 1:]), named(faces[51, 1:])) == ({"Ada"}, {None})


def test_corrections_last_when_the_archive_comes_again_from_another_place(faces, cli):
    cli("gallery", "remove", "g", "p1", "--photo", "archive/p2/0.jpg")
    cli("gallery", "rename", "g", "p3", "Ada")
    cli("gallery", "merge", "g", "p4", "p5")
    people = {f"p{person}": faces[person, :6] * np.float32(1 + 1e-7) for person in range(30)}
    change = cli("gallery", "add", "g", source("moved", people))
    assert (change["identities"], change["sources"], change["skipped"]) == (28, 29 * 6 - 1, 7)
    assert [named(faces[person, 6:]) for person in (1, 3, 5)] == [{None}, {"Ada"}, {"p4"}]
    assert b"p1/" not in b"".join(contents("g").values())

    assert cli("gallery", "add", "g", source("back", {"p1": faces[1, :5]}))["added"] == 5
    assert cli("gallery", "add", "g", source("back", {"p2": faces[2, :1]}))["added"] == 1
    assert cli("gallery", "add", "g", "moved")["skipped"] == 0


def test_a_name_that_was_freed_may_go_to_someone_else(faces):
    gallery = Gallery.open("g")
    gallery.rename("p1", "Ada")
    gallery.remove("p2")
    gallery.rename("p3", "p2")
    gallery.add(faces[50, :3], "p1")
    cb.add_to_gallery("g", "archive")
    assert [named(faces[person, 5:]) for person in (1, 2, 3, 50)] == [{"Ada"}, {None}, {"p2"}, {"p1"}]
    assert gallery.header.photos == 29 * 5 + 3


def test_sync_removes_only_what_has_left_that_source(faces, cli):
    cli("gallery", "add", "g", source("other", {"p0": faces[0, 5:7], "guest": faces[50, :2]}))
    cli("gallery", "rename", "g", "p9", "Ada")
    source("archive", {f"p{person}": faces[person, :4] for person in range(2, 31)})
    change = cli("gallery", "add", "g", "archive", "--sync")
    assert (change["removed"], change["sources"]) == (10 + 28, 29 * 4 + 4)
    assert [named(faces[person, 7:]) for person in (0, 1, 9, 30, 50)] == [{"p0"}, {None}, {"Ada"}, {"p30"}, {"guest"}]
    source("archive", {f"p{person}": faces[person, :4] for person in range(1, 31)})
    assert cli("gallery", "add", "g", "archive", "--sync")["identities"] == 32  # leaving is no correction


@pytest.mark.parametrize("typed", ["Ada\nLovelace", "Ada\xa0Lovelace", " Ada\tLovelace\r\n"])
def test_one_rule_for_names(faces, cli, typed):
    cli("gallery", "add", "g", source("new", {"x": faces[50, :3]}), "--identity", typed)
    Gallery.open("g").add(faces[50, 3], typed)
    assert named(faces[50, 4:]) == {"Ada Lovelace"}
    assert Gallery.build(faces[50, :2], [typed, "Ada Lovelace"]).names == ["Ada Lovelace"]
    assert cli("gallery", "remove", "g", typed)["removed"] == 4


def test_anonymous_vectors_of_another_scale_are_refused(faces, cli):
    raised = unit(faces.reshape(-1, 128)).reshape(faces.shape) + 0.2
    theirs = source("theirs", {f"q{person}": raised[person, :2] for person in range(50, 60)})
    assert "do not fit the gallery's scale" in cli.fails("gallery", "add", "g", theirs)
    cli("gallery", "build", theirs, "h")
    assert "do not fit" in cli.fails("gallery", "add", "h", source("one", {"Ada": faces[70, :1]}))
    assert cli("gallery", "add", "h", source("more", {f"q{n}": raised[n, :2] for n in range(60, 65)}))["added"] == 10


def test_real_vectors_of_another_model_are_refused_and_those_of_another_set_are_not(real, cli):
    sets = {name: read_embeddings(real / name) for name in ("lfw-embeddings", "cfp-embeddings", "cfp-frontal-dlib")}
    for name, embeddings in sets.items():
        write_embeddings(Path(name), embeddings.features[:400], embeddings.manifest.identities()[:400])
    cli("gallery", "build", "lfw-embeddings", "g")
    assert "do not fit" in cli.fails("gallery", "add", "g", "cfp-frontal-dlib")
    assert cli("gallery", "add", "g", "cfp-embeddings")["added"] == 400


def check_of(place, cut, directions=()):
    directions = unit(np.reshape(directions, (-1, len(place))))
    return Usability(unit(place[None]), np.array([cut]), ("blurred",), directions).to_bytes()


def test_a_face_that_the_model_cannot_read_is_not_enrolled_and_gets_no_name(faces, cli):
    blur = faces[99].mean(axis=0)
    people = {f"p{person}": faces[person, :5] for person in range(30)} | {"Blurred": faces[99, :1]}
    archive = source("archive", people)
    (archive / USABILITY).write_bytes(check_of(blur, 0.5))
    assert cli("gallery", "build", archive, "g")["identities"] == 30
    assert [(row["identity"], "blurred" in row["reason"]) for row in rows_of("g/failed.csv")] == [("Blurred", True)]
    anonymous = source("anonymous", {"Blurred": faces[99, 1:3]})
    assert "unusable" in cli.fails("gallery", "add", "g", anonymous)
    answers = cli("gallery", "identify", "g", anonymous, "--threshold", 2)
    assert [(answer["status"], answer["identity"]) for answer in answers] == [("unusable", None)] * 2
    assert Gallery.load("g").identify(faces[99], threshold=2)[0] == [None] * 10


@pytest.mark.parametrize("added_later", [False, True])
def test_two_half_readable_faces_must_be_more_alike_to_match(faces, cli, added_later):
    """Their vectors are short, and share a direction."""
    poor = 0.3 * (faces[50:60] + faces[98, 0] * 1.1)
    people = {f"p{person}": faces[person, :5] for person in range(30)}
    archive = source("archive", people if added_later else people | {"Poor": poor[0, :1]})
    (archive / USABILITY).write_bytes(check_of(faces[99, 0], 0.9))
    cli("gallery", "build", archive, "g")
    gallery = Gallery.open("g")
    gallery.add(poor[0, 0], "Poor")
    strangers = poor[1:, 0]
    assert set(gallery.identify(unit(strangers))[0]) == {"Poor"}
    assert set(gallery.identify(strangers)[0]) == {None}
    assert {answer.status for answer in gallery.rank(strangers)} == {"unusable"}
    assert (named(poor[0, 1:]), named(0.4 * faces[3, 5:])) == ({"Poor"}, {"p3"})


@pytest.mark.parametrize("method", ["robust", "raw"])
@pytest.mark.parametrize("common", [0, 2])
def test_two_faces_that_one_fault_has_moved_must_be_more_alike_to_match(faces, cli, common, method):
    """Their vectors are as long as any. With `common`, all cosines run high."""
    fault = unit(faces[98, :1])
    faces = unit(faces.reshape(-1, 128)).reshape(faces.shape)
    bent = (faces[50:60] + 1.1 * fault) / 1.5 + common * faces[97, 0]
    good = faces[:40] + common * faces[97, 0]
    archive = source("archive", {f"p{person}": good[person, :5] for person in range(40)} | {"Bent": bent[0, :2]})
    cli("gallery", "build", archive, "unchecked", "--method", method)
    (archive / USABILITY).write_bytes(check_of(faces[99, 0], 0.9, fault))
    cli("gallery", "build", archive, "g", "--method", method)
    gallery, strangers = Gallery.open("g"), bent[1:, 0]
    assert set(Gallery.open("unchecked").identify(strangers)[0]) == {"Bent"}
    assert set(gallery.identify(strangers)[0]) == {None}
    assert {answer.status for answer in gallery.rank(strangers)} == {"unusable"}
    assert gallery.identify(good[:, 5])[0] == [f"p{person}" for person in range(40)]


def test_real_strangers_set_the_threshold_and_still_do_after_a_change(faces, cli):
    estimated = cli("gallery", "calibrate", "g", "--fpir", 0.05)
    people = {f"s{person}": faces[person, :2] for person in range(100, 400)} | {"known": faces[4, 8:]}
    measured = cli("gallery", "calibrate", "g", "--fpir", 0.05, "--strangers", source("strangers", people))
    assert (measured["strangers"], measured["enrolled"], measured["found"]) == (600, [["known", "p4"]], 1)
    assert measured["threshold"] > estimated["threshold"]
    assert cb.identify("g", "archive", fpir=0.05).threshold == measured["threshold"]
    others = Gallery.open("g").identify(faces[100:, 2:].reshape(-1, 128), fpir=0.05)[0]
    assert 0.015 < np.mean([name is not None for name in others]) <= 0.05

    cli("gallery", "add", "g", source("new", {f"p{person}": faces[person, :5] for person in range(30, 45)}))
    later = cli("gallery", "calibrate", "g", "--fpir", 0.05)
    assert later["strangers"] == 600
    assert later["threshold"] < measured["threshold"]
    assert b"s100" not in b"".join(contents("g").values())
