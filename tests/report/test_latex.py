import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

from insightface_cb.report.latex import as_latex
from insightface_cb.report.results_folder import read_results

NAMES = "[Zoë]* Łukasz 张伟 Ðorđe ą 😀 =|<b> $\\input{x} 50% & #_^~ “µ” \u2028"


@pytest.fixture
def stored():
    return read_results([ROOT / "tests/release/v1/results", ROOT / "tests/release/v2/results"])


def test_captions_are_short_and_the_papers_numbers_are_not_given_our_data(stored):
    (results,) = (one for one in stored if one["recipe"] == "table4_breadth")
    ours, papers, claims = re.findall(r"\\caption\{(.*)\}", as_latex(results))
    assert "Data: people" in ours
    assert "Data: people" in claims
    assert "whether people of the test sets were trained on" in ours
    assert "people" not in papers
    assert "Zhang and Deng" in papers
    assert not any("Missing test sets" in caption for caption in (ours, papers, claims))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, as in Debian's texlive-latex-base")
@pytest.mark.parametrize("preamble", ["", r"\usepackage{graphicx}"], ids=["no package", "graphicx"])
def test_the_tables_and_the_references_compile(stored, preamble):
    stored[0]["data"] = stored[0]["tables"][0]["rows"][0]["labels"][0] = stored[0]["claims"][0]["claim"] = NAMES
    Path("table.tex").write_text("".join(map(as_latex, stored)), "utf-8")
    shutil.copy(ROOT / "CITATION.bib", "papers.bib")
    body = r"\input{table}\nocite{*}\bibliographystyle{plain}\bibliography{papers}"
    Path("paper.tex").write_text(rf"\documentclass{{article}}{preamble}\begin{{document}}{body}\end{{document}}")
    for command in (["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper"], ["bibtex", "paper"]):
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        assert done.returncode == 0, done.stdout
    assert Path("paper.pdf").read_bytes().startswith(b"%PDF")
    assert Path("paper.bbl").read_text().count(r"\bibitem") == 2
    assert "Missing character" not in Path("paper.log").read_text(errors="replace")
