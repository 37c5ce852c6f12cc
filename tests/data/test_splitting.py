import shutil
from pathlib import Path

import brute_force
import numpy as np
import pytest
from helpers import face, project, rows_of, write_embeddings
from hypothesis import given
from hypothesis import strategies as st

from insightface_cb.data import splitting
from insightface_cb.data.held_out import Population
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.sources import open_source
from insightface_cb.evaluation.discovery import find_benchmarks
from insightface_cb.evaluation.pairs import linked_groups
from insightface_cb.evaluation.validation import Validation
from insightface_cb.faces import detection
from insightface_cb.faces.alignment import TEMPLATE
from insightface_cb.formats import images
from insightface_cb.models.embedder import open_model


def listing(counts):
    return [(f"p{person}", f"p{person}/{shot}.jpg") for person, count in enumerate(counts) for shot in range(count)]


def named(pairs):
    paths = pairs.images.paths.to_pylist()
    return [(paths[first], paths[second]) for first, second in pairs.rows]


@given(st.integers(20, 330), st.integers(20, 3000), st.integers(0, 99))
def test_pairs_are_balanced_and_distinct_and_folds_share_no_one(people, most, seed):
    counts = np.minimum(np.random.default_rng(seed).zipf(1.6, 900), 40)
    manifest = Manifest.from_rows(listing(counts), Path())
    held = Population(manifest).hold_out(people, seed)
    assert len(set(held)) == people
    assert all(counts[int(name[1:])] >= 2 for name in held)
    pairs = named(splitting.make_pairs(manifest, held, seed, most))
    assert min(most - 19, people - 19) <= len(pairs) <= most
    assert len({frozenset(pair) for pair in pairs if pair[0] != pair[1]}) == len(pairs)
    folds = np.array([[path.partition("/")[0] for path in pair] for pair in pairs]).reshape(10, -1, 2)
    assert all((fold[:, 0] == fold[:, 1]).mean() == 0.5 for fold in folds)
    assert sum(len(set(fold.ravel())) for fold in folds) == len(set(folds.ravel()))
    assert set(folds.ravel()) <= set(held)


def test_the_choice_depends_on_the_seed_and_not_on_the_order_of_rows(rng):
    rows = listing(rng.integers(1, 9, 120))

    def pairs(rows, seed):
        manifest = Manifest.from_rows(rows, Path())
        return named(splitting.make_pairs(manifest, Population(manifest).hold_out(40, seed), seed))

    assert pairs(rows, 0) == pairs([rows[at] for at in rng.permutation(len(rows))], 0) != pairs(rows, 1)


def test_halves_share_no_one_and_a_deep_identity_does_not_dominate():
    manifest = Manifest.from_rows(listing([500] * 4 + [2, 3, 4, 5] * 110), Path())
    held = [name for name in manifest.names if name not in ("p5", "p6")]
    first, second = splitting.halves(manifest, held)
    assert sorted(first + second) == sorted(held)
    for half in (first, second):
        pairs = splitting.make_pairs(manifest, half)
        assert np.bincount(pairs.people[pairs.same, 0], minlength=len(half)).min() >= 1
        assert np.bincount(pairs.people[pairs.same, 0]).max() <= 20
        assert len(set(linked_groups(pairs.people.ravel().tolist()))) == 20


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for person in range(30):
        name = ["#1 Fan", "=Ann", "Lee, Zoë"][person] if person < 3 else f"p{person}"
        (folder / name).mkdir()
        for shot in range(1 if person > 25 else 3):
            (folder / name / f"{shot}.jpg").write_bytes(images.encode(face(person, shot)))
    return folder


def test_a_folder_a_manifest_and_a_pack_split_alike(corpus, cli, onnx_model):
    cli("pack", corpus, "pack")
    cli("embed", corpus, "vectors", "--model", onnx_model)
    for source in ("pack", "vectors/manifest.csv", corpus):
        result = cli("split", source, "mine", "--people", 26)
        assert (result["train"], result["test"]) == ({"identities": 4, "images": 4}, {"identities": 26, "images": 78})
        assert cli("pack", "mine/train.csv", "packed")["images"] == 4
        if source == "pack":
            from_pack = cli("verify", "mine", "--model", onnx_model)["accuracy"]
    rows = rows_of("mine/pairs.csv")
    crops = np.array([images.decode((corpus / r[k].lstrip("'")).read_bytes()) for r in rows for k in list(r)[:2]])
    vectors = brute_force.unit(project(crops) + project(crops[:, :, ::-1]))
    same = np.array([row["same"] == "1" for row in rows])
    expected = 100 * brute_force.ten_fold(((vectors[::2] - vectors[1::2]) ** 2).sum(1), same).mean()
    assert from_pack == pytest.approx(expected)
    cli("embed", "mine/test.csv", "held", "--model", onnx_model)
    moved = shutil.move("mine", Path("elsewhere/lfw"))
    for given_ in (("--model", onnx_model), ("--embeddings", "vectors"), ("--embeddings", "held")):
        for path in (moved, moved / "pairs.csv", "elsewhere"):
            assert cli("verify", path, *given_)["sets"]["lfw_own"]["accuracy"] == pytest.approx(expected)
    assert Validation(moved)(open_model(onnx_model)) == {"lfw_own": pytest.approx(expected)}
    items = find_benchmarks(moved)["lfw_own"].open().scores(open_model(onnx_model), detection.detect, Path("cache"))
    assert (len(items["lfw_own"]), items["lfw_own"].mean()) == (10, pytest.approx(expected))


@pytest.mark.parametrize("people", [19, 27])
def test_too_few_or_too_many_people(corpus, cli, people):
    assert "--people from 20 to 26" in cli.fails("split", corpus, "mine", "--people", people)
    assert not Path("mine").exists()


def test_the_sources_landmarks_go_with_the_split(corpus, cli, onnx_model):
    rows = []
    for file in sorted(corpus.glob("p*/*.jpg")):
        photo = Path("photos", file.parent.name, f"{file.stem}.png")
        photo.parent.mkdir(parents=True, exist_ok=True)
        photo.write_bytes(images.encode(np.pad(images.decode(file.read_bytes()), ((9, 0), (9, 0), (0, 0))), ".png"))
        rows.append(f"{file.parent.name}/{photo.name} {' '.join(map(str, TEMPLATE.ravel() + 9))}\n")
    Path("points.txt").write_text("".join(rows))
    cli("split", "photos", "mine", "--people", 20, "--landmarks", "points.txt")
    cli("embed", corpus, "crops", "--model", onnx_model)
    expected = cli("verify", "mine", "--embeddings", "crops")["threshold"]
    assert cli("verify", "mine", "--model", onnx_model)["threshold"] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(open_source("mine/train.csv").landmarks, [TEMPLATE + 9] * 13, atol=1e-4)
    Path("photos").rename("moved")
    assert "--images" in cli.fails("verify", "mine", "--model", onnx_model)
    assert cli("verify", "mine", "--model", onnx_model, "--images", "moved")["pairs"] > 0


def sides(folder):
    return [{row["identity"] for row in rows_of(f"{folder}/{name}.csv")} for name in ("train", "test")]


@pytest.fixture
def audited(corpus, rng):
    """Embeddings in which each person's last photo is a hard one, and p3 to p6 are two people."""
    manifest = open_source(corpus)
    centres = dict(zip(manifest.names, rng.standard_normal((30, 128)), strict=True))
    centres |= {"1 Fan": centres["#1 Fan"], "p4": centres["p3"], "p6": centres["p5"]}
    rows = [(name.lstrip("#"), str(corpus / path)) for name, path in manifest.rows()]
    rows += [(name, path.replace("0.jpg", f"{extra}.jpg")) for name, path in rows if "0.jpg" in path for extra in "456"]
    features = [rng.standard_normal(128) * 0.6 + centres[name] * ("6.jpg" not in path) for name, path in rows]
    return write_embeddings(Path("vectors"), np.float32(features), *zip(*rows, strict=True))


def test_people_are_held_out_as_they_were_before_cleaning_and_duplicates_stay_together(audited, cli):
    found = cli("audit", audited, "audit")
    kept = {row["path"] for row in rows_of("audit/kept.csv")}
    assert len(kept) < found["images"] - 20
    for seed in range(3):
        for source, out in ((audited, "before"), ("audit/kept.csv", "after")):
            cli("split", source, out, "--people", 24, "--seed", seed)
            assert {"p3", "p4", "p5", "p6"} <= sides(out)[0]
        assert rows_of("after/test.csv") == rows_of("before/test.csv")
        assert {row["path"] for row in rows_of("after/train.csv")} <= kept
    shutil.copy("audit/kept.csv", "kept.csv")
    assert "would flatter" in cli.fails("split", "kept.csv", "copied", "--people", 20)


@pytest.mark.parametrize("seed", range(4))
def test_identities_with_one_image_or_one_name_stay_on_one_side(corpus, cli, seed):
    shutil.copytree(corpus, "photos")
    Path("photos/=Ann").rename("photos/lee_zoe")
    twins = [{"lee_zoe", "Lee, Zoë"}]
    for one, other in np.random.default_rng(seed).permutation(np.arange(3, 30))[:6].reshape(3, 2):
        pixels = images.decode(Path(f"photos/p{one}/0.jpg").read_bytes())
        Path(f"photos/p{other}/copy.png").write_bytes(images.encode(pixels, ".png"))
        twins.append({f"p{one}", f"p{other}"})
    cli("split", "photos", "mine", "--people", 20, "--seed", seed)
    train, test = sides("mine")
    assert all(pair <= train or pair <= test for pair in twins)
    assert (len(train), len(test)) == (10, 20)
