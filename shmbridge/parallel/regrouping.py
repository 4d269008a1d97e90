"""Bring a dense tensor's cells together along some axes, where the procs' blocks cut across those axes.

The cells go a piece at a time, so that no proc holds a copy of its share. In a grid of blocks, they move only between
the procs of one line of the grid.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, Shape
from shmbridge.tensor.boxes.tiling import tiles

PIECE_CELLS = 1 << 21  # about so many cells reach a proc at a time: 16 MiB, which is little beside a block


class Piece(NamedTuple):
    """A Piece is a `box` within one of this proc's domains, with what the blocks of all procs have in that box."""

    domain: int  # its position in `Regrouping.domains`
    box: Box
    blocks: list[DensePart]


class Regrouping:
    """A Regrouping gives each proc some `domains`, which are boxes that span the `axes`, and brings it their cells.

    The domains of all procs are disjoint, and cover every block. Making a regrouping is collective, and so is `pieces`.
    """

    def __init__(self, team: Team, blocks: Sequence[DensePart], shape: Shape, axes: Sequence[int]) -> None:
        self._team = team
        self._blocks = blocks
        self._shape = shape
        self._axes = axes
        holders = self._holders_by_section()
        self._most_senders = max(map(len, holders.values()))  # to any one domain

        # The procs that hold a section take one slab of it each.
        longest_mode = int(np.argmax(np.sum([section.lengths for section in holders], axis=0)))
        self.domains: list[Box] = []
        for section, procs in holders.items():
            if team.proc in procs:
                place = sorted(procs).index(team.proc)
                slab = section.slab(place, place + 1, len(procs), longest_mode)
                if slab.cells:
                    self.domains.append(self._spanning(slab))

    def _holders_by_section(self) -> dict[Box, set[int]]:
        """Return the procs whose blocks have each cross-section.

        Unless the sections form a grid, they may overlap. All procs then count as holders of the whole tensor's.
        """
        holders: dict[Box, set[int]] = defaultdict(set)
        for proc, boxes in enumerate(self._team.gather_all([block.box for block in self._blocks])):
            for box in boxes:
                holders[self._section(box)].add(proc)
        if _is_grid(list(holders)):
            return holders
        return {self._section(Box.whole(self._shape)): set(range(self._team.size))}

    def pieces(self, prepared: Callable[[DensePart], DensePart], prepared_length: int = 0) -> Iterator[Piece | None]:
        """Yield the pieces of this proc's domains, and then None for each turn in which only other procs get one.

        The holder of a block passes its part of a piece through `prepared` before it sends that. Along the axes, the
        result may have another range, of up to `prepared_length` indices. The blocks of a piece can then overlap, as
        the terms of a sum do, and the caller adds them up.
        """
        fiber_cells = math.prod(self._shape[axis] for axis in self._axes)
        most_fibers = max(PIECE_CELLS // (fiber_cells + prepared_length * self._most_senders), 1)
        wanted = []
        for number, domain in enumerate(self.domains):
            for tile in tiles(self._section(domain), most_fibers):
                wanted.append((number, self._spanning(tile)))
        turns = max(self._team.gather_all(len(wanted)))
        for number, box in wanted:
            yield Piece(number, box, self._swap_cells(box, prepared))
        for _ in range(turns - len(wanted)):
            self._swap_cells(None, prepared)
            yield None

    def _swap_cells(self, wanted: Box | None, prepared: Callable[[DensePart], DensePart]) -> list[DensePart]:
        """Send each proc what this one has of the box that it wants, and return what all have of the `wanted` box."""
        sent: dict[int, list[DensePart]] = {}
        for proc, box in enumerate(self._team.gather_all(wanted)):
            if box is None:
                continue
            for block in self._blocks:
                overlap = block.box.intersection(box)
                if overlap.cells:
                    sent.setdefault(proc, []).append(prepared(block.within(overlap)))
        received = self._team.swap(sent)
        return [block for blocks in received.values() for block in blocks]

    def _section(self, box: Box) -> Box:
        """Return the cross-section of a box, which has the single index 0 along each of the axes."""
        for axis in self._axes:
            box = box.with_range(axis, 0, 1)
        return box

    def _spanning(self, box: Box) -> Box:
        """Return the box extended over the whole length of each of the axes."""
        for axis in self._axes:
            box = box.with_range(axis, 0, self._shape[axis])
        return box


def _is_grid(boxes: Sequence[Box]) -> bool:
    """Return whether, in every mode, any two of the boxes' ranges are either the same or disjoint."""
    for ranges in zip(*boxes, strict=True):
        for (_, stop), (next_start, _) in pairwise(sorted(set(ranges))):
            if stop > next_start:
                return False
    return True
