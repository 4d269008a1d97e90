"""Taking steps one at a time. Proc 0 has the state, and the others lend their shares of each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from shmbridge.errors import InputError, spelled
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.scores import CELLWISE_RESOLUTION, RESOLUTION, median
from shmbridge.solvers.core.survey import scale_for
from shmbridge.solvers.methods.stream.batch import Batch
from shmbridge.solvers.methods.stream.counts import Counts
from shmbridge.solvers.methods.stream.folding import Background, Folded, Folding, Summary, grams_of
from shmbridge.solvers.methods.stream.options import StreamOptions
from shmbridge.solvers.methods.stream.pieces import Listed, Stack
from shmbridge.solvers.methods.stream.records import Record
from shmbridge.solvers.methods.stream.replay import Replay
from shmbridge.solvers.methods.stream.scoring import LATEST, Projection, misfits_in, scored
from shmbridge.solvers.methods.stream.squares import Squares
from shmbridge.solvers.methods.stream.state import State, fold_record, growth_record, modes_record
from shmbridge.solvers.methods.stream.step import Share, Step, Totals
from shmbridge.tensor import Labels, Matrix
from shmbridge.tensor.boxes.box import MAX_MODES
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names, loosely
from shmbridge.tensor.losses import FREE

MOST_EFFORT = 10  # for steps that outweigh all before them
FEW = 10_000  # entries or rows, whose cost does not matter
SAMPLES_PER_ENTRY = 8  # of the model's factors, in the sample of a large step
OUTGROWN = 2.0**60  # a scaled value at which the scale is chosen anew
FEW_DIGITS_LEFT = 1e-9  # of a step's sum of squares: a loss under that is worth a pass over the residuals
SAME = 1e-12  # the relative difference that adding up the same data in another order can make
SAME_ROUNDED = 1e-7  # the one that rounding them to float32 can make


class _Plan(NamedTuple):
    """What proc 0 tells each proc about a step."""

    rows: list[list[Indices]]  # for the indices of its parts
    lengths: list[int]  # of the factors
    scale: float
    seed: list[int]


class _Projector(NamedTuple):
    """The summary in the form that projections need, so that none of them has to visit every row."""

    stack: Stack  # with a spare row for the step, and one in each mode
    gram: Matrix  # the product of the Gram matrices of all modes but the step's


class Stream:
    """`take` and `repeats_any` are collective. All else is for proc 0."""

    def __init__(self, options: StreamOptions, team: Team, threads: Threads, state: State) -> None:
        self.options, self.state, self._team, self._threads = options, state, team, threads
        self.folding = _folding_for(options)
        self._unsaved: list[Record] = []
        self._projector: _Projector | None = None
        self._places: tuple[Labels, list[Indices | None]] | None = None  # of the latest labels
        settings = {"rank": options.rank, "loss": options.loss.name}
        for name, value in state.settings.items():
            if settings[name] != value:
                raise InputError(
                    f"the stream so far has {spelled(name)} {value}, and cannot go on with {settings[name]}"
                )
        self.note(settings=settings)

    def note(self, **record: Any) -> None:
        self.state.apply(record)
        self._unsaved.append(record)
        if "turn" in record or "rescale" in record:
            self._projector = None

    def unsaved(self) -> list[Record]:
        """The changes since the last call."""
        records, self._unsaved = self._unsaved, []
        return records

    def take(self, step: Step, verify: Callable[[], None] = lambda: None) -> None:
        """Each proc calls `verify` when it has done reading. After an InputError, the step's values have no effect."""
        team, options, state = self._team, self.options, self.state
        share, plan, totals = self._surveyed(step)
        fingerprint = _fingerprint(share, plan, totals)
        is_single = share.is_single()
        enough = self.folding.entries_per_fold(plan.lengths)
        is_small = options.is_binary or step.tensor.nnz < enough or not totals.magnitudes
        pieces = share.pieces(plan.rows, plan.scale, is_small)
        cells = batch = None
        if options.is_sampled and not options.is_binary:  # whose zeros are drawn only once they are fitted
            cells = share.sample(pieces, plan.lengths, SAMPLES_PER_ENTRY * enough, plan.seed)
        elif is_small:
            cells = Listed.joined([Listed.none(len(plan.lengths) + 1), *(p for ps in team.gather(pieces) for p in ps)])
        else:
            batch = Batch(pieces, totals.squares, team)
        with team.together():  # the others serve until proc 0 lets them go, which it does even if it fails
            if team.proc == 0:
                count = (
                    step.tensor.nnz
                    if options.loss.needs_listed_cells
                    else math.prod(c.length for c in state.catalogues)
                )
                with (batch := batch or Batch([cast(Listed, cells)], totals.squares)).leading():
                    record = self._fit(
                        batch, cells if is_small else None, totals._replace(cells=float(count)), plan.scale
                    )
            elif batch:
                batch.serve()
            verify()
        if team.proc == 0:
            record |= {"labels": [step.label], "marks": [share.mark()], "fingerprints": [fingerprint]}
            record |= {"are_single": [is_single]}
            self.note(**record, is_dense=step.tensor.is_dense, entries=state.entries + step.tensor.nnz)

    def repeats_any(self, step: Step, numbers: Sequence[int]) -> bool:
        """Say whether `step` has the data of one of the steps taken. Their `numbers` count on proc 0.

        It may also be such a step rounded to float32. Allowing every step that much would lose those on a baseline.
        """
        share, plan, totals = self._surveyed(step)
        fingerprint = _fingerprint(share, plan, totals)
        is_single = share.is_single()

        def is_same_as(number: int) -> bool:
            tolerance = SAME_ROUNDED if is_single and not self.state.are_single[number] else SAME
            theirs = self.state.fingerprints[number]
            is_arranged_alike = theirs is None or abs(fingerprint - theirs) <= tolerance
            return is_arranged_alike and math.isclose(share.mark(), self.state.marks[number], rel_tol=tolerance)

        return self._team.on_first(lambda: any(map(is_same_as, numbers)))

    def _surveyed(self, step: Step) -> tuple[Share, _Plan, Totals]:
        """Check a step, give rows to its new indices, and add it up. This is collective."""
        team, state = self._team, self.state
        share = Share(step.tensor, self.options.loss, self._threads)
        indices = team.gather(share.indices)
        plans = []
        with team.together():
            if team.proc == 0:
                rows = self._enter(step, indices)
                scale = self._scale_for(share.largest)
                plans = [_Plan(own, state.lengths, scale, [self.options.seed, len(state.labels)]) for own in rows]
        plan = team.scatter(plans)
        return share, plan, share.totals(plan.scale)

    def _scale_for(self, largest: float) -> float:
        if not self.options.loss.is_least_squares:
            return 1.0
        if largest * self.state.scale > OUTGROWN:
            self.note(rescale=scale_for(largest))
        return self.state.scale or scale_for(largest)

    def _enter(self, step: Step, indices: list[list[list[Indices]]]) -> list[list[list[Indices]]]:
        """Give rows to a step's new indices. Both lists go by proc, part and mode."""
        state, loss, shape = self.state, self.options.loss, step.tensor.shape
        if not state.catalogues:
            if len(shape) == MAX_MODES:
                raise InputError(f"a step has up to {MAX_MODES - 1} modes")
            modes = zip(step.labels.names, (texts is not None for texts in step.labels), strict=True)
            self.note(
                base=step.labels.base, timekeeping=timekeeping.as_data(step.labels.timekeeping), **modes_record(modes)
            )
        places, news = self._placed(step.labels)
        parts = [
            [own if at is None else at[own] for own, at in zip(part, places, strict=True)]
            for some in indices
            for part in some
        ]
        growth = []
        for mode, (catalogue, texts) in enumerate(zip(state.catalogues, news, strict=True)):
            length = catalogue.length + len(texts) if places[mode] is not None else max(catalogue.length, shape[mode])
            # Elsewhere a row of zeros is right for an index that has had only zeros.
            needs_all = self.options.is_sampled and loss.bounds == FREE
            if length > max(2**20, 2 * catalogue.length):
                size = self.folding.bytes_per_fold([length]) if needs_all else 8 * length * self.options.rank * 3
                require_memory(Team(), size, f"a factor of {length:,} rows")
            fresh = np.arange(catalogue.length, length if needs_all else 1)
            growth.append((length, texts, catalogue.unused(np.concatenate([fresh, *(part[mode] for part in parts)]))))
        cells = math.prod(length for length, *_ in growth)
        if cells > step.tensor.nnz and not (loss.needs_listed_cells or loss.domain.contains(np.zeros(1)).all()):
            raise InputError(
                f"the {loss.name} loss needs every cell to be {loss.domain.description}, "
                f"but {cells - step.tensor.nnz:,} cells are not listed, and so are 0"
            )
        if any(length > c.length or used.size for c, (length, _, used) in zip(state.catalogues, growth, strict=True)):
            self.note(**growth_record(growth))
        self._places = step.labels, places
        rows = ([c.rows(own) for c, own in zip(state.catalogues, part, strict=True)] for part in parts)
        return [[next(rows) for _ in some] for some in indices]

    def _placed(self, labels: Labels) -> tuple[list[Indices | None], list[list[str]]]:
        catalogues = self.state.catalogues
        if self._places and self._places[0] is labels:
            return self._places[1], [[] for _ in catalogues]
        names = [catalogue.name for catalogue in catalogues]
        is_named = labels.names != default_names(len(labels))
        if len(labels) != len(names) or (is_named and list(map(loosely, labels.names)) != list(map(loosely, names))):
            raise InputError(f"earlier steps have the modes {names!r:.200}, and this one {list(labels.names)!r:.200}")
        pairs = [c.place(texts, length) for c, texts, length in zip(catalogues, labels, labels.shape, strict=True)]
        return [places for places, _ in pairs], [news for _, news in pairs]

    def _fit(self, batch: Batch, small: Listed | None, totals: Totals, scale: float) -> Record:
        """A `small` step waits for others, so that the work on all rows is spread over as many entries."""
        state = self.state
        if state.waiting and (not small or self._is_due()) and (folded := self.window_folded()):
            self.note(**self._record_of(folded, len(state.waiting), state.waiting_weight))
        record: Record = {"scores": [None], "totals": state.totals.plus(totals)}
        row = np.zeros((1, 0))
        misfits = misfits_in(state.measures)
        if state.summary.gram.size:
            projection = self._project(batch, small, totals)
            row = projection.row
            measures, score = scored(projection, not totals.magnitudes, state.recent_rows, state.measures)
            record |= {"scores": [score], "measures": np.array([measures])}
            misfits = np.append(misfits, measures.misfit)
        if totals.magnitudes and not state.scale:
            record["scale"] = scale
        if small:
            record |= {"coords": small.coords, "values": small.values, "row": row, "magnitudes": totals.magnitudes}
            record |= {"weights": small.weights} if batch.sample else {}
        else:
            folded = self._folded(batch, row, totals.magnitudes, math.inf, misfits)
            zeros = np.zeros((len(state.waiting), self.folding.width))  # steps of nothing but zeros, at the start
            folded = folded._replace(rows=np.vstack([zeros, folded.rows]))
            record |= self._record_of(folded, 1, totals.magnitudes)
        return record

    def _project(self, batch: Batch, small: Listed | None, totals: Totals) -> Projection:
        """Return a step's best row under the model so far, and the loss that it leaves.

        A small step costs no pass over the factors: rows that they do not have yet share their spare one.
        """
        summary = self.state.summary
        if not self._projector:
            spare = self._grown(summary, [len(factor) + 1 for factor in summary.factors])
            stack = Stack([summary.gram[:1], *spare.factors])
            self._projector = _Projector(stack, grams_of(summary.factors).prod(axis=0))
        stack, gram = self._projector
        least = self.folding.least_loss(batch, totals)
        if small:
            coords = np.minimum(small.coords, [0, *map(len, summary.factors)])
            batch = Batch([Listed(coords, small.values, small.weights if batch.sample else None)], totals.squares)
        else:
            stack = Stack([stack[0], *self._grown(summary, self.state.lengths).factors])
        if self.folding.starts_from_typical_row:
            stack[0] = self.state.recent_rows.mean(axis=0)
        excess = self.folding.project(stack, gram, batch, totals.sum) - least
        if not self.options.loss.is_least_squares:
            return Projection(stack[0].copy(), excess, RESOLUTION, gram)
        if excess < FEW_DIGITS_LEFT * totals.squares:
            of_cells = batch.squared_error(stack)
            if abs(excess - of_cells) <= RESOLUTION**2 * totals.squares:  # or else unlisted cells have a share in it
                excess = of_cells
        return Projection(stack[0].copy(), excess, CELLWISE_RESOLUTION, gram)

    def _is_due(self) -> bool:
        state, forget = self.state, self.options.forget
        has_enough = state.waiting_entries >= self.folding.entries_per_fold(state.lengths)
        return has_enough or state.waiting_weight >= state.weight or forget ** len(state.waiting) < 0.7

    def window_folded(self) -> Folded | None:
        """It changes nothing. None while there is nothing to fold, or every step has been all zeros."""
        state = self.state
        if not (state.waiting and (state.weight or state.waiting_weight or state.summary.gram.size)):
            return None
        cells, rows = state.window()
        batch = Batch([cells], float(cells.values @ cells.values))
        return self._folded(batch, rows, state.waiting_weight, cells.values.size, misfits_in(state.measures))

    def _folded(self, batch: Batch, rows: Matrix, weight: float, entries: float, misfits: Matrix) -> Folded:
        """Fold steps of this `weight` and so many `entries`. The recent `misfits` end with their own."""
        state, fading = self.state, self.options.forget ** len(rows)
        if (size := self.folding.bytes_per_fold(state.lengths)) > 2**28:
            require_memory(Team(), size, f"a rank-{self.options.rank} stream")
        past = self._grown(state.summary, state.lengths).faded(fading)
        most = min(MOST_EFFORT, (entries + FEW) / sum(state.lengths))  # or the rows would cost more than the data
        effort = max(int(most * weight / (weight + fading * state.weight + 1e-300)), 1)
        own, earlier = misfits[-len(rows) :], misfits[: -len(rows)]
        excess = float(own @ own) if own.size else math.inf
        usual_excess = len(rows) * median(earlier[-LATEST:]) ** 2 if earlier.size else 0.0
        background = Background(self.random(), effort, state.rows, excess, usual_excess)
        return self.folding.fold(past, batch, rows, background)

    def _record_of(self, folded: Folded, steps: int, weight: float) -> Record:
        weight += self.state.weight * self.options.forget**steps
        return fold_record(folded) | {"weight": weight, "loss": self.state.loss + folded.loss}

    def _grown(self, summary: Summary, lengths: Sequence[int]) -> Summary:
        """A new index has had only zeros. Where the model's zero does not say so, it begins as the typical row."""
        is_typical = self.options.is_sampled and self.options.loss.bounds == FREE
        factors = []
        for factor, length in zip(summary.factors, lengths, strict=True):
            row = factor.mean(axis=0) if is_typical and factor.size else np.zeros(factor.shape[1])
            factors.append(np.vstack([factor, np.broadcast_to(row, (length - len(factor), row.size))]))
        return summary._replace(factors=factors)

    def random(self) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, len(self.state.labels), 1])


def _folding_for(options: StreamOptions) -> Folding:
    if options.is_binary:
        return Replay(options)
    if options.loss.bounds == FREE:
        return Squares(options)
    if options.loss.bounds == (0, math.inf):
        return Counts(options)
    raise InputError("a stream's loss has no bounds on the factors, or keeps them at 0 or more")


def _fingerprint(share: Share, plan: _Plan, totals: Totals) -> float:
    """Return a step's fingerprint over its norm, which does not depend on the stream's scale. This is collective."""
    fingerprint = share.fingerprint(plan.rows, plan.scale)
    return fingerprint / math.sqrt(totals.squares) if 0 < totals.squares < math.inf else 0.0
