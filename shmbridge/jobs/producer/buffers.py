"""Keep one writer's buffers: the one that is being filled, and those that a consumer may still hold.

A buffer is one set of parts. It goes by its generation, which is a number in the names of its segments. Each allocation
takes a run of new generations, one for each of its buffers, so a name never stands for two different segments.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from shmbridge.bridge.layout import MAX_BUFFERS
from shmbridge.bridge.metadata import Metadata
from shmbridge.bridge.parts import PartLayout
from shmbridge.bridge.steps import PartSet
from shmbridge.bridge.writer import Writer
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.solvers.core.task.settings import choice, whole_number
from shmbridge.tensor import DensePart, Labels, Part
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.part import read_only

FIRST_GENERATION = 1
_NO_LABELS = 0  # The protocol has this in place of the generation of the labels if there are none.

# A producer that skips steps needs one buffer for the consumer, one to write, and one for the step before.
LEAST_BUFFERS_TO_SKIP = 3


class Contents(NamedTuple):
    """Contents describe the tensor that each buffer of one allocation holds."""

    metadata: Metadata  # whose generation is that of the first buffer
    layout: PartLayout
    labels: Labels
    own_missing: OwnMissing  # Only proc 0 has the cells that this lists.
    nan_is_missing: bool = False
    has_added_zeros: bool = False  # whether any proc has listed zeros only in order to give them weights


class Buffers:
    """Buffers are the `count` sets of parts that one writer takes turns to fill. No method is collective.

    Several methods take `held`, which lists the generations of the buffers that a consumer has.
    """

    def __init__(self, writer: Writer, count: int, when_full: str) -> None:
        self.count: int = whole_number(1, MAX_BUFFERS).check("buffers", count)
        self.skips_when_full = choice("wait", "skip").check("when_full", when_full) == "skip"
        if self.skips_when_full and count < LEAST_BUFFERS_TO_SKIP:
            raise InputError(f"to skip steps takes at least {LEAST_BUFFERS_TO_SKIP} buffers, found {count}")
        self.next_generation = FIRST_GENERATION  # where the next allocation will begin
        self.previous: list[Any] = []  # read-only views of the parts that `rotate` last moved on from
        self._writer = writer
        self._contents: Contents | None = None
        self._generation = 0  # of the buffer that is being filled
        self._labels_generation = _NO_LABELS  # in the name of the segment with that buffer's labels

        # These two are by generation. The second also has any buffer whose creation failed half-way.
        self._parts_of: dict[int, list[Any]] = {}
        self._labels_generation_of: dict[int, int] = {}

    @property
    def contents(self) -> Contents:
        if self._contents is None:
            raise ShmBridgeError("the shared tensor has no parts; load or allocate some")
        return self._contents

    @property
    def is_empty(self) -> bool:
        """Tell whether nothing is allocated."""
        return self._contents is None

    @property
    def parts(self) -> list[Any]:
        """Return the parts of the buffer that is being filled."""
        return [] if self.is_empty else self._ensure_parts(self._generation)

    @property
    def current(self) -> PartSet:
        """Describe the buffer that is being filled, for handing it to a consumer."""
        metadata = self.contents.metadata
        return PartSet(self._generation, len(self.parts), metadata.shape, metadata.base, self._labels_generation)

    def replace(self, contents: Contents, held: Collection[int], is_stream: bool) -> None:
        """Begin a new allocation for `contents`, and remove the old buffers that are not held.

        Until something has been handed over, all buffers are created at once, so that a lack of space shows early.
        After that, each is created when it is first needed, since the producer may allocate anew for every step.
        """
        shares_labels = is_stream and not self.is_empty and contents.labels is self.contents.labels
        self._generation = self.next_generation
        self.next_generation += self.count
        self._contents = None
        if not shares_labels:
            self._labels_generation = _NO_LABELS
        self._remove_stale(held)  # This comes first, so that the new buffers can use the space of the old ones.
        self._contents = contents
        try:
            self._write_labels_if_needed(contents)
            generations = [self._generation] if self.previous else self._live_generations()
            for generation in generations:
                self._ensure_parts(generation)
        except BaseException:
            self._contents = None
            raise

    def spare(self, held: Collection[int]) -> int:
        """Return how many buffers are neither held nor being filled."""
        return self.count - len(held) - 1

    def rotate(self, held: Collection[int]) -> None:
        """Move on to a free buffer if there is one, and remove those of earlier allocations that are no longer held."""
        self.previous = [_read_only_view(part) for part in self.parts]
        busy = {*held, self._generation}
        free = [generation for generation in self._live_generations() if generation not in busy]
        existing = [generation for generation in free if generation in self._parts_of]
        if existing:
            self._generation = existing[0]
        elif free:
            self._generation = free[0]
        self._remove_stale(held)

    def clear(self) -> None:
        """Forget all parts, so that their memory is unmapped unless the user still has views of it."""
        self._contents = None
        self._parts_of = {}
        self.previous = []

    def _live_generations(self) -> range:
        """Return the generations of the latest allocation."""
        return range(self.next_generation - self.count, self.next_generation)

    def _write_labels_if_needed(self, contents: Contents) -> None:
        """Write the labels on writer 0, unless they are only the indices, or an earlier step's segment has them."""
        labels = contents.labels
        are_indices = labels.are_plain and labels.base == contents.metadata.base
        if self._writer.writer_id.writer == 0 and not are_indices and self._labels_generation == _NO_LABELS:
            self._writer.write_labels(self._generation, labels)
            self._labels_generation = self._generation

    def _ensure_parts(self, generation: int) -> list[Any]:
        """Return the parts of a buffer, and create them if they do not exist yet."""
        if generation not in self._parts_of:
            contents = self.contents
            entries = [entry for entry in contents.metadata.parts if entry.writer == self._writer.writer_id.writer]
            boxes = [entry.box for entry in entries]
            counts = [entry.nnz for entry in entries]
            self._labels_generation_of[generation] = self._labels_generation
            self._parts_of[generation] = self._writer.create_parts(generation, boxes, counts, contents.layout)
        return self._parts_of[generation]

    def _remove_stale(self, held: Collection[int]) -> None:
        """Remove the buffers of earlier allocations that are not held, and any labels that only they used."""
        stale = set(self._labels_generation_of).difference(self._live_generations(), held)
        for generation in stale:
            self._parts_of.pop(generation, None)
            self._writer.remove_parts(generation)
            labels_generation = self._labels_generation_of.pop(generation)
            still_used = self._labels_generation, *self._labels_generation_of.values()
            if labels_generation != _NO_LABELS and labels_generation not in still_used:
                self._writer.remove_labels(labels_generation)


def _read_only_view(part: Part | DensePart) -> Part | DensePart:
    """Return a view of `part` that cannot be written to, except through `padded`: ghosts are never handed over."""
    weights = None if part.cell_weights is None else read_only(part.cell_weights)
    part = replace(part, values=read_only(part.values), cell_weights=weights)
    return replace(part, coords=read_only(part.coords)) if isinstance(part, Part) else part
