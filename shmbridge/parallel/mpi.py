"""Run a team over MPI, so that no proc is left waiting for one that has failed. Importing this module starts MPI."""

import atexit
import fcntl
import os
import stat
import sys
import termios
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, NoReturn, cast

import numpy as np
from mpi4py import MPI

from shmbridge.errors import InputError, PeerError, ShmBridgeError, describe
from shmbridge.parallel.mpi_group import MpiGroup
from shmbridge.polling import Poller

WORLD = MPI.COMM_WORLD
GRACE_SECONDS = 3.0  # for the other procs to fail as well, before they are taken to be stuck

# At a roll call, a proc that is not beginning an operation gives one of these names, which no operation has.
_LEAVING = "leave"
_FAILING = "raise"
_NAME_BYTES = 7  # so many of a name are compared at a roll call, since they and their negative fit in an int64

# The procs of this program, if the launch has others too. An abort should end only these, where MPI can spare the rest.
_program_comm = WORLD


class _Answer(NamedTuple):
    """An _Answer says at a roll call what one proc is doing, and with which error if it has failed."""

    name: str
    error: ShmBridgeError | None


class MpiTeam(MpiGroup):
    """An MpiTeam is an `MpiGroup` that notices when its procs do not all do the same thing.

    They hold a roll call when they begin an operation, when one raises in it, and when they leave.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.proc = comm.rank  # for the message, should the next line abort
        super().__init__(self._duplicate(comm))
        self._roll_comm = self._duplicate(comm)  # it stays usable while some procs are stuck in a call on the other
        self._someone_left = False
        atexit.register(self._leave_at_exit)

    def _duplicate(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Duplicate a communicator without blocking, so that Ctrl-C still works if another proc never comes."""
        try:
            duplicate, request = comm.Idup()
            self.await_request(request, Poller())
        except BaseException as interruption:
            self._abort(interruption)
        return duplicate

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        if self._someone_left:
            raise PeerError(f"cannot {name}: a proc has left")
        self._roll_call(name)
        try:
            yield
        except BaseException as error:
            self._roll_call(_FAILING, error)
            raise

    def _leave_at_exit(self) -> None:
        """Leave as the interpreter exits, with the uncaught error if that is why it does."""
        uncaught = getattr(sys, "last_value", None)
        if uncaught and self.before_abort:
            self.before_abort(uncaught)
        self.leave(uncaught)

    def leave(self, error: BaseException | None = None) -> None:
        atexit.unregister(self._leave_at_exit)
        if MPI.Is_finalized():
            return
        if not self._someone_left:
            self._roll_call(_LEAVING, error)
        if self._comm:  # false once it has been freed
            self.free()
            self._roll_comm.Free()

    def _roll_call(self, name: str, error: BaseException | None = None) -> None:
        """Check that all procs are doing what `name` says. If not, raise on those that are beginning an operation."""
        if self._all_agree(name, error):
            self._someone_left = name == _LEAVING
            return
        own_answer = _Answer(name, self.portable(error) if error else None)
        answers: list[_Answer] = self._roll_comm.allgather(own_answer)
        self._someone_left = any(answer.name == _LEAVING for answer in answers)
        if name in (_LEAVING, _FAILING):
            return
        for answer in answers:
            if answer.error:
                raise answer.error
        proc = next(proc for proc, answer in enumerate(answers) if answer.name != name)
        raise PeerError(f"every proc must call {name}, but proc {proc} went on to {answers[proc].name}")

    def _all_agree(self, name: str, error: BaseException | None) -> bool:
        """Return whether all procs give the same `name`.

        A proc that has an `error` waits only briefly for the others, and then ends the job.
        """
        code = int.from_bytes(name.encode()[:_NAME_BYTES])
        extremes = np.array([code, -code], np.int64)  # so that one reduction finds the largest code and the smallest
        try:
            request = self._roll_comm.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
            if not self.await_request(request, Poller(GRACE_SECONDS if error else None)):
                raise TimeoutError
        except BaseException as interruption:
            self._abort(error or interruption)
        largest, smallest = extremes[0], -extremes[1]
        return bool(largest == smallest)

    def _abort(self, error: BaseException) -> NoReturn:
        _abort(error, self.proc, self.before_abort)


def _abort(error: BaseException, proc: int, before_abort: Callable[[BaseException], None] | None = None) -> NoReturn:
    """Print `error`, and end all procs of this program. The exit status is 2 for bad input, and otherwise 1."""
    try:
        if before_abort:
            before_abort(error)
        is_unexpected = isinstance(error, Exception) and not isinstance(error, ShmBridgeError)
        if is_unexpected:
            traceback.print_exception(error)
        print(f"shmbridge: proc {proc} ends the job: {describe(error)!r}", file=sys.stderr, flush=True)
        _await_reader_of(sys.stderr.fileno())
    finally:
        _program_comm.Abort(2 if isinstance(error, InputError) else 1)


def _await_reader_of(descriptor: int) -> None:
    """Wait a little for this output to be read, if it is a pipe. At an abort, a launcher drops what it has not read."""
    if not stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        return
    poller = Poller(GRACE_SECONDS)
    while any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))) and not poller.timed_out:
        poller.nap()


def split_world(colour: int) -> MPI.Intracomm:
    """Return the communicator of the procs that give this `colour`, which is the world itself if all of them do.

    Every proc of the launch must split the world, in whatever language it is written. That call always blocks. So it
    gets a thread where MPI allows one, and Ctrl-C still works if a proc never comes.
    """
    global _program_comm
    split = partial(WORLD.Split, colour, WORLD.rank)
    with ThreadPoolExecutor(1) as thread:
        try:
            allows_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
            comm = thread.submit(split).result() if allows_threads else split()
        except BaseException as interruption:
            _abort(interruption, WORLD.rank)
    _program_comm = cast(MPI.Intracomm, comm) if comm.size < WORLD.size else WORLD
    return _program_comm


def library_name() -> str:
    """Return the name and the version of the MPI library, on one line."""
    first_line = MPI.Get_library_version().splitlines()[0]
    name, _, _ = first_line.partition(",")
    return " ".join(name.strip("\0").split())
