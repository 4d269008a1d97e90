"""Sum the gradient of one step's samples in every mode, with no two threads writing the same row."""

from collections.abc import Callable

import numpy as np

from shmbridge.kernels.cpu.stochastic.adam import add_gradient
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.cells.sampler import Sampler
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import inlined
from shmbridge.solvers.core.mttkrp.plan import describe_sharing
from shmbridge.solvers.methods.gcp.cpu.routes import EveryRow
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.part import read_only


class SampledGradient:
    """A SampledGradient shares its work among threads in two ways, which combine.

    Where there are few rows, threads split the samples, and each adds to one of several `copies` of the sums.
    Otherwise they split each mode's rows into `ranges`, and each thread looks at all samples for those in its own.
    """

    def __init__(self, factors: Factors, routes: EveryRow, sampler: Sampler, loss: Loss, threads: Threads) -> None:
        order = len(factors.shape)
        self._threads = threads
        tasks = threads.worth(4 * sampler.size * factors.columns * order)
        copy_bytes = routes.slots * factors.columns * factors.dtype.itemsize
        copies_worth_adding_up = 1 + sampler.size // max(2 * routes.slots, 1)
        copies_within_budget = 1 + factors.budget // max(copy_bytes, 1)
        self.copies = min(tasks, copies_worth_adding_up, copies_within_budget)
        # A sample is evaluated for each range that has one of its rows. With few ranges, each would evaluate most.
        self.ranges = tasks // self.copies if tasks // self.copies >= order else 1
        self.words = f"the gradient has {describe_sharing(self.copies, self.ranges)}"
        self.sums = factors.allocate((self.copies, routes.slots, factors.columns), factors.dtype)

        spans_by_mode = [even_spans(span.start, span.stop, self.ranges) for span in map(factors.span, range(order))]
        row_ranges = [np.array(spans) for spans in zip(*spans_by_mode, strict=True)]  # each as modes x (start, stop)
        sample_spans = even_spans(0, sampler.size, self.copies)
        constants = factors.constants | {"ORDER": order, "FILTERED": self.ranges > 1}
        derivative = inlined(loss, "derivative")

        def calls_for(step: int) -> list[Callable[[], None]]:
            cells = read_only(sampler.cells[step])
            slots = read_only(routes.slots_for(cells))
            samples = cells, slots, read_only(sampler.data[step]), read_only(sampler.weights[step]), sampler.corrected
            stack = read_only(factors.stack)
            return [
                add_gradient.bind(sums, stack, *samples, span, rows, **constants, DERIVATIVE=derivative)
                for sums, span in zip(self.sums, sample_spans, strict=True)
                for rows in row_ranges
            ]

        self._calls = [calls_for(step) for step in range(len(sampler.cells))]

    def add(self, step: int) -> None:
        """Add one step's gradient to `sums`. `step` is a row of the sampler's arrays."""
        self._threads.run(self._calls[step])
