"""This module declares the settings that methods share. Each method adds its own in a subclass, beside its record."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Self, cast

from shmbridge.errors import InputError
from shmbridge.solvers.core.penalties.setting import BY_MODE, ByMode, is_bounded, spellings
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

AUTO = "auto"  # the value of `method` that leaves the choice to us
DEFAULT_RANK = 16
DEFAULT_TOL = 1e-5
SWEEP_STARTS = 3  # for the rank that is chosen from a list
# A model's values can be near 1 / cells. For a method that divides by them, this limit keeps the squares in float64.
MOST_CELLS_TO_DIVIDE = 1e150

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
Ridge = Annotated[float, Setting(ZERO_OR_MORE, "X", "Add X times the factors' squared norms to the loss.")]
Constraints = Annotated[ByMode | None, Setting(BY_MODE, "MODE=A+B,...", f"For chosen modes, any of {spellings()}.")]


@dataclass(frozen=True)
class Options:
    """Options are all the settings of one fit, with the defaults filled in.

    Every fit has the fields below. A method takes from the user only those that are annotated with a `Setting`, here
    or in its subclass. The others keep their defaults, so that any code can read them.
    """

    method: Method
    is_named: bool = True  # whether the user named the method; otherwise it was chosen for the loss
    loss: Loss = GAUSSIAN
    missing: Any = None  # By the time that a fit begins, this is a `Missing`, "none" or None.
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
    center: int | str | None = None  # By the time that a fit begins, this is the mode's number, and so is `scale`.
    scale: int | str | None = None
    stream: int | str | None = None  # the mode whose slices are the steps, for a method that reads steps
    diagnostics: bool = False
    ranks: tuple[int, ...] = ()  # ascending, if `rank` is to be chosen among them

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Return the options for settings that were each checked alone. A subclass checks here that they agree."""
        return cls(**values)

    @staticmethod
    def rank_beside_guess(guess: Fitted, values: Settings) -> Any:
        """Return the setting `rank` for a fit from a CP `guess`, with the checked settings `values`.

        A rank that was asked for must be the guess's, and a list of ranks must include it.
        """
        rank = cast(Model, guess).rank
        asked = values.get("rank")
        if asked is None:
            return rank
        allowed = asked if isinstance(asked, list) else [asked]
        if rank not in allowed:
            raise InputError(f"the initial guess has rank {rank}, but rank {asked} was asked for")
        return asked

    def check_suits(self, shape: Shape, is_dense: bool) -> None:
        """Refuse settings that do not go with such a tensor."""

    def dense_copy_for(self, has_missing: bool) -> str | None:
        """Return in words what makes this fit need a dense copy of a sparse tensor, or None if nothing does."""
        if self.center is not None:
            return "`center`"
        if has_missing and "sparse" not in self.method.missing_in:
            return f"with missing cells, {self.method.name}"
        return f"with `tol`, {self.method.name}" if self.error_bound else None

    def is_outdone_on(self, shape: Shape, entries: int, zeros: int) -> bool:
        """Say whether a fit that names no method should go to another, given the stored `entries` and other `zeros`."""
        return False

    def ranks_within(self, lengths: Shape) -> list[int]:
        """Return the fewest columns that each factor gets, for modes of these `lengths`."""
        return [min(self.ranks, default=self.rank)] * len(lengths)

    @property
    def error_bound(self) -> float:
        """Return the relative error that the model is promised to meet, or 0 if there is no such promise."""
        return 0.0

    @property
    def fixed_modes(self) -> list[Any]:
        """Return the modes whose factors stay as the guess has them."""
        return [mode for mode, text in (self.constraints or {}).items() if text == "fixed"]

    @property
    def start_count(self) -> int:
        """Return how many starts are tried for the model that is returned."""
        return self.starts or (SWEEP_STARTS if self.ranks else 1)

    @property
    def stops_when_settled(self) -> bool:
        """Return whether the fit stops on convergence, so that its number of iterations is not known beforehand."""
        return False

    @property
    def figure(self) -> str:
        """Return the name of the figure that the fit reports and is judged by: "fit" or "loss"."""
        return self.method.squares_as if self.loss.is_least_squares else "loss"

    @property
    def plain_rank(self) -> int | list[int] | None:
        """Return the rank as plain data for a request or a report, or None if the fit was given none."""
        return self.rank if "rank" in self.method.settings else None

    def plain(self) -> dict[str, Any]:
        """Return the settings as plain data for a report. The loss and the missing cells appear by name."""
        method = self.method
        values: dict[str, Any] = {"method": method.name if self.is_named else AUTO}
        values |= {name: getattr(self, name) for name in method.settings}
        values["rank"] = self.plain_rank
        if method.takes_missing:
            values["missing"] = getattr(self.missing, "name", self.missing)
        if self.figure == "loss":
            values["loss"] = self.loss.name
        return values


@dataclass(frozen=True)
class CpOptions(Options):
    """CpOptions add what iterative CP methods share: a list of ranks, several starts, and a rule for stopping."""

    rank: Rank = DEFAULT_RANK
    max_iters: MaxIters = 10_000
    tol: Tol = DEFAULT_TOL
    memory: Memory = None
    starts: Starts = None
    prior: Prior = "learned"
    diagnostics: Annotated[bool, Setting(FLAG, "", "Measure what the model explains, in one more pass.")] = True
    patience: int = 50  # the iterations without a gain after which a fit ends although components still drift

    @property
    def stops_when_settled(self) -> bool:
        return self.tol > 0

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Return the options. A list that is given as `rank` becomes `ranks`, and `rank` becomes its largest."""
        asked = values.get("rank")
        if isinstance(asked, dict):
            raise InputError(f"the method {values['method'].name} takes no rank for each node")
        if isinstance(asked, list):
            ranks = tuple(sorted(set(asked)))
            values["rank"] = ranks[-1]
            values["ranks"] = ranks if len(ranks) > 1 else ()
        return cls(**values)


@dataclass(frozen=True)
class ConstrainedOptions(CpOptions):
    """ConstrainedOptions add the bounds, the penalties and the constraints by mode that a row solve can take."""

    nonneg: Nonneg = False
    ridge: Ridge = 0.0
    constraints: Constraints = None  # keyed by mode number once a fit begins

    @classmethod
    def of(cls, **values: Any) -> Self:
        options = super().of(**values)
        if options.fixed_modes and options.start_count > 1:
            raise InputError("a fixed mode comes from the guess, so there can be only one rank and one start")
        if options.fixed_modes:
            return replace(options, prior="none")
        return options

    def bounds(self, order: int) -> list[bool]:
        """Return, for each of `order` modes, whether its factor must stay at zero or above."""
        constraints = self.constraints or {}
        return [self.nonneg or is_bounded(constraints.get(mode)) for mode in range(order)]

    def check_guess(self, has_guess: bool) -> None:
        """Refuse a fixed mode without a guess."""
        if self.fixed_modes and not has_guess:
            raise InputError("a fixed mode keeps its factor from a guess, so give one as `init`")
