"""People who are in two data sets, found by their faces and by their names."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from insightface_cb.data import names
from insightface_cb.data.crops import Cropper
from insightface_cb.data.manifest import Manifest
from insightface_cb.data.sampling import sample_rows
from insightface_cb.data.sources import open_source
from insightface_cb.errors import UserError, option
from insightface_cb.evaluation.discovery import Located
from insightface_cb.evaluation.pairs import PairSet
from insightface_cb.faces import detection
from insightface_cb.faces.detection import Detector
from insightface_cb.formats import text
from insightface_cb.formats.binfile import is_bin
from insightface_cb.gallery.duplicates import same_person
from insightface_cb.gallery.search import nearest
from insightface_cb.metrics.labels import rank_in_sorted
from insightface_cb.metrics.vectors import group_sums, unit
from insightface_cb.models.embeddings import Embedder, Embeddings, embed_rows, is_embeddings, read_embeddings
from insightface_cb.specs import Balanced, ManifestOptions
from insightface_cb.system import outputs
from insightface_cb.system.digests import same_model
from insightface_cb.system.files import digest_files, read_record, write_record

COLUMNS = ("identity", "match", "cosine", "matched_by")
_SIGNATURE = b"identity,match,cosine"
IMAGES_EACH = 16
_IMAGES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class People:
    names: list[str]
    vectors: np.ndarray | None = None  # each person's mean direction, or zeros if none of their images could be used
    model: str | None = None  # the fingerprint of the model behind the vectors, if known

    @classmethod
    def from_embeddings(cls, embeddings: Embeddings) -> "People":
        manifest = embeddings.manifest
        sums = group_sums(embeddings.features, manifest.labels, len(manifest.names), normalise=True)
        return cls(manifest.names, unit(sums), embeddings.model)

    @classmethod
    def from_images(cls, manifest: Manifest, embedder: Embedder, detector: Detector) -> "People":
        """From at most 16 images of each person, spread evenly over theirs."""
        rows = sample_rows(manifest, Balanced())
        labels = manifest.labels[rows]
        place = rank_in_sorted(labels)
        rows = rows[place * IMAGES_EACH % manifest.counts()[labels] < IMAGES_EACH]
        sums = np.zeros(1, np.float32)
        for part in np.array_split(rows, len(rows) // _IMAGES_AT_ONCE + 1):
            cropper = Cropper(manifest.take(part), detector)
            features = embed_rows(cropper, embedder)
            if len(cropper.failed) == len(part):
                raise cropper.error("No image could be used")
            sums = sums + group_sums(features, manifest.labels[part], len(manifest.names), normalise=True)
        return cls(manifest.names, unit(sums), embedder.fingerprint)

    @classmethod
    def read(cls, path: Path, embedder: Embedder | None, by: str, reading: ManifestOptions) -> "People":
        """Of a source, an embeddings folder or a `.bin`. To compare them `by` name takes no vectors."""
        if is_embeddings(path):
            stored = read_embeddings(path, **reading)
            return cls(stored.manifest.names) if by == "name" else cls.from_embeddings(stored)
        nameless = path.suffix.lower() == ".bin"
        if by == "name":
            return cls([] if nameless else open_source(path, **reading).names)
        if embedder is None:
            raise UserError(
                f"{path} holds no embeddings. Give {option('model')} to embed its images, or {option('by', 'name')}."
            )
        if nameless:  # it does not say who is who, so each image stands for a person
            vectors = unit(PairSet(path.stem, path).vectors(embedder, detection.detect))
            return cls([f"image {at}" for at in range(len(vectors))], vectors, embedder.fingerprint)
        return cls.from_images(open_source(path, **reading), embedder, detection.detect)

    def has_model_of(self, other: "People") -> bool:
        if self.model and other.model and not same_model(self.model, other.model):
            return False
        return self.vectors is None or other.vectors is None or self.vectors.shape[1] == other.vectors.shape[1]


@dataclass(frozen=True)
class Match:
    identity: str  # in the first set
    match: str  # in the second
    cosine: float | None  # None where faces were not compared
    matched_by: str  # "face", "name" or "both"


def _by_face(first: People, second: People, threshold: float) -> dict[int, int]:
    """Each of `first` whose nearest in `second` has at least that cosine, and that nearest."""
    if first.vectors is None or second.vectors is None:
        return {}
    usable = np.flatnonzero(second.vectors.any(axis=1))
    matches = usable[nearest(second.vectors[usable], first.vectors)[0]]
    cosines = (first.vectors * second.vectors[matches]).sum(axis=1)
    return {int(at): int(matches[at]) for at in np.flatnonzero(cosines >= threshold)}


def _have_names(first: People, second: People) -> bool:
    """Whether a name means one person in both. A set's own numbers do not."""
    return names.naming(first.names) == names.naming(second.names) != "number"


def _by_name(first: People, second: People) -> dict[int, int]:
    places = {names.plain(name): at for at, name in enumerate(second.names) if names.naming_of(name) != "number"}
    spellings = map(names.plain, first.names)
    return {at: places[spelling] for at, spelling in enumerate(spellings) if spelling and spelling in places}


def shared_people(first: People, second: People, threshold: float, *, by_name: bool) -> list[Match]:
    """The highest cosine first. Where the name and the face point to different people, the namesake is listed."""
    faces = _by_face(first, second, threshold)
    namesakes = _by_name(first, second) if by_name else {}

    def match(one: int, other: int) -> Match:
        cosine = None
        if first.vectors is not None and second.vectors is not None:
            cosine = round(float(first.vectors[one] @ second.vectors[other]), 4)
        evidence = "face"
        if one in namesakes:
            evidence = "both" if faces.get(one) == other else "name"
        return Match(first.names[one], second.names[other], cosine, evidence)

    matches = [match(one, other) for one, other in sorted((faces | namesakes).items())]
    return sorted(matches, key=lambda found: -(found.cosine or 0))


@dataclass(frozen=True)
class OverlapResult:
    identities: int  # in the first set
    names_compared: bool
    matches: list[Match]

    @classmethod
    def of(cls, first: People, second: People, threshold: float, by: str) -> "OverlapResult":
        by_name = by != "face" and _have_names(first, second)
        return cls(len(first.names), by_name, shared_people(first, second, threshold, by_name=by_name))

    @property
    def shared(self) -> int:
        return len(self.matches)

    def csv(self) -> bytes:
        return text.csv_bytes(COLUMNS, map(astuple, self.matches))


def duplicate_identities(embeddings: Embeddings) -> frozenset[str]:
    """Those who are in one set under two names."""
    manifest = embeddings.manifest
    pairs = same_person(embeddings.features, manifest.labels)
    return frozenset(manifest.names[label] for pair in pairs for label in (pair.first, pair.second))


def _scope_of(listing: Path) -> Path:
    return listing.with_name(f"{listing.name}.json")


def check_list(listing: Path) -> None:
    """Refuse to replace a file of the user's own."""
    outputs.check_output(listing, _SIGNATURE)
    if _scope_of(listing).exists() and not read_record(_scope_of(listing), "overlap"):
        raise UserError(f"{_scope_of(listing)} exists, and this command did not write it. Choose another path.")


def write_list(listing: Path, result: OverlapResult, test_set: Path, people: People) -> None:
    """With a note beside it of the test set that it is about, so that a recipe takes it to clear no other."""
    outputs.write_output(listing, result.csv(), _SIGNATURE)
    scope = {"bin": digest_files([test_set])} if is_bin(test_set) else {"people": people.names}
    write_record(_scope_of(listing), "overlap", scope)


def _is_about(scope: Mapping[str, Any], located: Located, people: list[str]) -> bool:
    if "bin" in scope:
        return is_bin(located.path) and scope["bin"] == digest_files([located.path])
    return bool(people) and set(map(names.plain, people)) <= set(map(names.plain, scope["people"]))


def without_a_list(test_sets: Mapping[Located, list[str]], files: Sequence[Path]) -> list[Located]:
    """Those of the test sets, each given with its people, that no list of `overlap` among `files` is about.

    A list that has lost its note counts only where there is one test set for it to be about.
    """
    columns = [(text.column_key(name),) for name in COLUMNS[:3]]
    scopes = [read_record(_scope_of(file), "overlap") for file in files if text.has_header(file, columns)]
    if len(test_sets) == 1 and not all(scopes):
        return []
    known = list(filter(None, scopes))
    return [one for one, people in test_sets.items() if not any(_is_about(scope, one, people) for scope in known)]
