"""GCP's epochs on the CPU. While half of the threads take a batch of steps, the others draw the next one's samples."""

from collections.abc import Iterator

from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.gcp.adam import Adam
from shmbridge.solvers.gcp.gradient import SampledGradient
from shmbridge.solvers.gcp.objective import EntryLoss
from shmbridge.solvers.gcp.sampler import Sampler
from shmbridge.solvers.gcp.workspace import GcpWorkspace

STEPS_PER_PULL = 25  # of the prior, which touches every row


class CpuEpochs:
    def __init__(self, work: GcpWorkspace, threads: Threads) -> None:
        tensor, factors, options = work.tensor, work.factors, work.options
        self._work, self._threads = work, threads
        # Steps enough to keep the threads drawing. Between batches the job sees if it is still wanted.
        drawing = min(max(tensor.team.gather_all(threads.count)) // 2, 16)
        self._batch = max(2, min(50, 2**17 // work.samples), drawing)
        zeros, kind = (work.regions, options.sampler) if tensor.zeros or not tensor.mask else ([], "stratified")
        strata = tensor.shares, tensor.blocks, zeros, work.own_samples, kind
        self.sampler = Sampler(work.magnitudes, *strata, 2 * self._batch, [options.seed, 0], tensor.mask)
        self.sampler.rehearse()
        stepping = threads.some(threads.count - threads.count // 2)
        self.gradient = SampledGradient(factors, self.sampler, options.loss, stepping)
        self.adam = Adam(factors, work.exchange, self.gradient.sums, work.bounds, self.sampler.size, stepping)
        self.adam.rehearse()
        self.over_entries = EntryLoss(tensor, factors, options.loss, threads)
        self._draws = 0
        self.state = self.adam.state
        self.words = [self.gradient.words, self.adam.words]

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        stack = self._work.factors.stack
        batch, steps, sampler = self._batch, self._work.options.epoch_iters, self.sampler
        # A snapshot reads every row, so it has to serve as many samples.
        snapshot_every = batch * max(1, 4 * len(stack) // (batch * max(sampler.size, 1)))
        pull_every = batch * -(-STEPS_PER_PULL // batch)
        self.adam.begin(rate, steps_before)
        drawn = range(0)
        for first in range(0, steps + batch, batch):
            slot = first % (2 * batch)
            ready, drawn = drawn, range(slot, slot + min(batch, steps - first))
            if sampler.is_weighted and drawn and first % snapshot_every == 0:
                self._work.magnitudes.refresh()
            self._step_and_draw(ready, drawn)
            if self._work.pull and drawn and first % pull_every == 0:
                self.adam.bring_up_to_date()
                self._work.pull(self.gradient.sums[0], min(pull_every, steps - first))
            yield None
        self.adam.bring_up_to_date()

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
                route = self.adam.bring_up_to_date(self.sampler.cells[slot])
                self.gradient.add(slot)
                route.sum_at_owners(self.gradient.sums)
            draw()

        self._threads.run([step_then_draw, *[draw] * helpers])
