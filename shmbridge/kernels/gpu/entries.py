"""Keep a proc's nonzeros on the GPU, in chunks. Chunks that do not fit are uploaded again at each use."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmbridge.kernels.device import Array
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.tensor import Part

CHUNK = 1 << 24  # the most entries in a chunk, which bounds the memory that an upload or a sort needs
_ROW_TYPE = np.dtype(np.int32)


class Chunk(NamedTuple):
    """A chunk is some entries in the GPU's memory."""

    rows: Array  # modes x entries: the entries' rows of the factor stack
    values: Array

    def sorted_by(self, mode: int) -> "Chunk":
        order = self.rows[mode].argsort()
        return Chunk(self.rows.take(order, axis=1), self.values.take(order))


class GpuEntries:
    """These are all of a proc's nonzeros: the `resident` chunks on the GPU, and the `streamed` ones on the host."""

    def __init__(
        self, gpu: Gpu, parts: Sequence[Part], shifts: Sequence[int], scale: float, dtype: np.dtype[Any], budget: float
    ) -> None:
        """Upload as many chunks as fit in `budget` bytes, with their values times `scale`.

        `shifts` lead from 0-based indices to rows of the stack.
        """
        self._gpu = gpu
        self._shifts = shifts
        self._scale = scale
        self._dtype = dtype

        pieces = []
        for part in parts:
            for start in range(0, part.nnz, CHUNK):
                pieces.append(part.entries(start, start + CHUNK))
        entry_bytes = _ROW_TYPE.itemsize * len(shifts) + dtype.itemsize
        piece_bytes = [piece.nnz * entry_bytes for piece in pieces]
        fitting = int(np.searchsorted(np.cumsum(piece_bytes), budget, "right"))
        self.resident = [self._upload(piece) for piece in pieces[:fitting]]
        self.streamed = pieces[fitting:]
        self.copies: dict[int, list[Chunk]] = {}  # of the resident chunks, by the mode that they are sorted by
        self._total_bytes = sum(piece_bytes)
        self._spare_bytes = budget - self._total_bytes

    def add_sorted_copy(self, mode: int) -> bool:
        """Keep a copy that is sorted by `mode`, if there is room, and return whether there is such a copy now.

        In it, neighbours share their output row in that mode, so the MTTKRP needs fewer atomic additions.
        """
        if mode not in self.copies and self._spare_bytes >= self._total_bytes:
            self._spare_bytes -= self._total_bytes
            self.copies[mode] = [chunk.sorted_by(mode) for chunk in self.resident]
        return mode in self.copies

    def chunks(self, mode: int | None = None) -> Iterator[Chunk]:
        """Yield every chunk on the GPU, from the copy that is sorted by `mode` if there is one."""
        yield from self.resident if mode is None else self.copies.get(mode, self.resident)
        yield from map(self._upload, self.streamed)

    def _upload(self, part: Part) -> Chunk:
        gpu = self._gpu
        rows = gpu.xp.empty(part.coords.shape, _ROW_TYPE)
        # Coordinates travel as they lie in memory: all at once if they are stored by entry, and otherwise by mode.
        all_coords = gpu.upload(part.coords) if part.coords.flags.f_contiguous else None
        for mode, shift in enumerate(self._shifts):
            indices = gpu.upload(part.coords[mode]) if all_coords is None else all_coords[mode]
            rows[mode] = indices.astype(np.int64) + (shift - part.base)
        values = gpu.upload(part.values)
        if self._scale != 1:
            values = values.astype(np.float64) * self._scale
        return Chunk(rows, values.astype(self._dtype, copy=False))
