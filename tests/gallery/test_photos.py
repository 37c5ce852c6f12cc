"""Enrolling loose photos, and naming the faces of a group photo."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of
from PIL import Image

from insightface_cb.commands.gallery import build_gallery
from insightface_cb.errors import UserError
from insightface_cb.formats import images
from insightface_cb.gallery import Gallery
from insightface_cb.models.embedder import open_model

FAMILY = ("George_W_Bush", "Serena_Williams", "Junichiro_Koizumi")
A, B = "Tony_Blair", "Gloria_Macapagal_Arroyo"


def copy(real, person, number, to):
    Path(to).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(real / f"lfw/images/{person}/{person}_{number:04d}.jpg", to)


@pytest.fixture(scope="module")
def model(real, tmp_path_factory):
    from insightface_cb.cli import main

    path = tmp_path_factory.mktemp("model") / "model.onnx"
    assert main(["export", f"{real}/models/mobilefacenet/model,0", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def embedder(model):
    return open_model(model)


@pytest.fixture
def family(real, embedder):
    """A gallery `g` of a flat folder, with one photo each."""
    for person in FAMILY:
        copy(real, person, 1, f"family/{person}.jpg")
    build_gallery("family", "g", model=embedder)


@pytest.mark.parametrize(
    ("photos", "given", "expected"),
    [
        ({"Ada.jpg": A}, "Ada.jpg", {"Ada": 1}),
        ({"Ada/Ada_0001.jpg": A}, "Ada/Ada_0001.jpg", {"Ada": 1}),
        ({"Ada/1.jpg": A}, "Ada", {"Ada": 1}),
        ({"Ada/IMG_1.jpg": A, "Ada/IMG_2.jpg": A}, "Ada", {"Ada": 2}),
        ({"Ada/beach.jpg": A, "Ada/office.jpg": A}, "Ada", {"Ada": 2}),
        ({"Ada/Adam.jpg": A}, "Ada", {"Adam": 1}),
        ({"new/Ada.jpg": A, "new/Bo.jpg": B}, "new", {"Ada": 1, "Bo": 1}),
        ({"new/Ada/1.jpg": A, "new/Bo/1.jpg": B}, "new", {"Ada": 1, "Bo": 1}),
        ({"Serena_Williams/x.jpg": FAMILY[1]}, "Serena_Williams/x.jpg", {"Serena_Williams": 1}),
        ({"capture.jpg": A}, "capture.jpg", "--identity"),
        ({"Serena_Williams.jpg": A}, "Serena_Williams.jpg", "does not look like"),
        ({"staff/1001.jpg": A, "staff/1002.jpg": B}, "staff", "--flat"),
        ({"staff/1001.jpg": A, "staff/1002.jpg": B}, "staff --flat", {"1001": 1, "1002": 1}),
        ({"x/Ada.jpg": A, "x/old/Bo.jpg": A}, "x --identity Cy", {"Cy": 2}),
    ],
)
def test_add_finds_whose_photos_these_are_or_asks(real, family, model, cli, photos, given, expected):
    for number, (path, person) in enumerate(photos.items(), 2):
        copy(real, person, number, path)
    command = ("gallery", "add", "g", *given.split(), "--model", model)
    if isinstance(expected, str):
        assert expected in cli.fails(*command)
        expected = {}
    else:
        cli(*command)
    cli("gallery", "export", "g")
    assert Counter(row["identity"] for row in rows_of("g/source/manifest.csv")) - Counter(FAMILY) == expected


def test_every_face_of_a_group_photo_gets_its_box_and_name(real, embedder, model, cli):
    folders = sorted(folder for folder in (real / "photos").glob("**/") if len(list(folder.glob("*.jpg"))) > 1)
    shots = {folder.name: sorted(folder.glob("*.jpg")) for folder in folders[:5]}
    *known, stranger = shots
    Path("known").mkdir()
    for name in known:
        shutil.copyfile(shots[name][0], f"known/{name}.jpg")
    cli("gallery", "build", "known", "g", "--model", model)
    shown = [known[0], known[1], stranger]
    photo = np.hstack([images.decode(shots[name][1].read_bytes())[:, 50:200] for name in shown])
    Image.fromarray(photo).save("group.png")

    def by_place(boxes, names):
        return {int(box[0] + box[2]) // 300: name for box, name in zip(boxes, names, strict=True)}

    gallery = Gallery.load("g")
    faces = gallery.identify_faces(photo, embedder, top=2)
    assert by_place([face.box for face in faces], [face.identity for face in faces]) == {
        0: known[0],
        1: known[1],
        2: None,
    }
    assert [len(face.candidates) for face in faces] == [2, 2, 2]
    assert gallery.identify_faces(Path("group.png").read_bytes(), embedder, top=2) == faces
    assert gallery.identify_faces(np.zeros((99, 99, 3), np.uint8), embedder) == []
    with pytest.raises(UserError, match="uint8 in RGB"):
        gallery.identify_faces(photo / 255, embedder)
    with pytest.raises(UserError, match="the gallery's from"):
        gallery.identify_faces(photo, open_model(model, mirror=False))

    command = ("gallery", "identify", "g", "group.png", "--model", model)
    answers = cli(*command, "--all-faces")
    assert [(tuple(one["box"]), one["identity"]) for one in answers] == [(face.box, face.identity) for face in faces]
    assert cli(*command) == [{**answers[0], "faces": 3, "distance": pytest.approx(answers[0]["distance"], abs=1e-4)}]
    assert "one of 3 faces" in cli.text(*command)
