"""The owner's decisions, applied to a source before it is examined."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from insightface_cb.data.decisions import Decision, LabelledPath, Ruling, decide, names_in, read_decisions
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.paths import anchored
from insightface_cb.errors import some
from insightface_cb.system.progress import note


def _named_rows(manifest: Manifest, names: set[str]) -> tuple[list[int], list[LabelledPath]]:
    """The numbers and the rows of these identities."""
    rows = np.flatnonzero(np.array([name in names for name in manifest.names])[manifest.labels])
    return rows.tolist(), list(manifest.take(rows).rows())


@dataclass(frozen=True)
class CheckedDecisions:
    """A file of decisions, checked against a source before its photos are embedded."""

    decisions: Sequence[Decision]
    rows: list[LabelledPath]  # of the identities that they name
    ruling: Ruling


def check_decisions(file: Path, listed: Manifest) -> CheckedDecisions:
    decisions = read_decisions(file)
    _, rows = _named_rows(anchored(listed), names_in(decisions))
    ruling = decide(decisions, rows, file)
    if ruling.absent:
        lines = some(f"line {each.line} ({each.path or each.identity})" for each in ruling.absent)
        note(f"{file}: nothing matches {lines}. Either the source is corrected already, or that is mistyped.")
    if ruling.new_names:
        note(f"{file} gives names that the source does not have: {some(ruling.new_names)}")
    return CheckedDecisions(decisions, rows, ruling)


@dataclass(frozen=True)
class CorrectedSource:
    """A source as its owner wants it. It has all of the source's rows, and the masks go with them."""

    manifest: Manifest  # under the names that they now have
    dropped: np.ndarray
    confirmed: np.ndarray
    joined: np.ndarray  # a merge or a move has brought photos to its identity


def correct(manifest: Manifest, confirmed: np.ndarray, decided: CheckedDecisions | None) -> CorrectedSource:
    """The manifest is anchored, and `confirmed` is from before the decisions."""
    dropped, joined = np.zeros((2, len(manifest)), bool)
    if decided is None:
        return CorrectedSource(manifest, dropped, confirmed, joined)
    ruling = decided.ruling
    places = {photo: place for place, photo in enumerate(decided.rows)}
    receivers = {ruling.merges.get(each.to, each.to) for each in decided.decisions if each.to}
    identities, confirmed = manifest.identities(), confirmed.copy()
    for row, photo in zip(*_named_rows(manifest, names_in(decided.decisions)), strict=True):
        name = ruling.identities[places[photo]]
        identities[row] = name or identities[row]
        dropped[row] = name is None
        confirmed[row] = name is not None and (confirmed[row] or ruling.confirmed[places[photo]])
        joined[row] = name in receivers
    renamed = Manifest.from_rows(((name, "") for name in identities), manifest.root)
    return CorrectedSource(replace(manifest, names=renamed.names, labels=renamed.labels), dropped, confirmed, joined)
