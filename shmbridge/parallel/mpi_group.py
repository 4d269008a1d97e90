"""A team's verbs over an MPI communicator. Importing this module starts MPI."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5
from numpy.typing import NDArray

from shmbridge.formats.arrays.npy import RawArray
from shmbridge.parallel import mpi_io, node_memory
from shmbridge.parallel.team import Messages, Team
from shmbridge.polling import Patience
from shmbridge.tensor import DensePart, Stored

T = TypeVar("T")
Call = TypeVar("Call", bound=Callable[..., Any])

LONGEST_MESSAGE = 1 << 30  # bytes, since MPI-3 counts them in 31 bits
SWAP, TRADE, NEWS = range(3)  # tags


def _timed(method: Call) -> Call:
    @functools.wraps(method)
    def timed(team: "MpiGroup", *arguments: Any) -> Any:
        began = time.perf_counter()
        result = method(team, *arguments)
        team.whole.seconds_talking += time.perf_counter() - began
        return result

    return cast(Call, timed)


class MpiGroup(Team):
    def __init__(self, comm: MPI.Intracomm, whole: Team | None = None) -> None:
        """It takes `comm` for its own. A node's group is part of a `whole` team."""
        self.proc, self.size, self.whole = comm.rank, comm.size, whole or self
        self._comm, self._node = comm, cast(Team | None, None)
        self._large = pkl5.Intracomm(comm)  # passes 2 GiB on MPI-3 libraries too

    @property
    def node(self) -> Team:
        if self._node is None:
            first = self.gather_all(place := node_memory.place()).index(place)
            group = MpiGroup(cast(MPI.Intracomm, self._comm.Split(first, self.proc)), self)
            if group.size > 1 and node_memory.can_share(group):
                self._node = group
            else:
                group.free()
                self._node = Team()
        return self._node

    def free(self) -> None:
        if isinstance(self._node, MpiGroup):
            self._node.free()
        self._comm.Free()

    @_timed
    def barrier(self) -> None:
        self._comm.Barrier()

    def any(self, flag: object) -> bool:
        self._comm.Allreduce(MPI.IN_PLACE, flags := np.array([bool(flag)], np.int32), MPI.MAX)
        return bool(flags[0])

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
    def swap(self, values: Mapping[int, T]) -> dict[int, T]:
        """One byte for each proc tells it whom to expect."""
        sends, comes = np.zeros((2, self.size), np.uint8)
        sends[list(values)] = 1
        self._comm.Alltoall(sends, comes)
        requests = [self._large.isend(value, proc, SWAP) for proc, value in values.items() if proc != self.proc]
        senders = np.flatnonzero(comes).tolist()
        received = {p: values[p] if p == self.proc else self._large.recv(source=p, tag=SWAP) for p in senders}
        pkl5.Request.waitall(requests)
        return received

    @_timed
    def trade(self, sent: Messages, received: Messages) -> None:
        requests = [self._comm.Irecv(piece, proc, TRADE) for proc, array in received for piece in _pieces(array)]
        requests += [self._comm.Isend(piece, proc, TRADE) for proc, array in sent for piece in _pieces(array)]
        MPI.Request.Waitall(requests)

    def _await_any(self, has_news: Callable[[], object]) -> None:
        """Whoever has news tells proc 0, which wakes the others."""
        comm, patience, nothing, requests = self._comm, Patience(), np.zeros(1, np.uint8), list[MPI.Request]()
        while not (comm.Iprobe(tag=NEWS) or (not self.proc and has_news())):
            if self.proc and not requests and has_news():
                requests.append(comm.Isend(nothing, 0, NEWS))
            patience.nap()
        if self.proc:
            comm.Recv(nothing.copy(), 0, NEWS)
        told = np.zeros(self.size, np.int8)
        told[self.proc] = len(requests)
        requests += [comm.Isend(nothing, proc, NEWS) for proc in range(1, 0 if self.proc else self.size)]
        self.await_request(comm.Iallreduce(MPI.IN_PLACE, told), Patience())
        for proc in () if self.proc else np.flatnonzero(told).tolist():
            comm.Recv(nothing.copy(), proc, NEWS)
        MPI.Request.Waitall(requests)
        comm.Barrier()  # or the next wait's news could pass for these

    def await_request(self, request: MPI.Request, patience: Patience) -> bool:
        """Without spinning, and so that signals can interrupt it."""
        _pending.append(request)
        while not request.Test():
            if patience.spent:
                return False
            if patience.waited > 1e-4:
                patience.nap()
        _pending.pop()
        return True

    def read_part(self, stored: Stored, part: DensePart) -> None:
        if isinstance(stored, RawArray):
            mpi_io.read_part(self, self._comm, stored, part)
        else:
            super().read_part(stored, part)

    def write_at(self, path: str, pieces: Sequence[tuple[int, NDArray[Any]]]) -> str | None:
        chunks = [
            (offset + n * LONGEST_MESSAGE, each) for offset, array in pieces for n, each in enumerate(_pieces(array))
        ]
        return mpi_io.write_at(self, self._comm, path, chunks)


_pending: list[MPI.Request] = []  # a request that is abandoned must keep its buffer


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    assert array.flags.c_contiguous
    data = array.reshape(-1).view(np.uint8)
    return (data[start : start + LONGEST_MESSAGE] for start in range(0, data.size, LONGEST_MESSAGE))
