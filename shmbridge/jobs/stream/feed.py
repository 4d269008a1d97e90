"""What a source of steps must do."""

from collections.abc import Callable
from enum import Enum

from shmbridge.errors import InputError
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Model


class Presence(Enum):
    HERE, SKIPPED, NOT_YET, NEVER = range(4)


class Feed:
    """Steps go by their numbers, from 0, and are asked for in order. Every call is collective unless it says not."""

    run: str  # tells this source from others, so that a stream knows whether to go on from where it was
    mode: int = 0  # the step's, in the model
    mode_name: str | None = None
    count: int | None = None  # of the steps, if that is known

    def recovered(self) -> bytes:
        """On proc 0, the state that an earlier consumer left."""
        return b""

    def check_follows(self, earlier: Model) -> None:
        """Refuse a model that these steps cannot be meant to go on from. Not collective."""

    def find(self, number: int) -> Presence:
        raise NotImplementedError

    def await_news(self) -> None:
        """After a step was not there yet."""

    def step(self, number: int) -> Step:
        """Once it was found to be here."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Of the last step. Not collective."""

    def refuse(self, number: int, error: InputError) -> None:
        """Returns if the stream is to go on without this step."""
        raise error

    def settle(self, number: int, stream: Stream) -> None:
        """The steps before this one are dealt with."""
        stream.unsaved()

    def show(self, number: int, model: Callable[[], Model | None]) -> None:
        """A chance to hand back the model of the steps before this one."""
