"""Take a stream's steps one at a time. Proc 0 has the state, and the other procs pass over their parts of each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from shmbridge.errors import InputError, as_keyword
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.uniform import uniform_sample
from shmbridge.solvers.core.survey import scale_for
from shmbridge.solvers.methods.stream.indexing import Indexer
from shmbridge.solvers.methods.stream.method import StreamOptions
from shmbridge.solvers.methods.stream.online_fit import OnlineFit
from shmbridge.solvers.methods.stream.state.records import Record
from shmbridge.solvers.methods.stream.state.state import StreamState
from shmbridge.solvers.methods.stream.steps.identity import Identity
from shmbridge.solvers.methods.stream.steps.local_step import ByMode, LocalStep
from shmbridge.solvers.methods.stream.steps.step import Step, Totals
from shmbridge.solvers.methods.stream.steps.step_data import StepData

SAMPLES_PER_FACTOR_ENTRY = 8  # in the sample of a large step, so that each entry is still well determined
LARGEST_SCALED_VALUE = 2.0**60  # past this, the scale is chosen anew, long before the squares could overflow


class _Plan(NamedTuple):
    """A _Plan is what proc 0 tells one proc about a step."""

    rows: list[ByMode]  # the factor rows of the indices that each of the proc's parts uses
    row_counts: list[int]  # of all factors but the steps'
    scale: float
    seed: list[int]


class _Survey(NamedTuple):
    """A _Survey is all that a proc knows of a step before the step is fitted."""

    local: LocalStep
    plan: _Plan
    totals: Totals
    identity: Identity


class Stream:
    """A Stream takes steps into a state. `take` and `repeats_any` are collective, and all else is for proc 0."""

    def __init__(self, options: StreamOptions, team: Team, threads: Threads, state: StreamState) -> None:
        self.options = options
        self.state = state
        self.fit = OnlineFit(options, state, self.note)
        self._indexer = Indexer(options, state, self.note, self.fit.fitter)
        self._team = team
        self._threads = threads
        self._unsaved: list[Record] = []
        settings = {"rank": options.rank, "loss": options.loss.name}
        for name, value in state.settings.items():
            if settings[name] != value:
                raise InputError(
                    f"the stream so far has {as_keyword(name)} {value}, and cannot go on with {settings[name]}"
                )
        self.note(settings=settings)

    def note(self, **record: Any) -> None:
        """Apply a record to the state, and keep it for `unsaved`."""
        self.state.apply(record)
        self._unsaved.append(record)

    def unsaved(self) -> list[Record]:
        """Return the records that were noted since the last call."""
        records = self._unsaved
        self._unsaved = []
        return records

    def take(self, step: Step, verify: Callable[[], None] = lambda: None) -> None:
        """Check a step, score it, and either fit it or keep it waiting.

        Each proc calls `verify` once it has finished reading the step. If that or anything else raises an InputError,
        the step's values have no effect on the state.
        """
        is_first_proc = self._team.proc == 0
        survey = self._survey(step)
        waits = self._should_wait(step, survey)
        data = self._data_to_fit(survey, waits)
        with self._team.together():
            if data and is_first_proc:
                with data.leading():
                    totals = survey.totals._replace(cells=self._cell_count(step))
                    record = self.fit.record_for_step(data, totals, survey.plan.scale, waits)
            elif data:
                data.serve()
            verify()
        if is_first_proc:
            self.note(
                **record,
                labels=[step.label],
                marks=[survey.identity.checksum],
                fingerprints=[survey.identity.fingerprint],
                are_single=[survey.identity.is_float32],
                is_dense=step.tensor.is_dense,
                entries=self.state.entries + step.tensor.nnz,
            )

    def repeats_any(self, step: Step, numbers: Sequence[int]) -> bool:
        """Say whether `step` has the same data as any taken step with one of these `numbers`, which proc 0 gives."""
        state = self.state
        identity = self._survey(step).identity

        def repeats(number: int) -> bool:
            earlier = Identity(state.checksums[number], state.fingerprints[number], state.are_float32[number])
            return identity.repeats(earlier)

        return self._team.on_first(lambda: any(map(repeats, numbers)))

    def _survey(self, step: Step) -> _Survey:
        """Check a step, give factor rows to its new indices, and add it up. This is collective."""
        team = self._team
        local = LocalStep(step.tensor, self.options.loss, self._threads)
        indices_by_proc = team.gather([part.indices for part in local.parts])
        plans = []
        with team.together():
            if team.proc == 0:
                rows_by_proc = self._indexer.rows_for(step, indices_by_proc)
                scale = self._scale_for(local.largest)
                seed = [self.options.seed, len(self.state.labels)]
                plans = [_Plan(rows, self.state.row_counts, scale, seed) for rows in rows_by_proc]
        plan = team.scatter(plans)
        totals = local.totals(plan.scale)
        return _Survey(local, plan, totals, Identity.of(local, plan.rows, plan.scale, totals))

    def _scale_for(self, largest: float) -> float:
        """Return the scale for a step with this `largest` magnitude. Rescale the state if the step has outgrown it."""
        if not self.options.loss.is_least_squares:  # no other loss squares the data
            return 1.0
        if largest * self.state.scale > LARGEST_SCALED_VALUE:
            self.note(rescale=scale_for(largest))
        return self.state.scale or scale_for(largest)

    def _should_wait(self, step: Step, survey: _Survey) -> bool:
        """Say whether a step is to wait for others. A small one is not worth a refit, which visits every row."""
        if self.options.is_binary or not survey.totals.magnitude:
            return True
        return step.tensor.nnz < self.fit.fitter.entries_per_refit(survey.plan.row_counts)

    def _data_to_fit(self, survey: _Survey, waits: bool) -> StepData | None:
        """Return the step in the form in which it is fitted, or None on a proc that is not needed. This is collective.

        A sample, or a step that waits, is gathered on proc 0. Any other step stays where it is.
        """
        team = self._team
        local, plan, totals, _ = survey
        parts = local.cells(plan.rows, plan.scale, as_lists=waits)
        shape = [1, *plan.row_counts]
        if self.options.is_sampled and not self.options.is_binary:  # a binary fitter draws its own samples
            limit = SAMPLES_PER_FACTOR_ENTRY * self.fit.fitter.entries_per_refit(plan.row_counts)
            with_zeros = not self.options.loss.needs_listed_cells
            cells = uniform_sample(parts, shape, limit, with_zeros, team, np.random.default_rng(plan.seed))
        elif waits:
            lists = [cast(CellList, part) for of_proc in team.gather(parts) for part in of_proc]
            cells = CellList.joined([CellList.none(len(shape)), *lists])
        else:
            return StepData(parts, totals.squares, team)
        return StepData([cells], totals.squares) if team.proc == 0 else None

    def _cell_count(self, step: Step) -> float:
        """Return how many of a step's cells the loss counts."""
        if self.options.loss.needs_listed_cells:
            return float(step.tensor.nnz)
        return float(math.prod(catalogue.length for catalogue in self.state.catalogues))
