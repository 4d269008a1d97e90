"""A writer's control segment: its leases, and the state record behind a mutex."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_uint32, sizeof
from typing import Self

from shmbridge.bridge import segment
from shmbridge.bridge.layout import ControlRecord, Kind, State, decode, new_header
from shmbridge.bridge.locks import LockFile
from shmbridge.bridge.names import Home
from shmbridge.errors import InputError, PeerError
from shmbridge.polling import Patience

OWNER, USERS, MUTEX, CLAIM, FENCE = range(5)  # the bytes that are locked
MUTEX_PATIENCE = 0.5  # seconds; it is held for microseconds unless its holder is stopped


class ControlBusyError(PeerError):
    """A stopped process holds the mutex. Waits take this as no news, and try again."""


class Control(LockFile):
    def __init__(self, fd: int, home: Home) -> None:
        super().__init__(fd)
        self.home = home

    @classmethod
    def create(cls, home: Home) -> Self:
        """Become the owner. A sweeper can take the segment before it is locked; then start again."""
        patience = Patience(10)
        while not patience.spent:
            if not (segment.SHM_DIR / home.control).exists():
                control = cls(segment.create_fd(home.control), home)
                if control._join() and control.try_lock(OWNER):
                    control._initialise()
                    return control
                control.close()
            patience.nap()
        raise PeerError(f"cannot create segment {home.control}: a stopped process is sweeping it")

    @classmethod
    def open(cls, home: Home) -> Self | None:
        """Become a user, which keeps sweepers away, if the writer is alive. None if it is not on this node."""
        control = cls.inspect(home)
        if control and control.owner_alive and not control._join():
            control.close()
            return None
        return control

    @classmethod
    def inspect(cls, home: Home) -> Self | None:
        """Open without a lease."""
        try:
            return cls(segment.open_fd(home.control, writable=True), home)
        except segment.MissingSegmentError:
            return None

    def _join(self) -> bool:
        return self.try_lock(USERS, shared=True) and os.fstat(self.fd).st_nlink > 0

    def _initialise(self) -> None:
        header = new_header(Kind.CONTROL, sizeof(ControlRecord), self.home)
        try:
            segment.reserve(self.fd, header.size)
            os.pwrite(self.fd, bytes(ControlRecord(header, state=State.WRITING, created=int(time.time()))), 0)
        except BaseException:
            segment.unlink(self.home.control)
            self.close()
            raise

    @property
    def owner_alive(self) -> bool:
        """As seen by anyone but the owner."""
        return self.held_by_another(OWNER)

    @contextmanager
    def edit(self, brief: bool = False) -> Iterator[ControlRecord]:
        """Read the record and write back any change, under the mutex. The lock calls also order memory.

        A stopped holder is waited for, unless the caller has a deadline or is leaving, and so is `brief`.
        """
        patience = Patience(MUTEX_PATIENCE if brief else None)
        try:
            while not self.try_lock(MUTEX):
                if patience.spent:
                    raise ControlBusyError(f"a stopped process holds the lock on segment {self.home.control}")
                patience.nap()
            before = os.pread(self.fd, sizeof(ControlRecord), 0)
            record = decode(ControlRecord, before, Kind.CONTROL, os.fstat(self.fd).st_size, self.home.control)
            if not min(State) <= record.state <= max(State):
                raise InputError(f"segment {self.home.control}: expected a state from 1 to 5, found {record.state}")
            yield record
            if (after := bytes(record)) != before:
                for start, stop in (ControlRecord.round.offset, None), (0, ControlRecord.closed.offset):
                    os.pwrite(self.fd, after[start:stop], start)
        finally:
            self.unlock(MUTEX)

    def fence(self) -> None:
        """Order memory without the mutex. The lock is shared, so nobody can hold this up."""
        self.try_lock(FENCE, shared=True)
        self.unlock(FENCE)

    def mark_closed(self) -> None:
        """Without the mutex, which a stopped consumer may hold. No edit writes this field back."""
        os.pwrite(self.fd, c_uint32(1), ControlRecord.closed.offset)

    def read(self, brief: bool = False) -> ControlRecord:
        with self.edit(brief) as record:
            return record


def is_writing_here(home: Home) -> bool:
    """Whether this writer lives on this node, and has nothing on offer."""
    control = Control.inspect(home)
    if control is None:
        return False
    with control:
        return control.owner_alive and control.read().state == State.WRITING


def run_is_alive_here(run: str) -> bool:
    """Whether the deciding writer of `run` lives on this node."""
    control = Control.inspect(Home(run, 0))
    if control is None:
        return False
    with control:
        return control.owner_alive
