"""The gradient of one step's samples, in every mode, with no two threads writing the same row."""

import numpy as np

from shmbridge.kernels.cpu.adam import add_gradient
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.cells.sampler import Sampler
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import inlined
from shmbridge.solvers.core.mttkrp.plan import describe_sharing
from shmbridge.solvers.methods.gcp.cpu.routes import EveryRow
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.part import read_only


class SampledGradient:
    """Threads split the samples where there are few rows, each with a private output, and otherwise the rows."""

    def __init__(self, factors: Factors, routes: EveryRow, sampler: Sampler, loss: Loss, threads: Threads) -> None:
        self._threads, order, stack = threads, len(factors.shape), factors.stack
        size = routes.count * factors.columns * stack.itemsize
        tasks = threads.worth(4 * sampler.size * factors.columns * order)
        self.copies = min(tasks, 1 + sampler.size // max(2 * routes.count, 1), 1 + factors.budget // max(size, 1))
        # A sample is evaluated by the owner of each of its rows, so a few owners would all evaluate most samples.
        self.ranges = tasks // self.copies if tasks // self.copies >= order else 1
        self.words = f"the gradient has {describe_sharing(self.copies, self.ranges)}"
        self.sums = factors.allocate((self.copies, routes.count, factors.columns), stack.dtype)

        spans = [even_spans(rows.start, rows.stop, self.ranges) for rows in map(factors.span, range(order))]
        owned_rows = [np.array(owned) for owned in zip(*spans, strict=True)]
        constants = factors.constants | {"ORDER": order, "FILTERED": self.ranges > 1}
        derivative = inlined(loss, "derivative")
        self._steps = [
            [
                add_gradient.bind(
                    out,
                    read_only(stack),
                    cells,
                    read_only(routes.slots_for(cells)),
                    *drawn,
                    sampler.corrected,
                    span,
                    owned,
                    **constants,
                    DERIVATIVE=derivative,
                )
                for out, span in zip(self.sums, even_spans(0, sampler.size, self.copies), strict=True)
                for owned in owned_rows
            ]
            for cells, *drawn in zip(*map(read_only, (sampler.cells, sampler.data, sampler.weights)), strict=True)
        ]

    def add(self, step: int) -> None:
        """To `sums`. `step` is a row of the sampler's arrays."""
        self._threads.run(self._steps[step])
