import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, clustered_people, write_embeddings

from insightface_cb.errors import UserError
from insightface_cb.models.embeddings import embeddings_fingerprint, read_embeddings


def rewrite(folder, change):
    file = Path(folder, "manifest.csv")
    header, *rows = file.read_text().splitlines()
    file.write_text("\n".join([header, *change(rows)]))


@pytest.fixture
def folder(crops, cli, onnx_model):
    cli("embed", crops, "out", "--model", onnx_model)
    return Path("out")


@pytest.mark.parametrize("corrected", [False, True])
def test_a_sorted_manifest_is_refused(folder, corrected):
    rewrite(folder, lambda rows: sorted(rows, reverse=True))
    if corrected:
        rewrite(folder, lambda rows: [f"Zz{rows[0]}", *rows[1:]])
    with pytest.raises(UserError, match="sorted"):
        read_embeddings(folder)


def test_a_name_can_be_corrected_in_place(folder):
    old = read_embeddings(folder).manifest.names[0]
    rewrite(folder, lambda rows: [rows[0].replace(old, "Wrong photo", 1), *rows[1:]])
    assert read_embeddings(folder).manifest.identities()[:2].tolist() == ["Wrong photo", old]
    rewrite(folder, lambda rows: [row.replace(f"{old},", "Zed,") for row in rows])
    assert "Zed" in read_embeddings(folder).manifest.names


def test_a_name_can_be_replaced_in_the_paths_too(crops, cli, onnx_model):
    cli("embed", crops, "out", "--model", onnx_model)
    rewrite("out", lambda rows: [row.replace("Person_A", "Zed") for row in rows])
    assert read_embeddings("out").manifest.identities()[0] == "Zed"


def test_a_folder_of_the_first_release_opens_whatever_its_files_times():
    folder = shutil.copytree(ROOT / "tests/release/v1/embeddings", Path("out"))
    before = read_embeddings(folder)
    os.utime(folder / "meta.json", (0, 0))
    assert read_embeddings(folder).manifest.names == before.manifest.names
    assert before.usability is None


def test_the_fingerprint_tells_folders_of_one_manifest_size_and_time_apart(rng):
    features, names = clustered_people(rng)
    other = features.copy()
    other[217, 3] += 1
    folders = [
        write_embeddings(Path(name), each, names) for name, each in zip("abc", (features, features, other), strict=True)
    ]
    for folder in folders[1:]:
        os.utime(folder / "features.npy", (0, 0))
    first, same, different = map(embeddings_fingerprint, folders)
    assert first == same != different
