"""Project and score each step, and decide when the summary is refitted and how hard."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.thresholds import ZERO_GUARD
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.stack import Stack
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.scores import CELLWISE_RESOLUTION, RESOLUTION, median
from shmbridge.solvers.methods.stream.fitters.binary.replay import BinaryFitter
from shmbridge.solvers.methods.stream.fitters.counts import CountsFitter
from shmbridge.solvers.methods.stream.fitters.dense.replay import DenseFitter
from shmbridge.solvers.methods.stream.fitters.fitter import Fitter, RefitContext
from shmbridge.solvers.methods.stream.fitters.squares import SquaresFitter
from shmbridge.solvers.methods.stream.method import StreamOptions
from shmbridge.solvers.methods.stream.scoring import LATEST_STEPS, ProjectedStep, misfits_in, scored
from shmbridge.solvers.methods.stream.state.records import Record
from shmbridge.solvers.methods.stream.state.state import StreamState, refit_record, waiting_step_record
from shmbridge.solvers.methods.stream.state.summary import Refit, Summary
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.solvers.methods.stream.steps.step_data import StepData
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import FREE

MOST_EFFORT = 10  # times the usual sweeps, for steps that outweigh all before them
FREE_ENTRIES = 10_000  # work on this many entries or rows is too little to matter
LEAST_WAITING_WEIGHT = 0.7  # waiting steps all count alike, so they are fitted before forgetting takes more from any
FEW_DIGITS_LEFT = 1e-9  # of a step's sum of squares. A smaller loss is worth a pass over the residuals
LARGE_REFIT_BYTES = 2**28  # a smaller refit is not worth a check of the free memory


class _Projector(NamedTuple):
    """A _Projector is a summary made ready for projections, so that a small step's need not visit every factor row."""

    summary: Summary
    stack: Stack  # one row for the step, then the factors. Each has a last row that stands for all indices it lacks
    gram: Matrix  # the elementwise product of the Gram matrices of the summary's factors


class OnlineFit:
    """An OnlineFit works out how each step changes the stream's model, on proc 0. It changes the state by `note`."""

    def __init__(self, options: StreamOptions, state: StreamState, note: Callable[..., None]) -> None:
        self._general_fitter = _fitter_for(options)
        self._dense_fitter = _dense_fitter_beside(self._general_fitter)
        self._options = options
        self._state = state
        self._note = note
        self._projector: _Projector | None = None

    @property
    def fitter(self) -> Fitter:
        """Return the fitter that suits the steps so far."""
        return self._fitter_at(self._state.density)

    def record_for_step(self, data: StepData, totals: Totals, scale: float, waits: bool) -> Record:
        """Score a step, fit it unless it `waits`, and return the record that would take it into the state.

        Earlier steps that are due are refitted first, and that is noted at once.
        """
        state = self._state
        if state.waiting and (not waits or self._waiting_steps_are_due()):
            refit = self.refit_of_waiting_steps()
            if refit:
                self._note(**self._record_of(refit, len(state.waiting), state.waiting_magnitude))

        record: Record = {"scores": [None], "totals": state.totals.plus(totals)}
        if self._dense_fitter and totals.magnitude:
            record["density"] = self._density_with(data.cells, totals.cells)
        fitter = self._fitter_at(record.get("density", state.density))
        row = np.zeros((1, 0))
        misfits = misfits_in(state.measures)
        if state.summary.width:
            projection = self._project(fitter, data, totals, waits)
            row = projection.row
            measures, score = scored(projection, not totals.magnitude, state.recent_rows, state.measures)
            record |= {"scores": [score], "measures": np.array([measures])}
            misfits = np.append(misfits, measures.misfit)
        if totals.magnitude and not state.scale:
            record["scale"] = scale
        if waits:
            return record | waiting_step_record(data.cells, row, totals.magnitude)

        refit = self._refit(fitter, data, row, totals.magnitude, math.inf, misfits)
        # Any steps that still wait came before the first nonzero, so their rows are zero.
        rows = np.vstack([np.zeros((len(state.waiting), fitter.width)), refit.rows])
        return record | self._record_of(refit._replace(rows=rows), 1, totals.magnitude)

    def refit_of_waiting_steps(self) -> Refit | None:
        """Return a refit to the waiting steps, without changing the state.

        Return None if no step waits, or if every step so far has been all zeros.
        """
        state = self._state
        has_data = state.fitted_magnitude or state.waiting_magnitude or state.summary.width
        if not (state.waiting and has_data):
            return None
        cells, rows = state.waiting_steps()
        data = StepData([cells], float(cells.values @ cells.values))
        misfits = misfits_in(state.measures)
        return self._refit(self.fitter, data, rows, state.waiting_magnitude, cells.values.size, misfits)

    def random(self) -> np.random.Generator:
        """Return a generator that depends only on the seed and the step count, so that resuming changes nothing."""
        return np.random.default_rng([self._options.seed, len(self._state.labels), 1])

    def _fitter_at(self, density: float | None) -> Fitter:
        if self._dense_fitter and density is not None and density >= self._dense_fitter.least_density:
            return self._dense_fitter
        return self._general_fitter

    def _density_with(self, sample: CellList, cells: float) -> float:
        """Return the mean share of nonzeros over the steps so far and a new one, from a `sample` of its `cells`."""
        state = self._state
        own = float(sample.weights @ (sample.values != 0)) / cells
        if state.density is None:
            return own
        return state.density + (own - state.density) / (len(state.labels) + 1)

    def _waiting_steps_are_due(self) -> bool:
        state = self._state
        return (
            state.waiting_entries >= self.fitter.entries_per_refit(state.row_counts)
            or state.waiting_magnitude >= state.fitted_magnitude
            or self._options.forget ** len(state.waiting) < LEAST_WAITING_WEIGHT
        )

    def _project(self, fitter: Fitter, data: StepData, totals: Totals, is_small: bool) -> ProjectedStep:
        """Return a step's best row with the summary's factors fixed, and the loss that it leaves."""
        state = self._state
        summary, stack, gram = self._current_projector()
        least_loss = fitter.least_loss(data, totals)
        if is_small:  # move the indices that the summary lacks to each factor's last row
            cells = data.cells
            coords = np.minimum(cells.coords, [0, *map(len, summary.factors)])
            weights = cells.weights if cells.is_weighted else None
            data = StepData([CellList(coords, cells.values, weights)], totals.squares)
        else:
            stack = Stack([stack[0], *self._grown(summary, state.row_counts).factors])
        if fitter.starts_from_typical_row:
            stack[0] = fitter.typical_row(state.recent_rows)
        excess = fitter.project(stack, gram, data, totals.sum) - least_loss
        if not self._options.loss.is_least_squares:
            return ProjectedStep(stack[0].copy(), excess, RESOLUTION, gram)
        if excess < FEW_DIGITS_LEFT * totals.squares:
            of_stored_cells = data.squared_error(stack)
            if abs(excess - of_stored_cells) <= RESOLUTION**2 * totals.squares:  # or else unlisted cells add to it
                excess = of_stored_cells
        return ProjectedStep(stack[0].copy(), excess, CELLWISE_RESOLUTION, gram)

    def _current_projector(self) -> _Projector:
        summary = self._state.summary
        if self._projector is None or self._projector.summary is not summary:
            grown = self._grown(summary, [len(factor) + 1 for factor in summary.factors])
            stack = Stack([np.zeros((1, summary.width)), *grown.factors])
            self._projector = _Projector(summary, stack, grams_of(summary.factors).prod(axis=0))
        return self._projector

    def _refit(
        self, fitter: Fitter, data: StepData, rows: Matrix, magnitude: float, entries: float, misfits: Matrix
    ) -> Refit:
        """Fit the summary together with new steps, which have these projected `rows`.

        `magnitude` is their Σ |x|, and `entries` their number of entries, or infinity for a large step.
        `misfits` are those of the recent steps, and end with the new steps' own.
        """
        state = self._state
        steps = len(rows)
        size = fitter.bytes_per_refit(state.row_counts)
        if size > LARGE_REFIT_BYTES:
            require_memory(Team(), size, f"a rank-{self._options.rank} stream")
        weight_of_past = self._options.forget**steps
        past = self._grown(state.summary, state.row_counts).weighted(weight_of_past)

        # The effort follows the new steps' share of all data. It is capped where rows would cost more than entries.
        most_effort = min(MOST_EFFORT, (entries + FREE_ENTRIES) / sum(state.row_counts))
        total_magnitude = magnitude + weight_of_past * state.fitted_magnitude + ZERO_GUARD
        effort = max(int(most_effort * magnitude / total_magnitude), 1)

        new_misfits = misfits[-steps:]
        earlier_misfits = misfits[:-steps]
        excess = float(new_misfits @ new_misfits) if new_misfits.size else math.inf
        usual_excess = steps * median(earlier_misfits[-LATEST_STEPS:]) ** 2 if earlier_misfits.size else 0.0
        context = RefitContext(self.random(), effort, state.rows, excess, usual_excess, misfits)
        return fitter.refit(past, data, rows, context)

    def _record_of(self, refit: Refit, steps: int, magnitude: float) -> Record:
        """Return the record of a `refit` to so many new `steps`, whose Σ |x| is `magnitude`."""
        state = self._state
        fitted_magnitude = magnitude + state.fitted_magnitude * self._options.forget**steps
        return refit_record(refit) | {"weight": fitted_magnitude, "loss": state.loss + refit.loss}

    def _grown(self, summary: Summary, row_counts: Sequence[int]) -> Summary:
        """Return the summary with its factors extended to `row_counts`.

        A new index has had only zeros, so its row is zero if that fits them. Otherwise it begins as the mean row.
        """
        factors = []
        for factor, row_count in zip(summary.factors, row_counts, strict=True):
            is_zero = self.fitter.zero_rows_fit_zeros or not factor.size
            row = np.zeros(factor.shape[1]) if is_zero else factor.mean(axis=0)
            factors.append(np.vstack([factor, np.broadcast_to(row, (row_count - len(factor), row.size))]))
        return summary._replace(factors=factors)


def _dense_fitter_beside(general: Fitter) -> DenseFitter | None:
    """Return the fitter that takes over from the `general` one while the steps are dense, if the loss has one.

    Replay needs to know which datum a model value suits, and that every cell counts. Where rows can run off to
    infinity, as under a logarithmic link, no change of basis can follow them.
    """
    loss = general.loss
    if not general.options.is_sampled or general.options.is_binary:
        return None
    if not loss.built_in or loss.needs_listed_cells or general.array_loss.can_run_off:
        return None
    return DenseFitter(general)


def _fitter_for(options: StreamOptions) -> Fitter:
    if options.loss.bounds not in (FREE, (0, math.inf)):
        raise InputError("a stream's loss has no bounds on the factors, or keeps them at 0 or more")
    if options.is_binary:
        return BinaryFitter(options)
    return SquaresFitter(options) if options.loss.bounds == FREE else CountsFitter(options)
