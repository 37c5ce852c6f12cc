import io
from dataclasses import replace

import numpy as np
import pytest
from helpers import face
from PIL import Image, ImageEnhance
from scipy import ndimage

from insightface_cb.data.sources import open_source
from insightface_cb.specs import Training, key_of
from insightface_cb.training import augmentation
from insightface_cb.training.batches import Batches

FACE = face(3, 1)
SAME_CONTRAST, NO_CAST = 0.55 / 0.8, [0.5] * 3  # draws


def images_of(batches):
    return np.array([np.concatenate([part.images for part in batch.micro_batches]) for batch in batches])


def distance(ours, theirs):
    return np.abs(ours.astype(float) - np.asarray(theirs)).mean()


@pytest.mark.parametrize("augment", ["quality", "full"])
def test_it_depends_on_the_seed_and_the_step_alone(pack, augment):
    manifest = open_source(pack)
    training = Training(steps=4, batch_size=30, device_batch=30, augment=augment)
    whole = images_of(Batches(manifest, training, 0, [0]).stream(0, 1))
    in_three = replace(training, device_batch=10)
    np.testing.assert_array_equal(images_of(Batches(manifest, in_three, 0, [0, 1, 2]).stream(0, 3)), whole)
    np.testing.assert_array_equal(images_of(Batches(manifest, in_three, 0, [1]).stream(2, 2)), whole[2:, 10:20])


@pytest.mark.parametrize(("augment", "untouched"), [("quality", 0.9**3 * 0.6), ("full", 0.99**3 * 0.96 * 0.2**2 * 0.5)])
def test_each_step_changes_its_own_share_of_the_same_mirrored_images(pack, augment, untouched):
    training = Training(steps=8, batch_size=50, device_batch=50)
    plain, changed = (
        images_of(Batches(open_source(pack), replace(training, augment=name), 0, [0]).stream(0, 1))
        for name in ("none", augment)
    )
    same = (plain == changed).all(axis=(2, 3, 4))
    assert same.mean() == pytest.approx(untouched, abs=0.07)
    assert not same.all(axis=0).any()


def test_it_is_off_by_default_and_marked_as_not_in_the_paper():
    assert "augment" not in key_of(Training())
    assert Training(augment="full").differences() == {"augment": "augment full (not in the paper)"}


def test_the_degradations_are_those_of_pillow_and_scipy():
    picture = Image.fromarray(FACE)
    small = picture.resize((12, 12), Image.BOX).resize((112, 112), Image.BILINEAR)
    assert distance(augmentation.lower_resolution(FACE, [0]), small) < 0.2 * distance(FACE, small)

    blurred = ndimage.uniform_filter(FACE.astype(float), (3, 9, 1), mode="mirror")
    assert distance(augmentation.blur(FACE, [0.99, 0]), blurred) < 0.5

    picture.save(jpeg := io.BytesIO(), "JPEG", quality=10)
    assert distance(augmentation.compress(FACE, [0]), Image.open(jpeg)) < 0.2 * distance(FACE, Image.open(jpeg))

    noisy = augmentation.add_noise(np.full_like(FACE, 128), [0.999, 0.999, 0.999])
    assert (noisy.mean(), noisy.std()) == pytest.approx((128, 20), abs=0.5)


def test_colours_change_as_in_pillow():
    picture = Image.fromarray(FACE)
    darker = ImageEnhance.Brightness(ImageEnhance.Color(picture).enhance(0.5)).enhance(0.7)
    assert distance(augmentation.recolour(FACE, [0, SAME_CONTRAST, 0.5, 0, *NO_CAST]), darker) < 1
    assert (
        distance(augmentation.recolour(FACE, [0.5, SAME_CONTRAST, 0, 0, *NO_CAST]), picture.convert("L").convert("RGB"))
        < 1
    )
    assert distance(augmentation.recolour(FACE, [0.5, 0, 0.5, 0.5, *NO_CAST]), 128 + 0.45 * (FACE - 128.0)) < 0.5
    cast = augmentation.recolour(np.full_like(FACE, 100), [0.5, SAME_CONTRAST, 0.5, 0.5, 0, 0.5, 0.999])
    assert cast[0, 0].tolist() == [90, 100, 110]


def test_a_black_border_gets_a_texture_and_pupils_do_not():
    crop = FACE.clip(20)
    crop[:25] = 2
    crop[50:52, 40:42] = 0
    one, other = (augmentation.fill_borders(crop.copy(), [draw, draw]) for draw in (0, 0.999))
    np.testing.assert_array_equal(one[27:], crop[27:])
    assert one[:25].std() > 10
    assert distance(one[:25], other[:25]) > 10


def test_shifts_and_boxes_keep_to_their_bounds():
    np.testing.assert_array_equal(augmentation.realign(FACE, [0.5] * 4 + [0.999]), FACE)
    np.testing.assert_array_equal(augmentation.realign(FACE, [0, 0, 0.999, 0.999, 0.999])[5:, :-5], FACE[:-5, 5:])
    small = ndimage.zoom(FACE, (40 / 112, 40 / 112, 1), order=1, mode="nearest", grid_mode=True)
    enlarged = ndimage.zoom(small, (112 / 40, 112 / 40, 1), order=1, mode="nearest", grid_mode=True)
    assert distance(augmentation.realign(FACE, [0.5] * 4 + [0]), enlarged) < 0.2 * distance(FACE, enlarged)
    erased = augmentation.erase(np.zeros_like(FACE), [0, 0.999, 0.999, 0, 0.999, 0.999, 0.999])
    assert erased[-16:, :48].min() == 255
    assert np.count_nonzero(erased) == 16 * 48 * 3
