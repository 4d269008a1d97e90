"""What GCP's epochs work on, on any device: this proc's cells, its factor rows, and their bounds."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Protocol

import numpy as np

from shmbridge.kernels.cpu.cells import fill_table, new_table
from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.device import HOST, Array
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.kernels.thresholds import LIFT
from shmbridge.parallel.exchange import RowExchange
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.sampler import Magnitudes
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.regions import regions_of
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.methods.gcp.method import GcpOptions


class GcpWorkspace:
    """The factors are on the host, with a row for every index that a sample can have. All modes travel as one."""

    def __init__(self, task: Task["GcpOptions"]) -> None:
        self.tensor, self.options = tensor, options = task.tensor, task.options
        self._threads = task.engine.threads
        self.regions, window = regions_of(tensor)
        self.factors = factors = Factors(
            tensor, window, options.rank, options.dtype, options.memory, is_private=task.engine.device is not HOST
        )
        self.magnitudes = Magnitudes(factors)
        with rehearsal():  # the sampler's table, while another proc compiles the survey
            for part in (share.part for share in tensor.shares):
                fill_table(new_table(0), part.coords, factors.shifts(part.base), part.box.starts, part.box.stops)
        self.data = survey(tensor, factors.layout, options.loss, task.engine.threads, self.regions)

        usual = min(3 * tensor.nnz // 1000, 10 * sum(tensor.shape) if tensor.is_dense else tensor.nnz)
        self.samples = options.samples or max(1000, usual)  # per stratum and step
        self.own_samples = -(-self.samples // tensor.team.size)

        firsts = accumulate(tensor.shape, initial=0)
        names = np.concatenate([first + np.arange(*rows) for first, rows in zip(firsts, window, strict=False)])
        rows = np.concatenate([np.arange(span.start, span.stop) for span in map(factors.span, range(len(window)))])
        self.exchange = RowExchange(
            tensor.team, factors.node, names, rows, sum(tensor.shape), factors.columns * factors.dtype.itemsize
        )
        by_mode = np.split(self.exchange.owned, np.searchsorted(self.exchange.owned, factors.offsets[1:]))
        self.owned = [rows - offset for rows, offset in zip(by_mode, factors.offsets, strict=True)]

        self.bounds = np.zeros((2, factors.columns), factors.dtype)  # padding columns stay at 0
        self.bounds[:, : options.rank] = np.reshape(options.bounds, (2, 1))
        self.pull: Callable[[Rows, Indices, int], None] | None = None  # as `SampledPosterior.pull`

        # The entries of counts' factors span many orders of magnitude. A step of one size for all would either leave
        # the large ones where they are, or take small ones to zero, where the slope has no bound. So each moves by a
        # share of itself, but in the published method.
        is_published = (options.is_named or options.device != "cpu") and not task.learns_prior
        self.is_relative = options.loss.has_positive_model and not is_published
        self.typical_entry = 1.0  # for which a rate is the size of a relative step

    def cells(self, samples: int, uses_closed_form: bool = True) -> Cells:
        """Return the cells that count, with so many `samples` for zeros that have no closed form. Collective."""
        return Cells(
            self.tensor,
            self.factors,
            ArrayLoss(self.options.loss),
            self._threads,
            samples=samples,
            seed=self.options.seed,
            regions=self.regions,
            magnitudes=self.magnitudes,
            uses_closed_form=uses_closed_form,
        )

    def keep_from_zero(self) -> None:
        """Bound each component's entries a little above zero, which a relative step could never leave. Collective."""
        factors = self.factors
        sums = [factors.of(mode)[rows].sum(axis=0, dtype=float) for mode, rows in enumerate(self.owned)]
        means = factors.team.sum(np.array(sums)) / np.array(factors.shape)[:, None]
        self.bounds[0] = LIFT * factors.team.broadcast(means.min(axis=0))


class Epochs(Protocol):
    state: tuple[Array, ...]  # on the device: all that there is to save between epochs, beside the workspace's factors
    words: list[str]

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        """One epoch, with pauses. Afterwards the workspace's factors hold its result."""

    def over_entries(self, corrected: bool) -> float:
        """The loss of this proc's stored entries, less that of as many zeros if `corrected`."""
