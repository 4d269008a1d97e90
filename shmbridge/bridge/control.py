"""A writer's control segment holds its state behind a mutex, and carries the leases that show who is alive."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_uint32, sizeof
from typing import Self

from shmbridge.bridge import segment
from shmbridge.bridge.layout import ControlRecord, Kind, State, decode, new_header
from shmbridge.bridge.locks import LockFile
from shmbridge.bridge.names import WriterId
from shmbridge.errors import InputError, PeerError
from shmbridge.polling import Poller

# These are the bytes of the control segment that are locked. See "Leases" in docs/protocol.md.
OWNER = 0  # held by the writer for as long as it lives
USERS = 1  # shared by the writer and its consumers; a sweeper must get it alone before it removes anything
MUTEX = 2  # held around each read or change of the record
CLAIM = 3  # on writer 0 only; held by the consumer that is serving the round
FENCE = 4  # shared, and held for an instant, only to order memory

_MUTEX_TIMEOUT = 0.5  # seconds; the mutex is held for microseconds unless its holder is stopped
_SWEEPER_TIMEOUT = 10  # seconds; a sweeper is done with a segment far sooner, unless it is stopped


class ControlBusyError(PeerError):
    """A stopped process holds the mutex. A caller that is polling takes this as no news, and tries again."""


class Control(LockFile):
    """A Control is one process's open handle on the control segment of the writer `writer_id`."""

    def __init__(self, fd: int, writer_id: WriterId) -> None:
        super().__init__(fd)
        self.writer_id = writer_id

    @classmethod
    def create(cls, writer_id: WriterId) -> Self:
        """Create the control segment, and take its owner lease.

        A sweeper can seize the new segment before it is locked. Then wait until it is removed, and create it again.
        """
        poller = Poller(_SWEEPER_TIMEOUT)
        while not poller.timed_out:
            if not (segment.SHM_DIR / writer_id.control).exists():
                control = cls(segment.create_fd(writer_id.control), writer_id)
                if control._take_users_lease() and control.try_lock(OWNER):
                    control._initialise()
                    return control
                control.close()
            poller.nap()
        raise PeerError(f"cannot create segment {writer_id.control}: a stopped process is sweeping it")

    @classmethod
    def open(cls, writer_id: WriterId) -> Self | None:
        """Open the control segment as a consumer. Return None if it is not on this node, or is being swept.

        If the writer is alive, take the users lease, which keeps sweepers away.
        """
        control = cls.inspect(writer_id)
        if control and control.owner_alive and not control._take_users_lease():
            control.close()
            return None
        return control

    @classmethod
    def inspect(cls, writer_id: WriterId) -> Self | None:
        """Open the control segment without taking a lease. Return None if it is not on this node."""
        try:
            return cls(segment.open_fd(writer_id.control, writable=True), writer_id)
        except segment.MissingSegmentError:
            return None

    def _take_users_lease(self) -> bool:
        """Take the users lease. Return False if a sweeper holds it, or has unlinked the segment already."""
        return self.try_lock(USERS, shared=True) and os.fstat(self.fd).st_nlink > 0

    def _initialise(self) -> None:
        """Write the first record, whose state is WRITING. If that fails, remove the segment."""
        header = new_header(Kind.CONTROL, sizeof(ControlRecord), self.writer_id)
        try:
            segment.reserve(self.fd, header.size)
            record = ControlRecord(header, state=State.WRITING, created=int(time.time()))
            os.pwrite(self.fd, bytes(record), 0)
        except BaseException:
            segment.unlink(self.writer_id.control)
            self.close()
            raise

    @property
    def owner_alive(self) -> bool:
        """Tell whether the writer is alive. On the writer's own handle, this is always False."""
        return self.held_by_another(OWNER)

    @contextmanager
    def edit(self, brief: bool = False) -> Iterator[ControlRecord]:
        """Yield the record, and then write back any change, all under the mutex. The lock calls also order memory.

        If a stopped process holds the mutex, wait for it without limit. A caller that has a deadline or is leaving
        passes `brief`, and then gets ControlBusyError after a short wait.
        """
        poller = Poller(_MUTEX_TIMEOUT if brief else None)
        try:
            while not self.try_lock(MUTEX):
                if poller.timed_out:
                    raise ControlBusyError(f"a stopped process holds the lock on segment {self.writer_id.control}")
                poller.nap()
            before = os.pread(self.fd, sizeof(ControlRecord), 0)
            record = decode(ControlRecord, before, Kind.CONTROL, os.fstat(self.fd).st_size, self.writer_id.control)
            if not min(State) <= record.state <= max(State):
                raise InputError(
                    f"segment {self.writer_id.control}: expected a state from 1 to 5, found {record.state}"
                )
            yield record
            after = bytes(record)
            if after != before:
                # Write around `closed`, which is set without the mutex. The state goes last, in the second write.
                os.pwrite(self.fd, after[ControlRecord.round.offset :], ControlRecord.round.offset)
                os.pwrite(self.fd, after[: ControlRecord.closed.offset], 0)
        finally:
            self.unlock(MUTEX)

    def fence(self) -> None:
        """Act as a memory barrier, by taking and dropping a lock. The lock is shared, so nobody can delay this."""
        self.try_lock(FENCE, shared=True)
        self.unlock(FENCE)

    def mark_closed(self) -> None:
        """Record that the producer is ending on purpose.

        This does not take the mutex, which a stopped consumer may hold. That is safe, since `edit` skips the field.
        """
        os.pwrite(self.fd, c_uint32(1), ControlRecord.closed.offset)

    def read(self, brief: bool = False) -> ControlRecord:
        """Return a copy of the record. `brief` is as for `edit`."""
        with self.edit(brief) as record:
            return record


def is_writing_here(writer_id: WriterId) -> bool:
    """Tell whether the writer `writer_id` is alive on this node, and has no round on offer."""
    control = Control.inspect(writer_id)
    if control is None:
        return False
    with control:
        return control.owner_alive and control.read().state == State.WRITING


def run_is_alive_here(run: str) -> bool:
    """Tell whether writer 0 of `run` is alive on this node."""
    control = Control.inspect(WriterId(run, 0))
    if control is None:
        return False
    with control:
        return control.owner_alive
