"""A proc's nonzeros on the GPU, in chunks. Those that do not fit stay in the host's memory, and stream."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.tensor import Part

CHUNK = 1 << 24  # entries


class Chunk(NamedTuple):
    rows: Array  # modes x entries, of the factor stack
    values: Array

    def sorted_by(self, mode: int) -> "Chunk":
        order = self.rows[mode].argsort()
        return Chunk(self.rows.take(order, axis=1), self.values.take(order))


class Entries:
    def __init__(
        self, gpu: Gpu, parts: Sequence[Part], shifts: Sequence[int], scale: float, dtype: np.dtype[Any], budget: float
    ) -> None:
        """`shifts` lead from 0-based indices to rows. Up to `budget` bytes stay on the GPU."""
        self._gpu, self._shifts, self._scale, self._dtype = gpu, shifts, scale, dtype
        self._entry_bytes = 4 * len(shifts) + dtype.itemsize
        pieces = [part.entries(start, start + CHUNK) for part in parts for start in range(0, part.nnz, CHUNK)]
        fitting = int(np.searchsorted(np.cumsum([piece.nnz for piece in pieces]) * self._entry_bytes, budget, "right"))
        self.resident, self.streamed = list(map(self._upload, pieces[:fitting])), pieces[fitting:]
        self._bytes = sum(piece.nnz for piece in pieces) * self._entry_bytes
        self._spare, self.copies = budget - self._bytes, dict[int, list[Chunk]]()

    def add_sorted_copy(self, mode: int) -> bool:
        """Which gives that mode long runs, if there is room."""
        if mode not in self.copies and self._spare >= self._bytes:
            self._spare -= self._bytes
            self.copies[mode] = [chunk.sorted_by(mode) for chunk in self.resident]
        return mode in self.copies

    def chunks(self, mode: int | None = None) -> Iterator[Chunk]:
        yield from self.resident if mode is None else self.copies.get(mode, self.resident)
        yield from map(self._upload, self.streamed)

    def _upload(self, part: Part) -> Chunk:
        gpu = self._gpu
        rows = gpu.xp.empty(part.coords.shape, np.int32)
        whole = gpu.upload(part.coords) if part.coords.flags.f_contiguous else None
        for mode, shift in enumerate(self._shifts):
            indices = gpu.upload(part.coords[mode]) if whole is None else whole[mode]
            rows[mode] = indices.astype(np.int64) + (shift - part.base)
        values = gpu.upload(part.values)
        values = values if self._scale == 1 else values.astype(np.float64) * self._scale
        return Chunk(rows, values.astype(self._dtype, copy=False))
