"""Print text for the user, and word it for the command line."""

import ast
import re
import shlex
import sys
import threading
from collections.abc import Iterable, Sequence

from shmbridge.formats.reader import Source
from shmbridge.solvers.request.requests import all_settings
from shmbridge.tensor.labels.labels import printable

# The keywords of the Python functions that are also options of a command.
_KEYWORDS = {*all_settings(), *Source._fields, "init", "output", "procs", "checkpoint_every"}
# A keyword in a message, perhaps with a value, as `errors.as_keyword` writes it.
_SPELLED_KEYWORD = re.compile(r"`(?P<name>\w+)(?:=(?P<value>[^`]+))?`")

_print_lock = threading.Lock()  # `launch` prints from several threads, whose lines must not mix.


def say(text: str, error: bool = False) -> None:
    """Print one line at once, with control characters escaped. It goes to standard error if `error` is true."""
    with _print_lock:
        print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def with_options(message: str) -> str:
    """Return a message with its Python keywords written as options, so that `missing='nan'` is ``--missing nan``."""
    return _SPELLED_KEYWORD.sub(_as_option, message)


def _as_option(keyword: re.Match[str]) -> str:
    """Return the option for one keyword in backticks. Text that only looks like a keyword stays as it is."""
    if keyword["name"] not in _KEYWORDS:
        return keyword[0]
    try:
        value = ast.literal_eval(keyword["value"]) if keyword["value"] else None
    except (ValueError, SyntaxError):
        return keyword[0]
    name = keyword["name"].replace("_", "-")
    if value is False:
        return f"--no-{name}"
    if value is True or value is None:
        return f"--{name}"
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return shlex.join([f"--{name}", text])


def in_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Return a line for each row of a table, with the cells padded so that the columns line up."""
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]
