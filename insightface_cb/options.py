"""Options, each declared once as `name: Annotated[type, Option(help, values)] = default`.

That line may stand in a function's signature, a dataclass or a TypedDict. The command's flag and help follow from it,
and so does the check, which is the same for Python and for the command line.
"""

import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Number, Real
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from typing_extensions import Unpack

from insightface_cb.errors import UserError, on_command_line, option
from insightface_cb.system.files import as_path

REQUIRED = inspect.Parameter.empty
Function = TypeVar("Function", bound=Callable[..., Any])
Group = TypeVar("Group")


class Values:
    """What an option takes. `str` of it completes the sentence "That is not …"."""

    def parse(self, text: str) -> Any:
        """What a Python caller would give for this text on the command line."""
        return text

    def accept(self, value: Any) -> Any:
        """The value in its one spelling, or None if it is not one of these."""
        raise NotImplementedError

    def __contains__(self, value: Any) -> bool:
        return self.accept(value) is not None


@dataclass(frozen=True)
class Bounds(Values):
    """The numbers from `low`, or `above` it, to `high`."""

    kind: type
    low: float
    high: float = math.inf
    above: bool = False

    def parse(self, text: str) -> Any:
        try:
            return self.kind(text)
        except ValueError:
            return text

    def accept(self, value: Any) -> Any:
        if type(value) is bool or not isinstance(value, Integral if self.kind is int else Real):
            return None
        number = cast(float, value)
        if not -(2**63) < number < 2**63 or (self.above and number == self.low):
            return None
        return self.kind(number) if self.low <= number <= self.high else None  # 16 and 16.0 must give one store key

    def __str__(self) -> str:
        number = "a whole number" if self.kind is int else "a number"
        start = f"above {self.low:g}" if self.above else f"from {self.low:g}"
        if self.high == math.inf:
            return f"{number} {start}"
        return f"{number} {start} {'and at most' if self.above else 'to'} {self.high:g}"


@dataclass(frozen=True)
class OneOf(Values):
    """One of `names`. Two spellings with the same `key` are the same name."""

    names: Collection[str]
    key: Callable[[str], str] = str.lower

    def accept(self, value: Any) -> Any:
        if not isinstance(value, str):
            return None
        return {self.key(name): name for name in self.names}.get(self.key(value))

    def __str__(self) -> str:
        return f"one of {', '.join(self.names)}"


@dataclass(frozen=True)
class Paths(Values):
    """A path. With `or_opened`, Python may also give what the library made of one, such as a manifest or a model."""

    or_opened: bool = False
    exists: bool = False  # an operation's input, whose absence need not wait for slow imports

    def accept(self, value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return as_path(value) if os.fspath(value) else None
        plain = isinstance(value, Number | bytes | list | tuple | dict)
        return value if self.or_opened and not plain else None

    def __str__(self) -> str:
        return "a path"


@dataclass(frozen=True)
class NamedPaths(Values):
    """NAME=PATH, which in Python is a pair. With `or_plain`, a path alone has the empty name."""

    or_plain: bool = False

    def parse(self, text: str) -> Any:
        name, equals, path = text.partition("=")
        if not equals or (self.or_plain and as_path(text).exists()):
            return text
        return name, path

    def accept(self, value: Any) -> Any:
        name, path = value if isinstance(value, tuple) and len(value) == 2 else ("", value)
        if not isinstance(name, str) or not (name or self.or_plain) or path not in PATH:
            return None
        return name.lower(), as_path(path)

    def __str__(self) -> str:
        return "a path, or a name and a path" if self.or_plain else "a name and a path, such as casia=/data/casia"


class _Text(Values):
    def accept(self, value: Any) -> Any:
        """A number is text too, as identities and devices are often called by one."""
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        return str(value) if isinstance(value, str | Integral) and type(value) is not bool else None

    def __str__(self) -> str:
        return "text"


class _Switch(Values):
    def accept(self, value: Any) -> Any:
        return bool(value) if str(value) in ("True", "False", "1", "0") and not isinstance(value, str) else None

    def __str__(self) -> str:
        return "True or False"


TEXT = _Text()
SWITCH = _Switch()  # its flag takes no value, and gives the opposite of the default
PATH = Paths()
INPUT = Paths(exists=True)  # its option's help completes the sentence "Give …"
COUNT = Bounds(int, 1)
NATURAL = Bounds(int, 0)
POSITIVE = Bounds(float, 0, above=True)
SHARE = Bounds(float, 0, 1)
RATE = Bounds(float, 0, 1, above=True)


def listed(value: Any) -> list[Any]:
    """One value stands for a list of one, and a mapping for its pairs."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


@dataclass(frozen=True)
class Option:
    """In `help`, write another option as `its_name`, and the command shows its flag.

    The default is added to `help`, unless that speaks of one.
    """

    help: str
    values: Values = TEXT
    metavar: str | None = None
    _: KW_ONLY
    flags: tuple[str, ...] = ()  # if not --its-name, or for an argument that is positional only in Python
    many: Literal["repeated", "commas"] | None = None  # how the command takes a list
    excludes: str | None = None  # the option that cannot be given with it
    bundle: type | None = None  # a dataclass, which the command makes of this value and of the class's own options
    section: str | None = None  # of the command's help


@dataclass(frozen=True)
class Declared:
    """An option, with what its place adds: the name, the type and the default."""

    name: str
    type: Any
    option: Option
    default: Any = None
    positional: bool = False  # on the command line

    @property
    def flags(self) -> tuple[str, ...]:
        return self.option.flags or (f"--{self.name.replace('_', '-')}",)

    @property
    def help(self) -> str:
        if self.default in (None, REQUIRED, ()) or self.option.values is SWITCH or "default" in self.option.help:
            return self.option.help
        return f"{self.option.help} (default: {self.default})"

    def help_with(self, spellings: Mapping[str, str]) -> str:
        """The help, with the other options that it names spelled as its reader would write them."""
        return re.sub(r"`(\w+)`", lambda name: spellings.get(name[1], name[0]), self.help)

    def named(self, value: object = None) -> str:
        """For a message, as its caller would write it."""
        if self.positional and on_command_line():
            name = self.option.metavar or self.name.upper()
            return name if value is None else f"{name} {value!r}"
        return option(self.name, "''" if value == "" and on_command_line() else value, flag=self.flags[0])

    def _accept_one(self, value: Any) -> Any:
        accepted = self.option.values.accept(value)
        if accepted is None:
            raise UserError(f"{self.named(value)} is not {self.option.values}.")
        return accepted

    def accept(self, value: Any) -> Any:
        """The value in its one spelling, and a list as a tuple."""
        if not self.option.many:
            return self._accept_one(value)
        items = tuple(map(self._accept_one, listed(value)))
        if self.option.many == "repeated":
            return items
        if not items:
            raise UserError(f"{self.named()} is empty. Give {self.option.values}, or several.")
        return tuple(dict.fromkeys(items))


def _declaration(name: str, annotation: Any, default: Any) -> list[Declared]:
    if get_origin(annotation) is not Annotated:
        return []  # an argument for Python alone
    kind, found = get_args(annotation)
    return [Declared(name, kind, found, default)]


@functools.cache
def _hints(group: Any) -> dict[str, Any]:
    return get_type_hints(group, include_extras=True)


def fields_of(group: Any) -> tuple[Declared, ...]:
    """The options of a dataclass or a TypedDict."""
    found = []
    for name, annotation in _hints(group).items():
        default = None if issubclass(group, dict) else getattr(group, name, None)
        found += _declaration(name, annotation, default)
    return tuple(found)


def parameters_of(function: Callable[..., Any]) -> tuple[Declared, ...]:
    """The options of a function. Its `**keywords` are `Unpack[a TypedDict]` or `Annotated[Any, some fields]`."""
    found: list[Declared] = []
    for name, parameter in inspect.signature(inspect.unwrap(function)).parameters.items():
        annotation = parameter.annotation
        if parameter.kind is parameter.VAR_KEYWORD:
            unpacked = get_origin(annotation) is Unpack
            found += fields_of(get_args(annotation)[0]) if unpacked else get_args(annotation)[1]
            continue
        for one in _declaration(name, annotation, parameter.default):
            positional = parameter.kind is not parameter.KEYWORD_ONLY and not one.option.flags
            found.append(Declared(name, one.type, one.option, one.default, positional))
    return tuple(found)


def accepted(declared: Iterable[Declared], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check those of `given` that are declared. None means that an option was not given, and is left out."""
    by_name = {one.name: one for one in declared}
    values = {}
    for name, one in by_name.items():
        if name in given and (given[name] is not None or one.default is REQUIRED):
            values[name] = one.accept(given[name])
    for name, value in values.items():
        other = by_name[name].option.excludes
        if other in values and value is not False and values[other] is not False:
            raise UserError(f"Give {by_name[other].named()} or {by_name[name].named()}, not both.")
    return values


def check_fields(spec: Any) -> None:
    """For the `__post_init__` of a frozen dataclass of options."""
    for one in fields_of(type(spec)):
        value = getattr(spec, one.name)
        if value is not None or one.default is not None:
            object.__setattr__(spec, one.name, one.accept(value))


def taken(group: type[Group], given: Mapping[str, Any]) -> Group:
    """One group of options, out of keywords that hold several."""
    return group(**{one.name: given[one.name] for one in fields_of(group) if one.name in given})


def _plain_signature(function: Callable[..., Any], declared: Mapping[str, Declared]) -> inspect.Signature:
    """For `help()`: with bare types, and each option of `**keywords` by its name."""
    signature = inspect.signature(function)
    parameters = {name: one for name, one in signature.parameters.items() if one.kind is not one.VAR_KEYWORD}
    for name, one in declared.items():
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=one.default)
        parameters[name] = parameters.get(name, keyword).replace(annotation=one.type)
    return signature.replace(parameters=list(parameters.values()))


def _described(one: Declared) -> str:
    limited = isinstance(one.option.values, Bounds | OneOf)
    return f"    {one.name}: {one.help}" + (f"; {one.option.values}" if limited else "")


def _check_inputs(declared: Mapping[str, Declared], values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        kind = declared[name].option.values
        if isinstance(kind, Paths) and kind.exists and isinstance(value, os.PathLike) and not as_path(value).exists():
            wanted = declared[name].help_with({other.name: other.named() for other in declared.values()})
            raise UserError(f"{value} does not exist. Give {wanted}.")


def checked(function: Function) -> Function:
    """Make a function check its declared options before it starts, and list them in its documentation."""
    declared = {one.name: one for one in parameters_of(function)}
    signature = _plain_signature(function, declared)

    @functools.wraps(function)
    def checking(*arguments: Any, **keywords: Any) -> Any:
        unknown = keywords.keys() - signature.parameters.keys()
        if unknown:
            known = ", ".join(declared)
            raise UserError(f"`{function.__name__}` has no option {min(unknown)!r}. Choose from {known}.")
        given = signature.bind(*arguments, **keywords).arguments
        others = {name: value for name, value in given.items() if name not in declared}
        values = accepted(declared.values(), given)
        _check_inputs(declared, values)
        return function(**others, **values)

    checking.__signature__ = signature  # type: ignore[attr-defined]
    if declared:
        lines = [inspect.getdoc(function) or "", "", "Args:", *map(_described, declared.values())]
        checking.__doc__ = "\n".join(lines)
    return cast(Function, checking)
