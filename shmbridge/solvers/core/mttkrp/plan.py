"""The planner: for each mode, what its MTTKRP walks and how threads share that, whichever a cost model finds fastest.

Costs count reads of one cached factor row, and are rounded from measurements of the kernel; see docs/planner.md.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from shmbridge.kernels.cpu.matrices import CACHED_BYTES, padded
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.budget import LEAST_BUDGET
from shmbridge.solvers.core.mttkrp.profile import Profile
from shmbridge.tensor import Box

FAR_ROW = 3  # a row from outside the core's cache
WRITE_BACK = 1  # what such a row costs more in the output
STREAMED_ROW = 10  # a row of a fiber's sum or of a private output: written, read back and cleared
SCATTERED = 1.4  # how much more entries cost when picked from among others, since fewer share rows
# These do not grow with the rank. They are for rows of 128 bytes.
ENTRY, PICK, NEW_FIBER, NUMPY_CALLS = 1.5, 2, 16, 100_000

SORTING = 1.3  # a walk that needs the tensor sorted first counts as this much slower
LONG_RUN = 8  # shorter runs lose more to mispredicted branches than they save
MOST_NUMBERS = 1 << 16  # of fibers, so that a nonzero's number takes two bytes
FEW_NONZEROS = 20_000  # an iteration then takes well under a millisecond, and compiling more kernels never pays


class Walk(Enum):
    NONZEROS = "the nonzeros"
    FIBERS = "the nonzeros, fiber by fiber"
    SUMS = "the fibers' sums"
    NUMBERED = "the nonzeros, with their fibers' numbers"
    NUMBERED_SUMS = "the numbered fibers' sums"
    COPY = "a copy sorted by this mode"


class Pass(NamedTuple):
    """One mode's MTTKRP, as ``copies * ranges`` tasks: each has a stretch of the walk and a range of output rows."""

    walk: Walk
    copies: int  # of the output
    ranges: int
    is_sorted: bool  # by this mode, so that a range of rows is a stretch, and a hub slice can be cut
    has_runs: bool
    cost: float

    def describe(self) -> str:
        return f"walks {self.walk.value}; {describe_sharing(self.copies, self.ranges, self.is_sorted)}"


def describe_sharing(copies: int, ranges: int, is_sorted: bool = False) -> str:
    sharing = [f"{copies} private outputs"] * (copies > 1)
    sharing += [f"{ranges} {'even stretches' if is_sorted else 'ranges of rows'}"] * (ranges > 1)
    return " x ".join(sharing) or "one thread"


class Fibers(NamedTuple):
    """One way to group the nonzeros that agree in the modes `heads`."""

    heads: tuple[int, ...]
    walk: Walk
    sums: float  # how many rows hold them
    cost: float  # of a pass over the nonzeros
    summers: int
    nbytes: int
    setup: float = 0  # before each such pass, on one thread


class Plan(NamedTuple):
    profile: Profile  # of the nonzeros that it walks
    heads: tuple[int, ...]  # the modes that are constant along a fiber; none if fibers do not pay
    is_numbered: bool  # a fiber is then all the nonzeros with one head, and not only a run of them
    summers: int  # threads that sum them
    passes: list[Pass]
    far: frozenset[int]  # modes whose rows are prefetched
    cost: float
    nbytes: int  # beyond one output

    def describe(self) -> list[str]:
        lines = [f"the nonzeros are copied, with mode {self.profile.leader} first"] * bool(self.profile.regrouping)
        lines += [f"fibers share their indices in modes {', '.join(map(str, self.heads))}"] * bool(self.heads)
        return lines + [f"mode {mode} {chosen.describe()}" for mode, chosen in enumerate(self.passes)]


@dataclass(frozen=True)
class Planner:
    profile: Profile
    row_bytes: int
    threads: Threads
    budget: int  # bytes
    may_copy: bool  # the tensor, within the budget
    reuses_sums: bool  # a fiber's sum holds until a mode outside its head changes

    def best(self) -> Plan:
        profile, shortest = self.profile, self.profile.shortest_first()
        depths = range(2, len(shortest)) if profile.nnz > FEW_NONZEROS else range(0)
        numerable = [shortest[:depth] for depth in depths if profile.combinations(shortest[:depth]) <= MOST_NUMBERS]
        plans = [self._with_heads(()), *(self._with_heads(profile.steadiest_first()[:depth]) for depth in depths)]
        plans += [self._with_heads(heads, is_numbered=True) for heads in numerable]
        if self.may_copy and profile.parts == 1 and 2 * profile.nbytes <= self.budget:  # sorting takes two
            plans += [self._sorted_by(shortest[:depth])._with_heads(shortest[:depth]) for depth in depths]
            plans += [self._sorted_by(shortest[-1:])._with_heads(heads, is_numbered=True) for heads in numerable]
        return min(filter(None, plans), key=lambda plan: plan.cost * (SORTING if plan.profile.regrouping else 1))

    def _sorted_by(self, modes: tuple[int, ...]) -> "Planner":
        return replace(self, profile=self.profile.regrouped(modes))

    def _with_heads(self, heads: tuple[int, ...], is_numbered: bool = False) -> Plan | None:
        profile, modes = self.profile, range(len(self.profile.window))
        fibers = (self._numbered if is_numbered else self._runs)(tuple(sorted(heads)))
        held = fibers.nbytes + profile.nbytes * bool(profile.regrouping)
        if held > self.budget:
            return None
        passes, private = {}, 0
        for mode in sorted(modes, key=lambda mode: -profile.used[mode]):  # long modes gain most from a copy
            may_copy = self.may_copy and profile.parts == 1 and held + private + profile.nbytes <= self.budget
            options = self._passes(mode, fibers, self.budget - held, may_copy)
            passes[mode] = min(options, key=lambda option: option.cost)
            held += profile.nbytes * (passes[mode].walk == Walk.COPY)
            private = max(private, (passes[mode].copies - 1) * self._bytes(mode))  # the modes take turns
        summings = sum(not self.reuses_sums or (mode - 1) % len(modes) not in heads for mode in heads)
        cost = summings * fibers.cost / fibers.summers + sum(chosen.cost for chosen in passes.values())
        cost += (summings + len(modes) - len(heads)) * fibers.setup
        far = frozenset(mode for mode in modes if self._bytes(mode) > CACHED_BYTES)
        chosen = [passes[mode] for mode in modes]
        return Plan(profile, fibers.heads, is_numbered, fibers.summers, chosen, far, cost, held + private)

    def _runs(self, heads: tuple[int, ...]) -> Fibers:
        count = self.profile.runs(heads) if heads else 0
        cost = self.profile.nnz * self._entry(self._tail(heads)) + count * (self._fixed(NEW_FIBER) + self._entry(heads))
        return Fibers(heads, Walk.FIBERS, count, cost, self._tasks(cost), int(count * self._fiber_bytes()))

    def _numbered(self, heads: tuple[int, ...]) -> Fibers:
        """Each summer has sums of its own, and one more such table has the products of the heads' rows."""
        nnz, count = self.profile.nnz, self.profile.combinations(heads)
        cost = nnz * (self._entry(self._tail(heads)) + (FAR_ROW if count * self.row_bytes > CACHED_BYTES else 1))
        summers = self._tasks(cost)
        setup = count * STREAMED_ROW + self._fixed(NUMPY_CALLS)
        nbytes = 2 * nnz + (summers + 1) * count * self._fiber_bytes()
        return Fibers(heads, Walk.NUMBERED, summers * count, cost, summers, nbytes, setup)

    def _passes(self, mode: int, fibers: Fibers, room: int, may_copy: bool) -> Iterator[Pass]:
        """Every way to do one mode."""
        profile, modes = self.profile, range(len(self.profile.window))
        if mode in fibers.heads:
            cost = fibers.sums * (self._entry(fibers.heads) + STREAMED_ROW)
            walk = Walk.SUMS if fibers.walk == Walk.FIBERS else Walk.NUMBERED_SUMS
            yield from self.sharings(mode, walk, fibers.sums, cost, room)
            return
        is_far = mode != profile.leader and self._bytes(mode) > CACHED_BYTES
        writing = profile.nnz * WRITE_BACK * is_far
        yield from self.sharings(mode, Walk.NONZEROS, profile.nnz, profile.nnz * self._entry(modes) + writing, room)
        if fibers.heads:
            yield from self.sharings(mode, fibers.walk, profile.nnz, fibers.cost + writing, room)
        if may_copy and is_far:
            cost = SORTING * profile.nnz * self._entry(modes, mode)
            yield from self.sharings(mode, Walk.COPY, profile.nnz, cost, room)

    def sharings(self, mode: int, walk: Walk, entries: float, cost: float, room: int) -> Iterator[Pass]:
        profile, tasks = self.profile, self._tasks(cost)
        has_runs = entries >= LONG_RUN * (profile.used[mode] if walk == Walk.COPY else profile.runs([mode]))
        has_runs &= profile.nnz > FEW_NONZEROS and walk != Walk.NUMBERED_SUMS
        if walk == Walk.COPY or (mode == profile.leader and walk not in (Walk.FIBERS, Walk.NUMBERED_SUMS)):
            yield Pass(walk, 1, tasks, True, has_runs, cost / tasks)
            return
        hub_share = profile.hub_share(mode) if tasks > 1 else 0
        for copies in range(1, min(tasks, 1 + room // max(self._bytes(mode), 1)) + 1):
            merging = (copies - 1) * profile.used[mode] * STREAMED_ROW / tasks
            yield Pass(walk, copies, 1, False, has_runs, cost / copies + merging)
            if (ranges := tasks // copies) > 1 and walk != Walk.FIBERS:
                busiest = cost * SCATTERED * max(1 / ranges, hub_share) + entries * self._fixed(PICK)
                yield Pass(walk, copies, ranges, False, has_runs, busiest / copies + merging)

    def _tail(self, heads: Sequence[int]) -> list[int]:
        return [mode for mode in range(len(self.profile.window)) if mode not in heads]

    def _fiber_bytes(self) -> int:
        return self.row_bytes + 8 * len(self.profile.window) + 8

    def _entry(self, modes: Sequence[int], leader: int | None = None) -> float:
        """Of one entry that reads or writes a row in each of `modes`. A leader's rows come in order."""
        leader = self.profile.leader if leader is None else leader
        rows = (FAR_ROW if mode != leader and self._bytes(mode) > CACHED_BYTES else 1 for mode in modes)
        return self._fixed(ENTRY) + sum(rows)

    def _fixed(self, cost: float) -> float:
        return cost * 128 / max(self.row_bytes, 64)

    def _bytes(self, mode: int) -> int:
        return self.profile.window.lengths[mode] * self.row_bytes

    def _tasks(self, cost: float) -> int:
        return self.threads.worth(int(cost) * self.row_bytes // 8)


def best_order(tensor: DistributedTensor, rank: int, is_least_squares: bool) -> tuple[int, ...]:
    """The order of modes in which the tensor is best sorted, for a producer that has the choice."""
    profile = Profile.of([share for share in tensor.shares if share.nnz], Box.whole(tensor.shape), tensor.shape)
    budget = 2 * profile.nbytes + LEAST_BUDGET
    planner = Planner(profile, 8 * padded(rank), Threads(1), budget, True, is_least_squares)
    first = planner.best().profile.regrouping
    return (*first, *(mode for mode in range(len(tensor.shape)) if mode not in first))
