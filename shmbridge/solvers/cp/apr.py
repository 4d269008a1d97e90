"""Poisson CP by multiplicative updates (CP-APR; Chi and Kolda 2012), sped up by momentum with restarts."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shmbridge.kernels.cpu.matrices import zeros
from shmbridge.kernels.cpu.multiplicative import LIFT, update_rows
from shmbridge.kernels.gpu import rows as gpu_rows
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp import guess
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.missing.observed import ByRow, Observed
from shmbridge.solvers.missing.priors import prior_for_shares
from shmbridge.solvers.mttkrp.choice import mttkrp_for
from shmbridge.solvers.options import AprOptions
from shmbridge.solvers.survey import survey
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Matrix

MAX_MOMENTUM = 0.9


class Apr:
    """Columns sum to about 1, and the weights hold the rest of each component's mass."""

    def __init__(
        self, tensor: DistributedTensor, options: AprOptions, init: Model | None, has_init: bool, threads: Threads
    ) -> None:
        self._tensor, self._team, self._options, self._threads = tensor, tensor.team, options, threads
        self._modes = range(len(tensor.shape))
        self._factors = factors = Factors(tensor, tensor.reach(), options, 11 if tensor.mask else 3, 0)
        self._data = survey(tensor, factors.window, options.loss, threads)
        self._column_sums, weights = self._start(init, has_init)
        factors.move_to_device()
        self._mttkrp = mttkrp_for(tensor, factors, self._data, options, threads)
        self._exchanges = [factors.exchange(mode, self._data.solved, np.float64) for mode in self._modes]
        self._weights = self._mttkrp.weights[0, : options.rank]
        self._weights[:] = weights

        self._observed = (
            Observed(tensor, factors, factors.stack, self._data.solved, False, threads) if tensor.mask else None
        )
        if self._observed:
            for mode in self._modes:
                self._observed.note(mode)
        self._mass = 0.0  # of the model, in the cells that count
        self._previous = factors.zeros()
        self._scales, self._partial_sums = zeros((3, factors.columns)), zeros((threads.count, 1, factors.columns))
        self._scales[2, : options.rank] = 1
        self.figures: dict[str, Any] = {}
        self.resolved: dict[str, Any] = {}
        self.plan = self._mttkrp.words

    def iterations(self) -> Iterator[dict[str, Any] | None]:
        """Ends when the conditions for a minimum hold to within `tol`."""
        objective, age = math.inf, 0
        self._mttkrp(0)
        while True:
            momentum, violation = min(age / (age + 3), MAX_MOMENTUM), 0.0
            for mode in self._modes:
                route = self._exchanges[mode].whole
                route.sum_at_owners(self._mttkrp.sums[0] if mode == 0 else self._mttkrp(mode))
                violation = max(violation, self._update(mode, momentum))
                route.fetch(self._factors.of(mode))
            self._mttkrp(0)  # the next iteration's first step, which also evaluates the model
            previous, (objective, loss, violation) = objective, self._team.broadcast((*self._losses(), violation))
            age = age + 1 if objective <= previous else 0
            self.figures = {"loss": loss, "loss_is_exact": True, "kkt_violation": violation}
            yield {"loss": loss, "kkt_violation": violation}
            if violation < self._options.tol:
                return

    def model(self) -> Model:
        owned = [exchange.owned for exchange in self._exchanges]
        return self._factors.model(self._factors.stack, owned, self._weights / self._data.scale)

    def _update(self, mode: int, momentum: float) -> float:
        """Of the owned rows. Returns how far they were from optimal, as a mean over entries weighted by the data."""
        rank = self._factors.rank
        others = np.delete(self._column_sums, mode, axis=0).prod(axis=0)
        masses = self._weights * others * self._column_sums[mode]
        exposures = self._leave_out_hidden(self._observed, mode, others, masses) if self._observed else None
        self._weights[:], before = masses / others, self._weights * others
        self._scales[:2, :rank] = 1 / before, 1 / (self._weights * others)
        totals = self._team.sum(self._multiply(mode, momentum))
        self._column_sums[mode] = totals[:rank]
        self._mass = whole = float(self._weights @ self._column_sums.prod(axis=0))
        if self._observed and exposures:
            self._observed.note(mode)
            self._mass = self._observed.total(mode, exposures._replace(sums=exposures.sums * self._weights))
        return float(totals[-1]) / (rank * whole)

    def _multiply(self, mode: int, momentum: float) -> Matrix:
        """Returns this proc's share of the column sums, and after them of the violation."""
        factors, owned = self._factors, self._exchanges[mode].owned
        matrices = factors.of(mode), self._mttkrp.sums[mode], self._previous[factors.span(mode)], self._scales
        if isinstance(factors.device, Gpu):
            return gpu_rows.update_rows(factors.device, *matrices, owned, momentum)
        tasks = [
            partial(update_rows, *matrices, sums, owned[slice(*span)], momentum, COLUMNS=factors.columns)
            for sums, span in zip(
                self._partial_sums, self._threads.spans(0, owned.size, 16 * factors.rank), strict=False
            )
        ]
        violation = sum(self._threads.run(tasks))
        return np.append(self._partial_sums[: len(tasks), 0].sum(axis=0), violation)

    def _leave_out_hidden(self, observed: Observed, mode: int, others: Matrix, masses: Matrix) -> ByRow:
        """Scale the mode's sums to what they would be if each entry's hidden cells were like those that are seen."""
        sums, owned, rank = self._mttkrp.sums[mode], observed.owned[mode], self._factors.rank
        exposures, rows = observed(mode, self._rates()), observed.rows(mode)
        ratios = sums[:, owned, :rank].sum(axis=0)
        seen = np.maximum(exposures.sums[exposures.kinds] / others, 0)
        prior = prior_for_shares(self._tensor, mode, seen, rows / self._column_sums[mode], masses)
        made_up = np.divide(prior.add * prior.level * masses, rows, where=rows > 0, out=np.zeros_like(rows))
        sums[:, owned] = 0
        sums[0, owned, :rank] = (ratios + made_up) / (seen + prior.add)
        return exposures

    def _rates(self) -> Matrix:
        """The weights in the data's units if the counts are zero-truncated, and otherwise nothing."""
        return self._weights / self._data.scale if self._options.loss.needs_listed_cells else np.empty(0)

    def _losses(self) -> tuple[float, float]:
        """What the updates minimise, and the loss as reported: with its ε, and in the data's units."""
        data, mass = self._data, self._mass
        if self._observed and self._options.loss.needs_listed_cells:
            self._observed(0, self._rates())
            mass = data.scale * float(self._team.sum(np.array([self._observed.truncated]))[0])
        logs, padded_logs = self._team.sum(self._mttkrp.logs).tolist()
        return mass - logs, (mass - padded_logs + data.sum_of_magnitudes * math.log(data.scale)) / data.scale

    def _start(self, init: Model | None, has_init: bool) -> tuple[Matrix, Matrix]:
        """Fill in a positive guess with the data's sum, and return its column sums and its weights."""
        factors, rank = self._factors, self._factors.rank
        if has_init:
            masses = guess.fill_with_shares(factors, init, LIFT)
        else:
            guess.fill_random(factors, self._options.seed)
        sums = self._sum_columns()
        for mode in self._modes:
            factors.of(mode)[:, :rank] /= sums[mode]
        masses = masses * sums.prod(axis=0) if has_init else np.ones(rank)
        return np.ones_like(sums), np.maximum(masses / masses.sum(), LIFT) * self._data.sum_of_magnitudes

    def _sum_columns(self) -> Matrix:
        factors = self._factors
        owned = (factors.exchange(mode, self._data.solved, np.float64, 0).owned for mode in self._modes)
        pieces = (factors.of(mode)[rows, : factors.rank] for mode, rows in enumerate(owned))
        return self._team.sum(np.array([piece.sum(axis=0, dtype=float) for piece in pieces]))
