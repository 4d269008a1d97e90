"""Generalised CP by Adam on sampled gradients (Kolda and Hong 2020, algorithm 5.1)."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.losses import EPS, Loss
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.exchange import RowExchange
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp import guess
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.gcp.epochs import Epochs, batch_size
from shmbridge.solvers.gcp.objective import Objective
from shmbridge.solvers.gcp.sampler import Magnitudes
from shmbridge.solvers.options import GcpOptions
from shmbridge.solvers.regions import regions_of
from shmbridge.solvers.survey import Survey, survey
from shmbridge.tensor.models.cp import Model

DECAY = 0.1  # of the rate, after an epoch that fails or stalls
MAX_STALLS = 3
RELATIVE_RATE = 0.01  # of a typical factor entry


class Gcp:
    def __init__(
        self, tensor: DistributedTensor, options: GcpOptions, init: Model | None, has_init: bool, threads: Threads
    ) -> None:
        self._options, team, order = options, tensor.team, len(tensor.shape)
        regions, window = regions_of(tensor)
        usual = min(3 * tensor.nnz // 1000, 10 * sum(tensor.shape) if tensor.is_dense else tensor.nnz)
        samples = options.samples or max(1000, usual)
        own_samples, loss_samples = -(-samples // team.size), max(100_000, 10 * samples) // team.size
        batch = batch_size(tensor, samples, threads)
        sample_bytes = (4 * batch * own_samples + loss_samples) * (order + 3) * 8
        self._factors = factors = Factors(tensor, window, options, 9, sample_bytes)
        data = survey(tensor, window, options.loss, threads, regions)

        firsts = accumulate(tensor.shape, initial=0)
        names = np.concatenate([first + np.arange(*rows) for first, rows in zip(firsts, window, strict=False)])
        self._exchange = RowExchange(
            team, names, np.arange(names.size), sum(tensor.shape), factors.columns, factors.dtype
        )
        by_mode = np.split(self._exchange.owned, np.searchsorted(self._exchange.owned, factors.offsets[1:-1]))
        self._owned = [rows - offset for rows, offset in zip(by_mode, factors.offsets, strict=False)]

        self._bounds = np.zeros((2, factors.columns), factors.dtype)  # padding columns stay at 0
        self._bounds[:, : options.rank] = np.reshape(options.bounds, (2, 1))
        self._rate = self._start(tensor, data, init, has_init)
        magnitudes, plan = Magnitudes(factors), (regions, self._exchange, self._bounds, own_samples)
        self._loss = Objective(
            tensor, factors, magnitudes, self._owned, regions, options.loss, loss_samples, options.seed, threads
        )
        if isinstance(factors.device, Gpu):
            from shmbridge.solvers.gcp.gpu_epochs import GpuEpochs  # loads CUDA

            self.epochs: Any = GpuEpochs(factors.device, tensor, factors, *plan, options)
            self._loss.over_entries = self.epochs.over_entries
        else:
            self.epochs = Epochs(tensor, magnitudes, *plan, batch, replace(options, rate=self._rate), threads)
        self._accepted = [matrix.copy() for matrix in self.epochs.state]

        self.plan = self.epochs.words
        self.figures: dict[str, Any] = {"loss": self._loss(), "loss_is_exact": self._loss.is_exact}
        self.figures |= {"needs_mean": True} if options.loss.hides_its_mean else {}
        self.resolved: dict[str, Any] = {"samples": samples, "rate": self._rate}
        if not math.isfinite(self.figures["loss"]):
            raise InputError(
                f"the {options.loss.name} loss of the initial guess is {self.figures['loss']}; rescale the data"
            )

    def iterations(self) -> Iterator[dict[str, Any] | None]:
        """One entry per epoch, with None between its batches. Ends when the loss has converged."""
        options, rate, steps, stalls, gain = self._options, self._rate, 0, 0, 0.0
        while stalls < MAX_STALLS or not options.tol:
            yield from self.epochs.run(rate, steps)
            loss, best = self._loss(), self.figures["loss"]
            accepted = math.isfinite(loss) and loss <= best
            for current, saved in zip(self.epochs.state, self._accepted, strict=True):
                np.copyto(*((saved, current) if accepted else (current, saved)))
            if accepted:
                self.figures["loss"], steps = loss, steps + options.epoch_iters
            yield {"loss": self.figures["loss"], "rate": rate, "rolled_back": not accepted}
            last_gain, gain = gain, best - self.figures["loss"]
            # A very sparse fit starts with tiny gains that grow, which is not a stall.
            if not accepted or (gain < options.tol * abs(loss) and gain <= last_gain):
                rate *= DECAY
                stalls += steps > 0  # until an epoch has been accepted, the rate is merely too high

    def model(self) -> Model:
        """Of the last accepted epoch."""
        return self._factors.model(self._accepted[0], self._owned)

    def _start(self, tensor: DistributedTensor, data: Survey, init: Model | None, has_init: bool) -> float:
        """Fill in the guess, and return the rate to start at."""
        factors, options, order = self._factors, self._options, len(tensor.shape)
        # Match the data's mean. Matching its norm would start a very sparse fit orders of magnitude too high.
        total = data.sum_of_magnitudes / data.scale
        _check_scale(total / tensor.nnz, options.loss, options.dtype)
        level = options.loss.link(total / tensor.cells)
        entry = (abs(level) / options.rank) ** (1 / order)
        if has_init:
            guess.fill_with_weights(factors, init, upright=options.bounds[0] >= 0)
        else:
            guess.fill_random(factors, options.seed)
            factors.stack *= 2 * entry
            if level < 0 and options.bounds[0] < 0:
                factors.of(0)[:] *= -1
        self._clip_guess(has_init)
        # In a sparse tensor, entries must grow from fitting the mean cell to fitting a stored one: aim between.
        stored_entry = (abs(options.loss.link(total / tensor.nnz)) / options.rank) ** (1 / order)
        return options.rate or RELATIVE_RATE * math.sqrt(entry * stored_entry)

    def _clip_guess(self, is_callers: bool) -> None:
        factors = self._factors
        outside = is_callers and bool(
            (factors.stack < self._bounds[0]).any() or (factors.stack > self._bounds[1]).any()
        )
        if any(factors.team.gather_all(outside)):
            guess.warn_of_clipping(self._options.bounds)
        np.clip(factors.stack, *self._bounds, out=factors.stack)
        filled = factors.team.sum(np.array([factors.of(mode).any(axis=0) for mode in range(len(factors.shape))], float))
        if not filled.all(axis=0).any():
            raise InputError(f"the initial guess is zero within the bounds {self._options.bounds}, so it cannot move")


def _check_scale(typical: float, loss: Loss, dtype: str) -> None:
    """Adam squares the gradient, and the bounded losses add ε to the model."""
    highest = 1e40 if dtype == "float64" else 1e6
    lowest = max(1 / highest, 100 * EPS if loss.built_in and loss.bounds[0] == 0 else 0)
    if not lowest <= typical <= highest:
        raise InputError(
            f"gcp with the {loss.name} loss in {dtype} needs values of a size from {lowest:g} to {highest:g}, "
            f"and these average {typical:.3g}; rescale the data"
        )
