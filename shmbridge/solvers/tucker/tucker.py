"""Tucker models by HOOI (De Lathauwer, De Moor and Vandewalle 2000), which improves one factor at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Protocol, Self

from shmbridge.errors import InputError, spelled
from shmbridge.solvers.method import Figures, Method, Solver, Task
from shmbridge.solvers.options import DEFAULT_RANK, MaxIters, Memory
from shmbridge.solvers.settings import RANKS, Setting, Settings
from shmbridge.solvers.tucker.options import TruncationOptions
from shmbridge.tensor import Matrix, Shape, TuckerModel
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.tucker import in_standard_form

MOST_CORE_CELLS = 1 << 22  # for a sparse tensor, where each thread has a core of its own
SETTLED = 1e-5  # an iteration's gain, over the smaller of the sums of squares that are kept and lost
ROUNDING = 1e-14  # of what is kept

_RANK = Setting(RANKS, "R", "One for all modes, or one for each.", carries=lambda rank: isinstance(rank, int))


@dataclass(frozen=True)
class TuckerOptions(TruncationOptions):
    rank: Annotated[int, _RANK] = DEFAULT_RANK
    max_iters: MaxIters = 1000
    memory: Memory = None
    mode_ranks: tuple[int, ...] = ()

    @classmethod
    def of(cls, **values: Any) -> Self:
        cls.check_tol(values)
        if isinstance(values.get("rank"), dict):
            raise InputError("the method tucker takes one rank, or a list with one for each mode")
        if isinstance(values.get("rank"), list):
            values["mode_ranks"] = tuple(values.pop("rank"))
        return cls(**values)

    @staticmethod
    def rank_beside_guess(ranks: object, values: Settings) -> Any:
        """Other ranks take the guess's first vectors, or get more."""
        return values.get("rank", None if values.get("tol") else RANKS("rank", ranks))

    @property
    def stops_when_settled(self) -> bool:
        return self.tol is None

    @property
    def plain_rank(self) -> int | list[int] | None:
        return None if self.tol else list(self.mode_ranks) or self.rank

    def ranks_within(self, lengths: Shape) -> list[int]:
        """A mode has no use for more vectors than its length, or than the product of the other ranks."""
        ranks = list(map(min, self.mode_ranks or [self.rank] * len(lengths), lengths))
        return [min(rank, math.prod(ranks) // rank) for rank in ranks]

    def check_suits(self, shape: Shape, is_dense: bool) -> None:
        if len(self.mode_ranks) not in (0, len(shape)):
            found = ",".join(map(str, self.mode_ranks))
            raise InputError(f"tucker takes one rank, or one for each of the {len(shape)} modes; found {found}")
        if is_dense:
            return
        if self.tol:
            raise InputError(f"for a sparse tensor tucker needs {spelled('rank')}; {spelled('tol')} is for dense ones")
        if self.dtype != "float64":
            raise InputError(f"tucker fits a sparse tensor in float64 only; leave out {spelled('dtype')}")
        if math.prod(ranks := self.ranks_within(shape)) > MOST_CORE_CELLS:
            raise InputError(
                f"the core of a sparse tensor has at most {MOST_CORE_CELLS:,} cells, and {format_shape(ranks)} is "
                f"{math.prod(ranks):,}; lower {spelled('rank')}"
            )


class Sweeps(Protocol):
    """The arithmetic for one kind of tensor, whose values count `scale` times. All is collective."""

    scale: float
    start: str
    plan: list[str]
    is_exact: bool  # so that no sweep could tell a gain

    def sweep(self) -> tuple[float, float]:
        """Improve each factor. Returns the sums of squares that the model keeps and loses, alike on all procs."""

    def arrays(self) -> tuple[Matrix, list[Matrix]]:
        """The core and the orthonormal factors, on proc 0."""


class Tucker(Solver):
    def __init__(self, task: Task[TuckerOptions]) -> None:
        from shmbridge.solvers.tucker.dense.sweeps import DenseSweeps
        from shmbridge.solvers.tucker.sparse.sweeps import SparseSweeps

        self._team, self._options = task.tensor.team, task.options
        self._sweeps: Sweeps = DenseSweeps(task) if task.tensor.is_dense else SparseSweeps(task)
        self.plan, self.ran = self._sweeps.plan, {"start": self._sweeps.start}

    def iterations(self) -> Iterator[Figures]:
        options, before = self._options, (-math.inf, math.inf)
        while True:
            kept, lost = self._sweeps.sweep()
            error = math.sqrt(lost / (kept + lost))
            self.figures = {"fit": 1 - error, "error": error}
            yield {"fit": 1 - error}
            gain, before = kept - before[0] if kept < lost else before[1] - lost, (kept, lost)
            is_settled = gain <= max(SETTLED * min(kept, lost), ROUNDING * kept)
            if options.tol or self._sweeps.is_exact or (is_settled and options.stops_when_settled):
                return

    def model(self) -> TuckerModel:
        core, factors = self._sweeps.arrays()
        self.figures["rank"] = self._team.broadcast(list(core.shape))
        if self._team.proc:
            return TuckerModel(None)
        if not self._options.tol:  # whose vectors are in order already, and whose core can be large
            core, factors = in_standard_form(core, factors)
        core /= self._sweeps.scale
        return TuckerModel(core, factors)


TUCKER = Method(
    "tucker",
    "a Tucker model",
    TuckerOptions,
    Tucker,
    family="Tucker",
    takes_guess=True,
    rivals=("rank", "tol"),
)
