import json
import struct
from pathlib import Path

import brute_force
import numpy as np
import pytest
from helpers import face, project

from insightface_cb.commands import scoring
from insightface_cb.data.image_hashes import image_hash
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.evaluation import ijbc, megaface
from insightface_cb.evaluation.feature_cache import cached_features
from insightface_cb.faces import detection
from insightface_cb.faces.alignment import TEMPLATE, Face
from insightface_cb.formats import images
from insightface_cb.models import embeddings
from insightface_cb.training.history import History, with_history


def written(path, pixels):
    """Save a picture losslessly, and return its embedding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(images.encode(pixels, ".png"))
    return (project([pixels]) + project([pixels[:, ::-1]]))[0].astype(np.float64)


def check_training_images_are_refused(cli, model, command, files):
    seen = History(np.stack([image_hash(images.decode(file.read_bytes())) for file in files[:3]]), 3, from_scratch=True)
    Path("seen.onnx").write_bytes(with_history(model.read_bytes(), seen))
    assert cli.fails(*command, "--model", "seen.onnx").startswith("3 of the ")
    assert cli(*command, "--model", "seen.onnx", "--allow-overlap")["trained_on"] == 3


def test_ijbc_equals_brute_force(rng, cli, onnx_model):
    subject = {7 * template + 3: template % 12 for template in range(48)}
    lines = [(template, int(rng.integers(3)) * 100, rng.uniform(0.3, 1)) for template in subject for _ in range(3)]
    lines = [lines[at] for at in rng.permutation(len(lines))]
    features = [written(Path(f"IJBC/loose_crop/{at}.png"), face(subject[line[0]], at)) for at, line in enumerate(lines)]
    ids, meta = list(subject), Path("IJBC/meta")
    g1, g2, probes = ids[:6], ids[6:12], ids[12:]
    pairs = [(g, p) for g in g1 + g2 for p in probes]
    meta.mkdir()
    points = " ".join(map(str, TEMPLATE.ravel()))
    (meta / ijbc.FACES).write_text("".join(f"{at}.png {points} {line[2]}\n" for at, line in enumerate(lines)))
    (meta / ijbc.MEDIA).write_text("".join(f"other{at}.jpg {t} {m}\n" for at, (t, m, _) in enumerate(lines)))
    (meta / ijbc.PAIRS).write_text("".join(f"{g} {p} {int(subject[g] == subject[p])}\r\n" for g, p in pairs))
    for name, members in ((ijbc.G1, g1), (ijbc.G2, g2), (ijbc.PROBES, probes)):
        (meta / name).write_text(
            "TEMPLATE_ID,SUBJECT_ID,FILENAME\n" + "".join(f"{t},{subject[t]},x\n" for t in members * 2)
        )

    def pooled(template):
        media = {m for t, m, _ in lines if t == template}
        means = [
            np.mean([f * q for f, (t, m, q) in zip(features, lines, strict=True) if (t, m) == (template, medium)], 0)
            for medium in media
        ]
        return brute_force.unit(np.sum(means, 0))

    vector = {template: pooled(template) for template in subject}
    score = {pair: vector[pair[0]] @ vector[pair[1]] for pair in pairs}
    genuine, impostor = (
        [s for (g, p), s in score.items() if (subject[g] == subject[p]) == kind] for kind in (True, False)
    )
    ranks = np.array(
        [[subject[g] for g in sorted(g1 + g2, key=lambda g: -score[g, p])].index(subject[p]) + 1 for p in probes]
    )

    def tpir(gallery):
        best = {p: max(gallery, key=lambda g: score[g, p]) for p in probes}
        mates = [p for p in probes if subject[p] in map(subject.get, gallery)]
        threshold = sorted(score[best[p], p] for p in probes if p not in mates)[-2]  # one of 18 may pass
        return 100 * np.mean([subject[best[p]] == subject[p] and score[best[p], p] > threshold for p in mates])

    result = cli("ijbc", "IJBC", "--model", onnx_model)
    assert result["verification"]["tar_at_far"] == pytest.approx(
        {f"{far:g}": brute_force.tar(genuine, impostor, far) for far in ijbc.FARS}
    )
    assert result["identification_merged"]["rank"] == pytest.approx(
        {str(k): 100 * np.mean(ranks <= k) for k in (1, 5, 10)}
    )
    assert result["identification_open_set"]["tpir_at_fpir"] == pytest.approx(
        {"0.01": None, "0.1": (tpir(g1) + tpir(g2)) / 2}
    )
    check_training_images_are_refused(cli, onnx_model, ("ijbc", "IJBC"), sorted(Path("IJBC/loose_crop").iterdir()))
    assert "TAR at FAR 1e-06: too few trials to resolve" in cli.text("ijbc", "IJBC", "--model", onnx_model)


@pytest.mark.parametrize("devkit", [False, True])
def test_megaface_equals_brute_force_cleaned_or_not(cli, onnx_model, devkit):
    people, probe_paths = np.arange(20) // 4, [f"P {at // 4}/P {at // 4}_{at}.png" for at in range(20)]
    other_paths = [f"1/{at}@N0/{at}.png" for at in range(60)]
    probes = np.array(
        [written(Path("mf/facescrub_images", p), face(people[at], at)) for at, p in enumerate(probe_paths)]
    )
    others = np.array(
        [
            written(Path("mf/megaface_images", p), face(at if at < 5 else 50 + at, 99))
            for at, p in enumerate(other_paths)
        ]
    )
    if devkit:
        Path("mf/facescrub_features_list.json").write_text(json.dumps({"path": probe_paths, "id": people.tolist()}))
        Path("mf/megaface_features_list.json_1000000_1").write_text(json.dumps({"path": other_paths}))
    else:
        Path("mf/facescrub_lst").write_text("\n".join(probe_paths))
        Path("mf/megaface_lst").write_text("\n".join(other_paths))
    Path("mf/facescrub_noises.txt").write_text("# see a.jpg\nP_0_1.png\nNobody_7.png\nP_0_1.png\n")
    Path("mf/megaface_noises.txt").write_text(
        "\n".join(["#", *other_paths[:4], f"9\t{other_paths[4]}", other_paths[0], "x/y/z.jpg"])
    )
    if devkit:
        check_training_images_are_refused(cli, onnx_model, ("megaface", "mf"), sorted(Path("mf").rglob("*_1?.png")))
    cleaned = probes.copy()
    cleaned[1] = brute_force.unit(probes[[0, 2, 3]]).sum(0)
    for flags, mine, kept in (([], probes, others), (["--cleaned"], cleaned, others[5:])):
        result = cli("megaface", "mf", "--model", onnx_model, "--devkit-features", "out", *flags)
        ranks, genuine, impostor = brute_force.megaface(mine, people, kept)
        assert result["distractors"] == len(kept)
        assert result["identification"]["rank"] == pytest.approx(
            {str(k): 100 * np.mean(ranks <= k) for k in (1, 10, 100, 1000)}
        )
        assert result["verification"]["tar_at_far"]["0.001"] == pytest.approx(brute_force.tar(genuine, impostor, 1e-3))
        assert result["verification"]["tar_at_far"]["1e-06"] is None
    content = Path(f"out/megaface/{other_paths[7]}_cb.bin").read_bytes()
    assert struct.unpack("<4i", content[:16]) == (16, 1, 4, 5)
    np.testing.assert_allclose(np.frombuffer(content[16:], "<f4"), brute_force.unit(others[7]), atol=1e-5)


def test_embedding_resumes_where_it_stopped(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_SAVE_EVERY", 32)

    class Counting:
        fingerprint, seen, limit = "counting", 0, 70

        def __call__(self, crops):
            self.seen += len(crops)
            if self.seen > self.limit:
                raise KeyboardInterrupt
            return project(crops)

    manifest, model = open_source(pack), Counting()
    with pytest.raises(KeyboardInterrupt):
        cached_features(manifest, model, detection.detect, tmp_path / "a")
    model.seen, model.limit = 0, np.inf
    resumed, _ = cached_features(manifest, model, detection.detect, tmp_path / "a")
    assert model.seen == 1 + 114 - 64
    np.testing.assert_array_equal(resumed, cached_features(manifest, model, detection.detect, tmp_path / "b")[0])


class Linear:
    fingerprint = "linear"

    def __call__(self, crops):
        return project(crops)


def write_ijbc(rows, shifts):
    """Image `at` is of template at // 3. Its first two images are one medium."""
    meta = Path("IJBC/meta")
    meta.mkdir(parents=True, exist_ok=True)
    points = {at: " ".join(map(str, TEMPLATE.ravel() + shifts.get(at, 0))) for at in rows}
    (meta / ijbc.FACES).write_text("".join(f"{at}.png {points[at]} 0.9\n" for at in rows))
    (meta / ijbc.MEDIA).write_text("".join(f"{at}.png {at // 3} {at % 3 // 2}\n" for at in rows))
    (meta / ijbc.PAIRS).write_text(
        "".join(f"{a} {b} {int(a // 2 == b // 2)}\n" for a in range(12) for b in range(a + 1, 12))
    )
    return ijbc.Ijbc(Path("IJBC"))


def test_an_ijbc_row_with_landmarks_outside_its_image_is_left_out_and_counted(cli, onnx_model):
    for at in range(36):
        written(Path(f"IJBC/loose_crop/{at}.png"), face(at // 6, at))
    given = (Linear(), detection.detect, Path("cache"))
    without = write_ijbc([at for at in range(36) if at not in (3, 9)], {}).run(*given)
    test_set = write_ijbc(range(36), {3: 900, 9: -900})
    assert "2 of 36" in test_set.prepare(*given[1:])[0]
    assert test_set.run(*given).roc.false_accepts.tolist() == without.roc.false_accepts.tolist()
    assert cli("ijbc", "IJBC", "--model", onnx_model)["images_left_out"] == 2
    with pytest.raises(UserError, match="do not fit 9"):
        write_ijbc(range(36), dict.fromkeys(range(9), 900)).prepare(*given[1:])
    Path("IJBC/loose_crop/35.png").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"35\.png"):
        write_ijbc(range(36), {}).prepare(*given[1:])


def test_megaface_keeps_to_the_protocols_size_and_detects_faces_once(monkeypatch):
    monkeypatch.setattr(megaface, "DISTRACTORS", 10)
    probes, others = [f"p{at // 2}/{at}.png" for at in range(6)], [f"1/2/{at}.png" for at in range(13)]
    for at, path in enumerate(probes + others):
        file = Path("mf/images", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(images.encode(np.pad(face(at // 2, at), ((20, 20), (20, 20), (0, 0))), ".png"))
    Path("mf/facescrub_lst").write_text("\n".join(probes))
    Path("mf/megaface_lst").write_text("\n".join(others))
    seen = []

    def detector(photos):
        seen.extend(photos)
        return [[Face((0, 0, 1, 1), TEMPLATE + 20, 1)] for _ in photos]

    test_set = megaface.MegaFace(Path("mf"))
    assert "first 10 of 13" in test_set.prepare(detector, Path("store/cache"))[0]
    features = test_set.features(Linear(), detector, Path("store/cache"))[1]
    assert len(seen) == 16
    np.testing.assert_allclose(features, project([face(at // 2, at) for at in range(6, 16)]), atol=1e-3)
    counts = scoring.megaface("mf", Linear(), store="store").counts
    assert (counts.distractors, counts.distractors_listed) == (10, 13)
