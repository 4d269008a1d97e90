"""The ALS update of a mode with constraints: one column at a time, each to its best (Bro and Sidiropoulos 1998).

A penalty is on the component as a whole, so that no column can escape it by handing its size to another mode.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.by_row.products import sum_moments
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.cpu.tiles import tile_width
from shmbridge.kernels.thresholds import LEAST_SQUARE
from shmbridge.solvers.core.factors.balance import all_but
from shmbridge.solvers.core.penalties.definitions import Column, Constraint, best_column
from shmbridge.solvers.core.penalties.setting import ByMode, definitions_in, is_bounded
from shmbridge.solvers.core.rows.row_updates import Brake, Updated, steadying
from shmbridge.solvers.core.rows.turns import Turns
from shmbridge.solvers.core.task.method import Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.posterior import Posterior
from shmbridge.tensor import Box, Matrix
from shmbridge.tensor.models.cp import column_moments

SWEEPS = 4  # over the columns, in one update
EMBER = 1e-6  # of its last size: what a column that falls to zero keeps, so that another mode can turn its sign
LEAST_UNIT = 1e-50  # of the largest slice of a scaled mode, so that weights can be divided by its square


class Systems(NamedTuple):
    """Each row a minimises ``a E aᵀ - 2 a side``. There is one E for all rows, or one for each."""

    matrices: Matrix
    sides: Matrix
    rows: Matrix


class Constrained:
    """Every call is collective."""

    def __init__(
        self, work: Workspace, task: Task[Options], by_mode: ByMode, has_ridge: bool, posterior: Posterior | None
    ) -> None:
        self._work, self._factors, self._by_mode, self._posterior = work, (factors := work.factors), by_mode, posterior
        self._tensor = task.tensor
        self.definitions = {mode: definitions_in(text) for mode, text in by_mode.items()}
        observed, share = work.observed, task.tensor.cells / Box.whole(factors.shape).cells
        self._turns = (
            {mode: Turns(factors, observed, mode, task.engine.threads) for mode in by_mode} if observed else {}
        )
        # By mode, for each constraint: its strength in the data's units, and that times the unit columns' measures.
        self._strengths = {
            mode: [
                share * s * (work.data.sum_of_squares / share / factors.shape[mode]) ** (1 - each.degree / 2)
                for each, s in some
            ]
            for mode, some in self.definitions.items()
        }
        self._rates = {mode: np.zeros((len(some), factors.rank)) for mode, some in self.definitions.items()}
        self._lets_fade = has_ridge or any(each.degree < 2 for some in self.definitions.values() for each, _ in some)
        longest = max(factors.shape[mode] if self._spans(mode) else work.owned[mode].size for mode in by_mode)
        factors.reserve(8 * longest * factors.columns * (8 + 4 * factors.columns * bool(observed)))

    def begin(self) -> None:
        """Take up the guess. Its penalties count from the first update, as they do in a fit that was never stopped."""
        self._turn_upright()
        for mode in self.definitions:
            self._note_rates(mode, self._work.rows_of(mode))

    def reorder(self, order: Indices) -> None:
        """Follow the components into a new order."""
        self._rates = {mode: rates[:, order] for mode, rates in self._rates.items()}

    def _turn_upright(self) -> None:
        """Flip the columns of a guess in pairs, so that those with a bound lean positive."""
        work, rows = self._work, self._work.rows()
        squares, leanings = work.team.sum(np.array(list(map(column_moments, rows)))).transpose(1, 0, 2)
        bounded = np.array([is_bounded(self._by_mode.get(mode)) for mode in work.modes])[:, None]
        signs, firmness = (
            np.where(bounded & (leanings < 0), -1, 1),
            bounded * (1 + np.abs(leanings) / (squares + 1e-300)),
        )
        firmness[[self._by_mode.get(mode) == "fixed" for mode in work.modes]] = np.inf
        signs[firmness.argmin(axis=0), range(signs.shape[1])] *= signs.prod(axis=0)
        work.set_rows([own * sign for own, sign in zip(rows, work.team.broadcast(signs), strict=True)])

    def penalty(self, grams: Matrix) -> float:
        return sum(float(each.sum()) for _, _, each in self._penalties(grams))

    def ridge(self, mode: int, grams: Matrix) -> Matrix:
        """What the other modes' penalties do to this one: exactly for a square, and otherwise by a bound."""
        terms = (degree / 2 * each for other, degree, each in self._penalties(grams) if other != mode)
        return np.asarray(sum(terms, np.zeros(len(grams[0]))) / (grams[mode].diagonal() + 1e-300))

    def __call__(self, mode: int, grams: Matrix, others: Matrix, ridge: Matrix | None, brake: Brake | None) -> Updated:
        """As `SharedSystem`."""
        work, factors, posterior, rank = self._work, self._factors, self._posterior, self._factors.rank
        old, products = work.rows_of(mode), factors.rows_on_host(work.mttkrp.sums[mode], work.owned[mode], drain=True)
        moments, expected = self._moments(mode, others)
        shared = posterior.restraint(mode, grams) if posterior else np.zeros((rank + 1, rank))
        shared[range(rank), range(rank)] += 0 if ridge is None else ridge
        if work.observed and not posterior:
            least_ridge, brake = steadying(work, self._tensor, others, brake)
            shared[range(rank), range(rank)] += least_ridge
        sides = products + shared[rank]
        matrices = moments + shared[:rank]
        diagonals = np.einsum("irr->ir", matrices)
        diagonals += LEAST_SQUARE
        if posterior:
            prior = posterior.prior(mode, grams)
            spread = expected - np.einsum("irr->ir", moments)
            strengths = posterior.strengths.by_row[mode][work.owned[mode], None]
            sides += strengths * prior[rank]
            matrices += strengths[..., None] * prior[:rank]
            diagonals += strengths * spread
        if brake:  # as far as the row is seen
            seen = np.einsum("irr->i", moments)[:, None] / (others.trace() + 1e-300)
            sides += seen * (old @ brake.pull)
            diagonals += seen * brake.holding
        sizes = np.sqrt(all_but(mode, np.einsum("krr->kr", grams)))
        rows = self._solved(mode, Systems(matrices, sides, old), sizes)
        squares = self._note_rates(mode, rows)
        if not (posterior or self._lets_fade or squares.all()):
            units = self._units(mode)
            level = units.min() / units[work.owned[mode] + factors.window[mode][0], None]  # in the data's units
            rows += (squares == 0) * EMBER * np.sqrt(grams[mode].diagonal() / factors.shape[mode]) * level
        rows = rows.astype(factors.dtype).astype(float)
        factors.put_rows(factors.of(mode), rows, work.owned[mode])
        pulled = rows @ moments[0] if not self._turns else np.einsum("ir,irs->is", rows, moments)
        totals = work.team.sum(np.append(rows.T @ rows, [np.vdot(rows, products), np.vdot(rows, pulled)]))
        gram = totals[:-2].reshape(rank, rank)
        if posterior:
            self._note_doubts(posterior, mode, rows, gram, spread, expected, shared + prior)
        if work.observed:
            work.observed.note(mode)
        return Updated(gram, *totals[-2:].tolist())

    def _penalties(self, grams: Matrix) -> list[tuple[int, int, Matrix]]:
        """Each one's mode, its degree, and its value for each component."""
        sizes = np.sqrt(np.einsum("krr->kr", grams).prod(axis=0))
        return [
            (mode, each.degree, rates * sizes**each.degree)
            for mode, some in self.definitions.items()
            for (each, _), rates in zip(some, self._rates[mode], strict=True)
        ]

    def _spans(self, mode: int) -> bool:
        return any(each.spans_rows for each, _ in self.definitions[mode])

    def _units(self, mode: int) -> Matrix:
        """Return what the model will multiply each of the mode's rows by, with a root mean square of 1."""
        scale = self._tensor.scale
        if not (scale and scale.mode == mode):
            return np.ones(self._factors.shape[mode])
        units = np.maximum(scale.sizes / scale.sizes.max(), LEAST_UNIT)
        return np.asarray(units / np.sqrt(np.mean(units**2)))

    def _note_rates(self, mode: int, rows: Matrix) -> Matrix:
        """Keep the penalties of the unit columns, and return the squared lengths of the present ones."""
        team = self._work.team
        squares = team.broadcast(team.sum(np.square(rows).sum(axis=0)))
        degrees = np.array([[each.degree / 2] for each, _ in self.definitions[mode]])
        strengths = np.array(self._strengths[mode])[:, None]
        measures = team.broadcast(self._measures(mode, rows))
        self._rates[mode] = strengths * measures / np.where(squares > 0, squares, 1) ** degrees
        return squares

    def _measures(self, mode: int, rows: Matrix) -> Matrix:
        """Return each constraint's measures of the whole columns, of which this proc owns the `rows`."""
        team, definitions = self._work.team, [each for each, _ in self.definitions[mode]]
        if not self._spans(mode):
            return team.sum(np.array([each.measure(rows) for each in definitions]))
        whole = np.zeros((self._factors.shape[mode], rows.shape[1]))
        whole[self._work.owned[mode] + self._factors.window[mode][0]] = rows
        whole = team.sum(whole)
        in_units = whole * self._units(mode)[:, None]
        return np.array([each.measure(in_units if each.spans_rows else whole) for each in definitions])

    def _moments(self, mode: int, others: Matrix) -> tuple[Matrix, Matrix]:
        """For each owned row, or once for all: the sum of p pᵀ over its cells, and the expected squares of p."""
        work, factors, rank = self._work, self._factors, self._factors.rank
        if not work.observed:
            return others[None], others.diagonal()[None]
        cells, owned, columns = work.observed.listed(mode), work.owned[mode], factors.columns
        variances = np.empty((0, columns)) if work.variances is None else work.variances
        constants = factors.constants | {
            "WIDTH": tile_width(columns),
            "OTHERS": len(work.modes) - 1,
            "SPREADS": bool(self._posterior),
        }
        listed = np.empty((owned.size, columns + 1, columns))
        sum_moments(
            listed.reshape(owned.size, columns * (columns + 1)), factors.stack, variances, *cells, owned, **constants
        )
        for plan, received in self._turns[mode](factors.stack, variances, cells, constants):
            places = np.repeat(
                np.searchsorted(owned, np.sort(plan[:, 0])), np.diff(plan[plan[:, 0].argsort(), 2:])[:, 0]
            )
            np.add.at(listed, places, received.reshape(-1, columns + 1, columns))
        upper, sign = np.triu(listed[:, :rank, :rank]), work.observed.listed.sign
        boxes = work.observed.over_boxes(mode)[work.observed.kinds[mode].of_rows if sign < 0 else [0]]
        moments = boxes[:, :rank] + sign * (upper + np.triu(upper, 1).transpose(0, 2, 1))
        return moments, (boxes[:, rank] + sign * listed[:, columns, :rank]).clip(0)

    def _solved(self, mode: int, systems: Systems, sizes: Matrix) -> Matrix:
        """Return the new owned rows. `sizes` are the products of the other modes' column lengths."""
        team, definitions = self._work.team, [each for each, _ in self.definitions[mode]]
        strengths = np.array(
            [s * sizes**each.degree for each, s in zip(definitions, self._strengths[mode], strict=True)]
        )
        owned = self._work.owned[mode] + self._factors.window[mode][0]
        units = self._units(mode)
        if not self._spans(mode) or team.size == 1:
            return _by_columns(systems, definitions, strengths, sizes > 0, units[owned])
        everyones = team.gather((owned, *systems))
        rows = np.empty((0, sizes.size))
        if everyones:
            indices, matrices, *rest = map(np.concatenate, zip(*everyones, strict=True))
            order = np.argsort(indices)
            whole = Systems(matrices[order] if self._turns else systems.matrices, *(each[order] for each in rest))
            rows = _by_columns(whole, definitions, strengths, sizes > 0, units)
        return team.scatter([rows[theirs[0]] for theirs in everyones])

    def _note_doubts(
        self,
        posterior: Posterior,
        mode: int,
        rows: Matrix,
        gram: Matrix,
        spread: Matrix,
        expected: Matrix,
        shared: Matrix,
    ) -> None:
        """The variances of the new rows, and their totals, as `solve_each` has them."""
        work, variances = self._work, posterior.noise(mode) / (expected + shared.diagonal())
        self._factors.put_rows(work.variances[self._factors.span(mode)], variances, work.owned[mode])
        own = [np.sum(expected * variances + spread * rows**2), np.log(variances).sum()]
        *sums, doubt, logs = work.team.sum(np.concatenate([rows.sum(axis=0), variances.sum(axis=0), own]))
        work.share_variances(mode)
        posterior.note(mode, np.vstack([gram, np.reshape(sums, (2, -1))]), doubt, logs)


def _by_columns(
    systems: Systems, definitions: list[Constraint], strengths: Matrix, is_alive: NDArray[np.bool_], units: Matrix
) -> Matrix:
    """A column that has no effect is only made to meet its constraints."""
    matrices, sides, rows = systems.matrices, systems.sides, np.array(systems.rows, order="F")
    bounded, ones = any(each.is_bounded for each in definitions), np.ones(len(rows))
    for r in list(range(rows.shape[1])) * SWEEPS:
        pulled = rows @ matrices[0, r] if len(matrices) == 1 else np.einsum("is,is->i", rows, matrices[:, r])
        weights = ones * matrices[:, r, r] if is_alive[r] else ones
        target = rows[:, r] + is_alive[r] * (sides[:, r] - pulled) / weights
        column = Column(target, weights, rows[:, r], bounded, units)
        rows[:, r] = best_column(column, list(zip(definitions, strengths[:, r].tolist(), strict=True)))
    return np.ascontiguousarray(rows)
