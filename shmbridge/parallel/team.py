"""The procs that work together. `Team` is one process alone; `mpi.MpiTeam` gives the same verbs over MPI."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import PeerError, ShmBridgeError, describe
from shmbridge.tensor import DensePart, Stored

T = TypeVar("T")


class Team:
    """Every method is collective."""

    proc = 0
    size = 1
    seconds_talking = 0.0  # in sums, broadcasts and swaps, waits for other procs included
    last_words: Callable[[BaseException], None] | None = None  # called before an error ends this proc abruptly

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

    def swap(self, values: Sequence[T]) -> list[T]:
        """Send ``values[p]`` to proc p; return what each proc sent here."""
        return list(values)

    def swap_rows(self, sent: NDArray[Any], sent_counts: list[int], received: NDArray[Any], counts: list[int]) -> None:
        """`swap` for the rows of two matrices, grouped by proc."""
        received[:] = sent

    def read_part(self, stored: Stored, part: DensePart) -> None:
        """Fill a 0-based part, which is in the file's order, with its box of the file's array."""
        with self.together():
            for box, values in stored.pieces(part.box):
                part.within(box).values[...] = values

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
            self.gather_all(self.portable(error))
            raise
        for failure in self.gather_all(None):
            if failure is not None:
                raise failure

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
