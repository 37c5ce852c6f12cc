"""Test sets and scores: `split`, `verify`, `ijbc`, `megaface` and `overlap`."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typing_extensions import Unpack

from insightface_cb.commands.arguments import Model, OptionalModel, Source, StoreFolder
from insightface_cb.commands.parser import Answer, Call, command
from insightface_cb.errors import UserError, option
from insightface_cb.options import (
    COUNT,
    INPUT,
    NATURAL,
    PATH,
    RATE,
    SWITCH,
    OneOf,
    Option,
    checked,
)
from insightface_cb.specs import DEFAULT_STORE, MAX_PAIRS, Landmarks, ManifestOptions, ModelSpec, SourceOptions
from insightface_cb.system import outputs
from insightface_cb.system.files import AnyPath, as_path

if TYPE_CHECKING:
    from insightface_cb.evaluation.ijbc import IjbcScores
    from insightface_cb.evaluation.leakage import Leakage
    from insightface_cb.evaluation.megaface import MegaFaceScores
    from insightface_cb.evaluation.overlap import OverlapResult
    from insightface_cb.evaluation.pair_scores import PairScores, VerifyResult

_DEVKIT_FEATURES = "devkit features"
_THRESHOLDS = "A pair counts as the same person when the cosine of its two embeddings is above the threshold."

TestFolder = Annotated[AnyPath, Option("the lists and the images", INPUT, "DIR")]
AllowOverlap = Annotated[bool, Option("score also images that the model was trained on, and say so", SWITCH)]


def _keyed(rates: Mapping[Any, float | None]) -> dict[str, float | None]:
    return {f"{at:g}": value for at, value in rates.items()}


def _rate_lines(title: str, measure: str, rates: Mapping[Any, float | None]) -> list[str]:
    lines = [f"{title}:"]
    for at, value in rates.items():
        lines.append(f"  {measure} {at:g}: " + ("too few trials to resolve" if value is None else f"{value:.2f}%"))
    return lines


def _optional(path: AnyPath | None) -> Path | None:
    return None if path is None else as_path(path)


@dataclass(frozen=True)
class Size:
    identities: int
    images: int


@dataclass(frozen=True)
class SplitResult:
    folder: Path
    train: Size
    test: Size
    pairs: int


@checked
def split(
    source: Source,
    out: Annotated[AnyPath, Option("the folder for train.csv, test.csv and pairs.csv", PATH)],
    *,
    people: Annotated[int, Option("how many identities to hold out", COUNT)],
    seed: Annotated[int, Option("decides the people and the pairs", NATURAL)] = 0,
    pairs: Annotated[int, Option("the most pairs to make", COUNT)] = MAX_PAIRS,
    **reading: Unpack[SourceOptions],
) -> SplitResult:
    """Hold `people` whole identities out of `source`, and make at most `pairs` pairs of their images."""
    from insightface_cb.data import splitting
    from insightface_cb.data.held_out import Population
    from insightface_cb.data.image_hashes import hash_images
    from insightface_cb.data.reader import ImageReader, sampled_files
    from insightface_cb.data.sources import open_source
    from insightface_cb.evaluation.overlap import duplicate_identities
    from insightface_cb.models.embeddings import is_embeddings, read_embeddings

    source, out = as_path(source), as_path(out)
    outputs.check_replaceable(out, splitting.KIND, [source])
    manifest = open_source(source / "manifest.csv" if is_embeddings(source) else source, **reading)
    population = Population.before_cleaning(manifest, source, _optional(reading.get("root")))
    if is_embeddings(source):
        embeddings = read_embeddings(source, identity_column=reading.get("identity_column"))
        population = replace(population, duplicates=duplicate_identities(embeddings))
    held_out = population.hold_out(people, seed, hashes=lambda: hash_images(ImageReader(population.manifest)))
    made = splitting.make_pairs(population.manifest, held_out, seed, pairs)
    with outputs.output_folder(out, splitting.KIND, sampled_files(manifest)) as stage:
        left = splitting.write_split(stage, manifest, population.manifest, made)
    return SplitResult(out, Size(len(left), int(left.sum())), Size(people, len(made.images)), len(made))


@command(split, "split", "hold people out of a corpus, and make pairs to test on", "photos held-out --people 200")
def _split(call: Call[SplitResult]) -> Answer:
    result = call()
    out = result.folder
    sizes = {"train": result.train, "test": result.test}
    lines = [f"{out / name}.csv: {s.identities:,} identities, {s.images:,} images" for name, s in sizes.items()]
    lines.append(f"{out / 'pairs.csv'}: {result.pairs:,} pairs, in ten folds that share no one")
    return {"train": asdict(result.train), "test": asdict(result.test), "pairs": result.pairs}, "\n".join(lines)


def _check_roc(path: Path) -> None:
    from insightface_cb.report.roc import FORMATS, SIGNATURE  # matplotlib is slow to load

    if path.suffix.lower()[1:] not in FORMATS:
        raise UserError(f"{path} does not end in .png, .pdf or .svg. Give {option('roc')} a name that does.")
    outputs.check_output(path, SIGNATURE.encode())


def _write_roc(path: Path, sets: dict[str, "PairScores"]) -> None:
    from insightface_cb.report.roc import SIGNATURE, draw_roc

    outputs.write_output(path, draw_roc(sets, path.suffix.lower()[1:]), SIGNATURE.encode())


def _leakage_value(leakage: "Leakage") -> dict[str, Any]:
    return {"trained_on": leakage.trained_on, "not_checked": leakage.not_checked}


@checked
def verify(
    pairs: Annotated[AnyPath, Option("a .bin, a pair list, a folder of `split`, or a folder of test sets", INPUT)],
    model: OptionalModel = None,
    *,
    embeddings: Annotated[AnyPath | None, Option("in place of `model`", PATH, "DIR")] = None,
    images: Annotated[AnyPath | None, Option("the list's images (default: near the list)", PATH, "DIR")] = None,
    landmarks: Landmarks = None,
    groups: Annotated[
        AnyPath | None, Option("accuracy by group too, from identity,group or pair,group", PATH, "FILE")
    ] = None,
    roc: Annotated[AnyPath | None, Option("draw the ROC in this .png, .pdf or .svg", PATH, "FILE")] = None,
    allow_overlap: AllowOverlap = False,
) -> "VerifyResult":
    """Score `model`, or its stored `embeddings`, on pairs of images."""
    from insightface_cb.evaluation.discovery import find_pair_sets
    from insightface_cb.evaluation.pair_scores import VerifyResult, read_groups, score_pairs
    from insightface_cb.evaluation.pairs import PairSet, measure_with_embeddings, measure_with_model
    from insightface_cb.models.checkpoints import or_its_checkpoint
    from insightface_cb.models.embedder import as_embedder

    if (model is None) == (embeddings is None):
        raise UserError(f"Give either {option('model')} or {option('embeddings')}.")
    if embeddings and (images or landmarks):
        raise UserError(
            f"{option('embeddings')} need no images. Leave out {option('images' if images else 'landmarks')}."
        )
    if roc:
        _check_roc(as_path(roc))
    sets = []
    for located in find_pair_sets(as_path(pairs)):
        # These options work by the names of images, which a .bin lacks.
        path = located.listing if located.listing and (embeddings or images or landmarks) else located.path
        sets.append(PairSet(located.name, path, _optional(images), _optional(landmarks)))
    if (images or landmarks) and not any(one.listed for one in sets):
        raise UserError(f"A .bin holds its own images. Leave out {option('images' if images else 'landmarks')}.")
    groupings = [read_groups(as_path(groups), one) if groups else None for one in sets]
    if isinstance(model, str | os.PathLike):
        model = ModelSpec(model)
    if isinstance(model, ModelSpec):
        model = replace(model, path=or_its_checkpoint(model.path))
    if model is not None:
        measured = measure_with_model(sets, as_embedder(model), allow_overlap=allow_overlap)
    elif embeddings is not None:
        measured = measure_with_embeddings(sets, as_path(embeddings), allow_overlap=allow_overlap)
    scores = {}
    for one, (distances, leakage), grouping in zip(sets, measured, groupings, strict=True):
        scores[one.name] = score_pairs(distances, one.same, leakage, grouping)
    result = VerifyResult(scores)
    if roc:
        _write_roc(as_path(roc), result.sets)
    return result


def _set_value(scores: "PairScores") -> dict[str, Any]:
    value: dict[str, Any] = {name: getattr(scores, name) for name in ("accuracy", "std", "pairs", "threshold", "eer")}
    value["tar"] = _keyed(scores.tar)
    value["threshold_at_far"] = _keyed(scores.threshold_at_far)
    value |= _leakage_value(scores.leakage)
    if scores.groups:
        value["groups"] = {name: asdict(group) for name, group in scores.groups.items()}
    return value


def _set_lines(name: str, scores: "PairScores") -> list[str]:
    lines = [f"{name}: {scores.accuracy:.2f}% (STD over folds {scores.std:.2f}), {scores.pairs:,} pairs"]
    lines += [f"  {remark}" for remark in scores.leakage.remarks()]
    for label, group in scores.groups.items():
        lines.append(f"  {label}: {group.accuracy:.2f}%, {group.pairs:,} pairs, {group.same:,} same")
    lines.append(f"  most accurate at threshold {scores.threshold:.4f}; EER {scores.eer:.2f}%")
    for far, tar in scores.tar.items():
        lines.append(f"  TAR at FAR {far:g}: {tar:.2f}%, at threshold {scores.threshold_at_far[far]:.4f}")
    return lines


@command(verify, "verify", "10-fold verification accuracy, the threshold and the ROC", "lfw.bin --model model")
def _verify(call: Call["VerifyResult"]) -> Answer:
    result = call()
    value: dict[str, Any] = {name: getattr(result, name) for name in ("accuracy", "pairs", "threshold", "eer", "tar")}
    if result.main:
        value = _set_value(result.main)
    lines = [line for name, scores in result.sets.items() for line in _set_lines(name, scores)]
    if result.rfw_std is not None:
        value["rfw_std"] = result.rfw_std
        lines.append(f"STD over RFW's groups: {result.rfw_std:.2f}")
    value |= {"trained_on": result.trained_on, "not_checked": result.not_checked}
    sets = {name: _set_value(scores) for name, scores in result.sets.items()}
    return {**value, "sets": sets}, "\n".join([*lines, _THRESHOLDS])


@checked
def ijbc(
    folder: TestFolder, model: Model, *, store: StoreFolder = DEFAULT_STORE, allow_overlap: AllowOverlap = False
) -> "IjbcScores":
    """IJB-C's 1:1 and 1:N protocols. The embeddings are kept in `store`, and an interrupted call resumes there."""
    from insightface_cb.evaluation.ijbc import Ijbc
    from insightface_cb.evaluation.leakage import Leakage
    from insightface_cb.faces.detection import detect
    from insightface_cb.models.embedder import as_embedder
    from insightface_cb.models.row_records import history_of
    from insightface_cb.pipeline.store import Store

    test_set = Ijbc(as_path(folder))
    test_set.check_lists()
    embedder = as_embedder(model)
    cache = Store(as_path(store)).cache
    leakage = Leakage.of(history_of(embedder), lambda: test_set.hashes(detect, cache))
    leakage.check(as_path(folder), allow_overlap=allow_overlap)
    return test_set.run(embedder, detect, cache).summary(leakage)


@command(ijbc, "ijbc", "IJB-C, 1:1 and 1:N", "IJBC --model model")
def _ijbc(call: Call["IjbcScores"]) -> Answer:
    result = call()
    value: dict[str, Any] = {"images": result.images, "images_left_out": result.images_left_out}
    value["verification"] = {"tar_at_far": _keyed(result.tar_at_far)}
    lines = [f"images: {result.images:,}, of which {result.images_left_out:,} left out for unusable landmarks"]
    lines += _rate_lines("1:1 verification", "TAR at FAR", result.tar_at_far)
    if result.rank:
        value["identification_merged"] = {"rank": _keyed(result.rank)}
        value["identification_open_set"] = {"tpir_at_fpir": _keyed(result.tpir_at_fpir)}
        lines += _rate_lines("1:N, merged gallery (the paper's)", "rank", result.rank)
        lines += _rate_lines("1:N, open set (mean of G1 and G2)", "TPIR at FPIR", result.tpir_at_fpir)
    return value | _leakage_value(result.leakage), "\n".join([*lines, *result.leakage.remarks()])


@checked
def megaface(
    folder: TestFolder,
    model: Model,
    *,
    cleaned: Annotated[bool, Option("apply InsightFace's noise lists, found in `folder`", SWITCH)] = False,
    devkit_features: Annotated[AnyPath | None, Option("also write the devkit's feature files", PATH, "OUT")] = None,
    store: StoreFolder = DEFAULT_STORE,
    allow_overlap: AllowOverlap = False,
) -> "MegaFaceScores":
    """MegaFace challenge 1."""
    from insightface_cb.evaluation.leakage import Leakage
    from insightface_cb.evaluation.megaface import MegaFace
    from insightface_cb.faces.detection import detect
    from insightface_cb.models.embedder import as_embedder
    from insightface_cb.models.row_records import history_of
    from insightface_cb.pipeline.store import Store

    test_set = MegaFace(as_path(folder), cleaned=cleaned)
    if devkit_features:
        outputs.check_replaceable(as_path(devkit_features), _DEVKIT_FEATURES)
    embedder = as_embedder(model)
    cache = Store(as_path(store)).cache
    leakage = Leakage.of(history_of(embedder), lambda: test_set.hashes(detect, cache))
    leakage.check(as_path(folder), allow_overlap=allow_overlap)
    probes, distractors, faceless = test_set.features(embedder, detect, cache)
    if devkit_features:
        with outputs.output_folder(as_path(devkit_features), _DEVKIT_FEATURES) as stage:
            test_set.write_devkit_features(probes, distractors, stage, "_cb.bin")
    return test_set.evaluate(probes, distractors, faceless).summary(leakage)


@command(megaface, "megaface", "MegaFace challenge 1", "megaface --model model")
def _megaface(call: Call["MegaFaceScores"]) -> Answer:
    result = call()
    value = {"protocol": "cleaned" if result.cleaned else "uncleaned", **asdict(result.counts)}
    lines = [f"{name.replace('_', ' ')}: {count}" for name, count in value.items()]
    lines += _rate_lines("identification", "rank", result.rank)
    lines += _rate_lines("1:1 verification", "TAR at FAR", result.tar_at_far)
    value["identification"] = {"rank": _keyed(result.rank)}
    value["verification"] = {"tar_at_far": _keyed(result.tar_at_far)}
    return value | _leakage_value(result.leakage), "\n".join([*lines, *result.leakage.remarks()])


@checked
def overlap(
    first: Annotated[AnyPath, Option("the training set, or its embeddings", INPUT, "SOURCE")],
    second: Annotated[AnyPath, Option("the test set, or its embeddings; it may be a .bin", INPUT, "SOURCE")],
    model: OptionalModel = None,
    *,
    by: Annotated[
        str, Option("what makes a match; both lists whoever matches in either way", OneOf(("both", "face", "name")))
    ] = "both",
    threshold: Annotated[float, Option("the lowest cosine at which two people's mean embeddings match", RATE)] = 0.5,
    out: Annotated[AnyPath | None, Option("a CSV to write, which `pack` can exclude", PATH, "FILE")] = None,
    **reading: Unpack[ManifestOptions],
) -> "OverlapResult":
    """The people of `first` who are in `second` too."""
    from insightface_cb.evaluation.overlap import OverlapResult, People, check_list, write_list
    from insightface_cb.models.embedder import as_embedder

    if out:
        check_list(as_path(out))
    embedder = None if model is None or by == "name" else as_embedder(model)
    other = People.read(as_path(second), embedder, by, reading)  # usually the smaller, so its faults show early
    one = People.read(as_path(first), embedder, by, reading)
    if not one.has_model_of(other):
        raise UserError(f"{first} and {second} were embedded by different models. Use one for both.")
    result = OverlapResult.of(one, other, threshold, by)
    if by == "name" and not result.names_compared:
        raise UserError(
            f"{first} and {second} do not both call their people by name, or by Freebase id. "
            f"Compare their faces with {option('by', 'face')}."
        )
    if out:
        write_list(as_path(out), result, as_path(second), other)
    return result


@command(
    overlap, "overlap", "find people in both sets, by face and by name", "corpus lfw --model model --out shared.csv"
)
def _overlap(call: Call["OverlapResult"]) -> Answer:
    result = call()
    out = call["out"]
    value = {**asdict(result), "shared": result.shared}
    if not out:
        return value, result.csv().decode().rstrip()
    ways = Counter(match.matched_by for match in result.matches)
    how = f"{ways['both'] + ways['name']:,} by name, and {ways['face']:,} more by face"
    if not result.names_compared:
        how = "by face"
    elif call["by"] == "name":
        how = "by name"
    return value, f"{result.shared:,} of {result.identities:,} people are in both sets ({how}); {out} lists them"
