import cv2
import numpy as np
from helpers import face
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.data.image_hashes import _MIRROR, TOLERANCE, image_hash, shared_images
from insightface_cb.formats import images


@given(st.integers(0, 2**32), st.integers(0, 30), st.integers(0, 30))
def test_the_search_finds_every_pair_within_six_bits_and_none_past_the_tolerance(seed, count, other_count):
    rng = np.random.default_rng(seed)
    pool = rng.random((8, 128)) < 0.5

    def variants(count):
        bits = pool[rng.integers(0, len(pool), count)] ^ (rng.random((count, 128)) < 0.03)
        hashes = np.packbits(bits, axis=1)
        hashes[rng.random(count) < 0.3] ^= _MIRROR
        hashes[rng.random(count) < 0.1] = 0
        return hashes

    first, second = variants(count), variants(other_count)
    differences = first[:, None] ^ second
    bits = np.minimum(*(np.unpackbits(each, axis=2).sum(axis=2) for each in (differences, differences ^ _MIRROR)))
    usable = first.any(axis=1)[:, None] & second.any(axis=1)
    for axis, found in zip((1, 0), shared_images(first, second), strict=True):
        assert (found >= ((bits <= 6) & usable).any(axis=axis)).all()
        assert (found <= ((bits <= TOLERANCE) & usable).any(axis=axis)).all()


def test_a_copy_is_recognised_and_another_shot_or_a_blank_is_not():
    originals = [face(person) for person in range(20)]
    hashes = np.stack([image_hash(pixels) for pixels in originals])

    def found(copies):
        return shared_images(np.stack([image_hash(pixels) for pixels in copies]), hashes)[0].sum()

    assert found(images.decode(images.encode(pixels, quality=75)) for pixels in originals) == 20
    assert found(np.ascontiguousarray(pixels[:, ::-1]) for pixels in originals) == 20
    assert found(cv2.resize(pixels, (224, 224)) for pixels in originals) == 20
    assert found(face(person, 1) for person in range(20)) == 0
    assert not any(image_hash(np.full((side, side, 3), 200, np.uint8)).any() for side in (112, 250))
