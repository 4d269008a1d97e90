"""The procs that work together. `Team` is one process alone; `mpi.MpiTeam` gives the same verbs over MPI."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import PeerError, ShmBridgeError, describe
from shmbridge.polling import Patience
from shmbridge.tensor import DensePart, Stored

T = TypeVar("T")
Messages = Sequence[tuple[int, NDArray[Any]]]  # contiguous arrays, each with the proc at the other end


class Team:
    """Every method is collective."""

    proc = 0
    size = 1
    seconds_talking = 0.0  # in sums, broadcasts and swaps, waits for other procs included
    last_words: Callable[[BaseException], None] | None = None  # called before an error ends this proc abruptly

    @property
    def node(self) -> "Team":
        """The procs that can share memory with this one. Collective when it is first wanted."""
        return self

    def barrier(self) -> None:
        """What a proc wrote to shared memory before it, the others see after it."""

    def any(self, flag: object) -> bool:
        return bool(flag)

    def sum(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        return array

    def broadcast(self, value: T, root: int = 0) -> T:
        return value

    def gather_all(self, value: T) -> list[T]:
        """For small values."""
        return [value]

    def gather(self, value: T) -> list[T]:
        """To proc 0; the others get an empty list."""
        return [value]

    def scatter(self, values: Sequence[T]) -> T:
        """From proc 0."""
        return values[0]

    def swap(self, values: Mapping[int, T]) -> dict[int, T]:
        """Send ``values[p]`` to proc p, and nothing to the others. Returns what came, in the order of the senders."""
        return dict(values)

    def trade(self, sent: Messages, received: Messages) -> None:
        """Among procs that know what to expect of each other. No others need call it."""
        for (_, source), (_, target) in zip(sent, received, strict=True):
            target[...] = source

    def swap_rows(self, sent: NDArray[Any], sent_counts: list[int], received: NDArray[Any], counts: list[int]) -> None:
        """`trade` the rows of two matrices, which are grouped by proc."""
        self.trade(_by_proc(sent, sent_counts), _by_proc(received, counts))

    def _await_any(self, has_news: Callable[[], object]) -> None:
        """Until some proc has news. None talks or spins meanwhile."""
        patience = Patience()
        while not has_news():
            patience.nap()

    def await_change(self, look: Callable[[], object], seen: object) -> None:
        """Until some proc finds other than it has `seen`. A `look` that fails counts, for the caller to repeat."""

        def has_changed() -> bool:
            try:
                return look() != seen
            except Exception:
                return True

        self._await_any(has_changed)

    def read_part(self, stored: Stored, part: DensePart) -> None:
        """Fill a 0-based part, which is in the file's order, with its box of the file's array."""
        with self.together():
            for box, values in stored.pieces(part.box):
                part.within(box).values[...] = values

    def write_at(self, path: str, pieces: Sequence[tuple[int, NDArray[Any]]]) -> str | None:
        """Contiguous arrays at their offsets in a file that exists. Returns why this proc failed, if it did."""
        raise NotImplementedError("one process writes its files whole")

    @contextmanager
    def verb(self, name: str) -> Iterator[None]:
        """A block with collective calls in it. No proc is left hanging if another raises or does something else."""
        yield

    def leave(self, error: BaseException | None = None) -> None:
        """The team's last call."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.leave(error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block with no collective calls in it. If it raises on any proc, it raises on all."""
        try:
            yield
        except Exception as error:
            self.any(True)
            self.gather_all(self.portable(error))
            raise
        if self.any(False):
            raise next(filter(None, self.gather_all(cast(ShmBridgeError | None, None))))

    def on_first(self, action: Callable[[], T], root: int = 0) -> T:
        """Run `action` on one proc, and give its result or its error to all."""
        result: Any = None
        with self.together():
            if self.proc == root:
                result = action()
        shared: T = self.broadcast(result, root)
        return shared

    def portable(self, error: BaseException) -> ShmBridgeError:
        """What the other procs raise in place of `error`."""
        shared = copy.copy(error) if isinstance(error, ShmBridgeError) else PeerError(describe(error))
        if shared.proc is None:
            shared.proc = self.proc
            shared.add_note(f"raised on proc {self.proc}")
        return shared


def _by_proc(rows: NDArray[Any], counts: list[int]) -> Messages:
    ends = enumerate(zip(counts, accumulate(counts), strict=True))
    return [(proc, rows[stop - count : stop]) for proc, (count, stop) in ends if count]
