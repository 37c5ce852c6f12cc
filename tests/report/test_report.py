import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of

from insightface_cb.experiments.claims import Claim, judge
from insightface_cb.experiments.summary import summarise
from insightface_cb.experiments.tables import Finished, Layout, Row
from insightface_cb.report.results_folder import write_results

NASTY = r"=cmd|<script>x</script> $\frac_{1} 50% & [a](b)"


def finished(gain, seeds):
    rng = np.random.default_rng(0)
    scores = {
        key: [{"lfw": 100.0 * (rng.random(4000) < rate)} for _ in range(seeds)]
        for key, rate in (("a", 0.8 + gain), ("b", 0.8))
    }
    return Finished([Row(key="a", labels={"Data": NASTY}), Row(key="b", labels={"Data": "b"})], scores, {})


@pytest.mark.parametrize(
    ("gain", "seeds", "verdict", "covers"),
    [
        (0.1, 3, "supported", "test items and 3 trainings"),
        (-0.1, 3, "contradicted", "test items and 3 trainings"),
        (0, 3, "not resolved", "test items and 3 trainings"),
        (0.1, 1, "provisionally supported (one seed)", "test items"),
    ],
)
def test_verdicts(gain, seeds, verdict, covers):
    found = judge(Claim("a beats b", "lfw", "a", "b"), finished(gain, seeds), repeats="trainings")
    assert (found["verdict"], found["covers"]) == (verdict, covers)
    assert found["low"] < 100 * gain < found["high"]


def test_names_stay_text_in_every_output(cli):
    figure = {"name": "f", "title": NASTY, "panels": [{"series": [{"label": NASTY, "x": [1], "y": [2]}] * 2}]}
    results = {
        "recipe": "r",
        "title": "T",
        "source": "",
        "summary": [NASTY],
        "stand_in": False,
        "data": NASTY,
        "notes": [NASTY],
        "differences": [],
        "claims": [],
    }
    results |= {
        "tables": finished(0, 1).tables([Layout("T", ["lfw"])]),
        "figures": [figure],
        "provenance": {"Command": NASTY},
    }
    write_results(results, Path("results/r"))
    assert rows_of("results/r/table.csv")[0]["data"] == f"'{NASTY}"
    assert r"=cmd\|\<script\>x\</script\> \$\\frac\_{1} 50% \& \[a\](b)" in Path("results/r/table.md").read_text()
    assert r"\$\textbackslash{}frac\_\{1\} 50\% \& {[}a{]}" in Path("results/r/table.tex").read_text()

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), texts.append
    parser.feed(Path(cli("report")["path"]).read_text())
    assert NASTY in texts
    assert "script" not in dict(tags)
    assert [options["src"][:15] for _, options in tags if "src" in options] == ["data:image/png;"]


def test_a_report_needs_results_and_spares_other_files(cli):
    assert "no finished table" in cli.fails("report")
    Path("mine").mkdir()
    Path("mine/table.md").write_text("precious")
    assert "table.md" in cli.fails("run", "table1_datasets", "--out", "mine")


def test_the_best_row_and_the_claims_show_in_every_output(cli):
    done = finished(0.1, 1)
    done.rows = [*done.rows, Row(key="given", labels={"Data": "given"}, aside=True)]
    done.scores["given"] = [{"lfw": np.full(4000, 100.0)}]
    claim = judge(Claim("The first beats the second", "lfw", "a", "b"), done, repeats="trainings")
    results = {"recipe": "r", "title": "T", "stand_in": False, "data": "d", "notes": [], "differences": []}
    results |= {"tables": done.tables([Layout("T", ["lfw"])]), "claims": [claim], "figures": [], "provenance": {}}
    results["source"] = ""
    results["summary"] = summarise(results)
    write_results(results, Path("results/r"))
    best = f"{done.scores['a'][0]['lfw'].mean():.2f}"
    page = Path(cli("report")["path"]).read_text()
    assert re.findall(r"<b>(.*?)</b>", page) == [best]
    assert re.findall(r"\*\*(.*?)\*\*", Path("results/r/table.md").read_text()) == [best]
    assert re.findall(r"\\textbf\{(.*?)\}", Path("results/r/table.tex").read_text()) == [best]
    assert [row["best_in"] for row in rows_of("results/r/table.csv")] == ["lfw", "", ""]
    (row,) = rows_of("results/r/claims.csv")
    assert (row["claim"], row["verdict"]) == (claim["claim"], claim["verdict"])
    assert float(row["low"]) == pytest.approx(claim["low"], abs=1e-6)
    summary = page.partition("<section")[0]
    assert claim["claim"] in summary
    assert claim["verdict"] in summary.lower()
