"""Say which cells each proc answers for, and look up which of them are stored."""

from functools import cached_property

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.nonzeros import cells
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.tensor import Box, Part
from shmbridge.tensor.boxes.box import hull


class Region:
    """A Region is a 0-based box, with the share whose part stores some of its cells, if there is one.

    The regions of all procs cover every cell outside the dense blocks exactly once.
    """

    def __init__(self, box: Box, share: Share | None = None) -> None:
        self.box = box
        self.share = share
        self._table: cells.Table | None = None

    @cached_property
    def stored(self) -> int:
        """Return how many of the part's entries lie in the box."""
        if not self.share:
            return 0
        part = self.share.part
        box = self.box.shifted(part.base)
        if box == part.box or not part.nnz:
            return part.nnz
        return int(cells.count_inside(part.coords, box.starts, box.stops))

    def table(self, shifts: tuple[int, ...]) -> cells.Table:
        """Return a hash table of the stored cells, and refuse duplicates. It is built once, at six bytes a cell.

        `shifts` lead from the part's indices to rows of the stack, which are the table's keys.
        """
        if self._table is None:
            self._table = cells.new_table(self.stored)
            if self.share and self.stored:
                part = self.share.part
                box = self.box.shifted(part.base)
                duplicate = cells.fill_table(self._table, part.coords, shifts, box.starts, box.stops)
                if duplicate >= 0:
                    raise duplicate_error(part, duplicate)
        return self._table


def regions_of(tensor: DistributedTensor) -> tuple[list[Region], Box]:
    """Return this proc's regions, and the window of factor rows that they and its stored entries need."""
    regions = [Region(share.cells, share) for share in tensor.shares] + [Region(gap) for gap in tensor.own_gaps()]
    return regions, hull([*tensor.own_boxes, *(region.box for region in regions)], len(tensor.shape))


def duplicate_error(part: Part, position: int) -> InputError:
    return InputError(f"expected each coordinate once, found {part.coordinate(position)} twice; sum duplicates first")
