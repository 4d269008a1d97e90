"""What the user sees: progress on standard error, results on standard output."""

import ast
import json
import logging
import re
import shlex
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shmbridge.formats.reader import Source
from shmbridge.on_demand import OnDemand
from shmbridge.parallel.world import launched_proc
from shmbridge.solvers.request.requests import all_settings
from shmbridge.tensor.labels.labels import printable

# Only a terminal needs these, and they are slow to import.
rich_console = OnDemand("rich.console")
rich_progress = OnDemand("rich.progress")

FIRST_COUNTS, SECONDS_BETWEEN = 3, 10  # of the lines of progress, where they are not replaced

_KEYWORDS = {*all_settings(), *Source._fields, "init", "output", "procs", "checkpoint_every"}
_printing = threading.Lock()


def say(text: str, error: bool = False) -> None:
    with _printing:
        print(printable(text), file=sys.stderr if error else sys.stdout, flush=True)


def with_options(message: str) -> str:
    """Its keywords, as `errors.spelled` has them, become the options of the command line."""

    def option(keyword: re.Match[str]) -> str:
        if keyword[1] not in _KEYWORDS:
            return keyword[0]
        with suppress(ValueError, SyntaxError):
            value = keyword[2] and ast.literal_eval(keyword[2])
            flag = f"--{'no-' * (value is False)}{keyword[1].replace('_', '-')}"
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            return flag if isinstance(value, bool | None) else shlex.join([flag, text])
        return keyword[0]

    return re.sub(r"`(\w+)(?:=([^`]+))?`", option, message)


def show_result(
    result: Mapping[str, Any], lines: Mapping[str, object], as_json: bool, more: Iterable[str] = ()
) -> None:
    """`result` for programs, or `lines` and `more` for people."""
    if launched_proc() == 0:
        _Live.clear()
        width = max(map(len, lines))
        for line in [json.dumps(result)] if as_json else [*(f"{k:<{width}}  {v}" for k, v in lines.items()), *more]:
            say(line)


def in_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    texts = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]


class _Progress(logging.Handler):
    def handle(self, record: logging.LogRecord) -> bool:
        with suppress(OSError):  # the terminal has hung up, and the fit has yet to be saved
            return super().handle(record)
        return False


class _Lines(_Progress):
    """For a log, which should show that a fit is alive without a line for each iteration."""

    def __init__(self) -> None:
        super().__init__()
        self._counts, self._shown_at, self._said = 0, 0.0, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        fields, text = vars(record), with_options(record.getMessage())
        if fields.get("transient"):
            self._counts += "done" in fields
            kind = text.rpartition(", ")[2]  # without the stage of a search
            is_new = self._counts <= FIRST_COUNTS if "done" in fields else kind not in self._said
            if not is_new and time.monotonic() - self._shown_at < SECONDS_BETWEEN:
                return
            self._said |= set() if "done" in fields else {kind}
            self._shown_at = time.monotonic()
        say(text, error=True)


class _Live(_Progress):
    """One line that shows the latest transient message, with a bar when it counts iterations."""

    active: "_Live | None" = None

    def __init__(self) -> None:
        super().__init__()
        text = rich_progress.TextColumn("{task.description}", markup=False)
        columns = rich_progress.SpinnerColumn(), rich_progress.BarColumn(20), rich_progress.TimeElapsedColumn(), text
        console = rich_console.Console(stderr=True)
        self._progress = rich_progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._progress.add_task("", total=None)
        _Live.active = self

    def emit(self, record: logging.LogRecord) -> None:
        text, fields = printable(with_options(record.getMessage())), vars(record)
        if fields.get("transient"):
            self._progress.update(self._task, description=text, completed=fields.get("done"), total=fields.get("total"))
            self._progress.start()
        else:
            self._progress.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    @classmethod
    def clear(cls) -> None:
        if cls.active:
            with suppress(OSError):
                cls.active._progress.stop()


@contextmanager
def progress_display() -> Iterator[None]:
    handler = _Live() if sys.stderr.isatty() else _Lines()
    handler.addFilter(lambda record: launched_proc() == 0 or bool(vars(record).get("every_proc")))
    logger = logging.getLogger("shmbridge")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        _Live.clear()
