"""Carry out a team's collective operations over an MPI communicator. Importing this module starts MPI."""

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
from shmbridge.polling import Poller
from shmbridge.tensor import DensePart, Stored

T = TypeVar("T")
Call = TypeVar("Call", bound=Callable[..., Any])

LONGEST_MESSAGE = 1 << 30  # bytes, since MPI-3 counts them in 31 bits
_SPIN_SECONDS = 1e-4  # a wait polls for so long before it begins to nap, since the shortest nap takes as long

# Each kind of message between two procs has its own tag, so that none is taken for another kind.
_SWAP_TAG = 0
_TRADE_TAG = 1
_NEWS_TAG = 2

_unfinished_requests: list[MPI.Request] = []  # a request that is abandoned stays here, since it must keep its buffer


def _timed(method: Call) -> Call:
    """Make a method add its time to the whole team's `seconds_communicating`."""

    @functools.wraps(method)
    def timed(team: "MpiGroup", *arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        result = method(team, *arguments, **keywords)
        team.whole.seconds_communicating += time.perf_counter() - began
        return result

    return cast(Call, timed)


class MpiGroup(Team):
    """An MpiGroup is the procs of one communicator. It does not guard against their failures, as `MpiTeam` does."""

    def __init__(self, comm: MPI.Intracomm, whole: Team | None = None) -> None:
        """Take over `comm`, which `free` will free. The group of one node is given the `whole` team that it is in."""
        self.proc = comm.rank
        self.size = comm.size
        self.whole = whole or self
        self._comm = comm
        self._large_comm = pkl5.Intracomm(comm)  # it passes objects of over 2 GiB on MPI-3 libraries too
        self._node: Team | None = None

    @property
    def node(self) -> Team:
        if self._node is None:
            self._node = self._find_node()
        return self._node

    def _find_node(self) -> Team:
        """Return the group of the procs on this node, or a team of one if they cannot share memory."""
        identity = node_memory.node_identity()
        first_proc = self.gather_all(identity).index(identity)
        group = MpiGroup(cast(MPI.Intracomm, self._comm.Split(first_proc, self.proc)), self)
        if group.size > 1 and node_memory.can_share(group):
            return group
        group.free()
        return Team()

    def free(self) -> None:
        """Free the communicator, and that of the node's group if there is one."""
        if isinstance(self._node, MpiGroup):
            self._node.free()
        self._comm.Free()

    @_timed
    def barrier(self) -> None:
        self._comm.Barrier()

    def any(self, flag: object) -> bool:
        flags = np.array([bool(flag)], np.int32)
        self._comm.Allreduce(MPI.IN_PLACE, flags, MPI.MAX)
        return bool(flags[0])

    @_timed
    def sum(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        result = np.empty(array.shape)
        self._comm.Allreduce(np.ascontiguousarray(array, np.float64), result)
        return result

    @_timed
    def broadcast(self, value: T, root: int = 0) -> T:
        shared: T = self._large_comm.bcast(value if self.proc == root else None, root)
        return shared

    def gather_all(self, value: T) -> list[T]:
        return self._comm.allgather(value)

    def gather(self, value: T) -> list[T]:
        return self._large_comm.gather(value) or []

    def scatter(self, values: Sequence[T]) -> T:
        own: T = self._large_comm.scatter(values if self.proc == 0 else None)
        return own

    @_timed
    def swap(self, values: Mapping[int, T]) -> dict[int, T]:
        # First each proc tells every other, in one byte, whether to expect a value from it.
        sends_to = np.zeros(self.size, np.uint8)
        sends_to[list(values)] = 1
        receives_from = np.zeros(self.size, np.uint8)
        self._comm.Alltoall(sends_to, receives_from)
        comm = self._large_comm
        requests = [comm.isend(value, proc, _SWAP_TAG) for proc, value in values.items() if proc != self.proc]
        received = {}
        for proc in np.flatnonzero(receives_from).tolist():
            received[proc] = values[proc] if proc == self.proc else comm.recv(source=proc, tag=_SWAP_TAG)
        pkl5.Request.waitall(requests)
        return received

    @_timed
    def trade(self, sent: Messages, received: Messages) -> None:
        requests = []
        for proc, array in received:
            for piece in _in_messages(array):
                requests.append(self._comm.Irecv(piece, proc, _TRADE_TAG))
        for proc, array in sent:
            for piece in _in_messages(array):
                requests.append(self._comm.Isend(piece, proc, _TRADE_TAG))
        MPI.Request.Waitall(requests)

    def _await_any(self, has_news: Callable[[], object]) -> None:
        """Wait until some proc has news. That proc tells proc 0, which wakes all the others."""
        token = np.zeros(1, np.uint8)  # a message whose content does not matter
        has_told = np.zeros(self.size, np.int8)
        if self.proc == 0:
            requests = self._await_news_and_wake_others(has_news, token)
        else:
            requests = self._tell_news_and_await_waking(has_news, token)
            has_told[self.proc] = len(requests)
        # Several procs may have had news at once. Proc 0 must learn which, and receive all of their messages.
        self.await_request(self._comm.Iallreduce(MPI.IN_PLACE, has_told), Poller())
        if self.proc == 0:
            for proc in np.flatnonzero(has_told).tolist():
                self._comm.Recv(token.copy(), proc, _NEWS_TAG)
        MPI.Request.Waitall(requests)
        self._comm.Barrier()  # or the next wait's news could pass for these

    def _await_news_and_wake_others(
        self, has_news: Callable[[], object], token: NDArray[np.uint8]
    ) -> list[MPI.Request]:
        """Do proc 0's part of `_await_any`, and return the requests of the messages that it sent."""
        poller = Poller()
        while not (self._comm.Iprobe(tag=_NEWS_TAG) or has_news()):
            poller.nap()
        return [self._comm.Isend(token, proc, _NEWS_TAG) for proc in range(1, self.size)]

    def _tell_news_and_await_waking(
        self, has_news: Callable[[], object], token: NDArray[np.uint8]
    ) -> list[MPI.Request]:
        """Do another proc's part of `_await_any`, and return the request of its one message if it sent that."""
        poller = Poller()
        requests: list[MPI.Request] = []
        while not self._comm.Iprobe(tag=_NEWS_TAG):
            if not requests and has_news():
                requests.append(self._comm.Isend(token, 0, _NEWS_TAG))
            poller.nap()
        self._comm.Recv(token.copy(), 0, _NEWS_TAG)
        return requests

    def await_request(self, request: MPI.Request, poller: Poller) -> bool:
        """Wait for a request, and return whether it completed before the `poller` timed out.

        Unlike MPI's own wait, this keeps no core busy, and signals can interrupt it.
        """
        _unfinished_requests.append(request)
        while not request.Test():
            if poller.timed_out:
                return False
            if poller.waited > _SPIN_SECONDS:
                poller.nap()
        _unfinished_requests.pop()
        return True

    def read_part(self, stored: Stored, part: DensePart) -> None:
        if isinstance(stored, RawArray):
            mpi_io.read_part(self, self._comm, stored, part)
        else:
            super().read_part(stored, part)

    def write_at(self, path: str, pieces: Sequence[tuple[int, NDArray[Any]]]) -> str | None:
        writes = []
        for offset, array in pieces:
            for number, data in enumerate(_in_messages(array)):
                writes.append((offset + number * LONGEST_MESSAGE, data))
        return mpi_io.write_at(self, self._comm, path, writes)


def _in_messages(array: NDArray[Any]) -> Iterator[NDArray[np.uint8]]:
    """Return views of a contiguous array's bytes, each short enough for one message."""
    assert array.flags.c_contiguous
    data = array.reshape(-1).view(np.uint8)
    return (data[start : start + LONGEST_MESSAGE] for start in range(0, data.size, LONGEST_MESSAGE))
