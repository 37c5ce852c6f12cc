import base64
import csv
import io
import json
import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import clustered_people, contents, rows_of, write_embeddings
from PIL import Image

from insightface_cb.commands.audit import audit
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.reader import ImageReader
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError
from insightface_cb.formats.text import unshield, write_csv
from insightface_cb.gallery.audit.findings import find
from insightface_cb.gallery.evaluation import halves
from insightface_cb.gallery.methods.sampling import flagged
from insightface_cb.metrics.labels import rows_by_label
from insightface_cb.metrics.usability import Usability
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import USABILITY, Embeddings, read_embeddings


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags = []
        self.words = ""
        self.feed(Path(folder, "audit.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words += data

    @property
    def faces(self):
        sources = [attributes["src"] for tag, attributes in self.tags if tag == "img"]
        return [Image.open(io.BytesIO(base64.b64decode(s.removeprefix("data:image/jpeg;base64,")))) for s in sources]


@pytest.fixture
def noisy(rng):
    """Row 0 is p005's and row 10 a stranger's; p002 has four of p006's; p029 is p003 again; row 41 copies row 40."""
    features, names = clustered_people(rng, people=31, each=14, width=256, spread=0.7)
    people = features.reshape(31, 14, -1)
    features = people[:30, :10].reshape(300, -1).copy()
    features[0] = people[5, 10]
    features[10] = people[30, 0]
    features[20:24] = people[6, 10:]
    features[290:294] = people[3, 10:]
    features[41] = features[40] * 2
    return features[:294], [name for at, name in enumerate(names) if at % 14 < 10][:294]


def test_every_kind_of_fault_is_found_and_nothing_else(noisy, cli):
    source = write_embeddings(Path("vectors"), *noisy)
    before = contents(source)
    result = cli("audit", source, "out")
    assert (result["same_person"], result["mixed_folders"]) == ([["p003", "p029"]], ["p002"])
    findings = rows_of("out/findings.csv")
    wrong = {int(row["row"]): row["other_identity"] for row in findings if row["finding"] == "wrong_photo"}
    assert wrong == {0: "p005", 10: "", 20: "p006", 21: "p006", 22: "p006", 23: "p006"}
    assert list(wrong)[-1] == 10
    (copy,) = (row for row in findings if row["finding"] == "near_duplicate")
    assert {copy["path"], copy["other_path"]} == {"p004/40.jpg", "p004/41.jpg"}
    kept = [row["path"] for row in rows_of("out/kept.csv")]
    left_out = [row["path"] for row in findings if row["kept"] == "no"]
    assert sorted(kept + left_out) == sorted(row["path"] for row in rows_of(source / "manifest.csv"))
    assert contents(source) == before
    assert "--images" in cli.text("audit", source, "out")


def test_a_gallery_and_the_diverse_selection_follow_the_same_rule(noisy, cli):
    features, names = noisy
    source = write_embeddings(Path("vectors"), features, names)
    cli("audit", source, "out")
    cli("gallery", "build", source, "gallery")
    cli("audit", "gallery", "again")
    assert rows_of("out/kept.csv") == rows_of("gallery/kept.csv") == rows_of("again/kept.csv")
    mask = flagged(features, np.unique(names, return_inverse=True)[1])
    assert [row["path"] for row in rows_of("out/kept.csv")] == [f"{names[r]}/{r}.jpg" for r in np.flatnonzero(~mask)]


def test_of_two_photos_that_disagree_the_one_of_another_person_is_named(noisy):
    features, names = noisy
    names[100] = names[10] = "pair"
    assert "pair" in audit(write_embeddings(Path("vectors"), features, names), "out").mixed_folders
    mine = [row for row in rows_of("out/findings.csv") if row["identity"] == "pair"]
    assert [(row["finding"], row["row"], row["other_identity"], row["kept"]) for row in mine] == [
        ("mixed_folder", "", "p010", ""),
        ("wrong_photo", "100", "p010", "yes"),
    ]


@pytest.mark.parametrize("names", [["a"], ["a", "b"], ["a", "a"]])
def test_the_smallest_sources(rng, names):
    result = audit(write_embeddings(Path("vectors"), rng.normal(size=(len(names), 64)), names), "out")
    assert (result.kept, result.same_person, result.wrong_photos) == (len(names), [], 0)


@pytest.mark.parametrize("kind", ["folder", "pack", "embeddings"])
def test_pack_takes_the_kept_photos_from_anywhere(own_crops, onnx_model, cli, monkeypatch, kind):
    shutil.copy("crops/Person_L/Person_L_0001.jpg", "crops/Person_L/copy.jpg")
    source = ["crops", "--model", onnx_model]
    if kind == "pack":
        cli("pack", "crops", "packed")
        source[0] = "packed"
    elif kind == "embeddings":
        cli("embed", "crops", "vectors", "--model", onnx_model)
        source = ["vectors"]
    before = contents(source[0])
    result = cli("audit", source[0], "out", *source[1:])
    assert contents(source[0]) == before
    assert result["near_duplicates"] >= 1
    assert {face.size for face in Page("out").faces} == {(112, 112)}
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    shutil.move("../out/kept.csv", ".")
    cli("pack", "kept.csv", "cleaned")
    cleaned = open_source("cleaned")
    images = [bytes(image) for image in ImageReader(cleaned).stream()]
    assert len(images) == len(set(images)) == result["kept"]
    for name, image in zip(cleaned.identities(), images, strict=True):
        assert image in contents(own_crops / name).values()


def test_names_stay_text_and_missing_photos_leave_a_gap(noisy, crops):
    features, names = noisy
    nasty = {"p002": '<script>alert("x")</script>', "p003": "=1+1", "p000": "{{ 7 * 7 }}"}
    paths = [f'"><b>{row}.jpg' for row in range(len(names))]
    Path("photos").mkdir()
    for path in paths[1:]:
        shutil.copy(crops / "Person_A/Person_A_0001.jpg", Path("photos", path))
    write_embeddings(Path("vectors"), features, [nasty.get(name, name) for name in names], paths)
    assert audit("vectors", "out", images="photos").photos_found
    page = Page("out")
    assert not {tag for tag, _ in page.tags} & {"b", "link"}
    assert sum(tag == "script" for tag, _ in page.tags) == 1
    assert all(name in page.words for name in nasty.values())
    assert page.words.count("not readable") == 1
    assert page.faces
    assert "'=1+1" in rows_of("out/findings.csv")[0].values()


def test_the_page_is_bounded_and_the_table_whole(rng):
    features, names = clustered_people(rng, people=400, each=6, width=256, spread=0.5)
    features[::6] = rng.normal(size=(400, 256))
    assert audit(write_embeddings(Path("vectors"), features, names), "out").wrong_photos == 400
    page = Page("out")
    assert "The worst 150 of 400" in page.words
    assert sum(tag == "article" for tag, _ in page.tags) == 150
    assert len(rows_of("out/findings.csv")) == 400


def test_mistakes_are_refused_before_anything_is_written(noisy, crops, onnx_model, cli):
    source = write_embeddings(Path("vectors"), *noisy)
    assert "--model" in cli.fails("audit", crops, "out")
    assert "does not exist" in cli.fails("audit", "nowhere", "out")
    assert "Leave out --model" in cli.fails("audit", source, "out", "--model", onnx_model)
    assert "'p000/0.jpg'" in cli.fails("audit", source, "out", "--images", crops)
    with pytest.raises(UserError, match="another output folder"):
        audit(source, source)
    assert not Path("out").exists()


def decisions(*lines):
    write_csv(Path("decisions.csv"), ("action", "identity", "path", "to"), lines)
    return "decisions.csv"


def kept_by(folder):
    """The identity of each row that is kept."""
    return {int(Path(row["path"]).stem): unshield(row["identity"]) for row in rows_of(f"{folder}/kept.csv")}


def test_decisions_override_the_model_and_settle_their_findings(noisy, cli):
    features, names = noisy
    source = write_embeddings(Path("vectors"), features, names)
    cli("audit", source, "before")
    file = decisions(
        ("merge", "p029", "", "p003"),
        ("merge", "p011", "", "p012"),  # two people, to the model
        ("move", "p000", "p000/0.jpg", "p005"),
        ("move", "p007", "p007/70.jpg", "p008"),  # as are these
        ("move", "p007", "p007/71.jpg", "p008"),
        ("keep", "p001", "p001/10.jpg", ""),
        ("drop", "p009", "", ""),
        ("drop", "p013", "p013/130.jpg", ""),
        *(("drop", "p002", f"p002/{row}.jpg", "") for row in range(24, 30)),  # the majority
    )
    result = cli("audit", source, "after", "--decisions", file)
    expected = kept_by("before") | {0: "p005", 70: "p008", 71: "p008", 10: "p001"}
    expected |= dict.fromkeys(range(290, 294), "p003") | dict.fromkeys(range(110, 120), "p012")
    expected |= dict.fromkeys(range(20, 24), "p002")
    for row in (*range(90, 100), 130, *range(24, 30)):
        del expected[row]
    assert kept_by("after") == expected
    assert (result["same_person"], result["mixed_folders"], result["wrong_photos"]) == ([["p002", "p006"]], [], 0)

    cli("gallery", "build", source, "gallery")
    cli("gallery", "apply", "gallery", file)
    for again in ([], ["--decisions", file]):
        assert cli("audit", "gallery", "again", *again)["wrong_photos"] == 0
        assert kept_by("again") == expected


def test_a_contested_identity_is_settled_by_keeping_one_photo(noisy):
    features, names = noisy
    names[100] = names[10] = "pair"
    source = write_embeddings(Path("vectors"), features, names)
    assert audit(source, "out").contested == ["pair"]
    assert audit(source, "out", decisions=decisions(("keep", "pair", "pair/10.jpg", ""))).contested == []
    assert [row for row, name in kept_by("out").items() if name == "pair"] == [10]


def test_decisions_are_checked_before_the_photos_are_embedded(crops, cli):
    file = decisions(("keep", "Person_A", "nothing.jpg", ""))
    assert "line 2: there is no photo" in cli.fails("audit", crops, "out", "--model", "none.onnx", "--decisions", file)
    assert not Path("out").exists()


def test_a_drop_that_matches_nothing_is_pointed_out(noisy, cli):
    cli("audit", write_embeddings(Path("vectors"), *noisy), "out", "--decisions", decisions(("drop", "p99", "", "")))
    assert "nothing matches line 2 (p99)" in cli.err


def test_unusable_photos_are_left_out_and_make_nobody_alike(noisy, rng):
    features, names = noisy
    place = unit(rng.normal(size=(1, 256)))
    features[[50, 60, 70, 71]] = 16 * place + 0.3 * rng.normal(size=(4, 256))
    names[50], names[60] = "blurred", "dark"
    source = write_embeddings(Path("vectors"), features, names)
    unchecked = audit(source, "out")
    assert unchecked.unusable is None
    assert ("blurred", "dark") in unchecked.same_person
    (source / USABILITY).write_bytes(Usability(place, np.float32([0.6]), ("blurred",), place[:0]).to_bytes())
    result = audit(source, "out")
    assert (result.unusable, result.same_person, result.mixed_folders) == (4, [("p003", "p029")], ["p002"])
    found = [row for row in rows_of("out/findings.csv") if row["row"] in ("50", "60", "70", "71")]
    assert [(row["finding"], row["kept"]) for row in found] == [("unusable", "no")] * 4
    assert "blurred" in found[0]["reason"]
    assert not kept_by("out").keys() & {50, 60, 70, 71}
    assert audit(source, "out", decisions=decisions(("keep", "dark", "", ""))).unusable == 3
    assert kept_by("out")[60] == "dark"
    (source / USABILITY).write_bytes(Usability(place, np.float32([-1]), ("blurred",), place[:0]).to_bytes())
    assert audit(source, "out").kept == 0


@pytest.mark.parametrize("path", ["", "video.jpg"])
def test_the_page_offers_no_decision_about_a_photo_that_a_path_does_not_name(noisy, path):
    audit(write_embeddings(Path("vectors"), *noisy, [path] * 294), "out")
    lines = [json.loads(each["data-lines"]) for _, each in Page("out").tags if "data-lines" in each]
    assert lines == [[["merge", "p029", "", "p003"]], [["merge", "p003", "", "p029"]]]


@pytest.fixture
def browser(tmp_path):
    """Chromium, which saves files in the test's folder."""
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs a browser: apt install chromium chromium-driver")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage"):
        options.add_argument(f"--disable-{flag}")
    for flag in ("--headless", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # which root cannot have
    options.add_argument(f"--user-data-dir={tmp_path / 'profile'}")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def tick_and_save(browser, folder, ticks):
    """A tick is a text on a card, and the start of one of its choices."""
    from selenium.webdriver.support.wait import WebDriverWait

    browser.get(Path(folder, "audit.html").resolve().as_uri())
    cards = [(card.text, card) for card in browser.find_elements("tag name", "article")]
    for text, choice in ticks:
        labels = (label for words, card in cards if text in words for label in card.find_elements("tag name", "label"))
        label = next(label for label in labels if label.text.startswith(choice))
        browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", label)  # from under the footer
        label.click()
    assert "not saved" in browser.find_element("id", "count").text
    browser.find_element("id", "save").click()
    saved = Path("decisions.csv")
    WebDriverWait(browser, 60, 0.05).until(lambda _: saved.exists() and saved.stat().st_size)
    assert browser.get_log("browser") == []
    return saved.rename(f"{folder}.csv")


def test_in_a_browser_the_owner_ticks_and_saves_and_the_audit_applies_it(noisy, browser):
    features, names = noisy
    formula, script, quoted = "=1+1", "</script><script>alert('x')", '#Zoë "Z", O\'Neil; &amp;'
    names[100] = names[10] = "pair"
    names[30:33] = ["third"] * 3  # of the person who is p003 and p029
    names = [{"p003": formula, "p005": script, "p002": quoted}.get(name, name) for name in names]
    paths = [f'@ "a", <b>\'é/{row}.jpg' for row in range(len(names))]
    source = write_embeddings(Path("vectors"), features, names, paths)
    audit(source, "first")
    ticks = [
        (f"{formula} = p029", f"Merge as {formula}"),  # these three make a circle
        ("p029 = third", "Merge as p029"),
        (f"{formula} = third", "Merge as third"),
        (quoted, "It is A: move 4 to p006"),
        ("Left out\n21.jpg", "Drop it"),  # one of those four
        ("Left out\n0.jpg", f"Move it to {script}"),
    ]
    file = tick_and_save(browser, "first", ticks)
    with file.open(encoding="utf-8-sig", newline="") as opened:
        assert not any(cell.startswith(("=", "@")) for row in csv.reader(opened) for cell in row)
    (name,) = {each.text.rpartition(" ")[2] for each in browser.find_elements("tag name", "output") if each.text}
    result = audit(source, "second", decisions=file)
    assert (result.same_person, result.mixed_folders) == ([], ["pair"])
    expected = kept_by("first") | {0: script} | dict.fromkeys((20, 22, 23), "p006")
    expected |= dict.fromkeys((*range(30, 40), *range(290, 294)), unshield(name))
    assert kept_by("second") == expected

    file = tick_and_save(browser, "second", [("contested", "It is B")])  # this file has the first one's lines too
    assert audit(source, "third", decisions=file).mixed_folders == []
    del expected[10]
    assert kept_by("third") == expected


@pytest.fixture
def cfp(real):
    """The people who played no part in choosing the method. `pytest -s` prints the figures of docs/audit.md."""
    data = read_embeddings(real / "cfp-embeddings")
    rows = np.flatnonzero(np.isin(data.manifest.labels, halves(data.manifest.labels)[1]))
    manifest = data.manifest.take(rows)
    return data.features[rows], manifest.labels, np.array(["profile" in path for path in manifest.iter_paths()])


def findings_of(features, labels):
    return find(Embeddings(features, Manifest.from_rows(((str(label), "") for label in labels), Path())))


@pytest.mark.parametrize(("intruding", "least"), [(7, 95), (4, 80), (2, 35)])
def test_a_second_person_makes_an_identity_mixed(cfp, intruding, least):
    """Ten times, 10 of 100 people have some of their 14 photos replaced by those of someone who is not among them."""
    features, owners, _ = cfp
    contested = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        photos = rng.permutation([rng.permutation(rows) for rows in rows_by_label(owners)])
        photos[:10, :intruding] = photos[-10:, :intruding]
        findings = findings_of(features[photos[:100].ravel()], np.repeat(np.arange(100), 14))
        contested += [mixed.contested for mixed in findings.mixed if mixed.label < 10]
    print(f"with {intruding} photos of another, {len(contested)} are mixed and {sum(contested)} contested")
    assert len(contested) >= least


def test_the_audit_keeps_profiles_drops_wrong_photos_and_finds_duplicate_identities(cfp):
    features, owners, profiles = cfp
    people = owners.max() + 1
    figures = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        labels = owners.copy()
        wrong = rng.random(len(labels)) < 0.05
        labels[wrong] = (owners[wrong] + rng.integers(1, people, wrong.sum())) % people
        split = rng.permutation(people)[:10]
        for new, person in enumerate(split, people):
            labels[rng.permutation(np.flatnonzero(labels == person))[::2]] = new
        findings = findings_of(features, labels)
        pairs = {(pair.first, pair.second) for pair in findings.examination.duplicates}
        planted = {(person, new) for new, person in enumerate(split, people)}
        shares = [findings.kept[rows].mean() for rows in (profiles & ~wrong, ~profiles & ~wrong, wrong)]
        contested = sum(mixed.contested for mixed in findings.mixed)
        figures.append([*shares, len(pairs & planted), len(pairs - planted), len(findings.mixed), contested])
    means = np.mean(figures, axis=0)
    print("kept profiles, frontal and wrong photos; found and false pairs; mixed and contested", means.round(3))
    kept_profiles, _, kept_wrong, found, false, _, _ = means
    assert kept_profiles >= 0.85
    assert kept_wrong <= 0.07
    assert found >= 9.5
    assert false <= 1
