"""Define the team, which is the procs that work together, and the collective operations that it offers.

`Team` is the team of one process, for which those operations are trivial. `mpi.MpiTeam` carries them out over MPI.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import PeerError, ShmBridgeError, describe
from shmbridge.polling import Poller
from shmbridge.tensor import DensePart, Stored

T = TypeVar("T")
Messages = Sequence[tuple[int, NDArray[Any]]]  # pairs of the proc at the other end and a contiguous array


class Team:
    """A Team is the `size` procs that work together, among which this one has the number `proc`.

    Its methods are collective unless they say otherwise: all procs must call them, and in the same order. Their
    docstrings describe a team of any size, while the code here is that for one process alone.
    """

    proc = 0
    size = 1
    seconds_communicating = 0.0  # spent in communication, which includes waiting for other procs
    before_abort: Callable[[BaseException], None] | None = None  # called before an error ends this proc abruptly

    @property
    def node(self) -> "Team":
        """Return the team of the procs that can share memory with this one. Only the first use is collective."""
        return self

    def barrier(self) -> None:
        """Wait for all procs. What one wrote to shared memory before the barrier, the others see after it."""

    def any(self, flag: object) -> bool:
        """Return whether `flag` is true on any proc."""
        return bool(flag)

    def sum(self, array: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the sum of all procs' arrays to each of them. For one process, that is `array` itself."""
        return array

    def broadcast(self, value: T, root: int = 0) -> T:
        """Return the `value` of proc `root` to every proc."""
        return value

    def gather_all(self, value: T) -> list[T]:
        """Return the list of all procs' values to each of them. The values should be small."""
        return [value]

    def gather(self, value: T) -> list[T]:
        """Return the list of all procs' values to proc 0, and an empty list to the others."""
        return [value]

    def scatter(self, values: Sequence[T]) -> T:
        """Return proc 0's ``values[p]`` to each proc p."""
        return values[0]

    def swap(self, values: Mapping[int, T]) -> dict[int, T]:
        """Send ``values[p]`` to each proc p that is a key. Return the values that came, by sender and in that order."""
        return dict(values)

    def trade(self, sent: Messages, received: Messages) -> None:
        """Send the arrays in `sent`, and fill those in `received`.

        The procs must know what to expect of each other. One that has nothing to send or receive need not call this.
        """
        for (_, source), (_, target) in zip(sent, received, strict=True):
            target[...] = source

    def swap_rows(self, sent: NDArray[Any], sent_counts: list[int], received: NDArray[Any], counts: list[int]) -> None:
        """Send ``sent_counts[p]`` rows of `sent` to each proc p, and fill ``counts[p]`` rows of `received` from it.

        The rows of both matrices are grouped by proc. The rules are those of `trade`.
        """
        self.trade(_by_proc(sent, sent_counts), _by_proc(received, counts))

    def _await_any(self, has_news: Callable[[], object]) -> None:
        """Wait until `has_news` returns true on some proc. Meanwhile, no proc sends messages or keeps a core busy."""
        poller = Poller()
        while not has_news():
            poller.nap()

    def await_change(self, look: Callable[[], object], seen: object) -> None:
        """Wait until, on some proc, `look` returns something other than what that proc has `seen`.

        An error in `look` counts as a change, so that the caller looks again and meets the error itself.
        """

        def has_changed() -> bool:
            try:
                return look() != seen
            except Exception:
                return True

        self._await_any(has_changed)

    def read_part(self, stored: Stored, part: DensePart) -> None:
        """Fill a part with its box of the `stored` array. The part must count from 0, and have the file's order."""
        with self.together():
            for box, values in stored.pieces(part.box):
                part.within(box).values[...] = values

    def write_at(self, path: str, pieces: Sequence[tuple[int, NDArray[Any]]]) -> str | None:
        """Write contiguous arrays, each at its offset in bytes, into a file that exists.

        Return the reason if this proc failed, and otherwise None.
        """
        raise NotImplementedError("one process writes its files whole")

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Guard a block with collective calls in it, which carries out the public operation with this `name`.

        No proc is left hanging if another raises in the block, or begins a different operation.
        """
        yield

    def leave(self, error: BaseException | None = None) -> None:
        """End this proc's part in the team, perhaps because of an `error`. No call may follow."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.leave(error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Guard a block with no collective calls in it. If it raises on any proc, it raises on all.

        A proc that failed raises its own error, and the others raise that of the first proc that failed.
        """
        # Both paths make the same collective calls: `any`, and then `gather_all` if some proc failed.
        try:
            yield
        except Exception as error:
            self.any(True)
            self.gather_all(self.portable(error))
            raise
        if self.any(False):
            errors = self.gather_all(cast(ShmBridgeError | None, None))
            raise next(error for error in errors if error)

    def on_first(self, action: Callable[[], T], root: int = 0) -> T:
        """Run `action` on proc `root` alone, and give its result or its error to all."""
        result: Any = None
        with self.together():
            if self.proc == root:
                result = action()
        shared: T = self.broadcast(result, root)
        return shared

    def portable(self, error: BaseException) -> ShmBridgeError:
        """Return the error for the other procs to raise in place of this proc's `error`. This is not collective."""
        shared = copy.copy(error) if isinstance(error, ShmBridgeError) else PeerError(describe(error))
        if shared.proc is None:
            shared.proc = self.proc
            shared.add_note(f"raised on proc {self.proc}")
        return shared


def _by_proc(rows: NDArray[Any], counts: list[int]) -> Messages:
    """Cut `rows` into a message of ``counts[p]`` rows for each proc p, and leave out the empty messages."""
    messages = []
    start = 0
    for proc, count in enumerate(counts):
        if count:
            messages.append((proc, rows[start : start + count]))
            start += count
    return messages
