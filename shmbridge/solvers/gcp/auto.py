"""What runs for GCP's losses when no method is named: it begins at the default fit of a kindred loss."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import cast

from shmbridge.errors import NoRoomError
from shmbridge.kernels.losses import loss_named
from shmbridge.solvers.cp.als import ALS, AlsOptions
from shmbridge.solvers.cp.apr import APR, MAX_RANK, AprOptions
from shmbridge.solvers.gcp.gcp import Gcp, GcpOptions
from shmbridge.solvers.method import Figures, Task
from shmbridge.solvers.options import Options
from shmbridge.tensor import Model

START_ITERATIONS = 150  # wide ones included; they cost about as much as a few epochs


class BestGcp(Gcp):
    def __init__(self, task: Task[GcpOptions]) -> None:
        super().__init__(task)
        self._task = task

    def iterations(self) -> Iterator[Figures | None]:
        if not self._task.has_guess and (kindred := _kindred(self._options)):
            with suppress(NoRoomError):
                yield from self._start_from(kindred)
        yield from super().iterations()

    def _start_from(self, kindred: Options) -> Iterator[Figures]:
        solver = kindred.method.solver_for(Task(self._task.tensor, kindred, self._task.engine))
        for _ in islice(solver.iterations(), START_ITERATIONS):
            yield {}
        data, model = self.work.data, cast(Model, solver.model())
        mean = data.sum_of_magnitudes / data.scale / self._task.tensor.cells
        self._begin_at(None if self.work.tensor.team.proc else model, self._options.loss.link(mean) / mean)
        self.ran = {"start": kindred.loss.name}


def _kindred(options: GcpOptions) -> Options | None:
    """Least squares would spend components on the outliers that Huber's loss ignores, and a log scale has no kin."""
    loss = options.loss
    shared = {name: getattr(options, name) for name in ("rank", "seed", "dtype", "memory", "is_named")}
    if not loss.built_in or options.rank > MAX_RANK:
        return None
    if options.is_least_squares:
        return AlsOptions(ALS, nonneg=options.nonneg, **shared)
    if loss.bounds[0] == 0:
        return AprOptions(APR, loss=loss if loss.needs_listed_cells else loss_named("poisson"), **shared)
    return None
