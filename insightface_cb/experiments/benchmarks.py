"""The test sets of a run: the user's, or stand-ins for them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from insightface_cb.data import catalogue
from insightface_cb.errors import UserError, option
from insightface_cb.evaluation import Benchmark
from insightface_cb.evaluation.discovery import Located, find_benchmarks
from insightface_cb.experiments.columns import COLUMNS, Column, accuracy_on
from insightface_cb.experiments.options import RunOptions
from insightface_cb.faces import detection
from insightface_cb.pipeline.steps import Test, generate_stand_in, stand_in_folder
from insightface_cb.standin import sets
from insightface_cb.system.progress import note


@dataclass
class Benchmarks:
    """Finds the test sets, and adds to `notes` what the table must say about them."""

    options: RunOptions
    notes: list[str]

    def announce(self, remark: str) -> None:
        """For the table, and at once, as the user may not want to spend hours on such a run."""
        self.notes.append(remark)
        if not self.options.dry_run:
            note(remark)

    @cached_property
    def _by_path(self) -> list[dict[str, Located]]:
        every = []
        for path in self.options.benchmarks:
            found = find_benchmarks(path)
            if not found:
                raise UserError(f"{path} holds no test set that we recognise. See docs/data.md, or name the file.")
            every.append(found)
        return every

    @cached_property
    def _found(self) -> dict[str, Located]:
        merged: dict[str, Located] = {}
        for found in self._by_path:
            for name, located in found.items():
                if name in merged and merged[name].path.resolve() != located.path.resolve():
                    raise UserError(f"{merged[name].path} and {located.path} are both called {name}. Give one of them.")
                if located.own and name in COLUMNS:
                    raise UserError(f"{located.path} would be called {name}, as another column is. Rename it.")
                merged[name] = replace(located, cleaned=self.options.cleaned)
        return merged

    @cached_property
    def people(self) -> dict[Located, list[str]]:
        """Who is in each test set that was found, whether or not this recipe scores on it."""
        return {located: located.people() for located in self._found.values()}

    def every_pair_set(self) -> dict[str, Column]:
        return {
            name: COLUMNS.get(name) or accuracy_on(name, name) for name, found in self._found.items() if found.is_pairs
        }

    def further_columns(self, wanted: Sequence[str]) -> dict[str, Column]:
        """A column for each of the user's own pair sets, besides the `wanted` ones.

        A published set gets one too if it was given without any that is wanted: it can have no other purpose.
        """
        names = []
        for found in self._by_path:
            alone = len(found) == 1 or (wanted and found.keys().isdisjoint(wanted))
            for name, located in found.items():
                if located.is_pairs and name not in wanted and (located.own or alone):
                    names.append(name)
        return {name: column for name, column in self.every_pair_set().items() if name in names}

    def stand_ins(self, wanted: Sequence[str]) -> list[Test]:
        if wanted:
            self.notes.append("The test sets are stand-ins too, of separate people, under the real sets' names.")
        places = {name: stand_in_folder(self.options.store, name) for name in wanted}
        return [Test(name, place.name, sets.locate(name, place), name == "ijbc") for name, place in places.items()]

    def tests(self, wanted: Sequence[str]) -> list[Test]:
        """Those of the `wanted` test sets that there are."""
        missing = [name for name in wanted if name not in self._found]
        if missing:
            self.announce(f"Missing test sets: {', '.join(missing)}. Give them with {option('benchmarks')}.")
        return [self._test(self._found[name]) for name in wanted if name in self._found]

    def _test(self, located: Located) -> Test:
        opened = located.open()
        mismatch = None if located.own else catalogue.mismatch(located.name.partition("_")[0], opened.counts())
        if mismatch:
            self.notes.append(mismatch)
        if located.name == "megaface":
            self.notes.append(f"MegaFace is {'cleaned, unlike' if located.cleaned else 'uncleaned, as in'} the paper.")
        if self.options.starts_afresh:
            return Test(located.name, "", located)
        return Test(located.name, opened.fingerprint(self.options.cache), located, opened.needs_alignment())

    def _open(self, test: Test) -> Benchmark:
        assert test.located
        if test.fingerprint == stand_in_folder(self.options.store, test.name).name:
            generate_stand_in(self.options.store, test.name)
        return test.located.open()

    def hashes(self, test: Test) -> np.ndarray:
        store = self.options.store
        return store.hashes(test.key, lambda: self._open(test).hashes(detection.detect, store.cache))

    def prepare(self, tests: Sequence[Test], unscored: Collection[Test]) -> None:
        """Read and align the test sets, once for all models and before any training.

        IJB-C and MegaFace have notes for the table, so they are looked at even when every model has its score.
        """
        for test in tests:
            if test.located and (test in unscored or not test.located.is_pairs):
                self.notes += self._open(test).prepare(detection.detect, self.options.store.cache)
