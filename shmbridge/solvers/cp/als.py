"""CP by alternating least squares (Kolda and Bader 2009, figure 3.3)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.matrices import padded
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp import guess
from shmbridge.solvers.cp.balance import balancing_scales
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.cp.row_updates import OwnSystems, SharedSystem, column_lengths
from shmbridge.solvers.missing.observed import Observed
from shmbridge.solvers.mttkrp.choice import mttkrp_for
from shmbridge.solvers.options import GAUSSIAN, AlsOptions
from shmbridge.solvers.survey import survey
from shmbridge.tensor.boxes.box import Box
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Matrix


class Als:
    """Columns are normalised only in the model: each solve absorbs the other modes' scales, so they seldom drift."""

    def __init__(
        self, tensor: DistributedTensor, options: AlsOptions, init: Model | None, has_init: bool, threads: Threads
    ) -> None:
        self._tensor, self._options, self._modes = tensor, options, range(len(tensor.shape))
        is_plain = not (options.nonneg or tensor.mask)
        small_matrices = (2 * len(tensor.shape) + threads.count * (1 if is_plain else 17) + 8) * padded(
            options.rank
        ) ** 2
        self._factors = factors = Factors(tensor, tensor.reach(), options, 2 if is_plain else 7, small_matrices * 8)
        self._data = data = survey(tensor, factors.window, GAUSSIAN, threads)
        self._grams = self._start(init, has_init)
        factors.move_to_device()
        self._mttkrp = mttkrp_for(tensor, factors, data, options, threads)
        self._exchanges = [factors.exchange(mode, data.solved, factors.dtype) for mode in self._modes]

        sums, owned = self._mttkrp.sums, [exchange.owned for exchange in self._exchanges]
        observed = Observed(tensor, factors, factors.stack, data.solved, True, threads) if tensor.mask else None
        self._update: SharedSystem | OwnSystems = (
            SharedSystem(factors, sums, owned, threads)
            if is_plain
            else OwnSystems(factors, sums, owned, observed, options.nonneg, threads)
        )
        self.figures: dict[str, Any] = {}
        self.resolved: dict[str, Any] = {}
        self.plan = self._mttkrp.words

    def iterations(self) -> Iterator[dict[str, Any] | None]:
        """Ends when the fit has converged."""
        fit, last_gain, total = 0.0, 0.0, self._data.sum_of_squares
        residual = total
        while True:
            self._weigh_prior(residual)
            for mode in self._modes:
                route = self._exchanges[mode].whole
                route.sum_at_owners(self._mttkrp(mode))
                others = self._grams[:mode].prod(axis=0) * self._grams[mode + 1 :].prod(axis=0)
                self._grams[mode], inner, squares = self._update(mode, others, self._ridge(mode))
                route.fetch(self._factors.of(mode))
            scales = balancing_scales(self._grams, total, bool(self._options.ridge))
            residual, scales = self._tensor.team.broadcast((max(total - 2 * inner + squares, 0), scales))
            if scales is not None:
                self._rescale(scales)
            previous, fit = fit, 1 - math.sqrt(residual / total)
            self.figures = {"fit": fit} | ({"penalty": self._penalty() / total} if self._options.ridge else {})
            yield self.figures
            # Gains that shrink on like the last two add up to gain / (1 - gain / last_gain). Growing ones do not.
            gain = abs(fit - previous)
            if self._options.tol and gain * last_gain <= self._options.tol * (last_gain - gain):
                return
            last_gain = gain

    def model(self) -> Model:
        owned = [exchange.owned for exchange in self._exchanges]
        return self._factors.model(self._factors.stack, owned, 1 / self._data.scale)

    def _rescale(self, scales: Matrix) -> None:
        factors = self._factors
        for mode, gram in enumerate(self._grams):
            columns = factors.of(mode)[:, : factors.rank]
            columns *= factors.device.upload(scales[mode])
            gram[:] = gram * scales[mode] * scales[mode, :, None]
        self._mttkrp.refresh()
        if isinstance(self._update, OwnSystems):
            self._update.refresh()

    def _ridge(self, mode: int) -> Matrix | None:
        """As if each component's size were spread evenly over the modes, which is where its penalty is least."""
        if not self._options.ridge:
            return None
        order, squares = len(self._modes), np.einsum("krr->kr", self._grams)
        others, unit = np.delete(squares, mode, axis=0), self._data.scale ** (1 - 1 / order)
        with np.errstate(all="ignore"):
            # A column that is zero pays to come back, at the rate of a component as large as the data.
            own = np.where(squares[mode] > 0, squares[mode], self._data.sum_of_squares / others.prod(axis=0))
            ridge = self._options.ridge * unit * ((others ** (1 / order)).prod(axis=0) * unit) * own ** (1 / order - 1)
        return np.asarray(np.minimum(np.nan_to_num(ridge), 1e150))

    def _penalty(self) -> float:
        return len(self._modes) * float(np.vdot(self._ridge(0), self._grams[0].diagonal()))

    def _weigh_prior(self, residual: float) -> None:
        """By the noise, which the residual understates when the model has nearly as many entries as there are data."""
        if isinstance(self._update, OwnSystems) and self._tensor.mask:
            cells = float(self._tensor.cells)
            spare = max(cells - self._factors.rank * sum(self._tensor.shape), cells / 4)
            self._update.noise = residual / spare, residual / self._data.sum_of_squares

    def _start(self, init: Model | None, has_init: bool) -> Matrix:
        """Fill in a guess, and return its Gram matrices. Columns have unit length, but for the weights in mode 0."""
        factors, tensor, options = self._factors, self._tensor, self._options
        if has_init:
            grams, weights = guess.fill_from_model(factors, init, options.nonneg)
            weights = weights * self._data.scale
        else:
            # Positive columns are nearly parallel, which leads data of both signs into more local minima.
            is_signed = abs(self._data.sum) < self._data.sum_of_magnitudes / 2 and not options.nonneg
            guess.fill_random(factors, options.seed, -0.5 * is_signed)
            grams = guess.random_grams(factors, options.seed, -0.5 * is_signed)
        lengths = np.array([column_lengths(gram) for gram in grams])
        if not has_init:
            share = tensor.cells / Box.whole(tensor.shape).cells
            weights = np.sqrt(self._data.sum_of_squares / share) / options.rank / lengths.prod(axis=0)
        if options.nonneg or options.ridge or tensor.mask:  # otherwise the first solve never reads mode 0
            sizes = weights * lengths.prod(axis=0)
            lengths[0] /= np.where(sizes != 0, sizes, 1e-6 * math.sqrt(self._data.sum_of_squares))
        for mode, gram in enumerate(grams):
            factors.of(mode)[:, : factors.rank] /= lengths[mode]
            gram /= np.outer(lengths[mode], lengths[mode])
        return grams
