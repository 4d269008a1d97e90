"""What the two ends of a hand-off share: a team, and being closed exactly once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from shmbridge.errors import ShmBridgeError
from shmbridge.parallel.team import Team


class Endpoint:
    def __init__(self, team: Team) -> None:
        self.team = team
        self._closed = False

    def _release(self, error: BaseException | None) -> None:
        """Give up what is held, and wait for the other procs to leave."""
        raise NotImplementedError

    def close(self, error: BaseException | None = None) -> None:
        """Collective. Views of the parts stay valid."""
        if not self._closed:
            self._closed = True
            self._release(error)

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    @contextmanager
    def verb(self, name: str) -> Iterator[None]:
        if self._closed:
            raise ShmBridgeError(f"cannot {name}: the shared tensor is closed")
        with self.team.verb(name):
            yield

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.close(None if isinstance(error, SystemExit) and not error.code else error)
