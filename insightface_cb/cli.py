"""The `insightface-cb` command."""

import atexit
import gc
import io
import json
import sys
from collections.abc import Sequence

from insightface_cb.commands import audit, data, gallery, gallery_methods, models, recipes, scoring, training
from insightface_cb.commands.parser import Command, parse
from insightface_cb.errors import exit_code_of, naming_flags

_SUBJECTS = (recipes, data, training, models, scoring, gallery, gallery_methods, audit)
COMMANDS = [found for subject in _SUBJECTS for found in vars(subject).values() if isinstance(found, Command)]


def main(arguments: Sequence[str] | None = None) -> int:
    atexit.register(gc.freeze)  # or Python spends a tenth of a short command on collecting what the system frees
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show is no failure

    def work() -> None:
        value, text = call.answer()
        if call.prints:
            print(json.dumps(value, allow_nan=False) if call.json else text, flush=True)

    with naming_flags():
        call = parse(COMMANDS, sys.argv[1:] if arguments is None else arguments)
        code = exit_code_of(work)
    if call.leave:
        call.leave(code)
    return code
