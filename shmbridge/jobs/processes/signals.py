"""Signals, turned into something that can be acted on at a safe point."""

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

FATAL = signal.SIGTERM, signal.SIGHUP
INSISTING_AFTER = 1.0  # seconds; one Ctrl-C can arrive twice, from the terminal and from a launcher

_last_acts: list[Callable[[], object]] = []


@dataclass
class _Deferral:
    number: int | None = None  # of the first signal
    since: float = 0.0
    takes_ctrl_c: bool = False

    def note(self, number: int, _frame: object) -> None:
        insists = self.number and time.monotonic() - self.since > INSISTING_AFTER
        if number == signal.SIGINT and (insists or not self.takes_ctrl_c):
            raise KeyboardInterrupt
        if not self.number:
            self.number, self.since = number, time.monotonic()


_deferral: ContextVar[_Deferral | None] = ContextVar("deferral", default=None)


@contextmanager
def deferring_stops(saves: bool, keeps: bool = False) -> Iterator[None]:
    """For work that `saves` a model first, or only `keeps` it after Ctrl-C.

    A signal that nothing inside acts on is delivered at the end.
    SIGHUP and Ctrl-C are left alone if the program ignores them, or has a use of its own for them.
    """
    stopping = signal.SIG_DFL, signal.default_int_handler, _terminate, _act_and_die
    numbers = [signal.SIGTERM, *(n for n in (signal.SIGHUP, signal.SIGINT) if signal.getsignal(n) in stopping)]
    token = _deferral.set(deferral := _Deferral())
    try:
        with _handling([n for n in numbers if saves or (keeps and n == signal.SIGINT)], deferral.note):
            yield
    except (Terminated, KeyboardInterrupt):
        deferral.number = None
        raise
    finally:
        _deferral.reset(token)
        if deferral.number:
            signal.raise_signal(deferral.number)


def defer_ctrl_c() -> None:
    """Until there is something to save, it acts at once. So does a second one."""
    if deferral := _deferral.get():
        deferral.takes_ctrl_c = True


def forget_stop() -> None:
    """It has been acted on."""
    if deferral := _deferral.get():
        deferral.number = None


def pending_signal() -> int | None:
    return deferral.number if (deferral := _deferral.get()) else None


def pending_stop() -> BaseException | None:
    """What to raise for the signal that was deferred."""
    return _stop_for(number) if (number := pending_signal()) else None


def _stop_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else Terminated(f"stopped by {signal.Signals(number).name}")


def _terminate(number: int, _frame: object) -> None:
    raise _stop_for(number)


@contextmanager
def noting_signals(numbers: list[int]) -> Iterator[list[int]]:
    """Collect these signals in a list, to act on at a safe point."""
    noted: list[int] = []
    with _handling(numbers, lambda arrived, _: noted.append(arrived)):
        yield noted


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)


def die_on_signals() -> None:
    """For our own procs, until their team is formed. A handler cannot run while MPI waits for the others to start,
    and a launcher ends the job for a proc that was killed, but not for one that exits before it has started MPI.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def raise_on_signals() -> None:
    """For our own programs: unwind, so that segments are removed and the peer is told."""
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means it
        signal.signal(signal.SIGHUP, _terminate)


def before_fatal_signal(action: Callable[[], object]) -> None:
    """Where SIGTERM or SIGHUP would end the program on the spot, run `action` first. Its own handlers stay."""
    _last_acts.append(action)
    _swap_handlers(signal.SIG_DFL, _act_and_die)


def cancel_before_fatal_signal(action: Callable[[], object]) -> None:
    _last_acts[:] = (other for other in _last_acts if other is not action)
    if not _last_acts:
        _swap_handlers(_act_and_die, signal.SIG_DFL)


def _act_and_die(number: int, _frame: object) -> None:
    try:
        for action in _last_acts:
            action()
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _swap_handlers(old: Any, new: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in FATAL:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


os.register_at_fork(after_in_child=lambda: _swap_handlers(_act_and_die, signal.SIG_DFL))
