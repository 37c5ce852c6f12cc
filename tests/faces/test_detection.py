"""Against the landmarks that come with LFW's photos."""

import cv2
import numpy as np
import pytest
from helpers import face
from sklearn.datasets import load_sample_image

from insightface_cb.faces import detection
from insightface_cb.faces.alignment import TEMPLATE
from insightface_cb.formats import images


@pytest.fixture(scope="module")
def photos(real):
    """Thirty 250×250 photos, each with its five landmarks."""
    rows = [line.split() for line in (real / "photos/landmarks.txt").read_text().splitlines()][::27]
    files = {file.name: file for file in (real / "photos/images").glob("*/*.jpg")}
    return [
        (images.decode(files[name.split("/")[-1]].read_bytes()), np.array(numbers, float).reshape(2, 5).T)
        for name, *numbers in rows
    ]


def is_at(faces, points):
    return (
        bool(faces) and np.linalg.norm(faces[0].landmarks - points, axis=1).mean() < 0.25 * np.ptp(points, axis=0).max()
    )


def holds(box, points):
    return bool((points > box[:2]).all() and (points < box[2:]).all())


def test_photos_that_are_turned_without_exif(photos):
    right = junk = 0
    for photo, points in photos:
        photo = photo[:, 20:]  # not square, so that a mix-up of the sides shows
        points = points - [20, 0]
        for _ in range(3):
            points = np.column_stack([points[:, 1], photo.shape[1] - 1 - points[:, 0]])
            photo = np.rot90(photo)
            (faces,) = detection.detect([photo])
            if is_at(faces, points) and holds(faces[0].box, points):
                right += 1
            elif faces:
                junk += 1
    assert right >= 0.9 * 90
    assert junk <= 0.02 * 90


def test_a_very_large_photo_is_turned_as_a_smaller_copy(monkeypatch):
    photo = np.zeros((1000, 5000, 3), np.uint8)
    photo[200:872, 3000:3672] = np.rot90(cv2.resize(face(2), (672, 672)))
    turned = []
    rotate = cv2.rotate
    monkeypatch.setattr(cv2, "rotate", lambda image, turn: turned.append(max(image.shape)) or rotate(image, turn))
    x, y = 6 * TEMPLATE.T
    assert is_at(detection.detect([photo])[0], np.column_stack([3000 + y, 872 - x]))
    assert max(turned) == 4096


def test_a_forty_pixel_face_in_a_phone_photo(photos):
    scene = cv2.resize(load_sample_image("flower.jpg"), (4032, 3024))
    for (photo, points), (left, top) in zip(photos, [(1970, 1460), (300, 2700), (3800, 120)], strict=False):
        large = scene.copy()
        large[top : top + 92, left : left + 92] = cv2.resize(photo, (92, 92), interpolation=cv2.INTER_AREA)
        assert is_at(detection.detect([large])[0], points * 92 / 250 + [left, top])


@pytest.mark.parametrize("quarters", [0, 1])
def test_every_face_of_a_group_with_the_subject_first(photos, quarters):
    middles = [photo[40:210, 55:195] for photo, _ in photos[:3]]
    group = np.rot90(np.hstack(middles), quarters)
    faces = detection.find_faces(group)
    assert len(faces) == 3
    assert holds(faces[0].box, np.array(group.shape[1::-1]) / 2)
    (alone,) = detection.detect([middles[1]])[0]
    assert abs(faces[0].crop(group).astype(int) - alone.crop(middles[1])).mean() < 15


def test_a_crop_in_memory_is_its_own_face_and_a_blank_has_none():
    (found,) = detection.find_faces(face(0))
    np.testing.assert_array_equal(found.crop(face(0)), face(0))
    assert detection.find_faces(np.full((112, 112, 3), 200, np.uint8)) == []


def test_a_scene_without_people_has_no_face_in_any_turn():
    assert detection.detect_all([load_sample_image("china.jpg"), load_sample_image("flower.jpg")]) == [[], []]
