"""Signals, turned into something that can be acted on at a safe point."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from shmbridge.errors import Terminated

_deferred: ContextVar[list[int] | None] = ContextVar("deferred", default=None)
_last_acts: list[Callable[[], object]] = []
_FATAL = signal.SIGTERM, signal.SIGHUP


@contextmanager
def deferring_sigterm(enabled: bool) -> Iterator[None]:
    """For work with a model to save first. A SIGTERM that nothing inside acts on is delivered at the end."""
    with noting_signals([signal.SIGTERM] if enabled else []) as noted:
        token = _deferred.set(noted)
        try:
            yield
        finally:
            _deferred.reset(token)
    if noted:
        signal.raise_signal(signal.SIGTERM)


def sigterm_is_pending() -> bool:
    return bool(_deferred.get())


@contextmanager
def noting_signals(numbers: list[int]) -> Iterator[list[int]]:
    """Collect these signals in a list, to act on at a safe point. Only the main thread can."""
    noted: list[int] = []
    previous: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, lambda arrived, _: noted.append(arrived)) for number in numbers}
    try:
        yield noted
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def die_on_signals() -> None:
    """For our own procs, until their team is formed. A handler cannot run while MPI waits for the others to start,
    and a launcher ends the job for a proc that was killed, but not for one that exits before it has started MPI.
    """
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def raise_on_signals() -> None:
    """For our own programs: unwind, so that segments are removed and the peer is told."""

    def terminate(number: int, _frame: object) -> None:
        raise Terminated(f"stopped by {signal.Signals(number).name}")

    signal.signal(signal.SIGTERM, terminate)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means it
        signal.signal(signal.SIGHUP, terminate)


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
        for number in _FATAL:
            if signal.getsignal(number) is old:
                signal.signal(number, new)


os.register_at_fork(after_in_child=lambda: _swap_handlers(_act_and_die, signal.SIG_DFL))
