"""What makes an operation a command, and the argparse parser that follows from its declared options."""

import argparse
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

from insightface_cb.errors import UserError
from insightface_cb.options import REQUIRED, SWITCH, Bounds, Declared, OneOf, accepted, fields_of, parameters_of
from insightface_cb.specs import INPUT_RANGES
from insightface_cb.version import __version__

PROGRAM = "insightface-cb"
_FAMILIES = {"gallery": "build, search and tune a gallery that is robust to wrong labels"}  # of two-word commands
Answer = tuple[Any, str]  # what a command prints with --json, and otherwise
Result = TypeVar("Result")


@dataclass
class Call(Generic[Result]):
    """A command as it was typed. Calling it runs its operation."""

    command: "Command"
    given: dict[str, Any]  # the options that were typed, checked
    typed: list[str]
    json: bool
    prints: bool = True
    leave: Callable[[int], object] | None = None  # ends the process with an exit code, where returning would not

    def __getitem__(self, name: str) -> Any:
        """An option's value, or its default."""
        return self.given.get(name, next(one.default for one in self.command.options if one.name == name))

    def _given_to(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {one.name: self.given[one.name] for one in parameters_of(function) if one.name in self.given}

    def __call__(self, **more: Any) -> Result:
        return self.command.operation(**self._given_to(self.command.operation) | more)

    def answer(self) -> Answer:
        return self.command.answer(self, **self._given_to(self.command.answer))


@dataclass(frozen=True)
class Command:
    operation: Callable[..., Any]
    name: str  # such as "gallery build"
    does: str
    example: str  # of its arguments
    answer: Callable[..., Answer]

    @property
    def options(self) -> tuple[Declared, ...]:
        return parameters_of(self.operation) + parameters_of(self.answer)

    @property
    def bundled(self) -> tuple[Declared, ...]:
        """The options that reach the operation inside another's value, as a model's do."""
        return tuple(part for one in self.options if one.option.bundle for part in fields_of(one.option.bundle))

    @property
    def usage(self) -> str:
        return f"{PROGRAM} {self.name} {self.example}".rstrip()


def command(
    operation: Callable[..., Result], name: str, does: str, example: str = ""
) -> Callable[[Callable[..., Answer]], Command]:
    """Decorates the function that takes a `Call` of `operation`, runs it and words its result.

    Options that this function declares are for the command line alone.
    """
    return lambda answer: Command(operation, name, does, example, answer)


class _Parser(argparse.ArgumentParser):
    def _parse_optional(self, text: str) -> Any:
        return None if text in INPUT_RANGES else super()._parse_optional(text)  # -1..1 is a value, and no flag

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message.removesuffix('.')}. See `{self.prog} --help`.\n")


def _metavar(one: Declared) -> str:
    values = one.option.values
    if one.option.metavar:
        return one.option.metavar
    if isinstance(values, OneOf):
        return f"{{{','.join(values.names)}}}"
    return "N" if isinstance(values, Bounds) and values.kind is int else one.name.upper()


def _add_option(parser: Any, one: Declared, flags: dict[str, str]) -> None:
    """argparse only collects the texts. `_given` reads them."""
    text = one.help_with(flags).replace("%", "%%")
    required = one.default is REQUIRED
    if one.positional:
        count = None if required else "?"
        if one.option.many:
            count = "+" if required else "*"
        parser.add_argument(one.name, nargs=count, metavar=_metavar(one), help=text)
    elif one.option.values is SWITCH:
        parser.add_argument(*one.flags, dest=one.name, action="store_const", const=not one.default, help=text)
    elif one.option.many == "repeated":
        text += "; repeatable"
        parser.add_argument(*one.flags, dest=one.name, action="append", metavar=_metavar(one), help=text)
    else:
        parser.add_argument(*one.flags, dest=one.name, required=required, metavar=_metavar(one), help=text)


def _add_options(parser: argparse.ArgumentParser, options: Sequence[Declared]) -> None:
    flags = {one.name: _metavar(one) if one.positional else one.flags[0] for one in options}
    sections: dict[str | None, Any] = {None: parser}
    for one in options:
        if one.option.section not in sections:
            sections[one.option.section] = parser.add_argument_group(one.option.section)
        _add_option(sections[one.option.section], one, flags)


def _add_parser(siblings: Any, name: str, does: str, usage: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = siblings.add_parser(
        name,
        help=does,
        description=f"{does[0].upper()}{does[1:]}.",
        epilog=f"example:\n  {usage}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    text = "print one JSON value, and nothing else"
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help=text)
    return parser


def build_parser(commands: Iterable[Command], typed: Sequence[str] | None = None) -> argparse.ArgumentParser:
    """With `typed`, only the commands whose names are among those words get their options, which saves time."""
    top = _Parser(
        prog=PROGRAM,
        description="Class-balanced training and gallery sampling for face recognition.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    levels: dict[str, Any] = {"": top.add_subparsers(required=True, metavar="COMMAND")}
    examples: dict[str, str] = {}
    for each in commands:
        family, _, name = each.name.rpartition(" ")
        if family not in levels:
            parent = _add_parser(levels[""], family, _FAMILIES[family], each.usage)
            levels[family] = parent.add_subparsers(required=True, metavar="COMMAND")
        parser = _add_parser(levels[family], name, each.does, each.usage)
        parser.set_defaults(_command=each, _parser=parser)
        if typed is None or name in typed:
            _add_options(parser, each.options + each.bundled)
        examples.setdefault(family or name, each.usage)
    top.epilog = "\n  ".join(["examples:", *examples.values()])
    return top


def _given(options: Sequence[Declared], texts: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for one in options:
        text = texts[one.name]
        if text is None or text == []:
            continue
        if one.option.many == "commas":
            text = [item.strip() for item in text.split(",")]
        parse = one.option.values.parse
        values[one.name] = list(map(parse, text)) if one.option.many else parse(text)
    values = accepted(options, values)
    for one in options:
        if one.option.bundle:
            parts = _given(fields_of(one.option.bundle), texts)
            if one.name in values:
                values[one.name] = one.option.bundle(values[one.name], **parts)
    return values


def parse(commands: Iterable[Command], typed: Sequence[str]) -> Call[Any]:
    """A wrong option ends the process with exit code 2."""
    texts = vars(build_parser(commands, typed).parse_args(typed))
    chosen: Command = texts["_command"]
    try:
        given = _given(chosen.options, texts)
    except UserError as error:
        texts["_parser"].error(str(error))
    return Call(chosen, given, list(typed), "json" in texts)
