"""This module says what the supervisor needs of a fit, whether that takes its tensor whole or step by step."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from shmbridge.tensor import Fitted, Labels


class Pause(Protocol):
    """A Pause is a point at which a fit can be stopped, or asked for its model."""

    @property
    def seconds(self) -> float:
        """Return the time spent solving since the last pause."""

    @property
    def ends_iteration(self) -> bool:
        """Return whether the pause comes after an iteration, and not inside one."""


class Progress(Protocol):
    """A Progress is a fit that runs from one pause to the next. Every call is collective."""

    def pauses(self) -> Iterator[Pause]:
        """Solve, and yield wherever `model` may be called."""

    def model(self, stop_reason: str | None) -> Fitted:
        """Return the best model so far. Its report gives `stop_reason`, or if that is None, the fit's own."""


class Peer(Protocol):
    """A Peer is the producer of the data, which may die or change them during the fit."""

    def check_producer(self) -> None:
        """Raise if the producer has died, or has withdrawn the round."""

    def check_unchanged(self) -> None:
        """Raise if the data have been written to since the fit began."""


class Work(NamedTuple):
    """A Work is a fit that is ready to run."""

    progress: Progress
    peer: Peer | None  # checked at each pause
    labels: Labels | None  # for the model, unless it makes its own
