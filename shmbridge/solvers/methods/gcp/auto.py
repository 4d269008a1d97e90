"""What runs for GCP's losses when no method is named: those with non-negative factors begin at a Poisson fit."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import cast

from shmbridge.errors import NoRoomError
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.task.method import Figures, Task, solver_for
from shmbridge.solvers.methods.apr.method import APR, MAX_RANK, AprOptions
from shmbridge.solvers.methods.gcp.gcp import Gcp
from shmbridge.solvers.methods.gcp.method import GcpOptions

START_ITERATIONS = 150  # wide ones included; they cost about as much as a few epochs


class BestGcp(Gcp):
    """Least squares is no start for Huber's loss: it would spend components on the outliers."""

    def __init__(self, task: Task[GcpOptions]) -> None:
        super().__init__(task)
        self._task = task

    def iterations(self) -> Iterator[Figures | None]:
        options, loss = self._options, self._options.loss
        is_kindred = loss.has_positive_model and not APR.understands("loss", loss)
        if is_kindred and not self._task.has_guess and options.rank <= MAX_RANK:
            with suppress(NoRoomError):
                yield from self._start_by_poisson()
        yield from super().iterations()

    def _start_by_poisson(self) -> Iterator[Figures]:
        tensor, data, options = self._task.tensor, self.work.data, self._options
        shared = {
            name: getattr(options, name)
            for name in ("rank", "seed", "dtype", "memory", "max_iters", "prior", "is_named")
        }
        solver = solver_for(Task(tensor, AprOptions(APR, loss=APR.default_loss, **shared), self._task.engine))
        for _ in islice(solver.iterations(), min(START_ITERATIONS, 2 * options.max_iters)):
            yield {}
        model, mean = cast(Striped, solver.model()), data.sum_of_magnitudes / data.scale / tensor.cells
        self._begin_at(model, options.loss.link(mean) / mean)
        self.ran = {"start": "poisson"}
