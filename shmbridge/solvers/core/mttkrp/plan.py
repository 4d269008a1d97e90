"""This module plans a sparse MTTKRP: for each mode, which list of entries to walk, and how threads share the walk.

The planner estimates the cost of every choice and takes the cheapest. docs/planner.md describes the choices.

Most of the gain comes from fibers. Here a fiber is a set of nonzeros that agree in some modes, which are its head.
The other modes are its tail. For a mode of the head, the MTTKRP takes two steps:

    s_f = Σ_{x in f} x · Π_{k in tail} A_k[i_k, :]     one row for each fiber f, called its sum
    M[i_n, :] += s_f · Π_{k in head, k ≠ n} A_k[i_k, :]

For least squares the sums stay valid until a factor of the tail changes, so several modes can use them.
A fiber is either a run of neighbouring nonzeros, or numbered: then it is all nonzeros with one head, wherever they lie.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from shmbridge.kernels.cpu.basics.matrices import CACHED_BYTES, padded
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.budget import LEAST_BUDGET
from shmbridge.solvers.core.mttkrp.profile import Profile
from shmbridge.tensor import Box

# The unit of cost is one read of a factor row that is in the cache. The values are rounded from timings of the kernel.
CACHED_ROW_COST = 1
UNCACHED_ROW_COST = 3  # to read a row from outside the core's cache
WRITE_BACK_COST = 1  # what such a row costs more if it is in the output
STREAMED_ROW_COST = 10  # for a row of a fiber's sum or of a private output, which is written, read back and cleared

# These overheads take the same time at any rank. They are given for rows of REFERENCE_ROW_BYTES.
ENTRY_OVERHEAD = 1.5  # to read an entry's indices and value
FILTER_OVERHEAD = 2  # to test whether an entry belongs to a thread's range of rows
FIBER_OVERHEAD = 16  # to begin and end a fiber
NUMPY_OVERHEAD = 100_000  # for the calls that form the Khatri-Rao product of the head's factors
REFERENCE_ROW_BYTES = 128
CACHE_LINE_BYTES = 64  # a shorter row takes as long as one of this size

FILTERED_SLOWDOWN = 1.4  # of entries that are picked from among others, since fewer of them share rows
SORTING_SLOWDOWN = 1.3  # charged to a walk that needs the tensor sorted first, so that sorting must clearly pay
LONG_RUN = 8  # entries with one output row; shorter runs lose more to mispredicted branches than they save
MOST_NUMBERED_FIBERS = 1 << 16  # so that the number of a nonzero's fiber takes two bytes
FEW_NONZEROS = 20_000  # an iteration then takes well under a millisecond, and compiling more kernels never pays


class Walk(Enum):
    """A Walk is a list of entries that one mode's MTTKRP can read. The values are the words of the report."""

    NONZEROS = "the nonzeros"
    FIBERS = "the nonzeros, fiber by fiber"
    SUMS = "the fibers' sums"
    NUMBERED = "the nonzeros, with their fibers' numbers"
    NUMBERED_SUMS = "the numbered fibers' sums"
    COPY = "a copy sorted by this mode"


class Pass(NamedTuple):
    """A Pass is one way to compute one mode's MTTKRP, as ``copies * ranges`` tasks for threads.

    The entries are cut into one stretch for each copy of the output. Each copy is cut into ranges of rows.
    """

    walk: Walk
    copies: int  # of the output
    ranges: int  # of output rows
    is_sorted: bool  # the entries are sorted by this mode, so a range of rows is a stretch of them too
    has_runs: bool  # neighbours share their output row so often that it pays to sum them in registers
    cost: float  # of the slowest task, and of adding up the copies

    def describe(self) -> str:
        return f"walks {self.walk.value}; {describe_sharing(self.copies, self.ranges, self.is_sorted)}"


def describe_sharing(copies: int, ranges: int, is_sorted: bool = False) -> str:
    """Say in words how threads share a pass."""
    ways = []
    if copies > 1:
        ways.append(f"{copies} private outputs")
    if ranges > 1:
        ways.append(f"{ranges} even stretches" if is_sorted else f"{ranges} ranges of rows")
    return " x ".join(ways) or "one thread"


class Grouping(NamedTuple):
    """A Grouping is one way to gather the nonzeros into fibers, with what that costs."""

    head_modes: tuple[int, ...]  # none if the nonzeros are left as they are
    walk: Walk  # FIBERS for runs, or NUMBERED
    sum_rows: float  # how many rows hold the fibers' sums
    cost: float  # of one pass over the nonzeros, on one thread
    summing_tasks: int  # how many threads form the sums
    nbytes: int
    setup_cost: float = 0  # before each such pass, on one thread


class Plan(NamedTuple):
    """A Plan says how to compute the MTTKRP of every mode."""

    profile: Profile  # of the nonzeros that it walks, which may be a sorted copy
    head_modes: tuple[int, ...]  # the modes that are constant along a fiber; none if fibers do not pay
    is_numbered: bool  # the fibers are numbered, and not runs
    summing_tasks: int  # how many threads form the fibers' sums
    passes: list[Pass]  # one for each mode
    uncached_modes: frozenset[int]  # their factors are too large for the cache, so their rows are prefetched
    cost: float  # of all modes together
    nbytes: int  # that it needs beyond one output

    def describe(self) -> list[str]:
        """Return the lines of the report's `plan`."""
        lines = []
        if self.profile.copy_order:
            lines.append(f"the nonzeros are copied, with mode {self.profile.sorted_mode} first")
        if self.head_modes:
            lines.append(f"fibers share their indices in modes {', '.join(map(str, self.head_modes))}")
        return lines + [f"mode {mode} {chosen.describe()}" for mode, chosen in enumerate(self.passes)]


@dataclass(frozen=True)
class Planner:
    """A Planner finds the cheapest Plan for one proc's nonzeros, within its threads and its memory."""

    profile: Profile
    row_bytes: int  # of one factor row
    threads: Threads
    budget: int  # bytes that a plan may use
    may_copy: bool  # whether sorted copies of the nonzeros are allowed, within the budget
    reuses_sums: bool  # whether a fiber's sum stays valid until a factor of its tail changes

    def best(self) -> Plan:
        """Return the cheapest plan. One without fibers needs no memory, so there always is one."""

        def cost_with_sorting(plan: Plan) -> float:
            return plan.cost * SORTING_SLOWDOWN if plan.profile.copy_order else plan.cost

        return min((plan for plan in self._candidates() if plan is not None), key=cost_with_sorting)

    def _candidates(self) -> Iterator[Plan | None]:
        """Yield a plan for each grouping that is worth a look, or None where it exceeds the budget."""
        profile = self.profile
        yield self._plan_with(())
        if profile.nnz <= FEW_NONZEROS:
            return
        head_sizes = range(2, len(profile.modes))
        shortest = profile.shortest_first()
        short_heads = [shortest[:size] for size in head_sizes]
        numerable_heads = [head for head in short_heads if profile.combinations(head) <= MOST_NUMBERED_FIBERS]
        for size in head_sizes:
            yield self._plan_with(profile.slowest_first()[:size])
        for head in numerable_heads:
            yield self._plan_with(head, is_numbered=True)
        if self._has_room_to_copy(used=profile.nbytes):  # sorting holds two copies at once
            for head in short_heads:
                yield self._for_copy_sorted_by(head)._plan_with(head)
            for head in numerable_heads:
                yield self._for_copy_sorted_by(shortest[-1:])._plan_with(head, is_numbered=True)

    def _has_room_to_copy(self, used: int) -> bool:
        """Return whether a sorted copy is allowed, and fits beside the bytes that are `used` already."""
        return self.may_copy and self.profile.parts == 1 and used + self.profile.nbytes <= self.budget

    def _for_copy_sorted_by(self, modes: tuple[int, ...]) -> "Planner":
        return replace(self, profile=self.profile.sorted_by(modes))

    def _plan_with(self, head_modes: tuple[int, ...], is_numbered: bool = False) -> Plan | None:
        """Return the cheapest plan with fibers of this head, or None if the fibers alone exceed the budget."""
        profile = self.profile
        head_modes = tuple(sorted(head_modes))
        grouping = self._numbered_fibers(head_modes) if is_numbered else self._fibers_as_runs(head_modes)
        held_bytes = grouping.nbytes
        if profile.copy_order:
            held_bytes += profile.nbytes
        if held_bytes > self.budget:
            return None

        passes: dict[int, Pass] = {}
        private_bytes = 0  # of private outputs; the modes take turns, so only the largest counts
        # Long modes gain most from a sorted copy, so they choose first.
        for mode in sorted(profile.modes, key=lambda mode: -profile.used_rows[mode]):
            may_copy = self._has_room_to_copy(used=held_bytes + private_bytes)
            options = self._passes(mode, grouping, self.budget - held_bytes, may_copy)
            chosen = passes[mode] = min(options, key=lambda option: option.cost)
            if chosen.walk == Walk.COPY:
                held_bytes += profile.nbytes
            private_bytes = max(private_bytes, (chosen.copies - 1) * self._factor_bytes(mode))

        summings = self._summings(head_modes)
        cost = summings * grouping.cost / grouping.summing_tasks + sum(chosen.cost for chosen in passes.values())
        cost += (summings + len(self._tail_of(head_modes))) * grouping.setup_cost
        return Plan(
            profile=profile,
            head_modes=head_modes,
            is_numbered=is_numbered,
            summing_tasks=grouping.summing_tasks,
            passes=[passes[mode] for mode in profile.modes],
            uncached_modes=frozenset(mode for mode in profile.modes if self._factor_bytes(mode) > CACHED_BYTES),
            cost=cost,
            nbytes=held_bytes + private_bytes,
        )

    def _summings(self, head_modes: tuple[int, ...]) -> int:
        """Return how often an iteration forms the fibers' sums. A mode can reuse those of the mode just before it."""
        if not self.reuses_sums:
            return len(head_modes)
        order = len(self.profile.modes)
        return sum((mode - 1) % order not in head_modes for mode in head_modes)

    def _fibers_as_runs(self, head_modes: tuple[int, ...]) -> Grouping:
        """Estimate the grouping in which each run of neighbours with one head is a fiber."""
        count = self.profile.runs(head_modes) if head_modes else 0
        cost_of_entries = self.profile.nnz * self._entry_cost(self._tail_of(head_modes))
        cost_of_fibers = count * (self._in_rows(FIBER_OVERHEAD) + self._entry_cost(head_modes))
        cost = cost_of_entries + cost_of_fibers
        return Grouping(head_modes, Walk.FIBERS, count, cost, self._tasks_for(cost), int(count * self._fiber_bytes()))

    def _numbered_fibers(self, head_modes: tuple[int, ...]) -> Grouping:
        """Estimate the grouping in which each combination of the head's indices is a fiber.

        Each thread has a table of sums of its own. One more such table has the products of the head's factor rows.
        """
        nnz = self.profile.nnz
        count = self.profile.combinations(head_modes)
        table_row_cost = UNCACHED_ROW_COST if count * self.row_bytes > CACHED_BYTES else CACHED_ROW_COST
        cost = nnz * (self._entry_cost(self._tail_of(head_modes)) + table_row_cost)
        tasks = self._tasks_for(cost)
        setup_cost = count * STREAMED_ROW_COST + self._in_rows(NUMPY_OVERHEAD)
        nbytes = 2 * nnz + (tasks + 1) * count * self._fiber_bytes()  # the numbers, and the tables
        return Grouping(head_modes, Walk.NUMBERED, tasks * count, cost, tasks, nbytes, setup_cost)

    def _passes(self, mode: int, grouping: Grouping, room: int, may_copy: bool) -> Iterator[Pass]:
        """Yield every way to compute one mode, with up to `room` bytes of private outputs."""
        nnz = self.profile.nnz
        modes = self.profile.modes
        if mode in grouping.head_modes:
            cost = grouping.sum_rows * (self._entry_cost(grouping.head_modes) + STREAMED_ROW_COST)
            walk = Walk.SUMS if grouping.walk == Walk.FIBERS else Walk.NUMBERED_SUMS
            yield from self.sharings(mode, walk, grouping.sum_rows, cost, room)
            return
        output_misses_cache = self._misses_cache(mode, self.profile.sorted_mode)
        writing = nnz * WRITE_BACK_COST if output_misses_cache else 0
        yield from self.sharings(mode, Walk.NONZEROS, nnz, nnz * self._entry_cost(modes) + writing, room)
        if grouping.head_modes:
            yield from self.sharings(mode, grouping.walk, nnz, grouping.cost + writing, room)
        if may_copy and output_misses_cache:
            cost = SORTING_SLOWDOWN * nnz * self._entry_cost(modes, sorted_mode=mode)
            yield from self.sharings(mode, Walk.COPY, nnz, cost, room)

    def sharings(self, mode: int, walk: Walk, entries: float, cost: float, room: int) -> Iterator[Pass]:
        """Yield every way for threads to share a walk over so many `entries`, which has this `cost` on one thread."""
        profile = self.profile
        tasks = self._tasks_for(cost)
        has_runs = self._has_long_runs(mode, walk, entries)
        # Fibers cannot be cut at will, and the tables of several threads are not sorted as a whole.
        keeps_stored_order = walk not in (Walk.FIBERS, Walk.NUMBERED_SUMS)
        if walk == Walk.COPY or (mode == profile.sorted_mode and keeps_stored_order):
            yield Pass(walk, copies=1, ranges=tasks, is_sorted=True, has_runs=has_runs, cost=cost / tasks)
            return
        fullest_share = profile.fullest_slice_share(mode) if tasks > 1 else 0
        most_copies = min(tasks, 1 + room // max(self._factor_bytes(mode), 1))
        for copies in range(1, most_copies + 1):
            merging = (copies - 1) * profile.used_rows[mode] * STREAMED_ROW_COST / tasks
            yield Pass(walk, copies, ranges=1, is_sorted=False, has_runs=has_runs, cost=cost / copies + merging)
            ranges = tasks // copies
            if ranges > 1 and walk != Walk.FIBERS:
                # Every range tests all entries, and the busiest one has at least the fullest slice.
                filtering = entries * self._in_rows(FILTER_OVERHEAD)
                busiest = cost * FILTERED_SLOWDOWN * max(1 / ranges, fullest_share) + filtering
                yield Pass(walk, copies, ranges, is_sorted=False, has_runs=has_runs, cost=busiest / copies + merging)

    def _has_long_runs(self, mode: int, walk: Walk, entries: float) -> bool:
        """Return whether it pays to sum neighbouring entries with one output row in registers."""
        if self.profile.nnz <= FEW_NONZEROS or walk == Walk.NUMBERED_SUMS:
            return False
        runs = self.profile.used_rows[mode] if walk == Walk.COPY else self.profile.runs([mode])
        return entries >= LONG_RUN * runs

    def _tail_of(self, head_modes: Sequence[int]) -> list[int]:
        return [mode for mode in self.profile.modes if mode not in head_modes]

    def _entry_cost(self, modes: Sequence[int], sorted_mode: int | None = None) -> float:
        """Return the cost of one entry that reads or writes a row in each of `modes`.

        The entries are sorted by `sorted_mode`, or by default as the profile says.
        """
        if sorted_mode is None:
            sorted_mode = self.profile.sorted_mode
        row_costs = (UNCACHED_ROW_COST if self._misses_cache(mode, sorted_mode) else CACHED_ROW_COST for mode in modes)
        return self._in_rows(ENTRY_OVERHEAD) + sum(row_costs)

    def _misses_cache(self, mode: int, sorted_mode: int | None) -> bool:
        """Return whether a walk finds the mode's rows outside the cache. Those of the `sorted_mode` come in order."""
        return mode != sorted_mode and self._factor_bytes(mode) > CACHED_BYTES

    def _in_rows(self, overhead: float) -> float:
        """Convert an overhead to the unit of cost, which grows with the rank."""
        return overhead * REFERENCE_ROW_BYTES / max(self.row_bytes, CACHE_LINE_BYTES)

    def _factor_bytes(self, mode: int) -> int:
        """Return the size of the mode's factor within the window, which is also that of one copy of its output."""
        return self.profile.window.lengths[mode] * self.row_bytes

    def _fiber_bytes(self) -> int:
        """Return the bytes for one fiber: its sum, its coordinates and its start."""
        return self.row_bytes + 8 * len(self.profile.modes) + 8

    def _tasks_for(self, cost: float) -> int:
        """Return how many threads work of this cost is worth."""
        return self.threads.worth(int(cost) * self.row_bytes // 8)


def best_order(tensor: DistributedTensor, rank: int, is_least_squares: bool) -> tuple[int, ...]:
    """Return the modes by which the tensor is best sorted, the slowest first, for a producer that has the choice."""
    profile = Profile.of([share for share in tensor.shares if share.nnz], Box.whole(tensor.shape), tensor.shape)
    budget = 2 * profile.nbytes + LEAST_BUDGET  # the default, and room to sort
    planner = Planner(profile, 8 * padded(rank), Threads(1), budget, may_copy=True, reuses_sums=is_least_squares)
    slowest = planner.best().profile.copy_order
    return (*slowest, *(mode for mode in profile.modes if mode not in slowest))
