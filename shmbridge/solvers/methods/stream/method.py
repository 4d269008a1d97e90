"""This module declares the method stream and its settings."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from shmbridge.errors import InputError, as_keyword
from shmbridge.solvers.core.task.options import DEFAULT_RANK, Nonneg, Options, Rank
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import MODE, Check, Setting, only

_FRACTION = Check(float, "above 0 and at most 1", lambda value: only(float(value), 0 < float(value) <= 1))

StepMode = Annotated[int | str | None, Setting(MODE, "MODE", "Take this mode's slices one at a time, each once.")]
Forget = Annotated[float, Setting(_FRACTION, "X", "Each step multiplies the weight of those before it by X.")]


@dataclass(frozen=True)
class StreamOptions(Options):
    """StreamOptions are the settings of a CP fit that sees each slice of one mode once, as a step."""

    rank: Rank = DEFAULT_RANK
    stream: StepMode = None  # Once the stream runs, this is the number of the model's mode that counts the steps.
    forget: Forget = 1.0
    nonneg: Nonneg = False

    @classmethod
    def of(cls, **values: Any) -> Self:
        if "stream" not in values:
            raise InputError(f"a stream needs {as_keyword('stream')}, or a producer that pushes its steps")
        if not isinstance(values.get("rank", 0), int):
            raise InputError("a stream has one rank, since it sees each step once; choose it on some of the steps")
        if values.get("dtype", cls.dtype) != "float64":
            raise InputError(
                f"a stream solves in float64, so {as_keyword('dtype', values['dtype'])} does not apply. "
                "Its steps may be float32 all the same"
            )
        return cls(**values)

    @property
    def is_binary(self) -> bool:
        """Return whether the loss is a Bernoulli one, whose mean is the chance of a one."""
        return self.loss.noise.is_binary

    @property
    def is_sampled(self) -> bool:
        """Return whether a step is fitted by a sample of its cells. Only two losses have exact updates."""
        return not self.loss.is_one_of("gaussian", "poisson")


STREAM = Method(
    "stream",
    "CP of steps that are each seen once",
    StreamOptions,
    "shmbridge.solvers.methods.stream.stream:Stream",
    unit="step",
    losses=None,
    grows=True,
    reads_steps=True,
    takes_guess=True,
    kept_from_guess=("loss", "forget", "nonneg"),
    chosen_by="stream",
)
