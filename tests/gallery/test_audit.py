import base64
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, contents, rows_of, write_embeddings
from PIL import Image

from insightface_cb.commands.audit import audit
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.gallery.methods.sampling import flagged


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags = []
        self.words = ""
        self.feed(Path(folder, "audit.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data

    @property
    def faces(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(s.removeprefix("data:image/jpeg;base64,")))) for s in sources]


@pytest.fixture
def spoilt(rng):
    """Row 0 is p005's and row 10 a stranger's; p002 has four of p006's; p029 is p003 again; row 41 copies row 40."""
    features, names = clustered_people(rng, people=31, each=14, width=256, spread=0.7)
    people = features.reshape(31, 14, -1)
    features = people[:30, :10].reshape(300, -1).copy()
    features[0] = people[5, 10]
    features[10] = people[30, 0]
    features[20:24] = people[6, 10:]
    features[290:294] = people[3, 10:]
    features[41] = features[40] * 2
    return features[:294], [name for at, name in enumerate(names) if at % 14 < 10][:294]


def test_every_kind_of_fault_is_found_and_nothing_else(spoilt, cli):
    source = write_embeddings(Path("vectors"), *spoilt)
    before = contents(source)
    result = cli("audit", source, "out")
    assert (result["same_person"], result["mixed_folders"]) == ([["p003", "p029"]], ["p002"])
    findings = rows_of("out/findings.csv")
    wrong = {int(row["row"]): row["other_identity"] for row in findings if row["finding"] == "wrong_photo"}
    assert wrong == {0: "p005", 10: "", 20: "p006", 21: "p006", 22: "p006", 23: "p006"}
    assert list(wrong)[-1] == 10
    (copy,) = (row for row in findings if row["finding"] == "near_duplicate")
    assert {copy["path"], copy["other_path"]} == {"p004/40.jpg", "p004/41.jpg"}
    kept = [row["path"] for row in rows_of("out/kept.csv")]
    left_out = [row["path"] for row in findings if row["kept"] == "no"]
    assert sorted(kept + left_out) == sorted(row["path"] for row in rows_of(source / "manifest.csv"))
    assert contents(source) == before
    assert "--images" in cli.text("audit", source, "out")


def test_a_gallery_and_the_diverse_selection_follow_the_same_rule(spoilt, cli):
    features, names = spoilt
    source = write_embeddings(Path("vectors"), features, names)
    cli("audit", source, "out")
    cli("gallery", "build", source, "gallery")
    cli("audit", "gallery", "again")
    assert rows_of("out/kept.csv") == rows_of("gallery/kept.csv") == rows_of("again/kept.csv")
    mask = flagged(features, np.unique(names, return_inverse=True)[1])
    assert [row["path"] for row in rows_of("out/kept.csv")] == [f"{names[r]}/{r}.jpg" for r in np.flatnonzero(~mask)]


def test_of_two_photos_that_disagree_the_one_of_another_person_is_named(spoilt):
    features, names = spoilt
    names[100] = names[10] = "pair"
    assert "pair" in audit(write_embeddings(Path("vectors"), features, names), "out").mixed_folders
    mine = [row for row in rows_of("out/findings.csv") if row["identity"] == "pair"]
    assert [(row["finding"], row["row"], row["other_identity"], row["kept"]) for row in mine] == [
        ("mixed_folder", "", "p010", ""),
        ("wrong_photo", "100", "p010", "yes"),
    ]


@pytest.mark.parametrize("names", [["a"], ["a", "b"], ["a", "a"]])
def test_the_smallest_sources(rng, names):
    result = audit(write_embeddings(Path("vectors"), rng.normal(size=(len(names), 64)), names), "out")
    assert (result.kept, result.same_person, result.wrong_photos) == (len(names), [], 0)


@pytest.mark.parametrize("kind", ["folder", "pack", "embeddings"])
def test_pack_takes_the_kept_photos_from_anywhere(own_crops, onnx_model, cli, monkeypatch, kind):
    shutil.copy("crops/Person_L/Person_L_0001.jpg", "crops/Person_L/copy.jpg")
    source = ["crops", "--model", onnx_model]
    if kind == "pack":
        cli("pack", "crops", "packed")
        source[0] = "packed"
    elif kind == "embeddings":
        cli("embed", "crops", "vectors", "--model", onnx_model)
        source = ["vectors"]
    before = contents(source[0])
    result = cli("audit", source[0], "out", *source[1:])
    assert contents(source[0]) == before
    assert result["near_duplicates"] >= 1
    assert {face.size for face in Page("out").faces} == {(112, 112)}
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    shutil.move("../out/kept.csv", ".")
    cli("pack", "kept.csv", "cleaned")
    cleaned = open_source("cleaned")
    images = [bytes(image) for image in ImageReader(cleaned).stream()]
    assert len(images) == len(set(images)) == result["kept"]
    for name, image in zip(cleaned.identities(), images, strict=True):
        assert image in contents(own_crops / name).values()


def test_names_stay_text_and_missing_photos_leave_a_gap(spoilt, crops):
    features, names = spoilt
    nasty = {"p002": '<script>alert("x")</script>', "p003": "=1+1", "p000": "{{ 7 * 7 }}"}
    paths = [f'"><b>{row}.jpg' for row in range(len(names))]
    Path("photos").mkdir()
    for path in paths[1:]:
        shutil.copy(crops / "Person_A/Person_A_0001.jpg", Path("photos", path))
    write_embeddings(Path("vectors"), features, [nasty.get(name, name) for name in names], paths)
    assert audit("vectors", "out", images="photos").photos_found
    page = Page("out")
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link"}
    assert all(name in page.words for name in nasty.values())
    assert page.words.count("not readable") == 1
    assert page.faces
    assert "'=1+1" in rows_of("out/findings.csv")[0].values()


def test_the_page_is_bounded_and_the_table_whole(rng):
    features, names = clustered_people(rng, people=400, each=6, width=256, spread=0.5)
    features[::6] = rng.normal(size=(400, 256))
    assert audit(write_embeddings(Path("vectors"), features, names), "out").wrong_photos == 400
    page = Page("out")
    assert "The worst 150 of 400" in page.words
    assert sum(tag == "article" for tag, _ in page.tags) == 150
    assert len(rows_of("out/findings.csv")) == 400


def test_mistakes_are_refused_before_anything_is_written(spoilt, crops, onnx_model, cli):
    source = write_embeddings(Path("vectors"), *spoilt)
    assert "--model" in cli.fails("audit", crops, "out")
    assert "does not exist" in cli.fails("audit", "nowhere", "out")
    assert "Leave out --model" in cli.fails("audit", source, "out", "--model", onnx_model)
    assert "'p000/0.jpg'" in cli.fails("audit", source, "out", "--images", crops)
    with pytest.raises(UserError, match="another output folder"):
        audit(source, source)
    assert not Path("out").exists()
