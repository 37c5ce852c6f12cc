"""Changing a gallery folder loses nothing and leaks nothing."""

import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, clustered_people, contents, face, rows_of, write_embeddings, write_onnx

from insightface_cb.commands.gallery import add_to_gallery, build_gallery, remove_from_gallery
from insightface_cb.errors import UserError
from insightface_cb.formats import images
from insightface_cb.gallery import Gallery
from insightface_cb.gallery.storage import folder, writing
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
    return [(row["identity"], Path(row["path"]).name) for row in rows_of(f"{gallery}/source/manifest.csv")]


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


@pytest.fixture
def released():
    for name in ("gallery", "embeddings"):
        shutil.copytree(V1 / name, name, copy_function=shutil.copyfile)
    return np.load("embeddings/features.npy"), *zip(
        *(row.values() for row in rows_of("embeddings/manifest.csv")), strict=True
    )


@pytest.mark.parametrize("edit", ["added", "removed", "replaced"])
def test_a_released_gallery_is_replaced_only_by_one_of_the_same_photos(released, cli, edit):
    """The release left no trace of its add and remove but the photos themselves."""
    features, names, paths = released
    if edit == "added":
        source = write_embeddings(Path("source"), features[5:], names[5:], paths[5:])
    elif edit == "removed":
        source = write_embeddings(Path("source"), features[[*range(60), 0]], [*names, "Ada"], [*paths, "Ada/9.jpg"])
    else:
        source = write_embeddings(Path("source"), features[[7, *range(1, 60)]], names, paths)
    assert "other photos of Ada than" in cli.fails("gallery", "build", source, "gallery")
    cli("gallery", "resample", "gallery")
    assert "other photos of Ada than" in cli.fails("gallery", "build", source, "gallery")
    assert cli("gallery", "build", "embeddings", "gallery")["sources"] == 60


def test_a_released_gallery_loads_whole_and_keeps_its_method(released):
    gallery = Gallery.load("gallery")
    assert (str(gallery.sampling), gallery.thresholds) == ("PrunGen b=0.9 pr=1 r=0.7", {})
    gallery.save("copy")
    for name in (
        "features.npy",
        "manifest.csv",
        "kept.csv",
        "source/features.npy",
        "source/manifest.csv",
        "source/state.npy",
    ):
        assert Path("copy", name).read_bytes() == Path("gallery", name).read_bytes()
    assert Gallery.load("copy").model == "15adae38dc1fbc51a57b+mirror"
    assert remove_from_gallery("gallery", "Bo").method == "prungen"


@pytest.mark.parametrize("reads_before", range(3))
@pytest.mark.parametrize("same_size", [False, True])
def test_a_reader_sees_one_whole_revision(people, monkeypatch, reads_before, same_size):
    features, names = people
    write_embeddings(Path("other"), features[30:], names[30:])
    real, reads = folder.map_features, []

    def interrupted(path):
        reads.append(path)
        found = real(path)
        if len(reads) == reads_before + 1:
            build_gallery("other", "g") if same_size else add_to_gallery("g", "late")
        return found

    monkeypatch.setattr(folder, "map_features", interrupted)
    gallery = Gallery.load("g")
    assert gallery.identify(features[30:], threshold=1)[0] == names[30:]
    np.testing.assert_array_equal(gallery.sources, np.load("g/source/features.npy"))


def test_identify_does_not_wait_for_a_change(people, cli):
    with files.locked(Path("g")):
        assert cli("gallery", "identify", "g", "early")[0]["identity"] == "p000"
    assert not Path("g/calibration.json").exists()


def test_a_threshold_of_an_earlier_revision_is_not_kept(people):
    gallery = Gallery.load("g")
    gallery.calibrate()
    add_to_gallery("g", "late")
    folder.save_thresholds(gallery, gallery.origin)
    assert Gallery.load("g").thresholds == {}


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
    real, modes = writing.contact_sheet, []

    def watching(*arguments):
        modes.extend(stat.S_IMODE(path.stat().st_mode) for path in Path().glob(".g*") if path.is_dir())
        return real(*arguments)

    monkeypatch.setattr(writing, "contact_sheet", watching)
    for change in (("add", "g", "late"), ("remove", "g", "p001"), ("resample", "g"), ("calibrate", "g"), None):
        cli("gallery", *change) if change else Gallery.load("g").save("g")
        for path in [Path("g"), *Path("g").rglob("*")]:
            assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_gid) == (0o750 if path.is_dir() else 0o640, group)
    assert modes == [0o700] * 4


@pytest.mark.parametrize("added", ["crops", "vectors"])
def test_an_anonymous_gallery_learns_its_model(own_crops, cli, onnx_model, added):
    fingerprint = cli("embed", own_crops, "vectors", "--model", onnx_model)["model"]
    Path("vectors/meta.json").unlink()
    cli("gallery", "build", "vectors", "g")
    cli("gallery", "add", "g", added, "--model", onnx_model)
    assert json.loads(Path("g/meta.json").read_text())["model"] == fingerprint
    other = write_onnx(Path("other.onnx"), seed=1)
    assert "the gallery's from" in cli.fails("gallery", "identify", "g", own_crops, "--model", other)


def test_many_photos_are_removed_at_once(people):
    paths = [row["path"] for row in rows_of("early/manifest.csv")]
    assert remove_from_gallery("g", photos=paths[::3]).removed == 40
    assert [row["path"] for row in rows_of("g/source/manifest.csv")] == [p for at, p in enumerate(paths) if at % 3]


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
    assert ours.thresholds == {0.01: theirs.calibrate()}
    assert enrolled("g")[:114] == enrolled("theirs")[:114]
    with pytest.raises(UserError, match="changed by add or remove"):
        build_gallery("early", "g")


def test_saving_does_not_undo_someone_elses_change(people):
    gallery = Gallery.load("g")
    gallery.remove(["p001", "p002"])
    gallery.save("g")
    gallery.save("g")
    add_to_gallery("g", "late")
    with pytest.raises(UserError, match="has changed since"):
        gallery.save("g")
    with pytest.raises(UserError, match="changed by add or remove"):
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
        (lambda: gallery.remove(["p001", "nobody"]), "has no 'nobody'"),
        (lambda: gallery.remove(gallery.names), "empty"),
        (lambda: Gallery.build(features[:2], ["Ada", "Ada "]).save("other"), "differ only in spaces"),
    ):
        with pytest.raises(UserError, match=message):
            change()
    assert gallery.identify(features[:120])[0] == names[:120]
