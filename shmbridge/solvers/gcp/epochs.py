"""GCP's epochs on the CPU. While half of the threads take a batch of steps, the others draw the next one's samples."""

from collections.abc import Iterator, Sequence

import numpy as np

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.gcp.adam import Adam
from shmbridge.solvers.gcp.gradient import SampledGradient
from shmbridge.solvers.gcp.sampler import Magnitudes, Sampler
from shmbridge.solvers.missing.priors import Decay
from shmbridge.solvers.options import GcpOptions
from shmbridge.solvers.regions import Region

PULL = 0.02  # per step at the first rate: the prior's weight against the data


def batch_size(tensor: DistributedTensor, samples: int, threads: Threads) -> int:
    """Steps enough to keep the threads drawing. Between batches the job sees if it is still wanted."""
    return max(2, min(50, 2**17 // samples), min(max(tensor.team.gather_all(threads.count)) // 2, 16))


class Epochs:
    def __init__(
        self,
        tensor: DistributedTensor,
        magnitudes: Magnitudes,
        regions: Sequence[Region],
        exchange: RowExchange,
        bounds: Rows,
        samples: int,
        batch: int,
        options: GcpOptions,
        threads: Threads,
    ) -> None:
        """`samples` is per stratum and step on this proc. The `options` have the first rate."""
        self._factors = factors = magnitudes.factors
        self.magnitudes, self._bounds, self._batch, self._options, self._threads = (
            magnitudes,
            bounds,
            batch,
            options,
            threads,
        )
        zeros, kind = (regions, options.sampler) if tensor.zeros or not tensor.mask else ([], "stratified")
        strata = tensor.shares, tensor.blocks, zeros, samples, kind
        self.sampler = Sampler(factors, magnitudes, *strata, 2 * batch, [options.seed, 0], tensor.mask)
        stepping = threads.some(threads.count - threads.count // 2)
        self.gradient = SampledGradient(factors, self.sampler, options.loss, stepping)
        self._adam = Adam(factors, exchange, self.gradient.sums, bounds, self.sampler.size, stepping)
        self._decay = Decay(tensor, factors, threads) if tensor.mask else None
        self._draws = 0
        self.state = self._adam.state  # the stack first
        self.words = [self.gradient.describe(), self._adam.describe()]

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        """One epoch, with a pause after each batch."""
        batch, steps, sampler = self._batch, self._options.epoch_iters, self.sampler
        # A snapshot reads every row, so it has to serve as many samples.
        snapshot_every = batch * max(1, 4 * len(self._factors.stack) // (batch * max(sampler.size, 1)))
        decay_every = batch * -(-25 // batch)
        self._adam.begin(rate, steps_before)
        drawn = range(0)
        for first in range(0, steps + batch, batch):
            slot = first % (2 * batch)
            ready, drawn = drawn, range(slot, slot + min(batch, steps - first))
            if sampler.is_weighted and drawn and first % snapshot_every == 0:
                self.magnitudes.refresh()
            self._step_and_draw(ready, drawn)
            if self._decay and ready and (first % decay_every == 0 or not drawn):
                self._adam.bring_up_to_date()
                self._decay(PULL * decay_every * rate / (self._options.rate or rate))
                np.clip(self._factors.stack, *self._bounds, out=self._factors.stack)
            yield None
        self._adam.bring_up_to_date()

    def _step_and_draw(self, ready: range, to_draw: range) -> None:
        """Both are rows of the sampler's arrays."""
        helpers = min(self._threads.count // 2, self._threads.worth(len(to_draw) * self.sampler.size * 256) - 1)
        spans = even_spans(0, len(to_draw), max(1, min(len(to_draw), 4 * helpers)))
        pending = iter([(self._draws + a, slice(to_draw.start + a, to_draw.start + b)) for a, b in spans if a < b])
        self._draws += len(to_draw)

        def draw() -> None:
            for piece in pending:
                self.sampler.draw(*piece)

        def step_then_draw() -> None:
            for slot in ready:
                route = self._adam.bring_up_to_date(self.sampler.cells[slot])
                self.gradient.add(slot)
                route.sum_at_owners(self.gradient.sums)
            draw()

        self._threads.run([step_then_draw, *[draw] * helpers])
