"""Show the library's log on standard error: as one live line on a terminal, and as plain lines elsewhere.

A record can carry these fields in its ``extra``:

- ``transient`` marks a message that the next one replaces.
- ``done`` and ``total`` count iterations.
- ``every_proc`` shows the message on whichever proc logs it. Otherwise only proc 0's are shown.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shmbridge.cli.display import say, with_options
from shmbridge.on_demand import OnDemand
from shmbridge.parallel.world import launched_proc
from shmbridge.tensor.labels.labels import printable

# Only a terminal needs these, and they are slow to import.
rich_console = OnDemand("rich.console")
rich_progress = OnDemand("rich.progress")

# A log gets a line for each of the first iterations, which show that the fit has begun and how fast it goes.
_FIRST_ITERATIONS = 3
# After those it gets a line this often, which shows that the fit is alive and does not fill the log.
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_display() -> Iterator[None]:
    """Show the library's messages of level INFO and above while the block runs."""
    handler = _TerminalHandler() if sys.stderr.isatty() else _LogHandler()
    handler.addFilter(_is_for_this_proc)
    logger = logging.getLogger("shmbridge")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        clear_progress()


def clear_progress() -> None:
    """Remove the live line from the terminal, if there is one. The next transient message brings it back."""
    if _TerminalHandler.active:
        _TerminalHandler.active.clear()


def _is_for_this_proc(record: logging.LogRecord) -> bool:
    return launched_proc() == 0 or bool(vars(record).get("every_proc"))


class _TolerantHandler(logging.Handler):
    """This handler ignores a failure to write, since a fit has yet to be saved when its terminal hangs up."""

    def handle(self, record: logging.LogRecord) -> bool:
        with suppress(OSError):
            return super().handle(record)
        return False


class _LogHandler(_TolerantHandler):
    """This handler writes to a file or a pipe, where no line can be replaced. So it drops most transient messages."""

    def __init__(self) -> None:
        super().__init__()
        self._iterations = 0
        self._last_shown_at = 0.0
        self._activities_shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        text = with_options(record.getMessage())
        if fields.get("transient"):
            is_news = self._note_transient(text, counts_iterations="done" in fields)
            if not is_news and time.monotonic() - self._last_shown_at < _SECONDS_BETWEEN_LINES:
                return
            self._last_shown_at = time.monotonic()
        say(text, error=True)

    def _note_transient(self, text: str, counts_iterations: bool) -> bool:
        """Note a transient message, and return whether it is one of the first iterations or tells of a new activity."""
        if counts_iterations:
            self._iterations += 1
            return self._iterations <= _FIRST_ITERATIONS
        activity = text.rpartition(", ")[2]  # a search puts its stage, such as the rank, before the last comma
        is_new = activity not in self._activities_shown
        self._activities_shown.add(activity)
        return is_new


class _TerminalHandler(_TolerantHandler):
    """This handler keeps the latest transient message on one live line, with a bar if it counts iterations."""

    active: "_TerminalHandler | None" = None  # The one that was made last, for `clear_progress`.

    def __init__(self) -> None:
        super().__init__()
        self._progress = rich_progress.Progress(
            rich_progress.SpinnerColumn(),
            rich_progress.BarColumn(bar_width=20),
            rich_progress.TimeElapsedColumn(),
            rich_progress.TextColumn("{task.description}", markup=False),
            console=rich_console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._progress.add_task("", total=None)
        _TerminalHandler.active = self

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        text = printable(with_options(record.getMessage()))
        if fields.get("transient"):
            self._progress.update(self._task, description=text, completed=fields.get("done"), total=fields.get("total"))
            self._progress.start()
        else:
            self._progress.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def clear(self) -> None:
        with suppress(OSError):
            self._progress.stop()
