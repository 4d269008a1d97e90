"""A team over an MPI communicator. Importing this module starts MPI."""

import atexit
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from numpy.typing import NDArray

from shmbridge.bridge.polling import Patience
from shmbridge.errors import InputError, PeerError, ShmBridgeError, describe
from shmbridge.formats.arrays.npy import RawArray
from shmbridge.parallel import mpi_io
from shmbridge.parallel.team import Team
from shmbridge.tensor import DensePart, Stored

T = TypeVar("T")
Call = TypeVar("Call", bound=Callable[..., Any])

WORLD = MPI.COMM_WORLD
GRACE_SECONDS = 3.0  # for the other procs to fail as well, before they are taken to be stuck
LEAVING, FAILING = "leave", "raise"  # no verb has these names


def _timed(method: Call) -> Call:
    @functools.wraps(method)
    def timed(team: Team, *arguments: Any) -> Any:
        began = time.perf_counter()
        result = method(team, *arguments)
        team.seconds_talking += time.perf_counter() - began
        return result

    return cast(Call, timed)


class MpiTeam(Team):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.proc, self.size = comm.rank, comm.size
        self._requests: list[MPI.Request] = []
        self._comm = self._duplicate(comm)
        self._large = pkl5.Intracomm(self._comm)  # passes 2 GiB on MPI-3 libraries too
        self._roll = self._duplicate(comm)  # still usable when some procs are stuck in a call on the other
        self._someone_left = False
        atexit.register(self._leave_at_exit)

    def _duplicate(self, comm: MPI.Intracomm) -> MPI.Intracomm:
        """Without blocking, so that Ctrl-C still works if another proc never comes."""
        try:
            copy, request = comm.Idup()
            self._await(request, Patience())
        except BaseException as interruption:
            self._abort(interruption)
        return copy

    @_timed
    def sum(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        result = np.empty(array.shape)
        self._comm.Allreduce(np.ascontiguousarray(array, np.float64), result)
        return result

    @_timed
    def broadcast(self, value: T, root: int = 0) -> T:
        shared: T = self._large.bcast(value if self.proc == root else None, root)
        return shared

    def gather_all(self, value: T) -> list[T]:
        return self._comm.allgather(value)

    def gather(self, value: T) -> list[T]:
        return self._large.gather(value) or []

    def scatter(self, values: Sequence[T]) -> T:
        mine: T = self._large.scatter(values if self.proc == 0 else None)
        return mine

    @_timed
    def swap(self, values: Sequence[T]) -> list[T]:
        return self._large.alltoall(values)

    @_timed
    def swap_rows(self, sent: NDArray[Any], sent_counts: list[int], received: NDArray[Any], counts: list[int]) -> None:
        row = MPI.BYTE.Create_contiguous(sent.shape[1] * sent.itemsize).Commit()  # counts of rows stay under 2^31
        self._comm.Alltoallv(
            (sent, (sent_counts, [0, *accumulate(sent_counts[:-1])]), row),
            (received, (counts, [0, *accumulate(counts[:-1])]), row),
        )
        row.Free()

    def read_part(self, stored: Stored, part: DensePart) -> None:
        if isinstance(stored, RawArray):
            mpi_io.read_part(self, self._comm, stored, part)
        else:
            super().read_part(stored, part)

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
            self._comm.Free()
            self._roll.Free()

    def _roll_call(self, name: str, error: BaseException | None = None) -> None:
        """Check that all procs are doing the same thing. One that has failed waits only briefly, then ends the job."""
        code = int.from_bytes(name.encode()[:7])
        extremes = np.array([code, -code], np.int64)
        try:
            request = self._roll.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX)
            if not self._await(request, Patience(GRACE_SECONDS if error else None)):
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

    def _await(self, request: MPI.Request, patience: Patience) -> bool:
        self._requests.append(request)  # an abandoned request must keep its buffer
        while not request.Test():
            if patience.spent:
                return False
            if patience.waited > 1e-4:
                patience.nap()
        self._requests.pop()
        return True

    def _abort(self, error: BaseException) -> NoReturn:
        try:
            if self.last_words:
                self.last_words(error)
            if isinstance(error, Exception) and not isinstance(error, ShmBridgeError):
                traceback.print_exception(error)
            print(f"shmbridge: proc {self.proc} ends the job: {describe(error)!r}", file=sys.stderr, flush=True)
        finally:
            MPI.COMM_WORLD.Abort(2 if isinstance(error, InputError) else 1)


def library_name() -> str:
    return " ".join(MPI.Get_library_version().splitlines()[0].split(",")[0].strip("\0").split())
