"""The settings that methods share. Each method adds its own in a subclass, beside its loop."""

from dataclasses import dataclass
from typing import Annotated, Any, Self, cast

from shmbridge.errors import InputError
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import (
    FLAG,
    FLOAT_TYPE,
    MODE,
    RANKS,
    SIZE,
    ZERO_OR_MORE,
    Setting,
    Settings,
    choice,
    whole_number,
)
from shmbridge.tensor import Fitted, Model, Shape
from shmbridge.tensor.losses import GAUSSIAN, Loss

AUTO = "auto"  # in place of a method's name
DEFAULT_RANK = 16
SWEEP_STARTS = 3  # one poor start at the right rank would make a larger one look better
MOST_CELLS_TO_DIVIDE = 1e150  # a model's values are near 1 / cells, so a method that divides by them has a limit

Seed = Annotated[int, Setting(whole_number(0, 2**63 - 1), "S", "Of the random numbers.")]
ThreadCount = Annotated[
    int | None, Setting(whole_number(1, 4096), "T", "Per proc. Default: the usable cores, shared among the procs.")
]
DeviceName = Annotated[
    str, Setting(choice("cpu", "gpu"), "cpu|gpu", "gpu needs the gpu extra. The procs of a node take its GPUs in turn.")
]
Dtype = Annotated[str, Setting(FLOAT_TYPE, "float32|float64", "Of the factors while solving.")]
Rank = Annotated[int, Setting(RANKS, "R", "The model's rank, or a list such as 2,4,8 to choose from.")]
MaxIters = Annotated[int, Setting(whole_number(0, 2**63 - 1), "N", "Iterations, or epochs.")]
Tol = Annotated[float, Setting(ZERO_OR_MORE, "X", "Stop when the components move less. 0 runs every iteration.")]
Memory = Annotated[
    int | None,
    Setting(SIZE, "SIZE", "Per proc, such as 4G: what may be spent on speed, sorted copies of the tensor included."),
]
Starts = Annotated[
    int | None,
    Setting(whole_number(1, 1000), "N", f"Keep the best of N. Default: 1, or {SWEEP_STARTS} with a list of ranks."),
]
Prior = Annotated[
    str, Setting(choice("learned", "none"), "learned|none", "With missing cells: none fits the others plainly.")
]
ScaledMode = Annotated[int | str | None, Setting(MODE, "MODE", "Give each of this mode's slices equal weight.")]
Nonneg = Annotated[bool, Setting(FLAG, "", "Keep the factors non-negative.")]


@dataclass(frozen=True)
class Options:
    """What every fit has. A method takes the fields that are annotated with a `Setting`; the rest stay as they are."""

    method: Method
    is_named: bool = True  # or the method was chosen for its loss
    loss: Loss = GAUSSIAN
    missing: Any = None  # by the time that a fit begins, a `Missing` or "none"
    rank: int = DEFAULT_RANK
    seed: Seed = 0
    max_iters: int = 100
    threads: ThreadCount = None
    device: DeviceName = "cpu"
    dtype: Dtype = "float64"
    memory: int | None = None
    rank_groups: int = 1
    starts: int | None = None
    prior: str = "none"
    constraints: Any = None
    center: int | str | None = None  # by the time that a fit begins, the mode's number, as for `scale`
    scale: int | str | None = None
    stream: int | str | None = None  # the mode whose slices are the steps, for a method that reads steps
    diagnostics: bool = False
    ranks: tuple[int, ...] = ()  # ascending, if `rank` is to be chosen among them

    @classmethod
    def of(cls, **values: Any) -> Self:
        """From settings that were each checked alone. This is the place for rules between them."""
        return cls(**values)

    @staticmethod
    def rank_beside_guess(guess: Fitted, values: Settings) -> Any:
        """A CP `guess` sets the rank, if it suits the checked settings. A list to choose from stays."""
        ranks = cast(Model, guess).rank
        asked = values.get("rank")
        if ranks not in (asked if isinstance(asked, list) else [asked or ranks]):
            raise InputError(f"the initial guess has rank {ranks}, but rank {asked} was asked for")
        return asked or ranks

    def check_suits(self, shape: Shape, is_dense: bool) -> None:
        """Refuse settings that do not go with such a tensor."""

    def ranks_within(self, lengths: Shape) -> list[int]:
        """Return how many columns each factor gets for modes of these `lengths`, at the least."""
        return [min(self.ranks, default=self.rank)] * len(lengths)

    @property
    def error_bound(self) -> float:
        """The relative error that the model is promised to meet, or 0."""
        return 0.0

    @property
    def fixed_modes(self) -> list[Any]:
        """Those whose factors a guess gives for good."""
        return [mode for mode, text in (self.constraints or {}).items() if text == "fixed"]

    @property
    def start_count(self) -> int:
        return self.starts or (SWEEP_STARTS if self.ranks else 1)

    @property
    def stops_when_settled(self) -> bool:
        """And so at a time that nobody knows beforehand."""
        return False

    @property
    def figure(self) -> str:
        """What the fit reports, and is judged by."""
        return self.method.squares_as if self.loss.is_least_squares else "loss"

    @property
    def plain_rank(self) -> int | list[int] | None:
        """As data for a request or a report."""
        return self.rank if "rank" in self.method.settings else None

    def plain(self) -> dict[str, Any]:
        """As data for a report, with the loss and the missing cells by name."""
        method = self.method
        values = {"method": method.name if self.is_named else AUTO} | {
            name: getattr(self, name) for name in method.settings
        }
        values["rank"] = self.plain_rank
        values |= {"missing": getattr(self.missing, "name", self.missing)} if method.takes_missing else {}
        return values | ({"loss": self.loss.name} if self.figure == "loss" else {})


@dataclass(frozen=True)
class CpOptions(Options):
    rank: Rank = DEFAULT_RANK
    max_iters: MaxIters = 10_000
    tol: Tol = 1e-5
    memory: Memory = None
    starts: Starts = None
    prior: Prior = "learned"
    diagnostics: Annotated[bool, Setting(FLAG, "", "Measure what the model explains, in one more pass.")] = True

    @property
    def stops_when_settled(self) -> bool:
        return self.tol > 0

    @classmethod
    def of(cls, **values: Any) -> Self:
        if isinstance(ranks := values.get("rank"), dict):
            raise InputError(f"the method {values['method'].name} takes no rank for each node")
        if isinstance(ranks, list):
            ranks = sorted(set(ranks))
            values |= {"rank": ranks[-1], "ranks": tuple(ranks) if len(ranks) > 1 else ()}
        return cls(**values)
