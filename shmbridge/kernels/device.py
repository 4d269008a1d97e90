"""A device is where a fit's large arrays live. `Device` is the host's memory, and `gpu.device.Gpu` is a GPU's."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.kernels.cpu.basics import row_moves
from shmbridge.kernels.cpu.basics.matrices import Rows, zeros
from shmbridge.kernels.cpu.basics.tiles import tile_width
from shmbridge.tensor.passes import by_chunks

Array = Any  # an array of the device's `xp`


class Device:
    """This device is the host itself, so moving an array to it or from it copies nothing."""

    name = "cpu"
    xp: Any = np  # the module of the device's arrays: numpy or CuPy
    tile_cells = 1 << 18  # how many cells of a dense tensor are taken at a time

    def upload(self, array: NDArray[Any]) -> Array:
        """Return a host array as an array on the device."""
        return array

    def download(self, array: Array) -> NDArray[Any]:
        """Return an array on the device as a host array."""
        return np.asarray(array)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return zeros(shape, dtype)

    def take_rows(self, buffer: Rows, matrix: Array, listed: row_moves.Indices, are_sums: bool) -> None:
        """Copy the listed rows of `matrix` (copies x rows x columns) to the host's `buffer`. Sums are drained."""
        take = partial(row_moves.take_rows, WIDTH=tile_width(matrix.shape[-1]))
        by_chunks(lambda chunk: take(buffer[chunk], matrix, listed[chunk], are_sums), buffer.shape)

    def put_rows(self, matrix: Array, buffer: Rows, listed: row_moves.Indices, add: bool) -> None:
        """Copy the host's `buffer` to the listed rows of `matrix`. With `add`, add it to them, and rows may repeat."""
        put = partial(row_moves.put_rows, WIDTH=tile_width(matrix.shape[-1]))
        if add:
            put(matrix, buffer, listed, add)
        else:
            by_chunks(lambda chunk: put(matrix, buffer[chunk], listed[chunk], add), buffer.shape)


HOST = Device()
