"""Define what the producer's and the consumer's ends of a shared tensor have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from shmbridge.errors import ShmBridgeError
from shmbridge.parallel.team import Team


class Endpoint:
    """An Endpoint is one end of a shared tensor, which belongs to a team of procs and is closed exactly once.

    Use it in a ``with`` statement, which closes it.
    """

    def __init__(self, team: Team) -> None:
        self.team = team
        self._closed = False

    def _release(self, error: BaseException | None) -> None:
        """Give up what this end holds, and wait for the other procs to leave. `error` is what was given to `close`."""
        raise NotImplementedError

    def close(self, error: BaseException | None = None) -> None:
        """Close this end of the shared tensor. Views of the parts stay valid, and a second call does nothing.

        If an exception is the reason to close, pass it as `error`. With several procs, all must call this.
        """
        if not self._closed:
            self._closed = True
            self._release(error)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """Close this end if the block raises, and otherwise leave it open."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    @contextmanager
    def operation(self, name: str) -> Iterator[None]:
        """Guard the collective call with this `name`, as `Team.operation` does. Refuse it if this end is closed."""
        if self._closed:
            raise ShmBridgeError(f"cannot {name}: the shared tensor is closed")
        with self.team.operation(name):
            yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self.close(None if is_clean_exit else error)
