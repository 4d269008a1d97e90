"""Handle the signals that stop a program, so that it can save its model and remove its segments first.

A signal can be treated in three ways:

- `deferring_stops` and `noting_signals` only record it, for the program to act on at a safe point.
- `raise_on_signals` turns it into an exception, which unwinds the stack.
- `before_fatal_signal` runs a clean-up, and then lets the signal end the program as it would have anyway.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from shmbridge.errors import Terminated

FATAL = signal.SIGTERM, signal.SIGHUP  # By default, these end a Python program without any clean-up.

# Ctrl-C counts as a second request to stop only this many seconds after the first signal. One key press can arrive
# twice, from the terminal and from a launcher.
INSISTING_AFTER = 1.0

_cleanups: list[Callable[[], object]] = []  # the actions that were given to `before_fatal_signal`


@dataclass
class _Deferral:
    """A _Deferral remembers the first signal that arrives within `deferring_stops`."""

    number: int | None = None  # of the signal, if one is pending
    arrived_at: float = 0.0
    defers_ctrl_c: bool = False

    def note(self, number: int, _frame: object) -> None:
        """Handle a signal by recording it. Raise KeyboardInterrupt for a Ctrl-C that must not wait."""
        user_insists = self.number and time.monotonic() - self.arrived_at > INSISTING_AFTER
        if number == signal.SIGINT and (user_insists or not self.defers_ctrl_c):
            raise KeyboardInterrupt
        if not self.number:
            self.arrived_at = time.monotonic()  # This comes first, since the handler may interrupt itself.
            self.number = number


_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


@contextmanager
def deferring_stops(saves: bool, keeps_partial_model: bool = False) -> Iterator[None]:
    """Hold back the signals that would stop a fit, so that the block can act on them through `pending_stop`.

    A fit that `saves` its model to a file defers SIGTERM, SIGHUP and Ctrl-C. With `keeps_partial_model` alone,
    it defers just Ctrl-C. In both cases, Ctrl-C waits only once `defer_ctrl_c` has been called.

    A signal that the block does not act on is delivered when the block ends. SIGHUP and Ctrl-C are left alone if the
    program ignores them, or has handlers of its own for them.
    """
    numbers = _signals_to_defer(saves, keeps_partial_model)
    deferral = _Deferral()
    token = _deferral.set(deferral)
    try:
        with _handling(numbers, deferral.note):
            yield
    except (Terminated, KeyboardInterrupt):
        deferral.number = None  # The block has acted on the signal.
        raise
    finally:
        _deferral.reset(token)
        if deferral.number:
            signal.raise_signal(deferral.number)


def _signals_to_defer(saves: bool, keeps_partial_model: bool) -> list[int]:
    stopping_handlers = signal.SIG_DFL, signal.default_int_handler, _raise_stop, _clean_up_and_die
    would_stop = [number for number in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(number) in stopping_handlers]
    if saves:
        return [signal.SIGTERM, *would_stop]
    if keeps_partial_model and signal.SIGINT in would_stop:
        return [signal.SIGINT]
    return []


def defer_ctrl_c() -> None:
    """Defer Ctrl-C from now on, because there is a model to save. A second Ctrl-C still acts at once."""
    if deferral := _deferral.get():
        deferral.defers_ctrl_c = True


def forget_stop() -> None:
    """Discard the deferred signal, because the caller has acted on it."""
    if deferral := _deferral.get():
        deferral.number = None


def pending_signal() -> int | None:
    """Return the number of the signal that was deferred, if there is one."""
    deferral = _deferral.get()
    return deferral.number if deferral else None


def pending_stop() -> BaseException | None:
    """Return the exception to raise for the signal that was deferred, if there is one."""
    number = pending_signal()
    return _exception_for(number) if number else None


def _exception_for(number: int) -> BaseException:
    if number == signal.SIGINT:
        return KeyboardInterrupt()
    return Terminated(f"stopped by {signal.Signals(number).name}")


def _raise_stop(number: int, _frame: object) -> None:
    raise _exception_for(number)


@contextmanager
def noting_signals(numbers: list[int]) -> Iterator[list[int]]:
    """Yield a list, and append each of these signals to it as it arrives, for the block to act on at a safe point."""
    noted: list[int] = []
    with _handling(numbers, lambda arrived, _: noted.append(arrived)):
        yield noted


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for these signals while the block runs. Do nothing outside the main thread."""
    earlier_handlers = {}
    if _can_set_handlers():
        earlier_handlers = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            # None stands for a handler that was not installed from Python, and so cannot be put back.
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def die_on_signals() -> None:
    """Let Ctrl-C kill this process outright. The procs of our commands do this until their team is formed.

    A Python handler cannot run while MPI waits for the other procs to start. Also, a launcher ends the job for a proc
    that was killed, but not for one that exits before it has started MPI.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def raise_on_signals() -> None:
    """Turn SIGTERM, SIGHUP and Ctrl-C into exceptions, so that segments are removed and the peer is told.

    This replaces the program's handlers for good, and so is only for shmbridge's own programs.
    """
    signal.signal(signal.SIGTERM, _raise_stop)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, it must stay ignored.
        signal.signal(signal.SIGHUP, _raise_stop)


def before_fatal_signal(action: Callable[[], object]) -> None:
    """Run `action` before SIGTERM or SIGHUP ends the program. A handler of the program's own is left in place."""
    _cleanups.append(action)
    _replace_fatal_handlers(signal.SIG_DFL, _clean_up_and_die)


def cancel_before_fatal_signal(action: Callable[[], object]) -> None:
    """Withdraw an `action` that was given to `before_fatal_signal`. After the last one, restore the defaults."""
    _cleanups[:] = (other for other in _cleanups if other is not action)
    if not _cleanups:
        _restore_default_handlers()


def _clean_up_and_die(number: int, _frame: object) -> None:
    try:
        for action in _cleanups:
            action()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _restore_default_handlers() -> None:
    _replace_fatal_handlers(_clean_up_and_die, signal.SIG_DFL)


def _replace_fatal_handlers(old: Any, new: Any) -> None:
    """Install the handler `new` for each of the FATAL signals whose handler is `old`."""
    if _can_set_handlers():
        for number in FATAL:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


def _can_set_handlers() -> bool:
    """Tell whether this is the main thread, which is the only one that Python lets set signal handlers."""
    return threading.current_thread() is threading.main_thread()


# The clean-ups are the parent's, so a forked child must not run them.
os.register_at_fork(after_in_child=_restore_default_handlers)
