"""A recipe's corpora, without the people of its test sets."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from insightface_cb.data import catalogue, longtail, names
from insightface_cb.data.exclusions import read_exclusions
from insightface_cb.data.reader import fingerprint
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, on_command_line, option
from insightface_cb.experiments.benchmarks import Benchmarks
from insightface_cb.experiments.options import Options, recipe_option
from insightface_cb.pipeline.steps import Corpus

_FROM_MS1M = re.compile(r"ms.?1m|ms.?celeb|glint|emore|ibug", re.IGNORECASE)


def short_name(path: Path) -> str:
    """What to call a data set in a table: its folder's name, without the rest of the user's path."""
    path = path.resolve()
    plain = path.stem.lower() in ("manifest", "train", "images", "kept")
    return f"{path.parent.name}/{path.name}" if plain else path.name


def describe(corpus: Corpus) -> str:
    return f"{corpus.name} ({len(corpus.manifest.names):,} identities, {len(corpus.manifest):,} images)"


def derives_from_ms1m(role: str, corpus: Corpus) -> bool:
    """By its name or its size. RFW is taken from MS-Celeb-1M, so such a corpus holds RFW's people."""
    counts = {"identities": len(corpus.manifest.names), "images": len(corpus.manifest)}
    by_size = any(catalogue.mismatch(name, counts) is None for name in ("ms1m", "ms1mv2", "glint360k"))
    return by_size or bool(_FROM_MS1M.search(f"{role} {corpus.name}"))


@dataclass
class Inputs:
    """Opens what the options name, and gathers in `notes` what the table must say about it."""

    options: Options
    stand_in: bool
    notes: list[str] = field(default_factory=list)
    as_published: bool = True  # whether every public data set so far has its published size

    @cached_property
    def benchmarks(self) -> Benchmarks:
        return Benchmarks(self.options, self.notes)

    def check_size(self, role: str, counts: np.ndarray) -> None:
        if mismatch := catalogue.mismatch(role, {"identities": len(counts), "images": int(counts.sum())}):
            self.notes.append(mismatch)
            self.as_published = False

    def _listed(self, role: str, name: str, identities: list[str]) -> frozenset[str]:
        """Those of a data set's `identities` that the exclude files name."""
        datasets = self.options.datasets
        for scope, file in self.options.exclude:
            if scope not in ("", role, *datasets):
                raise UserError(
                    f"{option('exclude')} gives {file} for {scope}, which is no {recipe_option('datasets')}. "
                    "Give one of their names, or just the file."
                )
        mine = [(scope, file) for scope, file in self.options.exclude if scope in ("", role)]
        exclusion = read_exclusions([file for _, file in mine], identities)
        for (scope, file), found in zip(mine, exclusion.files, strict=True):
            if not scope and role in datasets and len(datasets) > 1 and found.listed and found.naming == "number":
                scoped = option("exclude", f"{role}={file}" if on_command_line() else [(role, str(file))])
                raise UserError(f"{file} lists numbers, which differ between data sets. Give it as {scoped}.")
            self.notes.append(f"{name}: {found}.")
        return exclusion.identities

    def corpus(self, role: str, path: Path, scored: Iterable[str] = ()) -> Corpus:
        """A user's corpus, less the people whom an exclude file or a test set names. `scored` sets are checked."""
        options = self.options
        manifest = open_source(path, cache=options.cache, **options.reading)
        name = short_name(path)
        self.check_size(role, manifest.counts())
        listed = self._listed(role, name, manifest.names)
        kind = names.naming(manifest.names)
        splits = self.benchmarks.splits_of(manifest, path)
        comparable = {
            test: people
            for test, people in self.benchmarks.people.items()
            if test in splits or kind == names.naming(people) != "number"
        }
        named = names.matching(manifest.names, [person for people in comparable.values() for person in people])
        if comparable:
            self.notes.append(
                f"{name}: {len(named):,} people are in {', '.join(comparable)} by name; {len(listed | named):,} "
                "are left out in all. Names miss other spellings, which `insightface-cb overlap` finds."
            )
        if unchecked := [test for test in scored if test not in comparable]:
            self.notes.append(f"{name}: overlap not checked with {', '.join(unchecked)}, as names are missing.")
        key = name if options.starts_afresh else fingerprint(manifest, options.cache)
        return Corpus(name, path, manifest, key, listed | named)

    @cached_property
    def reference(self) -> np.ndarray:
        """The counts that shape a long tail: the user's reference, or else their CASIA-WebFace, or else a fit."""
        path = self.options.reference or self.options.datasets.get("casia")
        self.notes.append(f"The long tail follows {short_name(path) if path else longtail.FITTED}.")
        return longtail.read_counts(path, **self.options.reading) if path else longtail.fitted_counts()
