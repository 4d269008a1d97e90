"""Where a fit's large arrays live. `Device` is the host's memory; `gpu.device.Gpu` has the same verbs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu import row_moves
from shmbridge.kernels.cpu.matrices import Rows, in_blocks, zeros

Array = Any  # of the device's `xp`


class Device:
    name = "cpu"
    xp: Any = np
    tile_cells = 1 << 18  # of a dense tensor, taken at a time

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return zeros(shape, dtype)

    def take_rows(self, buffer: Rows, matrix: Array, listed: row_moves.Indices, are_sums: bool) -> None:
        """To the host's `buffer`, as `row_moves.take_rows` does."""
        row_moves.take_rows(buffer, matrix, listed, are_sums, **in_blocks(matrix))

    def put_rows(self, matrix: Array, buffer: Rows, listed: row_moves.Indices, add: bool) -> None:
        row_moves.put_rows(matrix, buffer, listed, add, **in_blocks(matrix))


HOST = Device()
