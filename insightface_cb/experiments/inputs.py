"""A recipe's corpora, without the people of its test sets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from insightface_cb.data import catalogue, longtail
from insightface_cb.data.exclusions import read_exclusions
from insightface_cb.data.image_hashes import hash_crops, shared_images
from insightface_cb.data.reader import ImageReader, fingerprint
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, on_command_line, option
from insightface_cb.evaluation import needs_alignment
from insightface_cb.evaluation.leakage import shared_names
from insightface_cb.evaluation.overlap import without_a_list
from insightface_cb.experiments.benchmarks import Benchmarks
from insightface_cb.experiments.options import RunOptions, recipe_option
from insightface_cb.experiments.results import NOT_CHECKED
from insightface_cb.faces import detection
from insightface_cb.pipeline.steps import Corpus, Test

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

    options: RunOptions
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

    def _exclude_files(self, role: str) -> list[tuple[str, Path]]:
        return [(scope, file) for scope, file in self.options.exclude if scope in ("", role)]

    def _listed(self, role: str, name: str, identities: list[str]) -> frozenset[str]:
        """Those of a data set's `identities` that the exclude files name."""
        datasets = self.options.datasets
        for scope, file in self.options.exclude:
            if scope not in ("", role, *datasets):
                raise UserError(
                    f"{option('exclude')} gives {file} for {scope}, which is no {recipe_option('datasets')}. "
                    "Give one of their names, or just the file."
                )
        mine = self._exclude_files(role)
        exclusion = read_exclusions([file for _, file in mine], identities)
        for (scope, file), found in zip(mine, exclusion.files, strict=True):
            if not scope and role in datasets and len(datasets) > 1 and found.listed and found.naming == "number":
                scoped = option("exclude", f"{role}={file}" if on_command_line() else [(role, str(file))])
                raise UserError(f"{file} lists numbers, which differ between data sets. Give it as {scoped}.")
            self.notes.append(f"{name}: {found}.")
        return exclusion.identities

    def hashes(self, corpus: Corpus) -> np.ndarray:
        """Of each row's crop."""
        return self.options.store.hashes(corpus.key, lambda: hash_crops(corpus.manifest, detection.detect))

    def _named(self, corpus: Corpus) -> dict[str, set[str]]:
        """For each test set whose names can be compared with the corpus's, the identities who are in both."""
        named = {}
        for located, people in self.benchmarks.people.items():
            shared = shared_names(corpus.manifest, located.path, people)
            if shared is not None:
                named[located.name] = shared
        return named

    def _with_a_test_image(self, corpus: Corpus, tests: Sequence[Test]) -> set[str]:
        """The identities who have an image of a test set, under whatever name."""
        if tests and self.options.starts_afresh:
            self.notes.append(f"{corpus.name}: the run itself will also leave out whoever has an image of a test set.")
            return set()
        identities: set[str] = set()
        for test in tests:
            _, shared = shared_images(self.benchmarks.hashes(test), self.hashes(corpus))
            found = {corpus.manifest.names[label] for label in np.unique(corpus.manifest.labels[shared])}
            if found:
                self.benchmarks.announce(
                    f"{corpus.name}: {len(found):,} identities have an image of {test.name}, and are left out."
                )
            identities |= found
        return identities

    def _unchecked(self, role: str, corpus: Corpus, nameless: Sequence[Test]) -> tuple[str, ...]:
        """Those of the test sets without comparable names for which no list of `overlap` was given either."""
        lists = [file for _, file in self._exclude_files(role)]
        people = {test.located: self.benchmarks.people[test.located] for test in nameless if test.located}
        unchecked = tuple(located.name for located in without_a_list(people, lists))
        if unchecked:
            self.benchmarks.announce(
                f"{corpus.name}: {NOT_CHECKED} with {', '.join(unchecked)}, as names are missing. Other photos of "
                "their people may be trained on, which raises the scores. To rule that out, give "
                f"{option('exclude')} the list that `insightface-cb overlap` makes for each."
            )
        return unchecked

    def corpus(self, role: str, path: Path, tests: Sequence[Test] = ()) -> Corpus:
        """A user's corpus, less the people whom an exclude file or a test set names, or who have a test image."""
        options = self.options
        manifest = open_source(path, cache=options.cache, **options.reading)
        corpus = Corpus(short_name(path), path, manifest, fingerprint=short_name(path))
        self.check_size(role, manifest.counts())
        listed = self._listed(role, corpus.name, manifest.names)
        by_test = self._named(corpus)
        named = set().union(*by_test.values())
        unchecked = self._unchecked(role, corpus, [test for test in tests if test.name not in by_test])
        if not options.starts_afresh:
            aligns = needs_alignment(ImageReader(manifest))
            corpus = replace(corpus, fingerprint=fingerprint(manifest, options.cache), needs_alignment=aligns)
        excluded = listed | named | self._with_a_test_image(corpus, tests)
        if by_test:
            self.notes.append(
                f"{corpus.name}: {len(named):,} people are in {', '.join(by_test)} by name; {len(excluded):,} "
                "are left out in all. Names miss other spellings, which `insightface-cb overlap` finds."
            )
        return replace(corpus, excluded=excluded, unchecked=unchecked)

    @cached_property
    def reference(self) -> np.ndarray:
        """The counts that shape a long tail: the user's reference, or else their CASIA-WebFace, or else a fit."""
        path = self.options.reference or self.options.datasets.get("casia")
        self.notes.append(f"The long tail follows {short_name(path) if path else longtail.FITTED}.")
        return longtail.read_counts(path, **self.options.reading) if path else longtail.fitted_counts()
