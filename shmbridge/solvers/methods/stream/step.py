"""One step as it arrives: checked, summed up, and put in terms of the stream's factor rows."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.row_moves import Indices
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.regions import duplicate_error
from shmbridge.solvers.core.survey import tally
from shmbridge.solvers.methods.stream.pieces import Block, Listed
from shmbridge.tensor import Coords, DensePart, Labels, Matrix, Part
from shmbridge.tensor.boxes.box import MAX_MODES
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.sorting import sorting_order, steps_between

ZEROS_PER_ENTRY, LEAST_ZEROS = 4, 256  # in a sample
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio, which spreads consecutive numbers well


class Step(NamedTuple):
    tensor: DistributedTensor
    labels: Labels  # on proc 0
    label: str | None = None  # its own


class Totals(NamedTuple):
    """Of scaled values. They add up over steps."""

    cells: float = 0.0
    squares: float = 0.0
    magnitudes: float = 0.0
    sum: float = 0.0
    logs: float = 0.0  # of x log x, for Poisson's loss

    def plus(self, other: Sequence[float]) -> "Totals":
        return Totals(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


class Share:
    """This proc's share of a step. Making it is collective, and so are all methods but `mark` and `pieces`."""

    def __init__(self, tensor: DistributedTensor, loss: Loss, threads: Threads) -> None:
        self._tensor, self._team, self._loss, self._threads = tensor, tensor.team, loss, threads
        with self._team.together():
            for share in tensor.shares:
                if share.nnz and not share.entries[0]:
                    _check_indices(share.part)
            self._tally = tally(tensor, loss, 1.0, threads, hints=False)
        self.largest = max(self._team.gather_all(float(self._tally[:, 0].max())))
        self._sums = self._team.sum(self._tally[:, 1:].sum(axis=0))
        self._parts: list[Part | DensePart] = [share.part.entries(*share.entries) for share in tensor.shares]
        self._parts += tensor.blocks
        self._inverses: list[list[Indices]] = []
        self.indices: list[list[Indices]] = []  # that each part uses, by mode
        for part in self._parts:
            if isinstance(part, Part):
                distinct, inverses = zip(*(np.unique(each, return_inverse=True) for each in part.coords), strict=True)
                self.indices.append([each.astype(np.int64) - part.base for each in distinct])
            else:
                self.indices.append([np.arange(*span) for span in part.box])
            self._inverses.append(list(inverses) if isinstance(part, Part) else [])

    def mark(self) -> float:
        """One number that tells most steps apart, in whatever order their labels come."""
        squares, magnitudes, total = self._sums.tolist()
        return float(magnitudes + total / 2 + (math.sqrt(squares) if squares < math.inf else 0))

    def fingerprint(self, rows: Sequence[Sequence[Indices]], scale: float) -> float:
        """Return the sum of the scaled values under fixed random weights. Unlike a `mark`, it changes if values move.

        `rows` are the factor rows of the `indices`, so the order of a step's labels does not matter.
        """
        total = 0.0
        for part, own, inverses in zip(self._parts, rows, self._inverses, strict=True):
            weights = [_weights_of(some, mode) for mode, some in enumerate(own)]
            weights[-1] *= scale
            if isinstance(part, Part):
                total += math.prod(map(np.take, weights, inverses)) @ part.values
            else:
                total += reduce(partial(np.einsum, "...i,i"), reversed(weights), part.values)
        return float(self._team.sum(np.array([total]))[0])

    def is_single(self) -> bool:
        """Say whether float32 holds every value exactly, whichever type they came in."""
        wider = (run.values for run in self._tensor.runs() if run.values.dtype != np.float32)
        with np.errstate(over="ignore"):
            has_more_digits = any((values.astype(np.float32) != values).any() for values in wider)
        return not self._team.any(has_more_digits)

    def totals(self, scale: float) -> Totals:
        own = self._tally if scale == 1 else tally(self._tensor, self._loss, scale, self._threads, hints=False)
        logs = 0.0
        for run in self._tensor.runs() if self._loss.name == "poisson" else ():
            values = run.values.astype(float, copy=False)
            logs += values @ np.log(np.maximum(values, 1e-300))
        return Totals(0.0, *self._team.sum(np.append(own[:, 1:].sum(axis=0), logs)).tolist())

    def pieces(self, rows: Sequence[Sequence[Indices]], scale: float, listing: bool) -> list[Listed | Block]:
        """`rows` are those of the `indices`. A dense part stays where it is, if its rows allow and not `listing`."""
        pieces: list[Listed | Block] = []
        for part, own, indices, inverses in zip(self._parts, rows, self.indices, self._inverses, strict=True):
            values = part.values
            if isinstance(part, DensePart):
                if not listing and len(own) > 1 and all(map(np.array_equal, own, indices)):
                    pieces.append(Block(part, scale, self._threads))
                    continue
                values = values[*(inverses := list(np.nonzero(values)))]
            coords = np.stack([np.zeros(values.size, np.int64), *map(np.take, own, inverses)], axis=1)
            pieces.append(Listed(coords, np.multiply(values, scale, dtype=float)))
        return pieces

    def sample(
        self, pieces: Sequence[Listed | Block], lengths: Sequence[int], most: int, seed: Sequence[int]
    ) -> Listed:
        """On proc 0: weighted cells that stand for all in factors of these `lengths`. Any procs draw the same ones."""
        team, random, cells = self._team, np.random.default_rng(seed), math.prod(lengths)
        multipliers = random.integers(2**63, size=len(lengths) + 1, dtype=np.uint64) * 2 + 1
        lists = [(piece, piece.coords.astype(np.uint64) @ multipliers) for piece in pieces if isinstance(piece, Listed)]
        is_dense = any(team.gather_all(len(lists) < len(pieces)))
        entries = sum(team.gather_all(sum(keys.size for _, keys in lists)))
        count = most if is_dense else min(max(ZEROS_PER_ENTRY * entries, LEAST_ZEROS), most)
        drawn = _cells_among(lengths, 0 if self._loss.needs_listed_cells else count, random)
        keys, found = drawn.astype(np.uint64) @ multipliers, np.zeros((2, len(drawn)))
        for piece in pieces:
            if isinstance(piece, Block):
                found[0] += piece.values_at(drawn)
        for _, own in lists:
            found[1] += np.isin(keys, own)
        values, is_listed = team.sum(found)
        drawn, values, share = drawn[is_listed == 0], values[is_listed == 0], min(most / max(entries, 1), 1)
        chosen = [(piece, keys >> 11 < share * 2**53) for piece, keys in lists]
        gathered = team.gather([Listed(p.coords[some], p.values[some], 1 / share) for p, some in chosen])
        rest = Listed(drawn, values, (cells - entries) / max(len(drawn), 1))
        return Listed.joined([rest, *(each for theirs in gathered for each in theirs)])


def _weights_of(rows: Indices, mode: int) -> Matrix:
    """Return a hash of each row's number, with mean 0 and variance 1. Saved streams rely on it, so it cannot change."""
    keys = (rows.astype(np.uint64) * np.uint64(MAX_MODES) + np.uint64(mode + 1)) * GOLDEN
    return np.asarray((keys * (keys >> np.uint64(32)) * 2.0**-64 - 0.5) * math.sqrt(12))


def _cells_among(lengths: Sequence[int], count: int, random: np.random.Generator) -> Coords:
    """Of one step: all, if there are not many more than `count`."""
    if math.prod(lengths) <= 2 * count:
        return np.indices((1, *lengths)).reshape(len(lengths) + 1, -1).T
    return random.integers([1, *lengths], size=(count, len(lengths) + 1))


def _check_indices(part: Part) -> None:
    for indices, (start, stop) in zip(part.coords, part.box, strict=True):
        for position in int(indices.argmin()), int(indices.argmax()):
            if not start <= int(indices[position]) < stop:
                raise InputError(f"expected coordinates inside the box {part.box}, found {part.coordinate(position)}")
    if steps_between(part.coords).min(initial=1) <= 0:
        order = sorting_order(part.coords.astype(np.int64) - np.array(part.box.starts)[:, None], part.box.lengths)
        if not (steps := steps_between(part.coords[:, order])).all():
            raise duplicate_error(part, int(order[np.abs(steps).argmin()]))
