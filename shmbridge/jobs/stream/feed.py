"""Define the interface of a source of steps, which a stream takes them from."""

from collections.abc import Callable
from enum import Enum, auto

from shmbridge.errors import InputError
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Model


class Presence(Enum):
    """A Presence says whether a feed has the step that was asked for."""

    HERE = auto()
    SKIPPED = auto()  # The producer left this step out.
    NOT_YET = auto()
    NEVER = auto()  # The feed has ended.


class Feed:
    """A Feed is a source of steps. They are numbered from 0, and asked for in order.

    For each number, the caller calls `find`, then `step` if the step is there, then `commit` and `offer_model`. Every
    method is collective unless it says otherwise.
    """

    run: str  # identifies this source, so that a saved stream can tell whether to go on from where it was in it
    mode: int = 0  # the model's mode that has a row for each step
    mode_name: str | None = None
    count: int | None = None  # the number of steps; it is known for the slices of a tensor, and not for pushed steps

    def recovered_state(self) -> bytes:
        """Return the encoded state of the stream that an earlier consumer left, if any. Only proc 0 gets it."""
        return b""

    def check_follows(self, earlier: Model) -> None:
        """Refuse the model `earlier` if these steps cannot be meant to go on from it. This is not collective."""

    def find(self, number: int) -> Presence:
        """Look for a step, without waiting."""
        raise NotImplementedError

    def await_news(self) -> None:
        """Wait until it is worth looking again for a step that was not there yet."""

    def step(self, number: int) -> Step:
        """Return a step that `find` has found."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise an InputError if the last step was written to since `step` returned it. This is not collective."""

    def refuse(self, number: int, error: InputError) -> None:
        """Deal with a step that is not valid. Raise to end the stream, or return to go on without the step."""
        raise error

    def commit(self, number: int, stream: Stream) -> None:
        """Record that `stream` has dealt with all steps before `number`, so that the source can let them go."""
        stream.unsaved()  # There is no journal to save the records in, so they are dropped before they pile up.

    def offer_model(self, number: int, make_model: Callable[[], Model | None]) -> None:
        """Give the source the model of the steps before `number`, if it wants one. `make_model` is collective."""
