"""Serve a person who waits for a fit: show its progress in a notebook, and keep its best model if they interrupt it."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shmbridge.errors import ShmBridgeError
from shmbridge.tensor import Fitted
from shmbridge.tensor.labels.labels import printable

SECONDS_BETWEEN_UPDATES = 0.2  # of the count of iterations in a notebook; nobody reads faster

kept: list[Fitted] = []  # holds the model of the last fit if that was interrupted, and otherwise nothing


def interrupted_model() -> Fitted:
    """Return the best model that the last `decompose` had when Ctrl-C stopped it.

    Pass the model to `decompose` as `init` to resume that fit. This raises ShmBridgeError if the last fit was not
    interrupted, or had no model yet.
    """
    if not kept:
        raise ShmBridgeError("the last fit was not interrupted, or had no model yet")
    return kept[0]


class _ProgressLine(logging.Handler):
    """A _ProgressLine is one line in a notebook, which each log message replaces. Warnings go to standard error."""

    def __init__(self, display: Any) -> None:
        """Add an empty line to the cell's output. `display` is IPython's function of that name."""
        super().__init__()
        self._handle = display({"text/plain": ""}, raw=True, display_id=True)
        self._shown_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        is_count = "done" in vars(record)  # Such messages come with every iteration, so most of them are dropped.
        if record.levelno >= logging.WARNING:
            print(printable(record.getMessage()), file=sys.stderr, flush=True)
        elif not is_count or time.monotonic() - self._shown_at > SECONDS_BETWEEN_UPDATES:
            self.show(printable(record.getMessage()))

    def show(self, text: str) -> None:
        self._handle.update({"text/plain": text}, raw=True)
        self._shown_at = time.monotonic()


@contextmanager
def notebook_progress() -> Iterator[None]:
    """Show the block's progress if this is a Jupyter kernel, unless the program has set up logging itself."""
    logger = logging.getLogger("shmbridge")
    ipython = sys.modules.get("IPython")
    is_logging_set_up = logger.level or logger.hasHandlers()
    if not ipython or not hasattr(ipython.get_ipython(), "kernel") or is_logging_set_up:
        yield
        return
    line = _ProgressLine(ipython.display.display)
    logger.addHandler(line)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(line)
        line.show("")
