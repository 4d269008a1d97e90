"""Pass the steps of a stream from a writer to its consumer, through a queue in shared memory.

The queue is a ring of entries, and a header of counters that "QueueHeader" in docs/protocol.md explains. Each counter
is written by only one end, so neither end ever waits for a lock that the other holds.
"""

from collections.abc import Iterator
from contextlib import suppress
from ctypes import sizeof
from enum import Enum, auto
from typing import NamedTuple

from shmbridge.bridge import segment
from shmbridge.bridge.control import Control
from shmbridge.bridge.layout import (
    MAX_BUFFERS,
    Kind,
    QueueHeader,
    StepEntry,
    as_message,
    decode,
    expect,
    new_header,
)
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.tables import read_model
from shmbridge.errors import InputError
from shmbridge.tensor import Fitted, Shape
from shmbridge.tensor.boxes.box import checked_order, checked_part_count, checked_shape

PUSHED = {"steps": "pushed"}  # A request with this line asks for a stream, whose steps come through the queue.
NO_WEIGHTED_STEPS = "a stream takes no cell weights; ask for a model of each step instead"


class PartSet(NamedTuple):
    """A PartSet describes the parts in one buffer of one writer, which hold its share of a round or of a step."""

    generation: int
    parts: int  # how many parts this writer has
    shape: Shape  # of the whole tensor or step
    base: int  # the first index of every mode
    labels: int  # the generation in the name of the labels' segment, or 0 if there are no labels


class QueuedStep(NamedTuple):
    """A QueuedStep is one writer's share of a step, which that writer has pushed."""

    parts: PartSet
    label: str  # empty if the step has none


class Absence(Enum):
    """An Absence says why a step is not in a writer's queue."""

    SKIPPED = auto()  # The writer has gone past this step without pushing it.
    NOT_YET = auto()


class _Queue:
    """A _Queue views the counters and the entries in a queue's segment, for either end."""

    def __init__(self, control: Control, memory: segment.Memory) -> None:
        name = control.writer_id.steps
        header = decode(QueueHeader, memory[: sizeof(QueueHeader)].tobytes(), Kind.STEPS, memory.size, name)
        entry_count = min(max(header.entries, 1), MAX_BUFFERS)
        expect(name, "a size in bytes of", _segment_size(entry_count), memory.size)
        self._control = control
        self._counters = QueueHeader.from_buffer(memory.data)
        self._entries = (StepEntry * entry_count).from_buffer(memory.data, sizeof(QueueHeader))

    def _load(self, counter: str) -> int:
        """Read a counter with acquire order: whatever the other end wrote before storing it is visible afterwards."""
        value: int = getattr(self._counters, counter)
        self._control.fence()
        return value

    def _store(self, counter: str, value: int) -> None:
        """Write a counter with release order: whoever loads the new value also sees all that was written before."""
        self._control.fence()
        setattr(self._counters, counter, value)

    def _entry(self, push: int) -> StepEntry:
        """Return a view of the entry that the push with this number uses. Pushes count from 0."""
        entry: StepEntry = self._entries[push % len(self._entries)]
        return entry


class Outbox(_Queue):
    """An Outbox is the producer's end of the queue. It creates the queue's segment."""

    def __init__(self, control: Control, buffers: int) -> None:
        memory = segment.create(control.writer_id.steps, _segment_size(buffers))
        header = QueueHeader(new_header(Kind.STEPS, memory.size, control.writer_id), entries=buffers)
        memory.data[: sizeof(header)] = bytes(header)
        super().__init__(control, memory)
        self.steps = 0  # how many steps were pushed or skipped
        self._pushed = 0  # how many were pushed
        self._returned = 0  # how many of those `refusals` has taken back from the consumer
        self._model_serial = 0  # of the last model that `newer_model` looked for

    def held(self) -> list[int]:
        """Return the generations of the buffers that the consumer still holds, as of the last call of `refusals`."""
        return [self._entry(push).generation for push in range(self._returned, self._pushed)]

    def refusals(self) -> Iterator[str]:
        """Take back the steps that the consumer is done with, and yield its reason for each one that it refused."""
        taken = min(self._load("taken"), self._pushed)
        while self._returned < taken:
            entry = self._entry(self._returned)
            self._returned += 1
            if entry.refusal:
                yield entry.refusal.decode(errors="replace")

    def push(self, parts: PartSet, label: bytes) -> None:
        """Hand `parts` to the consumer as the next step."""
        self._entries[self._pushed % len(self._entries)] = StepEntry(
            step=self.steps,
            generation=parts.generation,
            labels=parts.labels,
            parts=parts.parts,
            order=len(parts.shape),
            base=parts.base,
            shape=parts.shape,
            label=label,
        )
        self._pushed += 1
        self._store("pushed", self._pushed)
        self._count_step()

    def skip(self) -> None:
        """Let the next step pass without handing anything over."""
        self._count_step()

    def _count_step(self) -> None:
        self.steps += 1
        self._store("steps", self.steps)

    def is_modelled(self) -> bool:
        """Ask the consumer for a model of all steps so far, and tell whether it has published one yet."""
        self._store("wanted", self.steps)
        return self._load("modelled") >= self.steps

    def unmodelled(self) -> int:
        """Return how many steps have come since the last model that the producer asked for and got."""
        return max(self.steps - self._load("modelled"), 0)

    def newer_model(self) -> Fitted | None:
        """Return the consumer's newest model, or None if it has announced none since the last call."""
        while (serial := self._load("model")) != self._model_serial:
            self._model_serial = serial
            writer_id = WriterId(self._control.writer_id.run, self._counters.model_writer)
            # The consumer removes a model once it has announced the next. So if this one has gone, look again.
            with suppress(segment.MissingSegmentError):
                return read_model(writer_id.latest(serial))
        return None


class Inbox(_Queue):
    """An Inbox is the consumer's end of the queue."""

    def __init__(self, control: Control) -> None:
        super().__init__(control, segment.attach(control.writer_id.steps, writable=True))
        self._taken = self._load("taken")  # how many pushes were given back, which is also the number of the next one

    def counters(self) -> tuple[int, int]:
        """Return two counters to poll. One of them changes whenever the producer adds a step or asks for a model."""
        return self._counters.steps, self._counters.wanted

    def is_wanted(self, steps: int) -> bool:
        """Tell whether the producer is waiting for a model, and a model of so many `steps` would do."""
        return bool(self._counters.modelled < self._load("wanted") <= steps)

    def find(self, step: int) -> QueuedStep | Absence:
        """Give all steps before `step` back to the producer, and return `step` itself, or why it is not there."""
        # A push stores `steps` last. Loading that first ensures that a step in mid-push is not taken for skipped.
        steps = self._load("steps")
        pushed = self._load("pushed")
        if not 0 <= pushed - self._taken <= len(self._entries):
            raise InputError(
                f"segment {self._control.writer_id.steps}: {pushed} steps are pushed, and {self._taken} taken"
            )
        while self._taken < pushed and self._entry(self._taken).step < step:
            self._taken += 1
            self._store("taken", self._taken)
        if self._taken == pushed:
            return Absence.SKIPPED if steps > step else Absence.NOT_YET
        entry = StepEntry.from_buffer_copy(self._entry(self._taken))  # a copy cannot change once it is checked
        if entry.step > step:
            return Absence.SKIPPED
        shape = checked_shape(entry.shape[: checked_order(entry.order)])
        checked_part_count(entry.parts or 1)  # A single writer may have no parts.
        parts = PartSet(entry.generation, entry.parts, shape, entry.base, entry.labels)
        return QueuedStep(parts, entry.label.decode(errors="replace"))

    def refuse(self, why: str) -> None:
        """Record why the step that `find` last returned is left out of the model."""
        self._entry(self._taken).refusal = as_message(why)

    def name_model(self, writer: int, serial: int) -> None:
        """Tell the producer that the newest model is in the segment ``latest-SERIAL`` of this `writer`."""
        self._counters.model_writer = writer
        self._store("model", serial)

    def mark_modelled(self, steps: int) -> None:
        """Tell the producer that the newest model answers its wish for a model of up to so many `steps`."""
        self._store("modelled", steps)


def _segment_size(entries: int) -> int:
    """Return the bytes of a queue with so many entries."""
    return sizeof(QueueHeader) + entries * sizeof(StepEntry)
