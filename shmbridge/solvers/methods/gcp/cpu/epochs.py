"""Run GCP's epochs on the CPU.

The steps come in batches. While half of the threads take one batch, the others draw the samples for the next. So the
sampler's arrays hold two batches, with a row for each step.
"""

import math
from collections.abc import Iterator

from shmbridge.kernels.device import Array
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.cells.fused import EntryLoss
from shmbridge.solvers.core.cells.sampler import Sampler
from shmbridge.solvers.methods.gcp.cpu.adam import Adam
from shmbridge.solvers.methods.gcp.cpu.gradient import SampledGradient
from shmbridge.solvers.methods.gcp.cpu.routes import routes_for
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace

STEPS_PER_PRIOR = 25  # The prior's gradient touches every row, so it is added for about this many steps at once.
MOST_BATCH_STEPS = 50  # Between batches, the job sees whether it is still wanted.
MOST_BATCH_SAMPLES = 2**17  # per stratum, which bounds the memory of a batch
MOST_DRAWING_THREADS = 16  # that a batch is lengthened for, to give each a step to draw
WORK_PER_SAMPLE = 256  # of drawing one, in the units in which `Threads` judges whether a thread is worth waking


class CpuEpochs:
    """CpuEpochs are the `Epochs` that step on the workspace's own factors."""

    def __init__(self, work: GcpWorkspace, threads: Threads) -> None:
        factors = work.factors
        loss = work.options.loss
        self._work = work
        self._threads = threads
        drawing_threads = min(max(factors.team.gather_all(threads.count)) // 2, MOST_DRAWING_THREADS)
        self._batch_steps = max(2, min(MOST_BATCH_STEPS, MOST_BATCH_SAMPLES // work.samples), drawing_threads)
        self.sampler = _sampler_for(work, 2 * self._batch_steps)
        self.sampler.rehearse()
        self._steps_drawn = 0  # which numbers the random streams

        stepping_threads = threads.some(threads.count - threads.count // 2)
        self.routes = routes_for(factors, work.exchange, self.sampler.size)
        self.gradient = SampledGradient(factors, self.routes, self.sampler, loss, stepping_threads)
        self.adam = Adam(work, self.routes, self.gradient.sums, stepping_threads)
        self.adam.rehearse()
        self.over_entries = EntryLoss(work.tensor, factors, loss, threads)
        self.state: tuple[Array, ...] = (self.adam.moments,)
        self.words = [self.gradient.words, self.routes.words]
        self._steps_per_refresh = self._batch_steps * self._batches_per_refresh()

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        work = self._work
        steps = work.options.epoch_iters
        batch_steps = self._batch_steps
        steps_per_prior = batch_steps * math.ceil(STEPS_PER_PRIOR / batch_steps)
        self.adam.begin(rate / work.typical_entry if work.is_relative else rate, steps_before)
        to_draw = range(0)
        for first in range(0, steps + batch_steps, batch_steps):  # the last turn draws nothing
            ready = to_draw
            first_row = first % (2 * batch_steps)
            to_draw = range(first_row, first_row + min(batch_steps, steps - first))
            if self._steps_per_refresh and to_draw and first % self._steps_per_refresh == 0:
                work.magnitudes.refresh()
            self._step_and_draw(ready, to_draw)
            if work.add_prior_gradient and to_draw and first % steps_per_prior == 0:
                self.adam.bring_up_to_date()
                covered_steps = min(steps_per_prior, steps - first)
                work.add_prior_gradient(self.gradient.sums[0], self.routes.owned_slots, covered_steps)
            yield None
        self.adam.bring_up_to_date()

    def _batches_per_refresh(self) -> int:
        """Return how often the node refreshes the magnitudes that it draws by, or 0 for never. Collective.

        A refresh reads every row, so it has to serve a few times as many samples.
        """
        factors = self._work.factors
        batch_samples = self._batch_steps * max(self.sampler.size, 1)
        batches = max(1, 4 * len(factors.stack) // factors.node.size // batch_samples)
        wishes = factors.node.gather_all(batches if self.sampler.is_weighted else 0)
        return min((wish for wish in wishes if wish), default=0)

    def _step_and_draw(self, ready: range, to_draw: range) -> None:
        """Take the steps whose samples are `ready`, and draw others. Both are rows of the sampler's arrays."""
        worth_waking = self._threads.worth(len(to_draw) * self.sampler.size * WORK_PER_SAMPLE) - 1
        drawing_threads = min(self._threads.count // 2, worth_waking)
        spans = even_spans(0, len(to_draw), max(1, min(len(to_draw), 4 * drawing_threads)))
        pieces = [
            (self._steps_drawn + start, slice(to_draw.start + start, to_draw.start + stop))
            for start, stop in spans
            if start < stop
        ]
        pending = iter(pieces)  # from which each thread takes the next piece when it is free
        self._steps_drawn += len(to_draw)

        def draw() -> None:
            for first_step, rows in pending:
                self.sampler.draw(first_step, rows)

        def step_then_draw() -> None:
            for row in ready:
                self.adam.bring_up_to_date(self.sampler.cells[row])
                self.gradient.add(row)
                self.routes.sum_at_owners(self.gradient.sums)
            draw()

        self._threads.run([step_then_draw, *[draw] * drawing_threads])


def _sampler_for(work: GcpWorkspace, steps: int) -> Sampler:
    """Return a sampler that holds so many `steps`. Where a mask leaves no zeros, it draws only stored entries."""
    tensor = work.tensor
    draws_zeros = bool(tensor.unstored_count) or not tensor.mask
    return Sampler(
        work.magnitudes,
        tensor.shares,
        tensor.blocks,
        regions=work.regions if draws_zeros else [],
        samples=work.own_samples,
        kind=work.options.sampler if draws_zeros else "stratified",
        steps=steps,
        seed=[work.options.seed, 0],
        mask=tensor.mask,
    )
