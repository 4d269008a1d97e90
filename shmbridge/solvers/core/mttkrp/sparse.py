"""This module computes the MTTKRP of this proc's nonzeros as planned, with no two threads writing the same row.

Every call of the kernel is bound to its arguments once, in advance. An MTTKRP then only runs the calls of its mode.
`plan` explains fibers, their heads and tails, and their sums.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import CACHED_BYTES, REGISTER_BYTES, Rows, block_width, lookahead, zeros
from shmbridge.kernels.cpu.nonzeros import sparse
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import Share
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp import walks
from shmbridge.solvers.core.mttkrp.plan import Planner, Walk
from shmbridge.solvers.core.mttkrp.product import NO_LOGS, RELATIVE_GUARD, Mttkrp
from shmbridge.solvers.core.mttkrp.profile import Profile
from shmbridge.solvers.core.mttkrp.walks import EntryList, stretches
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS
from shmbridge.tensor.part import read_only

Call = Callable[[], tuple[float, float]]  # returns its terms of the two sums of logarithms; see `Mttkrp.__call__`
Tasks = list[Call]  # one for each thread

# With fewer threads, the nonzeros are copied only within a budget that the user has set. With so many, private outputs
# would take more memory than a copy.
MANY_THREADS = 8
SORTING_WORK = 16  # for each nonzero


class _SplitRow(NamedTuple):
    """A _SplitRow holds one thread's terms of an output row whose slice began in another thread's stretch."""

    row: int  # of the output
    terms: Rows  # 1 x columns


class SparseMttkrp(Mttkrp):
    """A SparseMttkrp is the MTTKRP of this proc's nonzeros on the CPU."""

    def __init__(self, shares: Sequence[Share], factors: Factors, data: Survey, ratios: bool, threads: Threads) -> None:
        """Make the plan, build the lists that it walks, and bind the kernels. None of the `shares` may be empty."""
        super().__init__(factors, data, ratios)
        self._threads = threads
        self._own_columns = factors.columns // factors.groups.column_runs  # those that this proc's rank group computes
        modes = range(len(factors.shape))

        used_rows = [int(data.used[factors.span(mode)].sum()) for mode in modes]
        profile = Profile.of(shares, factors.window, used_rows)
        row_bytes = factors.columns * self.dtype.itemsize
        may_copy = factors.memory is not None or threads.count >= MANY_THREADS
        self.plan = plan = Planner(profile, row_bytes, threads, factors.budget, may_copy, reuses_sums=not ratios).best()
        self.plan_lines = plan.describe()

        # The modes take turns, so their outputs lie in one buffer.
        shapes = [(plan.passes[mode].copies, *factors.of(mode).shape) for mode in modes]
        buffer = factors.allocate((max(map(math.prod, shapes)),), self.dtype)
        self.sums = [buffer[: math.prod(shape)].reshape(shape) for shape in shapes]

        # The bound kernels read these two arrays, so each call fills them in place.
        self._weights = zeros((1, factors.columns), self.dtype)
        numbered_fibers = profile.combinations(plan.head_modes) if plan.is_numbered else 0
        self._head_products = zeros((numbered_fibers, factors.columns), self.dtype)

        self._summing_tasks: dict[int, Tasks] = {}  # for each mode of the head, the tasks that form the fibers' sums
        self._fiber_sums_are_current = False
        self._split_rows: list[list[_SplitRow]] = [[] for _ in modes]
        lists = self._entry_lists(shares)
        self._tasks = [self._tasks_for(mode, lists) for mode in modes]

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        if weights is not None:
            self._weights[0, : weights.size] = weights
        if self.plan.passes[mode].walk == Walk.NUMBERED or (self.plan.is_numbered and self._ratios):
            self._multiply_head_factors()
        logs = []
        is_in_head = mode in self._summing_tasks
        if is_in_head and not self._fiber_sums_are_current:
            logs += self._threads.run(self._summing_tasks[mode])
        # This mode's factor changes next. The sums do not depend on the head's factors, unless they are of ratios.
        self._fiber_sums_are_current = is_in_head and not self._ratios
        logs += self._threads.run(self._tasks[mode])
        for row, terms in self._split_rows[mode]:
            self.sums[mode][0, row] += terms[0]
            terms.fill(0)
        return np.sum(logs, axis=0) if self._ratios and mode == 0 else NO_LOGS

    def refresh(self) -> None:
        self._fiber_sums_are_current = False

    def _multiply_head_factors(self) -> None:
        """Form the Khatri-Rao product of the head's factors, which has a row for each numbered fiber."""
        factors = [self._factors.of(mode).astype(self.dtype, copy=False) for mode in self.plan.head_modes]
        product, *middle, last = factors
        for factor in middle:
            product = product[..., None, :] * factor
        out = self._head_products.reshape(-1, *last.shape)
        np.einsum("ir,jr->ijr", product.reshape(-1, last.shape[1]), last, out=out)

    def _entry_lists(self, shares: Sequence[Share]) -> dict[Walk, list[EntryList]]:
        """Build the lists that several modes may walk, and bind the tasks that form the fibers' sums."""
        nonzeros = [walks.nonzeros(share) for share in shares]
        for mode in reversed(self.plan.profile.copy_order):  # stable sorts, so the last one decides the slowest mode
            nonzeros = self._sorted_copies(nonzeros, mode)
        lists = {Walk.NONZEROS: nonzeros}
        if self.plan.is_numbered:
            lists[Walk.NUMBERED], lists[Walk.NUMBERED_SUMS] = self._numbered_fibers(nonzeros)
        elif self.plan.head_modes:
            lists[Walk.FIBERS], lists[Walk.SUMS] = self._fibers_as_runs(nonzeros)
        return lists

    def _sorted_copies(self, nonzeros: list[EntryList], mode: int) -> list[EntryList]:
        threads = self._threads
        index_ranges = self.plan.profile.row_ranges(mode, threads.worth(SORTING_WORK * self.plan.profile.nnz))
        return [walks.sorted_copy(source, mode, index_ranges, threads) for source in nonzeros]

    def _fibers_as_runs(self, nonzeros: list[EntryList]) -> tuple[list[EntryList], list[EntryList]]:
        """Return the nonzeros in fibers, and the lists of those fibers' sums. Bind the tasks that form the sums."""
        fibers = [walks.fibers(source, self.plan.head_modes) for source in nonzeros]
        sums = [walks.fiber_sums(source, self._weights) for source in fibers]
        for mode in self.plan.head_modes:
            self._summing_tasks[mode] = []
            for stretch in stretches(fibers, self.plan.summing_tasks):
                calls = [self._bind(mode, piece.entries, sums[piece.source].values, None) for piece in stretch]
                self._summing_tasks[mode].append(_one_task(calls))
        return fibers, sums

    def _numbered_fibers(self, nonzeros: list[EntryList]) -> tuple[list[EntryList], list[EntryList]]:
        """Return the nonzeros with their fibers' numbers, and the lists of sums. Bind the tasks that form the sums.

        Any stretch of the nonzeros may have entries of any fiber, so each task has a list of sums of its own.
        """
        head_modes = self.plan.head_modes
        window = self._factors.window
        numbered = [walks.numbered(source, head_modes, window) for source in nonzeros]
        sums = [walks.numbered_sums(head_modes, window, self._weights) for _ in range(self.plan.summing_tasks)]
        for mode in head_modes:
            self._summing_tasks[mode] = []
            for own, stretch in zip(sums, stretches(numbered, self.plan.summing_tasks), strict=True):
                calls = [self._bind(mode, piece.entries, own.values, None) for piece in stretch]
                self._summing_tasks[mode].append(partial(_clear_and_run, own.values, calls))
        return numbered, sums

    def _tasks_for(self, mode: int, lists: dict[Walk, list[EntryList]]) -> Tasks:
        """Bind the tasks that add one mode's MTTKRP to its output."""
        chosen = self.plan.passes[mode]
        sources = self._sorted_copies(lists[Walk.NONZEROS], mode) if chosen.walk == Walk.COPY else lists[chosen.walk]
        if not chosen.is_sorted:
            return self._tasks_for_unsorted(mode, sources)
        [source] = sources  # the nonzeros count as sorted only if they lie in one part
        return self._tasks_for_sorted(mode, source)

    def _tasks_for_unsorted(self, mode: int, sources: list[EntryList]) -> Tasks:
        """Give each stretch of the entries a private output, and each range of that output's rows a task."""
        chosen = self.plan.passes[mode]
        first_index = self._factors.window[mode][0]
        row_ranges = self.plan.profile.row_ranges(mode, chosen.ranges) if chosen.ranges > 1 else [None]
        tasks = []
        for out, stretch in zip(self.sums[mode], stretches(sources, chosen.copies), strict=True):
            for row_range in row_ranges:
                calls = [self._bind(mode, piece.entries, out, first_index, row_range) for piece in stretch]
                tasks.append(_one_task(calls))
        return tasks

    def _tasks_for_sorted(self, mode: int, source: EntryList) -> Tasks:
        """Give each task an equal stretch of entries that are sorted by this mode. All tasks write to one output.

        A stretch's first slice may have begun in the stretch before, so its terms go to a row of their own.
        """
        first_index = self._factors.window[mode][0]
        indices = source.coords[mode]
        tasks = []
        for stretch in stretches([source], self.plan.passes[mode].ranges):
            if not stretch:
                continue
            start, stop = stretch[0].entries.span
            calls = []
            if start > source.span[0]:
                stored_index = int(indices[start])
                slice_end = bisect_right(indices, stored_index, start, stop, key=int)
                index = stored_index - source.base
                split = _SplitRow(index - first_index, zeros(self._weights.shape, self.dtype))
                self._split_rows[mode].append(split)
                calls.append(self._bind(mode, source.with_span(start, slice_end), split.terms, index))
                start = slice_end
            calls.append(self._bind(mode, source.with_span(start, stop), self.sums[mode][0], first_index))
            tasks.append(_one_task(calls))
        return tasks

    def _bind(
        self, mode: int, source: EntryList, out: Rows, first_index: int | None, row_range: tuple[int, int] | None = None
    ) -> Call:
        """Return a call of the kernel that walks `source` for this mode, and adds to `out`.

        Row 0 of `out` belongs to the mode's `first_index`. If that is None, `out` has a row for each fiber's sum.
        With a `row_range`, only the entries whose index in this mode lies within it count. Indices are 0-based.
        """
        factors = self._factors
        data = self._data
        base = source.base
        modes, constants = self._kernel_variant(mode, source, forms_sums=first_index is None)
        out_shift = 0 if first_index is None else -first_index - base
        shifts = factors.shifts(base)
        targets = (row_range[0] + base, row_range[1] + base) if row_range else (0, 0)
        first_column = factors.groups.of(factors.team.proc) * self._own_columns
        return sparse.mttkrp.bind(
            out,
            out_shift,
            read_only(factors.stack),
            self._weights,
            source.coords,
            source.values,
            source.starts,
            source.heads,
            source.numbers,
            read_only(self._head_products),
            modes,
            tuple(shifts[each] for each in modes),
            source.span,
            targets,
            data.scale,
            data.largest * RELATIVE_GUARD,
            EPS * data.scale,
            first_column // constants["WIDTH"],
            **constants,
            FILTERED=row_range is not None,
        )

    def _kernel_variant(self, mode: int, source: EntryList, forms_sums: bool) -> tuple[tuple[int, ...], dict[str, int]]:
        """Return the modes in the order that the kernel takes them, and its compile-time constants.

        The kernel's module says what each constant means. With `forms_sums`, the output is the fibers' sums.
        """
        plan = self.plan
        chosen = plan.passes[mode]
        uncached = plan.uncached_modes
        per_entry, per_fiber = self._modes_to_multiply(mode, source)

        takes_ratios = self._ratios and not source.holds_sums  # sums are made from ratios already
        has_runs = chosen.has_runs and not forms_sums
        output_is_sequential = has_runs and chosen.is_sorted and not plan.profile.has_gaps(mode)
        tables_are_uncached = source.is_numbered and self._head_products.nbytes > CACHED_BYTES
        output_is_uncached = tables_are_uncached if forms_sums else mode in uncached and not output_is_sequential
        # A ratio needs the model's value, and so all columns at once. Otherwise a block fills half of the registers.
        widest = self._own_columns if takes_ratios else REGISTER_BYTES // 2 // self.dtype.itemsize
        width = block_width(self._own_columns, widest)
        return (mode, *per_entry, *per_fiber), {
            "COLUMNS": self._factors.columns,
            "WIDTH": width,
            "BLOCKS": self._own_columns // width,
            "LOOKAHEAD": lookahead(width * self._factors.dtype.itemsize),
            "FAR": len(uncached.intersection(per_entry)),
            "FAR_OUTPUT": output_is_uncached,
            "NEXT_OUTPUTS": mode in uncached and output_is_sequential,
            "FAR_PRODUCTS": tables_are_uncached and not forms_sums,
            "TAIL": len(per_entry),
            "FIBERS": source.has_fiber_runs,
            "INTO_FIBERS": forms_sums and not source.is_numbered,
            "INTO_NUMBERS": forms_sums and source.is_numbered,
            "BY_NUMBER": source.is_numbered and not forms_sums,
            "FROM_FIBERS": source.holds_sums,
            "RUNS": has_runs,
            "SCALED": self._data.scale != 1 and not source.holds_sums,
            "RATIOS": takes_ratios,
            "LOGS": takes_ratios and mode == 0,
        }

    def _modes_to_multiply(self, mode: int, source: EntryList) -> tuple[list[int], list[int]]:
        """Return the other modes whose rows the kernel reads for each entry, and those that it reads for each fiber.

        In the first list, the modes whose rows are prefetched come first.
        """
        head = set(self.plan.head_modes)
        others = set(self.plan.profile.modes) - {mode}
        if source.holds_sums:
            others &= head  # the tail's rows are in the sums
        if source.is_numbered:
            others -= head  # the head's rows are in the table of products
        per_fiber = others & head if source.has_fiber_runs else set()
        per_entry = sorted(others - per_fiber, key=lambda other: (other not in self.plan.uncached_modes, other))
        return per_entry, sorted(per_fiber)


def _one_task(calls: list[Call]) -> Call:
    """Return one call that makes all of these in turn."""
    return calls[0] if len(calls) == 1 else partial(_run_all, calls)


def _clear_and_run(out: Rows, calls: list[Call]) -> tuple[float, float]:
    out.fill(0)
    return _run_all(calls)


def _run_all(calls: list[Call]) -> tuple[float, float]:
    """Make the calls in turn, and return the totals of their two sums of logarithms."""
    results = [call() for call in calls]
    return sum(first for first, _ in results), sum(second for _, second in results)
