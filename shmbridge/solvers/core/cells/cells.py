"""Say which cells of a tensor count and for how much, and sum any function of a datum and a model's value over them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.cells.all_cells import AllCells, Polynomial
from shmbridge.solvers.core.cells.batch import Batch
from shmbridge.solvers.core.cells.batching import BatchMaker, stored_batches, zero_batches
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.sampler import Magnitudes, ZeroSample
from shmbridge.solvers.core.cells.stack import StackView
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.loss import ArrayLoss
from shmbridge.solvers.core.regions import Region, regions_of
from shmbridge.tensor import Matrix
from shmbridge.tensor.passes import CACHED_ENTRIES

SAMPLES = 1_000_000  # of the zeros, by default, which estimates their sum to about three digits
WORK_PER_BATCH = 2**18  # in the units in which `Threads` judges whether a thread is worth waking

Result = TypeVar("Result")


class Zeros(Enum):
    """These are the ways to account for the cells that count and are not stored."""

    NONE = auto()  # there are none
    CLOSED_FORM = auto()  # all cells are summed as if they were zeros, and the stored ones are corrected
    LISTED = auto()
    SAMPLED = auto()


class Quantity(NamedTuple):
    """A Quantity describes a function t(x, m) of a cell, and says which of its sums are wanted beside the total."""

    at_zero: Polynomial = Polynomial()  # t(0, m). It is used only if the loss has a closed form
    by_slice: bool = False
    by_component: bool = False  # then `at_zero` must have no square
    ignores_data: bool = False  # t(x, m) = t(0, m), so that `at_zero` says it all


@dataclass
class Sum:
    """A Sum holds the sums of one quantity t. Those that were not wanted are empty."""

    total: float
    by_row: Matrix  # this proc's share of Σ t over the slice of each row of the stack
    by_component: Matrix  # Σ t m_r, where m_r is the value of component r

    def add(self, other: "Sum") -> None:
        self.total += other.total
        self.by_row += other.by_row
        self.by_component += other.by_component


class Cells:
    """Cells are the cells of a tensor that count, beside a CP model. Making them is collective, and so is every sum.

    The stored entries come in batches, with their values times the loss's scale. The zeros are summed in closed form
    if the loss has one, or listed if they are few, or else sampled. Sums are of the factors as they stand at the call.
    """

    def __init__(
        self,
        tensor: DistributedTensor,
        factors: Factors,
        loss: ArrayLoss,
        threads: Threads,
        *,
        most_listed: float = 0,
        samples: int = SAMPLES,
        seed: int = 0,
        regions: Sequence[Region] | None = None,
        magnitudes: Magnitudes | None = None,
        uses_closed_form: bool = True,
    ) -> None:
        """The `factors` must have the window that `regions_of` gives, unless the tensor has no zeros.

        `most_listed` is how many zeros the caller can afford to visit, and `samples` how many to draw otherwise. Both
        count those of all procs. A caller that has `regions` or `magnitudes` passes them, to spare a second copy.
        """
        self.tensor = tensor
        self.factors = factors
        self.loss = loss
        self.all_cells = AllCells(tensor, factors, threads)
        self.zeros = way_for_zeros(tensor, uses_closed_form and loss.degree is not None, most_listed)
        self.loss_at_zero = Polynomial.power(loss.degree)
        self._threads = threads
        self._list_size = max(CACHED_ENTRIES // factors.columns, 256)  # so that the cells' rows stay in the cache
        self._listed_zeros: list[BatchMaker] = []
        self._sample: ZeroSample | None = None
        if self.zeros in (Zeros.LISTED, Zeros.SAMPLED):
            regions = regions_of(tensor)[0] if regions is None else regions
            if self.zeros is Zeros.LISTED:
                self._listed_zeros = zero_batches(tensor, regions)
            else:
                self._sample = ZeroSample(tensor, magnitudes or Magnitudes(factors), regions, samples, seed)

    @property
    def is_exact(self) -> bool:
        return self.zeros is not Zeros.SAMPLED

    @property
    def stack(self) -> StackView:
        return StackView.of(self.factors)

    @cached_property
    def stored(self) -> list[BatchMaker]:
        """Return the batches of this proc's stored entries."""
        return stored_batches(self.tensor, self.loss.scale, self._list_size)

    def zero_batches(self) -> list[BatchMaker]:
        """Return the batches of this proc's listed or sampled zeros. A sample holds until the next is drawn."""
        pieces = [piece for sample in self.sampled_lists() for piece in sample.pieces(self._list_size)]
        return [*self._listed_zeros, *map(already_made, pieces)]

    def stored_lists(self) -> Iterator[CellList]:
        """Yield this proc's stored entries as long lists, even if they are dense, for the fused kernels."""
        for run in self.tensor.runs():
            yield CellList.of_run(run, self.tensor.mask, self.loss.scale)

    def sampled_lists(self) -> list[CellList]:
        """Draw this proc's sample of the zeros, if they are sampled, and return it as at most one list."""
        return self._sample.draw() if self._sample else []

    def map(self, task: Callable[[Iterator[Batch]], Result], makers: Sequence[BatchMaker]) -> list[Result]:
        """Share the batches among the threads, and return the result of the `task` for each thread's share."""

        def of_span(span: tuple[int, int]) -> Result:
            with np.errstate(all="ignore"):  # a hidden cell may lie outside the loss's domain, and a model may diverge
                return task(make() for make in makers[slice(*span)])

        return self._threads.map(of_span, self._threads.spans(0, len(makers), WORK_PER_BATCH))

    def counted(self, batch: Batch, terms: Matrix, m: Matrix, at_zero: Polynomial) -> Matrix:
        """Return what the batch's `terms` t(x, m) add to a sum over all cells. `at_zero` is t(0, m).

        A closed form counts the stored cells as zeros too, so these add only their difference from a zero.
        """
        if self.zeros is Zeros.CLOSED_FORM and any(at_zero):
            terms = terms - at_zero(m)
        return batch.weighted(terms)

    def total_loss(self, over_stored: Callable[[bool], float] | None = None) -> float:
        """Return Σ f(x, m), which is the same number on every proc.

        `over_stored` is a fast path for this proc's stored entries. It returns Σ f(x, m), or if it is passed True,
        Σ f(x, m) - f(0, m).
        """

        def of_batches(batches: Iterator[Batch]) -> float:
            total = 0.0
            for batch in batches:
                m = batch.model(self.stack)
                total += self.counted(batch, self.loss.value(batch.values, m), m, self.loss_at_zero).sum()
            return total

        team = self.tensor.team
        is_closed = self.zeros is Zeros.CLOSED_FORM
        own = over_stored(is_closed) if over_stored else sum(self.map(of_batches, self.stored))
        own += sum(self.map(of_batches, self.zero_batches()))
        with np.errstate(all="ignore"):
            total = team.sum(np.array([own], float))[0]
            if is_closed and self.loss.degree:
                total += self.all_cells.total(self.loss.degree)
        return team.broadcast(float(total))

    def sums(
        self, quantities: Mapping[str, Quantity], terms_at: Callable[[Matrix, Matrix], Mapping[str, Matrix]]
    ) -> dict[str, Sum]:
        """Sum several quantities over all cells in one pass. ``terms_at(x, m)`` returns them by name, for one batch.

        The totals and the sums by component are over all procs, and the same on each.
        """
        task = partial(self._sums_over, quantities, terms_at)
        sums, *of_other_threads = self.map(task, self.stored + self.zero_batches())
        for others in of_other_threads:
            for name, other in others.items():
                sums[name].add(other)
        if self.zeros is Zeros.CLOSED_FORM:
            self._add_as_if_all_zero(quantities, sums)
        self._sum_over_procs(list(sums.values()))
        return sums

    def _sums_over(
        self,
        quantities: Mapping[str, Quantity],
        terms_at: Callable[[Matrix, Matrix], Mapping[str, Matrix]],
        batches: Iterator[Batch],
    ) -> dict[str, Sum]:
        stack = self.stack
        modes = range(len(self.tensor.shape))
        sums = {name: self._empty_sum(quantity) for name, quantity in quantities.items()}
        for batch in batches:
            m = batch.model(stack)
            terms_by_name = terms_at(batch.values, m)
            for name, quantity in quantities.items():
                if quantity.ignores_data and self.zeros is Zeros.CLOSED_FORM:
                    continue
                terms = np.full(m.shape, quantity.at_zero(m)) if quantity.ignores_data else terms_by_name[name]
                terms = self.counted(batch, terms, m, quantity.at_zero)
                sums[name].total += terms.sum()
                if quantity.by_slice:
                    batch.add_by_slice(sums[name].by_row, stack, terms, modes)
                if quantity.by_component:
                    sums[name].by_component += batch.by_component(stack, terms)
        return sums

    def _empty_sum(self, quantity: Quantity) -> Sum:
        rows = len(self.factors.stack) if quantity.by_slice else 0
        components = self.factors.rank if quantity.by_component else 0
        return Sum(0.0, np.zeros(rows), np.zeros(components))

    def _add_as_if_all_zero(self, quantities: Mapping[str, Quantity], sums: Mapping[str, Sum]) -> None:
        """Add each quantity's polynomial over all cells, from the sums of 1, m and m²."""
        counts = self.all_cells.counts
        powers = [self.all_cells.power_sums(1)]
        if any(each.at_zero.square or (each.by_component and each.at_zero.linear) for each in quantities.values()):
            powers.append(self.all_cells.power_sums(2))
        by_row = [counts, *(power.by_row for power in powers)]
        totals = [row_sums[self.factors.span(0)].sum() for row_sums in by_row]
        for name, quantity in quantities.items():
            for exponent, coefficient in enumerate(quantity.at_zero):
                if not coefficient:
                    continue
                sums[name].total += coefficient * totals[exponent]
                if quantity.by_slice:
                    sums[name].by_row += coefficient * by_row[exponent]
                if quantity.by_component:
                    sums[name].by_component += coefficient * powers[exponent].by_component

    def _sum_over_procs(self, sums: Sequence[Sum]) -> None:
        """Replace this proc's totals and sums by component with those of all procs, in one message."""
        team = self.tensor.team
        own = np.zeros((len(sums), 1 + self.factors.rank))
        for row, each in zip(own, sums, strict=True):
            row[0] = each.total
            row[1 : 1 + each.by_component.size] = each.by_component
        for row, each in zip(team.broadcast(team.sum(own)), sums, strict=True):
            each.total = float(row[0])
            each.by_component = row[1 : 1 + each.by_component.size]


def already_made(batch: Batch) -> BatchMaker:
    return lambda: batch


def way_for_zeros(tensor: DistributedTensor, has_closed_form: bool, most_listed: float) -> Zeros:
    """Choose a way. With a mask the closed form is a difference, which loses digits, so a short list goes first."""
    if tensor.unstored_count <= 0:
        return Zeros.NONE
    are_few = tensor.unstored_count <= most_listed
    if has_closed_form and not (tensor.mask and are_few):
        return Zeros.CLOSED_FORM
    return Zeros.LISTED if are_few else Zeros.SAMPLED
