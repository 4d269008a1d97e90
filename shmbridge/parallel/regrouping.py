"""Bringing together a dense tensor's cells along some axes, where the procs' blocks cut across them.

The cells go a piece at a time, so that no proc holds a copy of its share. In a grid of blocks, they move only between
the procs of one line of it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise, zip_longest

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, Shape
from shmbridge.tensor.boxes.tiling import tiles

PIECE_CELLS = 1 << 21


class Regrouping:
    """This proc's `domains` span the `axes`. Those of all procs cover every block. All calls are collective."""

    def __init__(self, team: Team, blocks: Sequence[DensePart], shape: Shape, axes: Sequence[int]) -> None:
        self._team, self._blocks, self._shape, self._axes = team, blocks, shape, axes
        holders: dict[Box, set[int]] = defaultdict(set)
        for proc, boxes in enumerate(team.gather_all([block.box for block in blocks])):
            for box in boxes:
                holders[self._across(box)].add(proc)
        if not _is_grid(list(holders)):
            holders = {self._across(Box.whole(shape)): set(range(team.size))}
        cut = int(np.argmax(np.sum([section.lengths for section in holders], axis=0)))
        slabs = (
            section.slab(place, place + 1, len(procs), cut)
            for section, procs in holders.items()
            for place, proc in enumerate(sorted(procs))
            if proc == team.proc
        )
        self.domains = [self._along(slab) for slab in slabs if slab.cells]
        self._senders = max(map(len, holders.values()))  # for any one domain

    def pieces(
        self, prepared: Callable[[DensePart], DensePart], growth: int = 0
    ) -> Iterator[tuple[int, Box, list[DensePart]] | None]:
        """The number of a domain, a piece of it, and what each block has of that; or None while only others get one.

        Those are `prepared` by their holders, which may make them up to `growth` long across the axes.
        """
        length = math.prod(self._shape[axis] for axis in self._axes)
        most = max(PIECE_CELLS // (length + growth * self._senders), 1)
        own = [(n, self._along(tile)) for n, box in enumerate(self.domains) for tile in tiles(self._across(box), most)]
        for piece, _ in zip_longest(own, range(max(self._team.gather_all(len(own))))):
            sent = {
                proc: some
                for proc, box in enumerate(self._team.gather_all(piece and piece[1]))
                if box and (some := [prepared(b.within(meet)) for b in self._blocks if (meet := b.box.meet(box)).cells])
            }
            received = [each for some in self._team.swap(sent).values() for each in some]
            yield piece and (*piece, received)

    def _across(self, box: Box) -> Box:
        return reduce(lambda box, axis: box.narrowed(axis, 0, 1), self._axes, box)

    def _along(self, box: Box) -> Box:
        return reduce(lambda box, axis: box.narrowed(axis, 0, self._shape[axis]), self._axes, box)


def _is_grid(boxes: Sequence[Box]) -> bool:
    """Whether any two ranges of a mode are the same or apart."""
    return all(a[1] <= b[0] for ranges in zip(*boxes, strict=True) for a, b in pairwise(sorted(set(ranges))))
