"""The four kinds of finding, each worst first, and the table that lists them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from insightface_cb.data.manifest import Manifest
from insightface_cb.gallery.audit.examining import Examined
from insightface_cb.gallery.methods.robust import REASONS, Verdict
from insightface_cb.metrics.vectors import unit

COLUMNS = ("finding", "identity", "path", "row", "other_identity", "other_path", "score", "kept", "reason")
_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Mixed:
    """A folder that does not show one person."""

    label: int
    strays: np.ndarray  # its rows that do not show its main person
    share: float  # those, of all its rows
    match: int  # the label of the person whom most of them show, or -1
    reason: str


@dataclass(frozen=True)
class Findings:
    examined: Examined  # which has the people under two names
    mixed: list[Mixed]
    wrong: np.ndarray  # rows
    copies: np.ndarray  # rows
    copy_cosines: np.ndarray  # to their originals

    def why_wrong(self, row: int) -> str:
        verdict = Verdict(self.examined.verdicts[row])
        return REASONS[verdict] if verdict > Verdict.COPY else "much more like another person than like its folder"


def _mixed(examined: Examined, label: int) -> Mixed | None:
    rows = examined.folders[label]
    verdicts = examined.verdicts[rows]
    distinct = verdicts[examined.originals[rows] == rows]
    kept = int((distinct <= Verdict.UNSURE).sum())
    second = int((distinct == Verdict.SECOND_PERSON).sum())
    strays = rows[verdicts > Verdict.COPY]
    if (distinct == Verdict.UNSURE).any():
        strays = rows[verdicts == Verdict.UNSURE]
        strays = np.delete(strays, examined.match_fits[strays].argmin())  # one who is nobody else may be the owner
        reason = f"its {kept} different photos seem to show {kept} people; all are kept"
    elif second > 1:
        strays = rows[verdicts == Verdict.SECOND_PERSON]
        reason = f"{kept} different photos show one person and are kept, and {second} seem to show another"
    elif 2 * kept <= len(distinct):
        reason = f"only {kept} of its {len(distinct)} different photos show one person, and are kept"
    else:
        return None
    matches, counts = np.unique(examined.matches[strays], return_counts=True)
    return Mixed(label, strays, len(strays) / len(rows), int(matches[counts.argmax()]), reason)


def _wrong(examined: Examined) -> np.ndarray:
    """The photos that are dropped, and those that show another person who is not their own under a second name."""
    twins = {(double.first, double.second) for double in examined.doubles}
    wrong = examined.verdicts > Verdict.COPY
    for row in np.flatnonzero((examined.matches >= 0) & examined.kept):
        one, other = sorted((int(examined.labels[row]), int(examined.matches[row])))
        wrong[row] = (one, other) not in twins or examined.verdicts[row] == Verdict.UNSURE
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(examined.fits[rows] - examined.match_fits[rows], kind="stable")]


def find(examined: Examined, features: np.ndarray) -> Findings:
    troubled = np.unique(examined.labels[(examined.verdicts != Verdict.FITS) & (examined.verdicts != Verdict.COPY)])
    mixed = [folder for label in troubled.tolist() if (folder := _mixed(examined, label))]
    mixed.sort(key=lambda folder: (-folder.share, -len(folder.strays)))
    copies = np.flatnonzero(examined.verdicts == Verdict.COPY)
    cosines = np.zeros(len(copies), np.float32)
    for start in range(0, len(copies), _AT_ONCE):
        rows = copies[start : start + _AT_ONCE]
        pairs = unit(features[rows]), unit(features[examined.originals[rows]])
        cosines[start : start + _AT_ONCE] = np.einsum("ij,ij->i", *pairs)
    order = np.argsort(-cosines, kind="stable")
    return Findings(examined, mixed, _wrong(examined), copies[order], cosines[order])


def table(findings: Findings, manifest: Manifest) -> Iterator[Sequence[object]]:
    """Rows under `COLUMNS`."""
    examined = findings.examined
    names = [*manifest.names, ""]  # label -1 is nobody
    for double in examined.doubles:
        reason = "the two folders seem to show one person"
        yield "same_person", names[double.first], "", "", names[double.second], "", round(double.cosine, 4), "", reason
    for folder in findings.mixed:
        share = round(folder.share, 4)
        yield "mixed_folder", names[folder.label], "", "", names[folder.match], "", share, "", folder.reason
    for row, (identity, path) in zip(findings.wrong.tolist(), manifest.take(findings.wrong).rows(), strict=True):
        other = names[examined.matches[row]]
        fit = round(float(examined.fits[row]), 4)
        kept = "yes" if examined.kept[row] else "no"
        yield "wrong_photo", identity, path, row, other, "", fit, kept, findings.why_wrong(row)
    copies = manifest.take(findings.copies).rows()
    originals = manifest.take(examined.originals[findings.copies]).iter_paths()
    for row, (identity, path), original, cosine in zip(
        findings.copies.tolist(), copies, originals, findings.copy_cosines.tolist(), strict=True
    ):
        yield "near_duplicate", identity, path, row, identity, original, round(cosine, 4), "no", REASONS[Verdict.COPY]
