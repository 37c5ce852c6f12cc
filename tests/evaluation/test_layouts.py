"""Test sets as they are downloaded, and the user's own, give the distances of the same crops in a plain list."""

import pickle
import shutil
from pathlib import Path

import brute_force
import cv2
import numpy as np
import pytest
from helpers import face, project, write_bin

from insightface_cb.commands.scoring import verify
from insightface_cb.errors import UserError
from insightface_cb.evaluation.discovery import find_benchmarks
from insightface_cb.evaluation.pairs import PairSet
from insightface_cb.evaluation.validation import Validation
from insightface_cb.faces.alignment import TEMPLATE, Face
from insightface_cb.formats import images

NAMES = [f"Ann_{letter}" for letter in "ABCDEFGHIJK"]
PAIRS = [pair for who in range(10) for pair in (((who, 1), (who, 2)), ((who, 1), (who + 1, 2)))]
MEMBERS = [member for pair in PAIRS for member in pair]
SAME = [first[0] == second[0] for first, second in PAIRS]
CROPS = {member: face(*member) for member in set(MEMBERS)}
SHIFT = 60
POINTS = TEMPLATE + SHIFT
VECTORS = brute_force.unit(project([CROPS[member] for member in MEMBERS]))
COSINES = (VECTORS[::2] * VECTORS[1::2]).sum(axis=1)


def photo(member):
    return np.pad(CROPS[member], ((SHIFT, 78), (SHIFT, 78), (0, 0)))


def save(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else images.encode(content, ".png"))


def lfw_path(member, names=NAMES):
    return f"{names[member[0]]}/{names[member[0]]}_{member[1]:04d}.jpg"


def lfw_lines(names=NAMES):
    return "".join(f"{names[a]}\t1\t2\n" if a == b else f"{names[a]}\t1\t{names[b]}\t2\n" for (a, _), (b, _) in PAIRS)


def save_lfw(folder):
    for member, crop in CROPS.items():
        save(Path(folder, lfw_path(member)), crop)


def assert_right(result, name, tolerance=1e-4):
    assert result.sets[name].same.tolist() == SAME
    np.testing.assert_allclose(result.sets[name].cosines, COSINES, atol=tolerance)


def test_cplfw_is_aligned_from_its_photos():
    for member in CROPS:
        stem = f"{NAMES[member[0]]}_{member[1]}"
        save(f"cplfw/images/{stem}.jpg", photo(member))
        save(f"cplfw/aligned images/{stem}.jpg", cv2.resize(CROPS[member], (224, 224)))
        save(f"cplfw/CP_landmarks/{stem}_5loc_attri.txt", "".join(f"{x} {y}\n" for x, y in POINTS))
    lines = [f"{NAMES[who]}_{shot}.jpg {int(SAME[at // 2])}\n" for at, (who, shot) in enumerate(MEMBERS)]
    save("cplfw/pairs_CPLFW.txt", "".join(lines))
    assert_right(verify("cplfw", project), "cplfw")
    Path("cplfw/CP_landmarks").rename("points")
    assert_right(verify("cplfw/pairs_CPLFW.txt", project, landmarks="points"), "cplfw")
    assert_right(verify("cplfw", project, landmarks="points", images="cplfw"), "cplfw")
    with pytest.raises(UserError, match=r"several folders.*`images`"):
        verify("cplfw", project)
    shutil.rmtree("cplfw/images")
    with pytest.raises(UserError, match="aligned already"):
        verify("cplfw", project, landmarks="points")


def test_rfw_as_unpacked():
    ids = [f"m.0{letter}x" for letter in "abcdefghijk"]
    points = "\t".join(map(str, POINTS.ravel()))
    for group in ("African", "Asian"):
        top = Path("bench/RFW/images/test")
        for member in CROPS:
            save(top / "data" / group / lfw_path(member, ids), photo(member))
        save(top / f"txts/{group}/{group}_pairs.txt", lfw_lines(ids))
        save(top / f"txts/{group}/{group}_images.txt", "".join(f"{lfw_path(m, ids)}\t{m[0]}\n" for m in CROPS))
        rows = [f"/test/data/{group}/{lfw_path(member, ids)}\t{member[0]}\t{points}\n" for member in CROPS]
        save(top / f"txts/{group}/{group}_lmk.txt", "".join(rows))
    result = verify("bench", project)
    assert list(result.sets) == ["rfw_african", "rfw_asian"]
    assert_right(result, "rfw_asian")


def test_sllfw_takes_the_images_of_lfw_beside_it():
    save_lfw("bench/lfw/images")
    save("bench/lfw/pairs.txt", lfw_lines())
    save("bench/lfw/pairsDevTest.txt", lfw_lines())
    lines = [f"{lfw_path(member)}\r\n" for member in MEMBERS]
    save("bench/SLLFW/pair_SLLFW.txt", "".join(lines))
    result = verify("bench", project)
    assert list(result.sets) == ["lfw", "sllfw"]
    assert_right(result, "sllfw")
    save("bench/SLLFW/pair_SLLFW.txt", "".join(lines[:-1]))
    with pytest.raises(UserError, match=r"pair 20.*lacks its second line"):
        verify("bench", project)


@pytest.mark.parametrize("start", ["", "../photos/", "{}/photos/"])
def test_an_own_list_with_any_paths(start, cli, onnx_model):
    save_lfw("photos" if start else "door/photos")
    start = start.format(Path.cwd())
    rows = [f"{start}{lfw_path(a)},{start}{lfw_path(b)},{a[0] == b[0]}\n" for a, b in PAIRS]
    save("door/night shift.csv", "image1,image2,same\n" + "".join(rows))
    assert_right(verify("door", project), "night_shift")
    cli("embed", "photos" if start else "door/photos", "vectors", "--model", onnx_model, "--no-mirror")
    assert_right(verify("door", embeddings="vectors"), "night_shift")


def test_own_sets_get_names_of_their_own():
    for path in ("lfw.bin", "a/test.bin", "b/test.bin", "Loss.bin", "vgg2_fp.bin"):
        write_bin(Path("bench", path), pairs=2)
    save("bench/door/pairs.txt", "a.jpg b.jpg 1\n")
    save("bench/door/classes.txt", "a.jpg 1\nb.jpg 1\n")
    save("bench/pairs.csv", "pair,group\n1,hard\n")
    Path("bench/pytorch_model.bin").write_bytes(pickle.dumps({"weight": [1]}))
    found = find_benchmarks(Path("bench"))
    assert sorted(found) == ["a_test_bin", "b_test_bin", "door", "lfw", "loss_own", "vgg2_fp"]
    assert [name for name, located in found.items() if not located.own] == ["lfw"]


def test_photos_are_aligned_once_for_all_models_and_again_when_one_changes():
    for member in CROPS:
        save(Path("set", lfw_path(member)), photo(member))
    save("set/pairs.txt", lfw_lines())
    seen = []

    def detector(photos):
        seen.extend(photos)
        return [[Face((0, 0, 1, 1), POINTS, 1)] if pixels.any() else [] for pixels in photos]

    def opened():
        return PairSet("lfw", Path("set/pairs.txt"))

    opened().prepare(detector, Path("cache"))
    scores = opened().scores(project, detector, Path("cache"))["lfw"]
    assert len(seen) == len(CROPS)
    assert scores.mean() == pytest.approx(100 * brute_force.ten_fold(2 - 2 * COSINES, np.array(SAME)).mean())
    validation = Validation("set", detector)
    save(Path("set", lfw_path((3, 1))), 0 * photo((3, 1)))
    assert validation(project) == {"lfw": pytest.approx(scores.mean())}
    with pytest.raises(UserError, match=r"Ann_D_0001\.jpg: no face found"):
        opened().prepare(detector, Path("cache"))
    with pytest.raises(UserError, match="no face found"):
        Validation("set", detector)
