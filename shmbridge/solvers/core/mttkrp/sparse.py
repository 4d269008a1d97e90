"""Every mode's MTTKRP over this proc's nonzeros, as planned, and with no two threads writing the same row."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from shmbridge.kernels.cpu import sparse
from shmbridge.kernels.cpu.matrices import CACHED_BYTES, REGISTER_BYTES, Rows, block_width, lookahead, zeros
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import Share
from shmbridge.solvers.core.factors.factors import Factors
from shmbridge.solvers.core.mttkrp import walks
from shmbridge.solvers.core.mttkrp.plan import Planner, Walk
from shmbridge.solvers.core.mttkrp.product import NO_LOGS, Mttkrp
from shmbridge.solvers.core.mttkrp.profile import Profile
from shmbridge.solvers.core.mttkrp.walks import EntryList, stretches
from shmbridge.solvers.core.survey import Survey
from shmbridge.tensor import Matrix
from shmbridge.tensor.losses import EPS
from shmbridge.tensor.part import read_only

Call = Callable[[], tuple[float, float]]
Tasks = list[Call]  # one for each thread


class SparseMttkrp(Mttkrp):
    def __init__(self, shares: Sequence[Share], factors: Factors, data: Survey, ratios: bool, threads: Threads) -> None:
        """`shares` are not empty."""
        super().__init__(factors, data, ratios)
        self._threads, dtype, may_copy = threads, self.dtype, factors.memory is not None
        modes = range(len(factors.shape))
        profile = Profile.of(shares, factors.window, [int(data.used[factors.span(mode)].sum()) for mode in modes])
        self._own_columns = factors.columns // factors.groups.pieces
        planner = Planner(profile, factors.columns * dtype.itemsize, threads, factors.budget, may_copy, not ratios)
        self.plan = plan = planner.best()
        self.words = plan.describe()
        self._weights = zeros((1, factors.columns), dtype)  # where the bound kernels find each call's

        shapes = [(plan.passes[mode].copies, *factors.of(mode).shape) for mode in modes]
        shared = factors.allocate((max(map(math.prod, shapes)),), dtype)  # the modes take turns
        self.sums = [shared[: math.prod(shape)].reshape(shape) for shape in shapes]

        nonzeros = [walks.nonzeros(share) for share in shares]
        for mode in reversed(plan.profile.regrouping):
            nonzeros = [walks.sorted_copy(source, mode, factors.window[mode]) for source in nonzeros]
        self._products = zeros((profile.combinations(plan.heads) * plan.is_numbered, factors.columns), dtype)
        self._summing: dict[int, Tasks] = {}
        lists = {Walk.NONZEROS: nonzeros} | (self._number_fibers if plan.is_numbered else self._find_fibers)(nonzeros)
        self._sums_are_current = False
        self._spills: list[list[tuple[int, Rows]]] = [[] for _ in modes]
        self._tasks = []
        for mode, chosen in enumerate(plan.passes):
            walked = lists.get(chosen.walk) or [walks.sorted_copy(s, mode, factors.window[mode]) for s in nonzeros]
            self._tasks.append(self._by_stretches(mode, *walked) if chosen.is_sorted else self._by_grid(mode, walked))

    def __call__(self, mode: int, weights: Matrix | None = None) -> Matrix:
        if weights is not None:
            self._weights[0, : weights.size] = weights
        logs = []
        if self.plan.passes[mode].walk == Walk.NUMBERED or (self.plan.is_numbered and self._ratios):
            self._multiply_heads()
        if mode in self._summing and not self._sums_are_current:
            logs += self._threads.run(self._summing[mode])
        self._sums_are_current = mode in self._summing and not self._ratios
        logs += self._threads.run(self._tasks[mode])
        for row, spill in self._spills[mode]:
            self.sums[mode][0, row] += spill[0]
            spill.fill(0)
        return np.sum(logs, axis=0) if self._ratios and mode == 0 else NO_LOGS

    def refresh(self) -> None:
        self._sums_are_current = False

    def _find_fibers(self, nonzeros: list[EntryList]) -> dict[Walk, list[EntryList]]:
        fibers = [walks.fibers(source, self.plan.heads) for source in nonzeros if self.plan.heads]
        sums = [walks.fiber_sums(source, self._weights) for source in fibers]
        for mode in self.plan.heads:
            self._summing[mode] = [
                _in_turn([self._bind(mode, piece, sums[number].values, None) for number, piece in stretch])
                for stretch in stretches(fibers, self.plan.summers)
            ]
        return {Walk.FIBERS: fibers, Walk.SUMS: sums}

    def _number_fibers(self, nonzeros: list[EntryList]) -> dict[Walk, list[EntryList]]:
        """Any stretch may have a piece of any fiber, so each has sums of its own."""
        heads, window = self.plan.heads, self._factors.window
        numbered = [walks.numbered(source, heads, window) for source in nonzeros]
        sums = [walks.numbered_sums(heads, window, self._weights) for _ in range(self.plan.summers)]
        for mode in heads:
            self._summing[mode] = [
                partial(_afresh, own.values, [self._bind(mode, piece, own.values, None) for _, piece in stretch])
                for own, stretch in zip(sums, stretches(numbered, self.plan.summers), strict=True)
            ]
        return {Walk.NUMBERED: numbered, Walk.NUMBERED_SUMS: sums}

    def _multiply_heads(self) -> None:
        """The Khatri-Rao product of their factors, which has a row for each number."""
        *others, last = (self._factors.of(mode).astype(self.dtype, copy=False) for mode in self.plan.heads)
        left = reduce(lambda product, factor: product[..., None, :] * factor, others)
        np.einsum("ir,jr->ijr", left.reshape(-1, last.shape[1]), last, out=self._products.reshape(-1, *last.shape))

    def _by_grid(self, mode: int, walked: list[EntryList]) -> Tasks:
        """A private output for each stretch of the entries, and a thread for each range of its rows."""
        chosen, first_row = self.plan.passes[mode], self._factors.window[mode][0]
        ranges = self.plan.profile.row_ranges(mode, chosen.ranges) if chosen.ranges > 1 else [None]
        return [
            _in_turn([self._bind(mode, piece, out, first_row, rows) for _, piece in stretch])
            for out, stretch in zip(self.sums[mode], stretches(walked, chosen.copies), strict=True)
            for rows in ranges
        ]

    def _by_stretches(self, mode: int, source: EntryList) -> Tasks:
        """Equal stretches of sorted entries. A slice that began in the stretch before spills into a private row."""
        first_row, indices, tasks = self._factors.window[mode][0], source.coords[mode], []
        for [(_, piece)] in filter(None, stretches([source], self.plan.passes[mode].ranges)):
            (start, stop), calls = piece.span, []
            if start > source.span[0]:
                index, spill = int(indices[start]), zeros(self._weights.shape, self._weights.dtype)
                self._spills[mode].append((index - source.base - first_row, spill))
                start = bisect_right(indices, index, start, stop, key=int)
                calls.append(self._bind(mode, piece._replace(span=(piece.span[0], start)), spill, index - source.base))
            calls.append(self._bind(mode, piece._replace(span=(start, stop)), self.sums[mode][0], first_row))
            tasks.append(_in_turn(calls))
        return tasks

    def _bind(
        self, mode: int, source: EntryList, out: Rows, first_row: int | None, rows: tuple[int, int] | None = None
    ) -> Call:
        """`out` begins at the mode's `first_row`; with None, it has a row per fiber. `rows` limits the output."""
        factors, data, base = self._factors, self._data, source.base
        modes, variant = self._variant(mode, source, into_fibers=first_row is None)
        return sparse.mttkrp.bind(
            out,
            0 if first_row is None else -first_row - base,
            read_only(factors.stack),
            self._weights,
            source.coords,
            source.values,
            source.starts,
            source.heads,
            source.numbers,
            read_only(self._products),
            modes,
            tuple(factors.shifts(base)[each] for each in modes),
            source.span,
            (rows[0] + base, rows[1] + base) if rows else (0, 0),
            data.scale,
            data.largest * 1e-305,  # so that no ratio overflows
            EPS * data.scale,
            factors.groups.of(factors.team.proc) * self._own_columns // variant["WIDTH"],
            **variant,
            FILTERED=rows is not None,
        )

    def _variant(self, mode: int, source: EntryList, into_fibers: bool) -> tuple[tuple[int, ...], dict[str, int]]:
        """The modes in the order that the kernel takes them, and its constants."""
        plan, chosen = self.plan, self.plan.passes[mode]
        in_fibers, of_sums = bool(source.starts.size), source.values.ndim == 2
        is_numbered, ratios = bool(source.numbers.size), self._ratios and not of_sums
        far, has_runs = plan.far, chosen.has_runs and not into_fibers
        in_order = has_runs and chosen.is_sorted and not plan.profile.has_gaps(mode)
        others = set(plan.heads if of_sums else range(len(plan.passes))) - {mode}
        others -= set(plan.heads if is_numbered else ())
        far_products = is_numbered and self._products.nbytes > CACHED_BYTES
        heads = others & set(plan.heads if in_fibers else ())
        tail = sorted(others - heads, key=lambda other: (other not in far, other))

        width = block_width(
            self._own_columns, self._own_columns if ratios else REGISTER_BYTES // 2 // self.dtype.itemsize
        )
        return (mode, *tail, *sorted(heads)), {
            "COLUMNS": self._factors.columns,
            "WIDTH": width,
            "BLOCKS": self._own_columns // width,
            "LOOKAHEAD": lookahead(width * self._factors.dtype.itemsize),
            "FAR": len(far.intersection(tail)),
            "FAR_OUTPUT": far_products if into_fibers else mode in far and not in_order,
            "NEXT_OUTPUTS": mode in far and in_order,
            "FAR_PRODUCTS": far_products and not into_fibers,
            "TAIL": len(tail),
            "FIBERS": in_fibers,
            "INTO_FIBERS": into_fibers and not is_numbered,
            "INTO_NUMBERS": into_fibers and is_numbered,
            "BY_NUMBER": is_numbered and not into_fibers,
            "FROM_FIBERS": of_sums,
            "RUNS": has_runs,
            "SCALED": self._data.scale != 1 and not of_sums,
            "RATIOS": ratios,
            "LOGS": ratios and mode == 0,
        }


def _in_turn(calls: list[Call]) -> Call:
    return calls[0] if len(calls) == 1 else partial(_added, calls)


def _afresh(out: Rows, calls: list[Call]) -> tuple[float, float]:
    out.fill(0)
    return _added(calls)


def _added(calls: list[Call]) -> tuple[float, float]:
    results = [call() for call in calls]
    return sum(first for first, _ in results), sum(second for _, second in results)
