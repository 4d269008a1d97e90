"""The nonzeros of one box, in whatever layout their producer chose."""

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from shmbridge.tensor.box import Box


@dataclass(frozen=True, eq=False)
class Part:
    """`coords` (modes x nnz) and `box` count from `base`. `sorted_by` lists the sort's modes, slowest first."""

    coords: NDArray[Any]
    values: NDArray[Any]
    box: Box
    base: int = 0
    sorted_by: tuple[int, ...] | None = None

    @property
    def nnz(self) -> int:
        return self.values.size

    def entries(self, start: int, stop: int) -> "Part":
        """A view of some of the nonzeros."""
        return replace(self, coords=self.coords[:, start:stop], values=self.values[start:stop])

    def coordinate(self, position: int) -> tuple[int, ...]:
        return tuple(self.coords[:, position].tolist())


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
