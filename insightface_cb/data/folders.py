"""A folder of identity folders as a manifest, and the layouts that only look like one."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from insightface_cb.data import cfp, label_files
from insightface_cb.data.contents import NO_IMAGE, LeftOut, is_other_output, visible, walk
from insightface_cb.data.manifest import Manifest, has_manifest_header, read_manifest, without_repeats
from insightface_cb.data.names import canonical_name
from insightface_cb.errors import UserError, some
from insightface_cb.formats import text
from insightface_cb.system.progress import note

_SPLIT = re.compile(
    r"(.*[_ -])?(train(ing)?|test(ing)?|valid(ation)?|eval(uation)?|gallery|probes?|query)([_ -]?(set|data|images|\d))?"
)
_PERSON = re.compile(r"(m?id|identity|person|subject|member)[ _-]?\d+", re.IGNORECASE)
_NO_PERSON = ("images", "imgs", "img", "photos", "pictures", "faces", "data")
_MOST_GROUPS, _FEWEST_IN_GROUP = 10, 50  # so few folders of so many folders are groups of people, and no albums
_NUMBERED = re.compile(r"(?<=[^\W\d])([ _-]+\d+| ?\(\d+\))$")
_MISNAMED = "an image without an image's extension"
_GIVE_FOLDERS = "Put each person's photos in a folder of their own, or give a manifest."


def _wraps_images(folder: Path) -> bool:
    """Whether the identity folders lie in `images/`."""
    if not (folder / "images").is_dir():
        return False
    names = [entry.name for entry in visible(folder) if entry.is_dir() and not is_other_output(entry.path)]
    wrapped = names == ["images"] or ("images" in names and (folder / "landmark.tsv").exists())
    return wrapped and any(entry.is_dir() for entry in visible(folder / "images"))


def _alike(names: list[str], part: Callable[[str], str]) -> list[list[str]]:
    """The names that share a `part`, in groups, largest first."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(part(name), []).append(name)
    return sorted(groups.values(), key=len, reverse=True)


def _perhaps_one_person(names: list[str]) -> list[str]:
    """File names that may hold one person among other fields, if there are such."""
    # Ann_1 and Ann_2, beside Bo or Ann. Alone they may be ids, like id_1 and id_2.
    groups = _alike(names, lambda name: _NUMBERED.sub("", name))
    if len(groups[0]) > 1 and (len(groups) > 1 or _NUMBERED.sub("", names[0]) in names):
        return groups[0]
    # 12_Ann_35_f and 13_Ann_40_f. A few people may share a name, but not most.
    groups = _alike(names, lambda name: " ".join(re.findall(r"[^\W\d_]{3,}", name)))
    if len(groups) > 2 and len(groups) <= len(names) / 2:
        return groups[0]
    # Ann_front, Ann_side, Bo_front, Bo_side: nearly every start has every end.
    groups = _alike(names, lambda name: re.split(r"[ _.-]", name)[0])
    ends = {re.sub(r"^[^ _.-]*", "", name) for name in names}
    if len(groups) > 1 and len(ends) > 1 and len(names) >= 0.8 * len(groups) * len(ends):
        return groups[0]
    return []


def _by_file_name(photos: Manifest) -> Manifest:
    """Each `Name.jpg` as a person."""
    manifest = Manifest.from_rows(((text.stem(path), path) for path in photos.iter_paths()), photos.root)
    if "" in manifest.names:
        raise UserError(f"{photos.root} has a photo whose name is blank. Name it after its person.")
    alike = _perhaps_one_person(manifest.names)
    if alike:
        raise UserError(f"In {photos.root}, {some(alike)} may be one person or several. {_GIVE_FOLDERS}")
    return manifest


def _check_no_groups(manifest: Manifest) -> None:
    """Refuse identity folders that look like a split, or like groups of people. Report any other subfolders."""
    people = [name for name in manifest.names if name]
    splits = [name for name in people if _SPLIT.fullmatch(name.casefold())]
    nested = {os.path.dirname(path) for path in manifest.iter_paths() if path.count("/") > 1}
    subfolders = {"/".join(path.split("/")[:depth]) for path in nested for depth in range(2, path.count("/") + 2)}
    widest: Counter[str] = Counter()  # for each identity, the most folders side by side in it
    for parent, count in Counter(map(os.path.dirname, subfolders)).items():
        top = parent.partition("/")[0]
        widest[top] = max(widest[top], count)

    groups = [name for name in splits if widest[name] > 1]
    few_and_wide = len(people) <= _MOST_GROUPS and widest.total() >= _FEWEST_IN_GROUP * len(people)
    if few_and_wide or all(_PERSON.fullmatch(os.path.basename(path)) for path in nested):
        groups = groups or sorted(widest)
    if groups and len(people) > 1:
        raise UserError(
            f"{manifest.root} has {some(groups)} as identities, each made of several folders. If those are people, "
            f"give one folder that holds them, such as {manifest.root / groups[-1]}. If they are albums, or to use "
            "several such folders together, give a manifest."
        )
    if len(people) > 1 and any(count > 1 for count in widest.values()):
        note(f"{manifest.root}: folders inside an identity's are taken for its albums: {some(sorted(nested))}")
    if len(splits) > 1 and len(people) <= len(splits) + 1:  # perhaps with val or dev, which are names too
        raise UserError(
            f"{manifest.root} has {some(people)} as identities, which look like the parts of a split. "
            "Give one of them, or a manifest."
        )


def _check_someones_name(manifest: Manifest) -> None:
    """Among very few identities, `images` is a folder of everybody's, and so is `train` alone."""
    people = [name for name in manifest.names if name]
    if len(people) > 3:
        return
    for name in people:
        if name.casefold() in _NO_PERSON or (len(people) == 1 and _SPLIT.fullmatch(name.casefold())):
            raise UserError(f"{manifest.root} has {name} as an identity, which is nobody's name. {_GIVE_FOLDERS}")


def _check_has_people(manifest: Manifest) -> None:
    people = [name for name in manifest.names if name]
    if not people:
        raise UserError(f"{manifest.root} holds images but no identity folders. {_GIVE_FOLDERS}")
    if len(people) == 1 and len({os.path.dirname(path) for path in manifest.iter_paths()} - {""}) > 2:
        raise UserError(
            f"{manifest.root} has a single identity, {people[0]}, made of several folders. If those are people, give "
            "the folder that holds them. If they are one person's albums, give a manifest."
        )


def unlisted(listed: Manifest, images: Iterator[str], folder: Path) -> Iterator[str]:
    """Those of a folder's `images` that a manifest does not list. It compares hashes, as there may be millions."""

    def place(root: str, path: str) -> int:
        return hash(unicodedata.normalize("NFC", os.path.normpath(os.path.join(root, path))))

    root, here = str(listed.root.resolve()), str(folder.resolve())
    places = np.sort(np.fromiter((place(root, path) for path in listed.iter_paths()), np.int64, len(listed)))
    for path in images:
        wanted = place(here, path)
        if places[min(places.searchsorted(wanted), len(places) - 1)] != wanted:
            yield path


def _read_metadata(table: Path, found: Manifest, identity_column: str | None, left_out: LeftOut) -> Manifest:
    """Hugging Face's image folder."""
    note(f"reading the identities in {table}")
    listed = without_repeats(read_manifest(table, identity_column=identity_column), table)
    for path in unlisted(listed, found.iter_paths(), found.root):
        left_out.add(path, f"not in {table.name}")
    start = os.path.relpath(table.parent, found.root)
    rows = ((name, os.path.normpath(os.path.join(start, path))) for name, path in listed.rows())
    return Manifest.from_rows(rows, found.root)


def _starts_like_an_image(file: Path) -> bool:
    with suppress(PermissionError), file.open("rb") as stream:
        return stream.read(4).startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8"))
    return False


def _images_in(folder: Path, home: Path, used: Collection[str], left_out: LeftOut, tables: list[str]) -> Iterator[str]:
    """The paths from `home` of the images there. All else in `folder` is `left_out`, and may be one of the `tables`."""
    prefix = "" if home == folder else f"{home.relative_to(folder)}/"
    for path, reason in walk(folder, used):
        if reason is None and path.startswith(prefix):
            yield path.removeprefix(prefix)
            continue
        if reason == NO_IMAGE and (folder / path).is_file():
            if path.lower().endswith(label_files.SUFFIXES):
                tables.append(path)
            elif _starts_like_an_image(folder / path):
                reason = _MISNAMED
        left_out.add(path, reason or f"not in {prefix}")


def _read_cfp(folder: Path, data: Path, left_out: LeftOut) -> Manifest:
    names = cfp.names_by_number(data)
    used = [os.path.relpath(data / name, folder) for name in cfp.OWN_FILES]
    rows = []
    for path in _images_in(folder, data / "Images", used, left_out, []):
        number = path.partition("/")[0] if "/" in path else ""
        name = names.get(int(number), number) if number.isdecimal() else number
        rows.append((name, os.path.relpath(data / "Images" / path, folder)))
    return Manifest.from_rows(rows, folder)


def _without_loose(manifest: Manifest, left_out: LeftOut) -> Manifest:
    if "" not in manifest.names:
        return manifest
    loose = manifest.labels == manifest.names.index("")
    for path in manifest.paths_at(np.flatnonzero(loose)).to_pylist():
        left_out.add(path, "in no identity's folder")
    return manifest.take(np.flatnonzero(~loose))


def _note_merged(folder: Path) -> None:
    for same in _alike([entry.name for entry in visible(folder) if entry.is_dir()], canonical_name):
        if len(same) > 1:
            note(f"{folder}: the folders {' and '.join(map(ascii, same))} are one identity")


def read_folder(
    folder: Path,
    used: Collection[str],
    left_out: LeftOut,
    identity_column: str | None,
    *,
    unlabelled: bool,
    flat: bool,
    any_layout: bool,
) -> Manifest:
    """`used` has the files in it that the caller reads. The last four arguments are `open_source`'s."""
    tables: list[str] = []
    cfp_data = cfp.data_folder(folder)
    if cfp_data:
        manifest = _read_cfp(folder, cfp_data, left_out)
    else:
        home = folder / "images" if _wraps_images(folder) else folder
        paths = _images_in(folder, home, used, left_out, tables)
        manifest = Manifest.from_rows(((path.partition("/")[0] if "/" in path else "", path) for path in paths), home)
    if left_out.count(_MISNAMED) > len(manifest):
        left_out.report(folder)
        raise UserError(f"Most images in {folder} lack an image's extension. Give them theirs, such as .jpg.")
    if not len(manifest):
        left_out.report(folder)
        raise UserError(f"{folder} holds no images ({' '.join(text.IMAGE_SUFFIXES)}). Check the path.")

    people = set(manifest.names) - {""}
    metadata = [table for table in tables if os.path.basename(table) == "metadata.csv"]
    if len(metadata) == 1 and (identity_column or (len(people) < 2 and has_manifest_header(folder / metadata[0]))):
        left_out.remove(metadata[0], NO_IMAGE)
        return _read_metadata(folder / metadata[0], manifest, identity_column, left_out)
    if not (any_layout or cfp_data):
        _check_no_groups(manifest)
        if people or not unlabelled:
            label_files.check_no_other_labels(manifest, folder, tables)
    if flat and not people:
        return _by_file_name(manifest)
    _note_merged(manifest.root)
    if unlabelled:
        return manifest
    _check_has_people(manifest)
    if not any_layout:
        _check_someones_name(manifest)
    return _without_loose(manifest, left_out)
