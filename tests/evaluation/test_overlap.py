import pickle
from pathlib import Path

import numpy as np
from helpers import clustered_people, rows_of, write_embeddings

from insightface_cb.commands.scoring import overlap


def test_overlap_finds_people_under_other_names(rng, cli, tmp_path):
    features, names = clustered_people(rng, people=30, width=128)
    first = write_embeddings(tmp_path / "a", features[:195], names[:195])
    second = write_embeddings(tmp_path / "b", features[175:][::2], [f"x{name}" for name in names[175:][::2]])
    assert cli("overlap", first, second, "--out", "shared.csv")["shared"] == 3
    assert sorted((row["identity"], row["match"]) for row in rows_of("shared.csv")) == [
        (f"p0{k}", f"xp0{k}") for k in (17, 18, 19)
    ]


def test_overlap_with_a_bin(crops, cli, onnx_model):
    files = [crops / "Person_A/Person_A_0001.jpg", crops / "Person_B/Person_B_0001.jpg"]
    Path("x.bin").write_bytes(pickle.dumps(([file.read_bytes() for file in files] * 10, [True, False] * 5)))
    Path("m.csv").write_text(f"in,{files[1]}\nout,{crops}/Person_L/Person_L_0001.jpg\n")
    matches = cli("overlap", "m.csv", "x.bin", "--model", onnx_model, "--threshold", 0.999)["matches"]
    assert matches == [{"identity": "in", "match": "image 1", "cosine": 1, "matched_by": "face"}]


def test_names_and_faces_each_find_whom_the_other_misses(cli):
    axes = np.eye(8, dtype=np.float32)
    write_embeddings(Path("a"), axes[:5], ["Zoë Lee", "Bo Ray", "Cy Dunn", "Di Fox", "007"])
    write_embeddings(Path("b"), axes[[0, 5, 2, 6, 7]], ["zoe_lee", "Bo_Ray", "Cyrus_Dunn", "Ed_Gray", "007"])

    def found(*options):
        return [(row["identity"], row["matched_by"]) for row in cli("overlap", "a", "b", *options)["matches"]]

    assert found() == [("Cy Dunn", "face"), ("Zoë Lee", "both"), ("Bo Ray", "name")]
    assert found("--by", "face") == [("Cy Dunn", "face"), ("Zoë Lee", "face")]
    assert found("--by", "name") == [("Bo Ray", "name"), ("Zoë Lee", "name")]
    write_embeddings(Path("numbered"), axes[:2], ["007", "008"])
    assert "--by face" in cli.fails("overlap", "a", "numbered", "--by", "name")


def test_the_list_is_one_to_exclude_and_keeps_the_rows_that_were_added(crops, cli):
    Path("m.csv").write_text("identity,path\nperson a,1.jpg\nperson b,2.jpg\n")
    command = ("overlap", crops, "m.csv", "--by", "name", "--out", "shared.csv")
    cli(*command)
    Path("m.csv").write_text("identity,path\nperson a,1.jpg\n")
    assert cli(*command)["shared"] == 1
    with Path("shared.csv").open("a") as file:
        file.write("Person_C\n")
    assert "changed since" in cli.fails(*command)
    assert cli("pack", crops, "pack", "--exclude", "shared.csv")["identities"] == 10


def test_the_people_in_both_cfp_and_lfw(real):
    matches = overlap(real / "cfp-embeddings", real / "lfw-embeddings", threshold=0.55).matches
    expected = {(row["identity"], row["lfw_name"]) for row in rows_of(real / "cfp/also_in_lfw.csv")}
    assert {(match.identity, match.match) for match in matches} == expected
