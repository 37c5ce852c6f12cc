"""The five kinds of finding, each worst first, and the table that lists them all."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from insightface_cb.gallery.audit.corrections import CheckedDecisions, CorrectedSource, correct
from insightface_cb.gallery.audit.examination import Examination, examine, judge_identities
from insightface_cb.gallery.methods.robust import REASONS, Verdict
from insightface_cb.gallery.scale import Scale, measure_scale
from insightface_cb.metrics.vectors import unit
from insightface_cb.models.embeddings import Embeddings

COLUMNS = ("finding", "identity", "path", "row", "other_identity", "other_path", "score", "kept", "reason")
_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Mixed:
    """An identity whose photos do not show one person."""

    label: int
    rivals: list[np.ndarray]  # the rows of each person in it, the likeliest owner of the name first
    share: float  # of its rows that are someone else's
    match: int  # the label of the person whom most of those show, or -1
    contested: bool
    reason: str


@dataclass(frozen=True)
class Findings:
    """What is wrong with the source once it is corrected. The labels are those of `corrections.manifest`."""

    corrections: CorrectedSource
    examination: Examination  # which has the duplicate identities
    kept: np.ndarray  # a mask of the rows
    mixed: list[Mixed]
    wrong: np.ndarray  # rows
    unusable: dict[int, str]  # rows, and why
    checked_faces: bool  # False if the vectors came without their model's check, so that none is unusable
    copies: np.ndarray  # rows
    copy_cosines: np.ndarray  # to their originals

    def why_wrong(self, row: int) -> str:
        verdict = Verdict(self.examination.own.verdicts[row])
        return REASONS[verdict] if verdict > Verdict.COPY else "much more like another person than like its identity"


def _mixed(examination: Examination, label: int) -> Mixed | None:
    own = examination.own
    rows = own.rows_of(label)
    rows = rows[np.lexsort((-own.fits[rows], own.originals[rows] != rows))]  # the best first, and near-copies last
    originals = own.originals[rows]
    verdicts = own.verdicts[originals]
    is_distinct = originals == rows
    main = verdicts <= Verdict.UNSURE
    second = verdicts == Verdict.SECOND_PERSON
    distinct, kept, seconds = (np.count_nonzero(mask & is_distinct) for mask in (is_distinct, main, second))
    if (verdicts == Verdict.UNSURE).any():
        # One who is nobody else may be the owner.
        people = sorted(rows[is_distinct], key=lambda row: examination.match_fits[row])
        rivals = [rows[originals == original] for original in people]
        reason = f"its {distinct} different photos seem to show {distinct} people; all are kept"
    elif seconds > 1:
        rivals = [rows[main], rows[second]]
        reason = f"{kept} different photos show one person and are kept, and {seconds} seem to show another"
    elif 2 * kept <= distinct or own.contested[label]:
        rivals = [rows[main], rows[~main]]
        reason = f"only {kept} of its {distinct} different photos show one person, and are kept"
    else:
        return None
    strays = np.concatenate(rivals[1:])
    matches, counts = np.unique(examination.matches[strays], return_counts=True)
    contested = bool(own.contested[label])
    if contested:
        reason = f"contested: {reason}"
    return Mixed(label, rivals, len(strays) / len(rows), int(matches[counts.argmax()]), contested, reason)


def _wrong(examination: Examination) -> np.ndarray:
    """The photos that are dropped, and those that show another person who is not their own under a second name."""
    own = examination.own
    twins = {(pair.first, pair.second) for pair in examination.duplicates}
    wrong = own.verdicts > Verdict.COPY
    for row in np.flatnonzero((examination.matches >= 0) & own.kept):
        one, other = sorted((int(own.labels[row]), int(examination.matches[row])))
        wrong[row] = (one, other) not in twins or own.verdicts[row] == Verdict.UNSURE
    rows = np.flatnonzero(wrong)
    return rows[np.argsort(own.fits[rows] - examination.match_fits[rows], kind="stable")]


def _cosines(features: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    cosines = np.zeros(len(rows), np.float32)
    for start in range(0, len(rows), _AT_ONCE):
        span = slice(start, start + _AT_ONCE)
        cosines[span] = np.einsum("ij,ij->i", unit(features[rows[span]]), unit(features[others[span]]))
    return cosines


def _vouched(embeddings: Embeddings, corrections: CorrectedSource, taking_part: np.ndarray, scale: Scale) -> np.ndarray:
    """The confirmed rows, and those that were clearly an identity's before a merge or a move brought it others."""
    joined = corrections.joined & taking_part
    if not joined.any():
        return corrections.confirmed
    before = judge_identities(embeddings.features, embeddings.manifest.labels, joined, corrections.confirmed, scale)
    return corrections.confirmed | (before.kept & ~before.contested[before.labels])


def _all_mixed(examination: Examination, confirmed: np.ndarray) -> list[Mixed]:
    """Once a photo is confirmed, it is known whose the name is."""
    own = examination.own
    troubled = own.labels[(own.verdicts != Verdict.FITS) & (own.verdicts != Verdict.COPY)]
    found = (_mixed(examination, label) for label in np.setdiff1d(troubled, own.labels[confirmed]).tolist())
    return sorted(filter(None, found), key=lambda mixed: (not mixed.contested, -mixed.share, -len(mixed.rivals[1])))


def find(
    embeddings: Embeddings, decided: CheckedDecisions | None = None, confirmed: np.ndarray | None = None
) -> Findings:
    """`confirmed` marks the rows that the owner of a gallery has confirmed there."""
    features = embeddings.features
    if confirmed is None:
        confirmed = np.zeros(len(features), bool)
    corrections = correct(embeddings.manifest, confirmed, decided)
    labels = corrections.manifest.labels
    decided_rows = corrections.dropped | corrections.confirmed

    # Faces that the model cannot read are all alike to it, so they are compared with nothing.
    reasons = embeddings.usability.reasons(features) if embeddings.usability else {}
    taking_part = ~corrections.dropped
    taking_part[list(reasons)] = False
    rows = np.flatnonzero(taking_part) if taking_part.any() else np.arange(len(labels))
    scale = measure_scale(features, rows, labels[rows])
    examination = examine(features, labels, taking_part, _vouched(embeddings, corrections, taking_part, scale), scale)

    wrong = _wrong(examination)
    copies = np.flatnonzero(examination.own.verdicts == Verdict.COPY)
    cosines = _cosines(features, copies, examination.own.originals[copies])
    order = np.argsort(-cosines, kind="stable")
    return Findings(
        corrections,
        examination,
        kept=examination.own.kept | corrections.confirmed,
        mixed=_all_mixed(examination, corrections.confirmed & taking_part),
        wrong=wrong[~decided_rows[wrong]],
        unusable={row: reason for row, reason in reasons.items() if not decided_rows[row]},
        checked_faces=embeddings.usability is not None,
        copies=copies[order],
        copy_cosines=cosines[order],
    )


def table(findings: Findings) -> Iterator[Sequence[object]]:
    """Rows under `COLUMNS`."""
    own, manifest = findings.examination.own, findings.corrections.manifest
    names = [*manifest.names, ""]  # label -1 is nobody

    def photos(rows: np.ndarray) -> Iterator[tuple[int, tuple[str, str]]]:
        return zip(rows.tolist(), manifest.take(rows).rows(), strict=True)

    for pair in findings.examination.duplicates:
        reason = "the two identities seem to show one person"
        yield "same_person", names[pair.first], "", "", names[pair.second], "", round(pair.cosine, 4), "", reason
    for mixed in findings.mixed:
        share = round(mixed.share, 4)
        yield "mixed_folder", names[mixed.label], "", "", names[mixed.match], "", share, "", mixed.reason
    for row, (identity, path) in photos(findings.wrong):
        other = names[findings.examination.matches[row]]
        fit = round(float(own.fits[row]), 4)
        kept = "yes" if findings.kept[row] else "no"
        yield "wrong_photo", identity, path, row, other, "", fit, kept, findings.why_wrong(row)
    for row, (identity, path) in photos(np.array(list(findings.unusable), np.int64)):
        yield "unusable", identity, path, row, "", "", "", "no", findings.unusable[row]
    originals = manifest.take(own.originals[findings.copies]).iter_paths()
    for (row, (identity, path)), original, cosine in zip(
        photos(findings.copies), originals, findings.copy_cosines.tolist(), strict=True
    ):
        yield "near_duplicate", identity, path, row, identity, original, round(cosine, 4), "no", REASONS[Verdict.COPY]
