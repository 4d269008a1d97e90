"""One writer's sets of parts: the one that is being filled, and those that a consumer may still hold."""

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

LEAST_TO_SKIP = 3  # buffers: the consumer's, the one that is written, and the step before


class Contents(NamedTuple):
    """What each set of one allocation holds. Their generations follow each other, from the metadata's."""

    metadata: Metadata
    layout: PartLayout
    labels: Labels
    own_missing: OwnMissing  # its cells are on proc 0
    nan_is_missing: bool = False


class Buffers:
    """Nothing here is collective. `held` are the generations that a consumer has."""

    def __init__(self, writer: Writer, count: int, when_full: str) -> None:
        self.count: int = whole_number(1, MAX_BUFFERS).check("buffers", count)
        self.skips = choice("wait", "skip").check("when_full", when_full) == "skip"
        if self.skips and count < LEAST_TO_SKIP:
            raise InputError(f"to skip steps takes at least {LEAST_TO_SKIP} buffers, found {count}")
        self._writer, self._generation, self.next_generation = writer, 0, 1
        self._contents: Contents | None = None
        self._sets: dict[int, list[Any]] = {}
        self._labels_of: dict[int, int] = {}  # for each set, the generation in the name of its labels, or 0
        self._labels = 0
        self.previous: list[Any] = []

    @property
    def contents(self) -> Contents:
        if self._contents is None:
            raise ShmBridgeError("the shared tensor has no parts; load or allocate some")
        return self._contents

    @property
    def is_empty(self) -> bool:
        return self._contents is None

    @property
    def parts(self) -> list[Any]:
        return [] if self.is_empty else self._made(self._generation)

    @property
    def current(self) -> PartSet:
        metadata = self.contents.metadata
        return PartSet(self._generation, len(self.parts), metadata.shape, metadata.base, self._labels)

    def replace(self, contents: Contents, held: Collection[int], is_stream: bool) -> None:
        """Until something has been handed over, every set is made at once, so that a lack of space shows early."""
        has_same_labels = is_stream and not self.is_empty and contents.labels is self.contents.labels
        self._generation, self.next_generation = self.next_generation, self.next_generation + self.count
        self._contents, self._labels = None, self._labels if has_same_labels else 0
        self._drop_stale(held)  # lets their space go first
        labels, self._contents = contents.labels, contents
        try:
            is_plain = labels.are_plain and labels.base == contents.metadata.base
            if not (self._writer.home.writer or is_plain or self._labels):
                self._writer.write_labels(self._generation, labels)
                self._labels = self._generation
            for generation in self._own_generations()[: 1 if self.previous else None]:
                self._made(generation)
        except BaseException:
            self._contents = None
            raise

    def spare(self, held: Collection[int]) -> int:
        """How many sets are neither held nor being filled."""
        return self.count - len(held) - 1

    def rotate(self, held: Collection[int]) -> None:
        """Move on to another set, if there are several. It is made when it is first wanted."""
        self.previous = list(map(_frozen, self.parts))
        others = [number for number in self._own_generations() if number not in (*held, self._generation)]
        self._generation = min(others, key=lambda number: number not in self._sets, default=self._generation)
        self._drop_stale(held)

    def clear(self) -> None:
        self._contents, self._sets, self.previous = None, {}, []

    def _own_generations(self) -> range:
        return range(self.next_generation - self.count, self.next_generation)

    def _made(self, generation: int) -> list[Any]:
        if generation not in self._sets:
            own = [entry for entry in self.contents.metadata.parts if entry.writer == self._writer.home.writer]
            boxes, counts = [entry.box for entry in own], [entry.nnz for entry in own]
            self._labels_of[generation] = self._labels
            self._sets[generation] = self._writer.create_parts(generation, boxes, counts, self.contents.layout)
        return self._sets[generation]

    def _drop_stale(self, held: Collection[int]) -> None:
        for generation in set(self._labels_of).difference(self._own_generations(), held):
            self._sets.pop(generation, None)
            self._writer.remove_parts(generation)
            if (labels := self._labels_of.pop(generation)) not in (0, self._labels, *self._labels_of.values()):
                self._writer.remove_labels(labels)


def _frozen(part: Part | DensePart) -> Part | DensePart:
    """But for any ghosts, which are not handed over."""
    part = replace(part, values=read_only(part.values))
    return replace(part, coords=read_only(part.coords)) if isinstance(part, Part) else part
