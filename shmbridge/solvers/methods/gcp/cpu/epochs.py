"""GCP's epochs on the CPU. While half of the threads take a batch of steps, the others draw the next one's samples."""

from collections.abc import Iterator

from shmbridge.kernels.device import Array
from shmbridge.kernels.runtime.threads import Threads, even_spans
from shmbridge.solvers.core.cells.fused import EntryLoss
from shmbridge.solvers.core.cells.sampler import Sampler
from shmbridge.solvers.methods.gcp.cpu.adam import Adam
from shmbridge.solvers.methods.gcp.cpu.gradient import SampledGradient
from shmbridge.solvers.methods.gcp.cpu.routes import routes_for
from shmbridge.solvers.methods.gcp.workspace import GcpWorkspace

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
        self.routes = routes_for(factors, work.exchange, self.sampler.size)
        self.gradient = SampledGradient(factors, self.routes, self.sampler, options.loss, stepping)
        self.adam = Adam(work, self.routes, self.gradient.sums, stepping)
        self.adam.rehearse()
        self.over_entries = EntryLoss(tensor, factors, options.loss, threads)
        self._draws = 0
        self.state: tuple[Array, ...] = (self.adam.moments,)
        self.words = [self.gradient.words, self.routes.words]
        # A snapshot reads every row, so it has to serve as many samples.
        batches = 4 * len(factors.stack) // factors.node.size // (self._batch * max(self.sampler.size, 1))
        wanted = factors.node.gather_all(max(1, batches) if self.sampler.is_weighted else 0)
        self._snapshot_every = self._batch * min(filter(None, wanted), default=0)

    def run(self, rate: float, steps_before: int) -> Iterator[None]:
        batch, steps, snapshot_every = self._batch, self._work.options.epoch_iters, self._snapshot_every
        pull_every = batch * -(-STEPS_PER_PULL // batch)
        self.adam.begin(rate / self._work.typical_entry if self._work.is_relative else rate, steps_before)
        drawn = range(0)
        for first in range(0, steps + batch, batch):
            slot = first % (2 * batch)
            ready, drawn = drawn, range(slot, slot + min(batch, steps - first))
            if snapshot_every and drawn and first % snapshot_every == 0:
                self._work.magnitudes.refresh()
            self._step_and_draw(ready, drawn)
            if self._work.pull and drawn and first % pull_every == 0:
                self.adam.bring_up_to_date()
                self._work.pull(self.gradient.sums[0], self.routes.owned_slots, min(pull_every, steps - first))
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
                self.adam.bring_up_to_date(self.sampler.cells[slot])
                self.gradient.add(slot)
                self.routes.sum_at_owners(self.gradient.sums)
            draw()

        self._threads.run([step_then_draw, *[draw] * helpers])
