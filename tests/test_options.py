"""Python and the command accept and refuse the same values, for every option that is declared."""

import inspect
import math
import pydoc
import random
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import insightface_cb as cb
from insightface_cb.cli import COMMANDS, main
from insightface_cb.commands import parser
from insightface_cb.errors import UserError
from insightface_cb.options import (
    COUNT,
    REQUIRED,
    SWITCH,
    Bounds,
    NamedPaths,
    OneOf,
    Option,
    Paths,
    checked,
    fields_of,
    parameters_of,
)
from insightface_cb.specs import Balanced, Training, key_of

each_command = pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)


@pytest.fixture(scope="module")
def whole_parser():
    return parser.build_parser(COMMANDS)


def numbers(bounds, chance):
    """Those inside and those outside, by construction and not by asking `bounds`."""
    low, high = bounds.low, min(bounds.high, bounds.low + 1e6)
    outside = [math.nan, math.inf, -math.inf, 10**30, "many"]
    if bounds.kind is int:
        first = int(low) + bounds.above
        inside = [first, int(high), chance.randint(first, int(high))]
        outside += [first - 1, first - chance.randint(2, 10**6), first + 0.5]
        beyond = [int(high) + 1, int(high) + chance.randint(2, 10**6)]
    else:
        first = math.nextafter(low, math.inf) if bounds.above else float(low)
        inside = [first, float(high), chance.uniform(first, high)]
        outside += [math.nextafter(first, -math.inf), low - chance.uniform(1, 100)]
        beyond = [math.nextafter(high, math.inf), high + chance.uniform(1, 100)]
    return inside, outside + (beyond if high == bounds.high else [])


def samples(values, chance):
    if isinstance(values, Bounds):
        return numbers(values, chance)
    if isinstance(values, OneOf):
        name = chance.choice(list(values.names))
        return [*values.names, name.upper()], ["", f"{name}x", "nonsense"]
    if isinstance(values, NamedPaths):
        return [("casia", "absent")], [("casia", ""), *([] if values.or_plain else ["absent", ("", "absent")])]
    if isinstance(values, Paths):
        return ["absent", "an absent file"], [""]
    return ([], []) if values is SWITCH else (["absent"], [])


def words_of(command, given):
    """The command line for a call with these keywords."""
    positional, flagged = [], []
    for one in command.options + command.bundled:
        if one.name in given:
            value = given[one.name]
            text = "=".join(value) if isinstance(value, tuple) else str(value)
            if one.positional:
                positional.append(text)
            else:
                flagged.append(f"{one.flags[0]}={text}")
    return [*command.name.split(), *flagged, *positional]


def refused_by_python(command, one, given):
    """Every input is absent, so a call whose options pass stops at that."""
    given = dict(given)
    try:
        for carrier in command.options:
            if carrier.option.bundle and one in fields_of(carrier.option.bundle):
                given[carrier.name] = carrier.option.bundle("absent", **{one.name: given.pop(one.name)})
        command.operation(**{name: [v] if isinstance(v, tuple) else v for name, v in given.items()})
    except (UserError, OSError) as error:
        return str(error).startswith(f"`{one.name}=") and f"is not {one.option.values}" in str(error)
    return False


def refused_by_the_command(command, given):
    try:
        main(words_of(command, given))
    except SystemExit as stop:
        assert stop.code == 2
        return True
    return False


@each_command
def test_python_and_the_command_give_one_verdict(command, whole_parser, monkeypatch, capsys):
    monkeypatch.setattr(parser, "build_parser", lambda *_: whole_parser)
    chance = random.Random(command.name)
    shared = parameters_of(command.operation)
    needed = {one.name: samples(one.option.values, chance)[0][0] for one in shared if one.default is REQUIRED}
    for one in shared + command.bundled:
        inside, outside = samples(one.option.values, chance)
        for value, wrong in [(value, False) for value in inside] + [(value, True) for value in outside]:
            given = needed | {one.name: value}
            assert refused_by_python(command, one, given) == wrong, given
            assert refused_by_the_command(command, given) == wrong, given
            message = capsys.readouterr().err
            if wrong:
                assert message.count("error: ") == 1
                assert f"is not {one.option.values}." in message
            elif one in shared and not one.option.bundle:
                in_python = one.accept([value] if one.option.many else value)
                assert parser.parse(COMMANDS, words_of(command, given)).given[one.name] == in_python


@each_command
def test_a_command_is_a_public_function_with_the_same_options(command):
    function = command.operation
    assert getattr(cb, function.__name__) is function
    parameters = inspect.signature(function).parameters
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert "Annotated" not in shown
    for one in parameters_of(function):
        assert parameters[one.name].default == one.default
        assert f"{one.name}: {one.help}" in shown
        assert one.default in (None, REQUIRED) or one.accept(one.default) is not None


@pytest.mark.parametrize(
    "call",
    [
        lambda: cb.evaluate_gallery("absent", fpir=5),
        lambda: cb.overlap("absent", "absent", threshold=50),
        lambda: cb.pack("absent", "out", depth=True),
        lambda: cb.pack("absent", "out", depth="3"),
        lambda: cb.pack(None, "out"),
        lambda: cb.megaface("absent", "absent", cleaned="no"),
        lambda: cb.embed("absent", "out", 3),
        lambda: cb.sample(None, cb.Balanced(depth=0)),
        lambda: cb.sample(None, cb.Balanced(breadth=-1)),
        lambda: cb.sample(None, cb.RandomImages(1.5)),
        lambda: cb.sample(None, cb.Balanced(), seed=-1),
        lambda: cb.run_recipe("absent", depths=[4, 0]),
    ],
)
def test_python_refuses_a_value_before_it_looks_for_any_file(call):
    with pytest.raises(UserError, match=r"^`\w+(=.*)?` is not "):
        call()


def test_a_function_gets_each_value_in_one_spelling_and_none_as_its_default():
    @checked
    def operation(*, depths: Annotated[list[int], Option("some", COUNT, many="commas")] = (1,), plain: object = 0):
        return depths, plain

    assert operation(depths=np.array([3, 2, 3]), plain=None) == ((3, 2), None)
    assert type(operation(depths=np.int64(3))[0][0]) is int
    assert operation(depths=None) == ((1,), 0)
    with pytest.raises(UserError, match="is empty"):
        operation(depths=[])
    with pytest.raises(UserError, match="no option 'depth'"):
        operation(depth=3)


def test_options_that_exclude_each_other(capsys):
    with pytest.raises(UserError, match="Give `identity` or `flat`, not both"):
        cb.add_to_gallery("absent", "absent", identity="Ada", flat=True)
    with pytest.raises(SystemExit, match="2"):
        main(["gallery", "add", "absent", "absent", "--identity", "Ada", "--flat"])
    assert "Give --identity or --flat, not both" in capsys.readouterr().err


def test_a_models_options_arrive_as_one_value():
    typed = ["embed", "a", "b", "--no-mirror", "--model", "m", "--input-range", "-1..1", "--channels", "BGR"]
    expected = cb.ModelSpec(Path("m"), mirror=False, input_range="-1..1", channels="bgr")
    assert parser.parse(COMMANDS, typed).given["model"] == expected


@pytest.mark.mxnet
def test_train_reads_its_source_as_it_is_told(crops):
    rows = [f"{path.parent.name},{at % 2},{path.relative_to(crops)}" for at, path in enumerate(crops.glob("*/*"))]
    Path("list.csv").write_text("\n".join(["person,label,path", *rows]))
    cb.train("list.csv", "model", identity_column="person", root=crops, network="tiny", steps=1, batch_size=4)
    assert len(np.load("model/centres.npy")) == 12


def test_a_later_setting_is_in_a_key_only_when_it_is_used():
    first = "network loss steps batch_size device_batch seed learning_rate momentum weight_decay scale margin"
    assert set(key_of(Training())) == {*first.split(), "margin_warmup", "sample_rate", "plateau"}
    assert key_of(Training(sampler="identity")) == key_of(Training()) | {"sampler": "identity"}
    assert key_of(Balanced(3, 4)) == {"breadth": 3, "depth": 4, "min_images": 0}
    assert key_of(Balanced(max_depth=2))["max_depth"] == 2
