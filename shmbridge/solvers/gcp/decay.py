"""GCP's form of the prior for missing cells."""

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.missing.observed import Observed
from shmbridge.solvers.missing.priors import GUARD, WORKING_COPIES, prior_for_shares


class Decay:
    """Between batches of steps, entries move a part of the way to the prior, as in weight decay."""

    def __init__(self, tensor: DistributedTensor, factors: Factors, threads: Threads) -> None:
        self._tensor, self._factors, self._sizes = tensor, factors, factors.zeros()
        factors.reserve(WORKING_COPIES * factors.longest_bytes)
        every_row = np.ones(len(factors.stack), bool)
        self._observed = Observed(tensor, factors, self._sizes, every_row, False, threads)
        modes = range(len(tensor.shape))
        self._routes = [factors.exchange(mode, every_row, factors.dtype).whole for mode in modes]

    def __call__(self, strength: float) -> None:
        """Every proc's rows must be up to date."""
        factors, observed = self._factors, self._observed
        np.abs(factors.stack, out=self._sizes)
        rows = [np.asarray(factors.of(k)[owned, : factors.rank], float) for k, owned in enumerate(observed.owned)]
        sums, sizes = factors.team.sum(np.array([[f(own).sum(axis=0) for own in rows] for f in (np.positive, np.abs)]))
        observed.note_all()
        for mode, (own, route) in enumerate(zip(rows, self._routes, strict=True)):
            by_row, others = observed(mode), np.delete(sizes, mode, axis=0).prod(axis=0)
            shares = np.abs(own) / (sizes[mode] + GUARD)
            prior = prior_for_shares(
                self._tensor, mode, by_row.sums[by_row.kinds] / (others + GUARD), shares, sizes.prod(0)
            )
            own += strength * prior.add / (prior.seen + strength * prior.add + GUARD) * (prior.level * sums[mode] - own)
            factors.of(mode)[observed.owned[mode], : factors.rank] = own
            route.fetch(factors.of(mode))
