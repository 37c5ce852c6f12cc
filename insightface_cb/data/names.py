"""The one spelling of a name that we keep, and telling by name who is in two data sets."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable

_ANY_SPACE = re.compile(r"[\s\x00-\x1f\x7f]")


def canonical_name(name: str) -> str:
    """A name as it is stored and compared, wherever it came from.

    macOS spells accents in file names differently from everyone else, and web pages spaces.
    A line break, a tab or another control character is a space too, so a name fits one field of one line.
    """
    return _ANY_SPACE.sub(" ", unicodedata.normalize("NFC", name)).strip()


def natural_order(name: str) -> tuple[int, int, str]:
    """The key that sorts names, with numbers first and by value."""
    return (0, len(name), name) if name.isdigit() else (1, 0, name)


def plain(name: str) -> str:
    """What two spellings of a name share: "Zoë Smith" and "zoe_smith" are one person. Numbers stay as they are."""
    if naming_of(name) == "number":
        return name
    return "".join(letter for letter in unicodedata.normalize("NFKD", name).casefold() if letter.isalnum())


def naming_of(name: str) -> str:
    if re.fullmatch(r"m\.0\w+", name):
        return "freebase"  # MS-Celeb-1M's ids, which RFW and BUPT-CBFace keep
    return "number" if re.search(r"\d{3}|^\W*\w{0,8}?\W*\d+$", name) or not name else "name"


def naming(names: Iterable[str]) -> str:
    """How most of a set's people are called: by "name", by "freebase" id, or by a "number" of the set's own."""
    kinds = Counter(map(naming_of, names))
    return kinds.most_common(1)[0][0] if kinds else "number"


def matching(names: Iterable[str], others: Collection[str]) -> set[str]:
    """Those of `names` that are among `others`, in any spelling."""
    wanted = set(map(plain, others))
    return {name for name in names if plain(name) in wanted}
