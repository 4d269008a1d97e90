"""Feed a stream with the slices of a whole tensor along one mode."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.jobs.stream.feed import Feed, Presence
from shmbridge.parallel.shares import DistributedTensor, Share
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.tensor import Box, DensePart, Labels, Model, Part, Stored
from shmbridge.tensor.labels.labels import default_names
from shmbridge.tensor.labels.timekeeping import warn_of_other_time_zones

T = TypeVar("T")

BATCH_BYTES = 32 << 20  # A proc reads this much of a file at once: enough to read fast, and little to hold.

# An empty step takes time and memory too. A tensor is refused if it has more steps than both of these allow.
FEW_STEPS = 1_000_000
MOST_STEPS_PER_NONZERO = 100


class _IndexedPart(NamedTuple):
    """An _IndexedPart is a sparse part with the means to find the nonzeros of one slice by bisection."""

    part: Part
    order: NDArray[np.intp]  # the permutation that sorts the nonzeros by their index in the mode of the steps
    sorted_indices: NDArray[Any]  # those indices, in that order

    @classmethod
    def of(cls, part: Part, mode: int) -> "_IndexedPart":
        order = np.argsort(part.coords[mode], kind="stable")
        return cls(part, order, part.coords[mode][order])

    def positions_at(self, index: int) -> NDArray[np.intp]:
        """Return the positions in the part of the nonzeros that have this `index` in the mode of the steps."""
        key = self.sorted_indices.dtype.type(index)  # For a key of another type, numpy would convert the whole array.
        start = self.sorted_indices.searchsorted(key, "left")
        stop = self.sorted_indices.searchsorted(key, "right")
        return self.order[start:stop]


class TensorSlices(Feed):
    """TensorSlices is the feed whose steps are the slices of a tensor along one mode.

    Each proc cuts its piece of a step from its own share of the tensor, or else reads it from the tensor's file.
    """

    def __init__(
        self, tensor: DistributedTensor, labels: Labels | None, mode: int | str, stored: Stored | None
    ) -> None:
        """Slice `tensor` along `mode`, which is a number or a name. Only proc 0's `labels` count.

        If `stored` is given, `tensor` has no cells, and the slices are read from that file a batch at a time.
        """
        team = tensor.team
        self._tensor = tensor
        self._stored = stored
        self._labels = labels or Labels(tensor.shape)
        self.mode = team.on_first(lambda: self._labels.mode_meant(mode))
        if len(tensor.shape) < 2:
            raise InputError("a stream needs a tensor of at least two modes")
        self.count = tensor.shape[self.mode]
        if not tensor.is_dense and self.count > max(FEW_STEPS, MOST_STEPS_PER_NONZERO * tensor.nnz):
            raise InputError(
                f"the stream would have {self.count:,} steps for {tensor.nnz:,} nonzeros, nearly all of them empty; "
                "renumber the indices of that mode without gaps, or put them in wider bins"
            )
        # Steps with labels are recognised one by one, so their tensor always counts as a new source.
        steps_have_labels = team.broadcast(bool(self._labels[self.mode]))
        self.run = secrets.token_hex() if steps_have_labels else f"mode {self.mode} of {list(tensor.shape)}"
        self.mode_name = self._labels.names[self.mode]
        self._step_shape = self._without_step_mode(tensor.shape)
        self._step_labels = self._labels_of_other_modes()
        self._parts = [_IndexedPart.of(share.part.entries(*share.entries), self.mode) for share in tensor.shares]
        self._blocks = [] if stored else tensor.blocks
        self._batch_steps = range(0)  # the steps of the file that `_blocks` holds

    def check_follows(self, earlier: Model) -> None:
        warn_of_other_time_zones(earlier.labels.timekeeping, self._labels.timekeeping, self._labels.names)
        if self._modes_have_names():  # The stream itself then checks them against those of the earlier steps.
            return
        earlier_mode = earlier.report.get("scored_mode", self.mode)
        if earlier_mode != self.mode:
            raise InputError(
                f"the stream so far took the slices of mode {earlier_mode}, and these are of mode {self.mode}"
            )

    def find(self, number: int) -> Presence:
        return Presence.HERE if number < self._tensor.shape[self.mode] else Presence.NEVER

    def step(self, number: int) -> Step:
        team = self._tensor.team
        with team.together():
            if self._stored and number not in self._batch_steps:
                self._read_batch(self._stored, number)
            shares = list(self._shares_at(number))
            blocks = list(self._blocks_at(number))
        own_nnz = sum(share.nnz for share in shares) + sum(block.nnz for block in blocks)
        nnz = sum(team.gather_all(own_nnz))
        boxes = [Box.whole(self._step_shape)]
        tensor = DistributedTensor(team, self._step_shape, nnz, boxes, shares, blocks, self._tensor.is_dense)
        texts = self._labels[self.mode]
        return Step(tensor, self._step_labels, texts[number] if texts else None)

    def refuse(self, number: int, error: InputError) -> None:
        """End the stream with `error`, and say in which slice it arose."""
        label = self._tensor.team.broadcast(self._labels.text(self.mode, number))
        if self.mode_name == default_names(len(self._labels))[self.mode]:
            raise InputError(f"in step {label} of {self.mode_name}: {error}")
        raise InputError(f"in the step with {self.mode_name} {label}: {error}")

    def _without_step_mode(self, per_mode: Iterable[T]) -> tuple[T, ...]:
        """Return the items of `per_mode`, which has one for each mode, but for that of the mode of the steps."""
        return tuple(item for mode, item in enumerate(per_mode) if mode != self.mode)

    def _modes_have_names(self) -> bool:
        return self._labels.names != default_names(len(self._labels))

    def _labels_of_other_modes(self) -> Labels:
        """Return the labels of a step's modes. Default names count the modes, and so are given anew."""
        texts = self._without_step_mode(self._labels)
        names = self._without_step_mode(self._labels.names) if self._modes_have_names() else default_names(len(texts))
        return self._labels.with_texts(self._step_shape, dict(zip(names, texts, strict=True)))

    def _shares_at(self, number: int) -> Iterator[Share]:
        """Yield a copy of the slice `number` of each sparse part whose box meets that slice."""
        for indexed in self._parts:
            part = indexed.part
            index = number + part.base
            start, stop = part.box[self.mode]
            if start <= index < stop:
                positions = indexed.positions_at(index)
                box = Box(self._without_step_mode(part.box))
                coords = np.array([indices[positions] for indices in self._without_step_mode(part.coords)])
                sliced = Part(coords, part.values[positions], box, part.base)
                yield Share(sliced, (0, positions.size), box.shifted(-part.base))

    def _blocks_at(self, number: int) -> Iterator[DensePart]:
        """Yield the slice `number` of each dense block that meets it, as a contiguous block."""
        for block in self._blocks:
            start, stop = block.box[self.mode]
            if start <= number < stop:
                values = np.moveaxis(block.values, self.mode, 0)[number - start]
                yield DensePart(np.asarray(values, order=block.order), Box(self._without_step_mode(block.box)))

    def _read_batch(self, stored: Stored, first: int) -> None:
        """Read this proc's slab of some steps from the file, from step `first` on, in place of the last batch."""
        slab = self._own_slab(stored)
        is_float32 = stored.dtype.kind == "f" and stored.dtype.itemsize <= 4
        dtype = np.dtype(np.float32 if is_float32 else np.float64)
        bytes_per_step = dtype.itemsize * slab.with_range(self.mode, 0, 1).cells
        step_count = max(BATCH_BYTES // max(bytes_per_step, 1), 1)
        stop = min(first + step_count, stored.shape[self.mode])
        self._batch_steps = range(first, stop)
        self._blocks = []  # The last batch goes first, so that there are never two in memory.
        box = slab.with_range(self.mode, first, stop)
        batch = DensePart(np.empty(box.lengths, dtype, stored.order), box)
        for piece, values in stored.pieces(box):
            batch.within(piece).values[...] = values
        self._blocks = [batch] if box.cells else []

    def _own_slab(self, stored: Stored) -> Box:
        """Return the box of the file that this proc reads. The procs divide the longest mode of a step equally."""
        team = self._tensor.team
        other_modes = self._without_step_mode(range(len(stored.shape)))
        longest = other_modes[int(np.argmax(self._step_shape))]
        return Box.whole(stored.shape).slab(team.proc, team.proc + 1, team.size, longest)
