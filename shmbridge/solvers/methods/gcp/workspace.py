"""This module holds what GCP's epochs work on, on any device: this proc's cells, its factor rows and their bounds."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Protocol

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.cpu.nonzeros.cells import fill_table, new_table
from shmbridge.kernels.device import HOST, Array
from shmbridge.kernels.runtime.compiler import rehearsal
from shmbridge.kernels.thresholds import LIFT
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.cells import Cells
from shmbridge.solvers.core.cells.sampler import Magnitudes
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.regions import regions_of
from shmbridge.solvers.core.survey import survey
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.gcp.method import GcpOptions


class GcpWorkspace:
    """A GcpWorkspace keeps its factors on the host, with a row for every index that a sample can have."""

    def __init__(self, task: Task[GcpOptions]) -> None:
        self.tensor = tensor = task.tensor
        self.options = options = task.options
        self._threads = task.engine.threads
        self.regions, window = regions_of(tensor)
        is_on_gpu = task.engine.device is not HOST
        self.factors = Factors(tensor, window, options.rank, options.dtype, options.memory, is_private=is_on_gpu)
        factors = self.factors
        self.magnitudes = Magnitudes(factors)
        with rehearsal():  # so that one proc compiles the sampler's table while another compiles the survey
            for part in (share.part for share in tensor.shares):
                fill_table(new_table(0), part.coords, factors.shifts(part.base), part.box.starts, part.box.stops)
        self.data = survey(tensor, factors.layout, options.loss, self._threads, self.regions)

        self.samples = options.samples or _default_samples(tensor)  # per stratum and step, over all procs
        self.own_samples = math.ceil(self.samples / tensor.team.size)

        self.exchange = _exchange_of_all_modes(factors)
        by_mode = np.split(self.exchange.owned, np.searchsorted(self.exchange.owned, factors.offsets[1:]))
        self.owned = [rows - offset for rows, offset in zip(by_mode, factors.offsets, strict=True)]

        self.bounds = np.zeros((2, factors.columns), factors.dtype)  # lower and upper; columns of padding stay at 0
        self.bounds[:, : options.rank] = np.reshape(options.bounds, (2, 1))
        self.add_prior_gradient: Callable[[Rows, Indices, int], None] | None = None  # `SampledPosterior.add_gradient`

        # The entries of factors for counts span many orders of magnitude. A step of one size for all would either leave
        # the large ones where they are, or take small ones to zero, where the slope has no bound. So each entry takes
        # relative steps, of a share of itself. The steps are the published ones if no prior is learned, and the method
        # was asked for by name or runs on a GPU.
        is_published = (options.is_named or options.device != "cpu") and not task.learns_prior
        self.is_relative = options.loss.has_positive_model and not is_published
        self.typical_entry = 1.0  # An entry of this size moves as far by a relative step as by a plain one.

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

    def sum_at_owners(self, sums: Rows) -> None:
        self.exchange.sum_at_owners(sums[None])

    def fetch(self, matrix: Rows) -> None:
        self.exchange.fetch(matrix)

    def split_by_mode(self, array: Array) -> list[Array]:
        """Split an array that has an item for each owned row of the stack into one for each mode."""
        return np.split(array, np.cumsum([rows.size for rows in self.owned[:-1]], dtype=int))

    def keep_from_zero(self) -> None:
        """Bound each component's entries a little above zero, which a relative step could never leave. Collective."""
        factors = self.factors
        sums = [factors.of(mode)[rows].sum(axis=0, dtype=float) for mode, rows in enumerate(self.owned)]
        means = factors.team.sum(np.array(sums)) / np.array(factors.shape)[:, None]
        self.bounds[0] = LIFT * factors.team.broadcast(means.min(axis=0))


class Epochs(Protocol):
    """Epochs take GCP's steps on one kind of device."""

    state: tuple[Array, ...]  # on the device: all that a snapshot must save beside the workspace's factors
    words: list[str]  # the choices that were made, for the report's plan

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        """Run one epoch, and yield at each pause. Afterwards the workspace's factors hold its result."""

    def over_entries(self, corrected: bool) -> float:
        """Return Σ f(x, m) over this proc's stored entries, or if `corrected`, Σ f(x, m) - f(0, m)."""


def _default_samples(tensor: DistributedTensor) -> int:
    """Return 0.3% of the stored entries, but at most ten for each factor row of a dense tensor, and at least 1000."""
    samples = 3 * tensor.nnz // 1000
    if tensor.is_dense:
        samples = min(samples, 10 * sum(tensor.shape))
    return max(samples, 1000)


def _exchange_of_all_modes(factors: Factors) -> RowExchange:
    """Return one exchange for the whole stack, since a step changes all modes. It numbers their rows end to end."""
    firsts = accumulate(factors.shape[:-1], initial=0)
    names = [first + np.arange(start, stop) for first, (start, stop) in zip(firsts, factors.window, strict=True)]
    rows = [np.arange(span.start, span.stop) for span in map(factors.span, range(len(factors.shape)))]
    row_bytes = factors.columns * factors.dtype.itemsize
    return RowExchange(
        factors.team, factors.node, np.concatenate(names), np.concatenate(rows), sum(factors.shape), row_bytes
    )
