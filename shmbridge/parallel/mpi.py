"""A team over MPI, none of whose procs is left waiting for one that has failed. Importing this module starts MPI."""

import atexit
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NoReturn, cast

import numpy as np
from mpi4py import MPI

from shmbridge.errors import InputError, PeerError, ShmBridgeError, describe
from shmbridge.parallel.mpi_group import MpiGroup
from shmbridge.polling import Patience

WORLD = MPI.COMM_WORLD
_programs = [WORLD]  # the last is this one, and all that an abort should end where MPI can spare the rest
GRACE_SECONDS = 3.0  # for the other procs to fail as well, before they are taken to be stuck
LEAVING, FAILING = "leave", "raise"  # no verb has these names


class MpiTeam(MpiGroup):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.proc = comm.rank
        super().__init__(self._duplicate(comm))
        self._roll = self._duplicate(comm)  # still usable when some procs are stuck in a call on the other
        self._someone_left = False
        atexit.register(self._leave_at_exit)

    def _duplicate(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Without blocking, so that Ctrl-C still works if another proc never comes."""
        try:
            copy, request = comm.Idup()
            self.await_request(request, Patience())
        except BaseException as interruption:
            self._abort(interruption)
        return copy

    @contextmanager
    def verb(self, name: str) -> Iterator[None]:
        if self._someone_left:
            raise PeerError(f"cannot {name}: a proc has left")
        self._roll_call(name)
        try:
            yield
        except BaseException as error:
            self._roll_call(FAILING, error)
            raise

    def _leave_at_exit(self) -> None:
        if (uncaught := getattr(sys, "last_value", None)) and self.last_words:
            self.last_words(uncaught)
        self.leave(uncaught)

    def leave(self, error: BaseException | None = None) -> None:
        atexit.unregister(self._leave_at_exit)
        if not self._someone_left and not MPI.Is_finalized():
            self._roll_call(LEAVING, error)
        if self._comm and not MPI.Is_finalized():
            self.free()
            self._roll.Free()

    def _roll_call(self, name: str, error: BaseException | None = None) -> None:
        """Check that all procs are doing the same thing. One that has failed waits only briefly, then ends the job."""
        code = int.from_bytes(name.encode()[:7])
        extremes = np.array([code, -code], np.int64)
        try:
            request = self._roll.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
            if not self.await_request(request, Patience(GRACE_SECONDS if error else None)):
                raise TimeoutError
        except BaseException as interruption:
            self._abort(error or interruption)
        if extremes[0] == -extremes[1]:
            self._someone_left = name == LEAVING
            return
        answers = self._roll.allgather((name, error and self.portable(error)))
        self._someone_left = any(other == LEAVING for other, _ in answers)
        if name not in (LEAVING, FAILING):
            proc = next(proc for proc, (other, _) in enumerate(answers) if other != name)
            mismatch = PeerError(f"every proc must call {name}, but proc {proc} went on to {answers[proc][0]}")
            raise next((failure for _, failure in answers if failure), mismatch)

    def _abort(self, error: BaseException) -> NoReturn:
        _abort(error, self.proc, self.last_words)


def _abort(error: BaseException, proc: int, last_words: Callable[[BaseException], None] | None = None) -> NoReturn:
    try:
        if last_words:
            last_words(error)
        if isinstance(error, Exception) and not isinstance(error, ShmBridgeError):
            traceback.print_exception(error)
        print(f"shmbridge: proc {proc} ends the job: {describe(error)!r}", file=sys.stderr, flush=True)
    finally:
        _programs[-1].Abort(2 if isinstance(error, InputError) else 1)


def split_world(colour: int) -> MPI.Intracomm:
    """Every proc of the launch splits it, in whatever language.

    That call always blocks. So it gets a thread where MPI allows one, and Ctrl-C still works if a proc never comes.
    """
    split = partial(WORLD.Split, colour, WORLD.rank)
    with ThreadPoolExecutor(1) as thread:
        try:
            result = thread.submit(split).result() if MPI.Query_thread() == MPI.THREAD_MULTIPLE else split()
        except BaseException as interruption:
            _abort(interruption, WORLD.rank)
    _programs.append(cast(MPI.Intracomm, result) if result.size < WORLD.size else WORLD)
    return _programs[-1]


def library_name() -> str:
    return " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].strip("\0").split())
