import io
import pickle
import resource
import shutil
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import contents, face, project, rows_of, write_onnx
from PIL import Image

from insightface_cb.data.reader import ImageReader, fingerprint
from insightface_cb.data.sources import open_source
from insightface_cb.evaluation.pairs import PairSet
from insightface_cb.faces import detection
from insightface_cb.faces.alignment import TEMPLATE, Face, similarity, warp
from insightface_cb.formats import images

POINTS = 2 * TEMPLATE + [30, 10]


def photo(person=0, shot=0):
    """A larger picture whose landmarks are POINTS."""
    return cv2.warpAffine(face(person, shot), np.array([[2.0, 0, 30], [0, 2, 10]]), (280, 250))


def differ(one, other):
    return np.abs(one.astype(float) - other).mean()


def test_the_transform_is_the_least_squares_similarity(rng):
    points = POINTS @ [[0.9, 0.3], [-0.3, 0.9]] + rng.normal(0, 3, (5, 2))
    design = np.array([row for x, y in points for row in ([x, -y, 1, 0], [y, x, 0, 1])])
    a, b, right, down = np.linalg.lstsq(design, TEMPLATE.ravel(), rcond=None)[0]
    np.testing.assert_allclose(similarity(points), [[a, -b, right], [b, a, down]], atol=1e-9)


def test_a_very_large_noisy_photo_gives_the_clean_crop(rng):
    large = cv2.resize(face(0), None, fx=12, fy=12).astype(float)
    noisy = np.clip(large + rng.normal(0, 25, large.shape), 0, 255).astype(np.uint8)
    assert differ(warp(noisy, 12 * TEMPLATE + 5.5), face(0)) < 5


def test_grey_alpha_and_exif_give_the_upright_rgb_picture():
    def saved(image, kind, **options):
        buffer = io.BytesIO()
        image.save(buffer, kind, **options)
        return images.decode(buffer.getvalue())

    picture, exif = Image.fromarray(photo()), Image.Exif()
    exif[0x0112] = 6
    assert differ(saved(picture.convert("RGBA"), "PNG"), photo()) == 0
    assert differ(saved(picture.convert("L"), "PNG"), np.array(picture.convert("L").convert("RGB"))) == 0
    assert differ(saved(picture.rotate(90, expand=True), "JPEG", exif=exif, quality=98), photo()) < 2


def test_a_folder_as_people_have_it(own_crops, cli, tmp_path):
    clean = cli("stats", own_crops)
    for litter in (".DS_Store", "Person_A/Thumbs.db", "Person_A/._Person_A_0001.jpg", "__MACOSX/x/1.jpg", "cover.jpg"):
        (own_crops / litter).parent.mkdir(parents=True, exist_ok=True)
        (own_crops / litter).write_bytes(b"litter")
    (own_crops / "Person_B" / "été 2020").mkdir()
    (own_crops / "Person_B/Person_B_0001.jpg").rename(own_crops / "Person_B/été 2020/ONE.JPG")
    (own_crops / "Person_C").rename(tmp_path / "moved")
    (own_crops / "Person_C").symlink_to(tmp_path / "moved")
    (own_crops / "Person_D" / "loop").symlink_to(own_crops)
    assert cli("pack", f"{own_crops}/", own_crops / "pack") == clean
    (own_crops / "pack" / "figure.png").write_bytes(b"")
    assert cli("stats", own_crops) == clean
    assert "inside" in cli.fails("align", own_crops, own_crops / "aligned")


def test_a_pack_keeps_names_bytes_and_its_choice(crops, cli):
    assert cli("pack", crops, "a", "--breadth", 5, "--depth", 6, "--min-images", 7, "--seed", 1)["std"] == 0
    chosen, packed = rows_of("a/manifest.csv"), open_source(Path("a"))
    assert [row["identity"] for row in chosen] == packed.identities().tolist()
    assert [(crops / row["path"]).read_bytes() for row in chosen] == list(map(ImageReader(packed).read, range(30)))
    cli("pack", "a", "b")
    cli("pack", "a/manifest.csv", "c")
    assert Path("a/train.rec").read_bytes() == Path("b/train.rec").read_bytes() == Path("c/train.rec").read_bytes()


def test_a_long_tail_from_a_file_of_counts(crops, cli):
    Path("counts.txt").write_text("50\n30\n10\n10\n")
    cli("pack", crops, "out", "--long-tail", "counts.txt", "--images", 20, "--breadth", 4)
    assert sorted(open_source(Path("out")).counts()) == [2, 2, 6, 10]


def test_unreadable_photos_are_listed_and_replaced(own_crops, cli):
    cli("pack", own_crops, "first", "--breadth", 11, "--depth", 4)
    broken = [row["path"] for row in rows_of("first/manifest.csv")[::8]]
    for path in broken:
        (own_crops / path).write_bytes((own_crops / path).read_bytes()[:900])
    stats = cli("pack", own_crops, "second", "--breadth", 11, "--depth", 4)
    assert (stats["images"], stats["std"]) == (44, 0)
    assert sorted(row["path"] for row in rows_of("second/failed.csv")) == sorted(broken)
    assert not set(broken) & {row["path"] for row in rows_of("second/manifest.csv")}


def test_a_manifest_whose_images_are_elsewhere_stops(crops, cli):
    open_source(crops).write(Path("m.csv"))
    assert "unreadable" in cli.fails("pack", "m.csv", "out")
    assert cli("pack", "m.csv", "out", "--root", crops)["images"] == 114


@pytest.fixture
def cbface(tmp_path):
    """BUPT-CBFace's download in small."""
    lines = ["\t".join(["NAME", "X1", "Y1", "X2", "Y2", *(f"PT{axis}{k}" for k in range(1, 6) for axis in "XY")])]
    for person in range(2):
        (tmp_path / f"cb/images/m.0{person}").mkdir(parents=True)
        for shot in range(3):
            (tmp_path / f"cb/images/m.0{person}/{shot}.jpg").write_bytes(images.encode(photo(person, shot)))
            lines.append("\t".join(map(str, [f"m.0{person}/{shot}", 0, 0, 9, 9, *POINTS.ravel()])))
    (tmp_path / "cb/landmark.tsv").write_text("\n".join(lines[:-1]))
    return tmp_path / "cb"


def test_landmarks_from_a_file_restore_the_crops(cbface, cli):
    assert cli("align", cbface, "out") == {"aligned": 5, "failed": 1}
    assert differ(images.decode(Path("out/m.01/1.jpg").read_bytes()), face(1, 1)) < 4
    assert rows_of("out/failed.csv") == [
        {"identity": "m.01", "path": "m.01/2.jpg", "reason": "not in the landmark file"}
    ]


def test_cbface_goes_from_unpacked_to_trained(cbface, cli):
    assert cli("train", cbface, "model", "--network", "tiny", "--steps", 2, "--batch-size", 4)["steps"] == 2
    assert "has 2 identities and 6 images, where 41,667 and 500,004" in cli.fails("check", "cbface", cbface)


def test_photos_are_aligned_on_the_way_and_never_just_resized(cbface, cli, monkeypatch, onnx_model):
    (cbface / "landmark.tsv").unlink()
    (cbface / "images/m.00/wall.png").write_bytes(images.encode(np.zeros((200, 200, 3), np.uint8), ".png"))
    monkeypatch.setattr(
        detection, "detect", lambda photos: [[Face((0, 0, 9, 9), POINTS, 1)] if p.any() else [] for p in photos]
    )
    assert cli("pack", cbface, "out")["images"] == 6
    assert differ(images.decode(ImageReader(open_source(Path("out"))).read(4)), face(1, 1)) < 4
    assert cli("embed", cbface, "vectors", "--model", onnx_model)["failed"] == 1


def test_mtcnn_finds_no_face_on_a_wall_of_any_shape():
    assert detection.detect([np.full((*shape, 3), 99, np.uint8) for shape in ((1, 1), (9, 3000), (90, 90))]) == [[]] * 3


@pytest.mark.parametrize("options", [{}, {"scales_input": True}, {"batch": 1}, {"batch": 3}])
def test_a_file_a_pack_and_a_bin_give_one_embedding(crops, pack, cli, tmp_path, options):
    model, files = write_onnx(tmp_path / "m.onnx", **options), sorted(crops.glob("*/*.jpg"))
    pixels = np.array([Image.open(file).convert("RGB") for file in files])
    expected = project(pixels) + project(pixels[:, :, ::-1])
    for source in (crops, pack):
        cli("embed", source, "out", "--model", model)
        np.testing.assert_allclose(np.load("out/features.npy"), expected, atol=0.02)
    Path("x.bin").write_bytes(pickle.dumps(([file.read_bytes() for file in files[:20]], [True, False] * 5)))
    seen = []
    PairSet("x", Path("x.bin")).verify(lambda batch: seen.append(batch) or project(batch), detection.detect)
    assert differ(seen[-1], pixels[:20]) < 0.01


def test_nothing_of_anyone_elses_is_replaced(crops, cli):
    Path("mine").mkdir()
    Path("mine/train.rec").write_text("precious")
    cli("pack", crops, "ours")
    cli("pack", crops, "ours", "--depth", 2)
    assert "its own input" in cli.fails("pack", "ours", "ours")
    Path("ours/lfw.bin").write_text("precious")
    before = contents(".")
    for command in ("pack", "align"):
        for out in ("mine", "ours", "mine/train.rec"):
            assert out in cli.fails(command, crops, out)
    assert "mine" in cli.fails("train", crops, "mine", "--network", "tiny")
    assert contents(".") == before


def test_a_manifest_cannot_write_outside_the_output(own_crops, cli):
    Path("lists").mkdir()
    Path("lists/m.csv").write_text("identity,path\na,../crops/Person_A/Person_A_0001.jpg\n")
    assert "outside the output folder" in cli.fails("align", "lists/m.csv", "out")


def test_the_fingerprint_follows_the_content_and_not_the_place(own_crops):
    before = fingerprint(open_source(own_crops))
    assert fingerprint(open_source(shutil.copytree(own_crops, Path("moved")))) == before
    file = own_crops / "Person_A/Person_A_0002.jpg"
    file.write_bytes(file.read_bytes()[::-1])
    assert fingerprint(open_source(own_crops)) != before


def test_input_past_the_limits_is_refused_under_a_memory_cap(spawn, onnx_model):
    header = b"IHDR" + struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    Path("big/a").mkdir(parents=True)
    Path("big/a/1.png").write_bytes(png + b"\0\0\0\0IDAT")
    jpeg = images.encode(face(0))
    Path("big/a/2.jpg").write_bytes(jpeg.replace(b"\x08\x00\x70\x00\x70", b"\x08\xf0\x00\xf0\x00", 1))
    with open("big.bin", "wb") as file:
        file.truncate(3 << 30)
    Path("claims.bin").write_bytes(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40))
    cases = {"pixels": ("align", "big", "out"), "2 GiB": ("verify", "big.bin", "--model", onnx_model)}
    cases["not a whole"] = ("verify", "claims.bin", "--model", onnx_model)
    for message, arguments in cases.items():
        capped = spawn(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)))
        assert message in capped.communicate(timeout=60)[1]
        assert capped.returncode == 1


def test_a_folder_above_the_identity_folders_is_not_one_person(own_crops, cli):
    assert "single identity, crops" in cli.fails("stats", ".")


def test_photos_in_formats_that_we_cannot_read_are_listed(own_crops, cli):
    (own_crops / "Person_A/Person_A_0001.jpg").rename(own_crops / "Person_A/1.jfif")
    (own_crops / "Person_A/2.HEIC").write_bytes(b"ftypheic")
    assert cli("align", own_crops, "out") == {"aligned": 114, "failed": 1}


def test_a_cut_landmark_file_stops_the_packing(crops, cli):
    Path("marks.txt").write_text(" ".join(["x/Person_A/Person_A_0001.jpg", *map(str, TEMPLATE.ravel())]))
    assert "lack landmarks" in cli.fails("pack", crops, "out", "--landmarks", "marks.txt")


def test_a_pack_is_not_replaced_by_a_list_of_its_own_records(pack, cli):
    shutil.copytree(pack, "p")
    Path("m.csv").write_text("a,p/train.rec#1\nb,p/train.rec#9\n")
    assert "its own input" in cli.fails("pack", "m.csv", "p")
