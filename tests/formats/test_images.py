import io
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from helpers import face
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from insightface_cb.formats import images
from insightface_cb.system.imports import hidden

JPEGS = [{}, {"progressive": True}, {"restart_marker_rows": 1}, {"optimize": True, "subsampling": 0}]


def jpeg(mode="RGB", **options):
    buffer = io.BytesIO()
    Image.fromarray(face(0)).convert(mode).save(buffer, "JPEG", **options)
    return buffer.getvalue()


def heic(pixels, orientation=1):
    buffer = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = orientation
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(buffer, quality=95, exif=exif.tobytes())
    return buffer.getvalue()


def test_without_pillow_heif_a_heic_photo_names_the_package():
    with hidden("pillow_heif"), pytest.raises(images.BadImage, match="pip install pillow-heif"):
        images.decode(b"\0\0\0\x18ftypheic")


@pytest.mark.parametrize("options", JPEGS)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_jpeg_that_lacks_only_its_end_marker_is_read(mode, options):
    whole = jpeg(mode, **options)
    for missing in (1, 2):
        np.testing.assert_array_equal(images.decode(whole[:-missing]), images.decode(whole))


@pytest.mark.parametrize("options", [*JPEGS, {"progressive": True, "restart_marker_rows": 1}])
def test_a_jpeg_that_is_cut_anywhere_else_is_refused(options):
    whole = jpeg(quality=30, **options)
    for length in range(len(whole) - 4):
        with pytest.raises(images.BadImage):
            images.decode(whole[:length])


def with_thumbnail(data):
    """As a camera keeps one: a whole small JPEG inside an early segment."""
    thumbnail = images.encode(face(1)[:8, :16])
    return data[:2] + b"\xff\xed" + (len(thumbnail) + 2).to_bytes(2, "big") + thumbnail + data[2:]


@pytest.mark.parametrize("options", JPEGS)
def test_a_thumbnail_is_not_taken_for_the_image(options):
    whole = with_thumbnail(jpeg(**options))
    assert images.size_of(whole) == (112, 112)
    np.testing.assert_array_equal(images.decode(whole[:-2]), images.decode(whole))


@given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([".jpg", ".png", ".bmp", ".webp", ".tif", ".ppm"]))
def test_the_size_is_that_of_the_pixels(height, width, suffix):
    assert images.size_of(images.encode(np.zeros((height, width, 3), np.uint8), suffix)) == (height, width)


@pytest.mark.parametrize("side", [12_300, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side, monkeypatch):
    small = jpeg()
    images.decode(small)
    huge = small.replace(b"\x08\x00\x70\x00\x70", b"\x08" + side.to_bytes(2, "big") * 2, 1)
    monkeypatch.delattr(cv2, "imdecode")
    for data in (huge, with_thumbnail(huge)):
        with pytest.raises(images.BadImage, match="limit of 150,000,000 pixels"):
            images.decode(data)


def test_a_heic_photo_is_read_upright_and_half_of_one_is_refused():
    picture = face(0)[:, 8:104]
    for data in (heic(picture), heic(np.ascontiguousarray(np.rot90(picture)), orientation=6)):
        assert images.size_of(data) == (112, 96)
        assert abs(images.decode(data).astype(int) - picture).mean() < 4
        with pytest.raises(images.BadImage):
            images.decode(data[: len(data) // 2])


def test_heic_crops_are_packed_as_a_format_that_others_read(own_crops, cli):
    (own_crops / "Person_A/IMG_1.HEIC").write_bytes(heic(face(0, 20)))
    assert cli("pack", own_crops, "out")["images"] == 115
    assert b"ftypheic" not in Path("out/train.rec").read_bytes()
