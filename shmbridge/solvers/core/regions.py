"""The cells that one proc answers for, and the table of those that are stored."""

from functools import cached_property

from shmbridge.errors import InputError
from shmbridge.kernels.cpu import cells
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.tensor import Box, Part
from shmbridge.tensor.boxes.box import hull


class Region:
    """Cells, 0-based, and the share that stores some of them. The procs' regions tile the index space."""

    def __init__(self, box: Box, share: Share | None = None) -> None:
        self.box, self.share = box, share
        self._table: cells.Table | None = None

    @cached_property
    def stored(self) -> int:
        """How many of the part's entries lie in the box."""
        if not self.share:
            return 0
        part, box = self.share.part, self.box.shifted(self.share.part.base)
        is_all = box == part.box or not part.nnz
        return part.nnz if is_all else int(cells.count_inside(part.coords, box.starts, box.stops))

    def table(self, shifts: tuple[int, ...]) -> cells.Table:
        """Six bytes for each stored cell, built once. `shifts` lead from the part's indices to rows of the stack."""
        if self._table is None:
            self._table = cells.new_table(self.stored)
            if self.share and self.stored:
                part, box = self.share.part, self.box.shifted(self.share.part.base)
                if (position := cells.fill_table(self._table, part.coords, shifts, box.starts, box.stops)) >= 0:
                    raise duplicate_error(part, position)
        return self._table


def regions_of(tensor: DistributedTensor) -> tuple[list[Region], Box]:
    """This proc's, and the rows that they and its shares need."""
    regions = [Region(share.cells, share) for share in tensor.shares] + [Region(gap) for gap in tensor.own_gaps()]
    return regions, hull([*tensor.own_boxes, *(region.box for region in regions)], len(tensor.shape))


def duplicate_error(part: Part, position: int) -> InputError:
    return InputError(f"expected each coordinate once, found {part.coordinate(position)} twice; sum duplicates first")
