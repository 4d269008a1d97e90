"""For a person who waits for a fit: its progress in a notebook, and its best model if they interrupt it."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shmbridge.errors import ShmBridgeError
from shmbridge.tensor import Fitted
from shmbridge.tensor.labels.labels import printable

SECONDS_BETWEEN = 0.2  # updates of the line

kept: list[Fitted] = []  # the model of the last fit, if that was interrupted


def interrupted_model() -> Fitted:
    """The best model that the last `decompose` had when Ctrl-C stopped it. As `init`, it resumes that fit."""
    if not kept:
        raise ShmBridgeError("the last fit was not interrupted, or had no model yet")
    return kept[0]


class _Line(logging.Handler):
    """One line of progress, which each message replaces. Warnings go where they would without it."""

    def __init__(self, display: Any) -> None:
        super().__init__()
        self._shown, self._shown_at = display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(printable(record.getMessage()), file=sys.stderr, flush=True)
        elif "done" not in vars(record) or time.monotonic() - self._shown_at > SECONDS_BETWEEN:
            self.show(printable(record.getMessage()))

    def show(self, text: str) -> None:
        self._shown.update({"text/plain": text}, raw=True)
        self._shown_at = time.monotonic()


@contextmanager
def notebook_progress() -> Iterator[None]:
    """Only in a Jupyter kernel, and unless the program has set up logging itself."""
    logger, ipython = logging.getLogger("shmbridge"), sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")) or logger.level or logger.hasHandlers():
        yield
        return
    logger.addHandler(line := _Line(ipython.display.display))
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(line)
        line.show("")
