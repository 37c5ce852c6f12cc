"""Against reference values that InsightFace's own code gave on real faces."""

from pathlib import Path

import brute_force
import numpy as np
import pytest
from engine_helpers import run_in_mxnet
from helpers import rows_of

from insightface_cb.data.longtail import read_counts
from insightface_cb.evaluation.ijbc import G1, G2, read_subjects
from insightface_cb.evaluation.megaface import read_paths
from insightface_cb.evaluation.pair_lists import read_cfp, read_pair_list
from insightface_cb.formats import images
from insightface_cb.formats.binfile import read_bin
from insightface_cb.metrics.verification import assign_folds
from insightface_cb.models.checkpoints import model_files
from insightface_cb.models.embedder import open_model


def cosines(real, folder):
    reference = {row["path"]: at for at, row in enumerate(rows_of(real / "lfw-embeddings/manifest.csv"))}
    expected = np.load(real / "lfw-embeddings/features.npy")[
        [reference[row["path"]] for row in rows_of(f"{folder}/manifest.csv")]
    ]
    return (brute_force.unit(np.load(f"{folder}/features.npy")) * brute_force.unit(expected)).sum(axis=1)


def test_lfw_accuracy(real, cli):
    result = cli("verify", real / "lfw", "--embeddings", real / "lfw-embeddings")
    assert (result["accuracy"], result["std"]) == pytest.approx((99.45, 0.49), abs=0.006)


def test_mtcnn_aligns_each_photos_subject(real, cli):
    cli("embed", real / "photos", "out", "--model", real / "models/mobilefacenet/model,0")
    found = cosines(real, "out")
    assert (found > 0.8).sum() >= 803
    assert np.median(found) > 0.95


def test_real_landmarks_and_a_large_turned_photo(real, cli):
    from PIL import Image

    files = sorted((real / "photos/images").glob("*/*.jpg"))[:6]
    Path("few.csv").write_text("".join(f"{file.parent.name},{file.parent.name}/{file.name}\n" for file in files))
    model = ("--model", real / "models/mobilefacenet")
    cli(
        "embed",
        "few.csv",
        "out",
        "--root",
        real / "photos/images",
        "--landmarks",
        real / "photos/landmarks.txt",
        *model,
    )
    assert cosines(real, "out").min() > 0.98
    exif = Image.Exif()
    exif[0x0112] = 6
    for file in files:
        Path("large", file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((3000, 3000)).rotate(90).save(Path("large", file.parent.name, file.name), exif=exif)
    cli("embed", "large", "out", *model)
    assert cosines(real, "out").min() > 0.9


@pytest.mark.mxnet
def test_a_real_checkpoint_runs_as_in_mxnet(real):
    encoded, same = read_bin(real / "protocols/small_lfw.bin")
    assert same.tolist() == [True] * 10
    crops, model = np.array([images.decode(data) for data in encoded]), real / "models/mobilefacenet/model,0"
    in_mxnet = run_in_mxnet(*model_files(model), crops)
    np.testing.assert_allclose(open_model(model, mirror=False)(crops), in_mxnet, atol=1e-4)


@pytest.mark.parametrize("name", ["CALFW", "CPLFW"])
def test_each_fold_gets_300_of_each_kind(real, name):
    same = read_pair_list(real / f"protocols/pairs_{name}.txt").same
    assert np.bincount(2 * assign_folds(same) + same).tolist() == [300] * 20


def test_real_protocol_files(real):
    protocols, cfp = real / "protocols", read_cfp(real / "cfp/Protocol/Split/FP")
    assert (len(cfp.same), len(set(cfp.people))) == (7000, 500)
    assert (np.array(cfp.people[::2]) == cfp.people[1::2]).tolist() == cfp.same.tolist()
    assert [len(read_subjects(protocols / name)) for name in (G1, G2)] == [1772, 1759]
    assert [len(set(read_paths(protocols / f"{name}_noises.txt"))) for name in ("facescrub", "megaface")] == [605, 707]
    assert read_counts(protocols / "vggface2_counts.csv").std() == pytest.approx(102.2, abs=0.05)


def test_prungen_bears_wrong_labels_where_raw_does_not(real, cli):
    options = ["--embeddings", real / "lfw-embeddings", "--min-images", 9, "--seeds", 1]
    fnir, vectors = cli("run", "gallery_label_noise", *options)["tables"]
    fnir, vectors = (
        next(row["cells"] for row in table["rows"] if row["labels"] == ["5%"]) for table in (fnir, vectors)
    )
    assert fnir["Raw"]["value"] > 0.3
    assert fnir["PrunGen"]["value"] < 0.01
    assert vectors["PrunGen"]["value"] < vectors["Raw"]["value"] / 10
