"""A writer's queue of steps. Each counter has one author, so neither end ever waits for the other's lock."""

from collections.abc import Iterator
from contextlib import suppress
from ctypes import sizeof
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
from shmbridge.bridge.names import Home
from shmbridge.bridge.tables import read_model
from shmbridge.errors import InputError
from shmbridge.tensor import Fitted, Shape
from shmbridge.tensor.boxes.box import checked_order, checked_part_count, checked_shape

PUSHED = {"steps": "pushed"}  # the line that makes a request one for a stream


class PartSet(NamedTuple):
    """One buffer of one writer, as a round or a step names it."""

    generation: int
    parts: int
    shape: Shape
    base: int
    labels: int  # the generation in the name of their segment, or 0


class _Queue:
    def __init__(self, control: Control, memory: segment.Memory) -> None:
        name = control.home.steps
        count = decode(QueueHeader, memory[: sizeof(QueueHeader)].tobytes(), Kind.STEPS, memory.size, name).entries
        expect(name, "a size in bytes of", _size(min(max(count, 1), MAX_BUFFERS)), memory.size)
        self._control, self._counters = control, QueueHeader.from_buffer(memory.data)
        self._entries = (StepEntry * ((memory.size - _size(0)) // sizeof(StepEntry))).from_buffer(memory.data, _size(0))

    def _load(self, counter: str) -> int:
        """What was written before the counter is visible after this."""
        value: int = getattr(self._counters, counter)
        self._control.fence()
        return value

    def _store(self, counter: str, value: int) -> None:
        self._control.fence()
        setattr(self._counters, counter, value)

    def _entry(self, number: int) -> StepEntry:
        entry: StepEntry = self._entries[number % len(self._entries)]
        return entry


class Outbox(_Queue):
    """The producer's end."""

    def __init__(self, control: Control, buffers: int) -> None:
        memory = segment.create(control.home.steps, _size(buffers))
        header = QueueHeader(new_header(Kind.STEPS, memory.size, control.home), entries=buffers)
        memory.data[: sizeof(header)] = bytes(header)
        super().__init__(control, memory)
        self.steps = self._pushed = self._returned = self._serial = 0

    def held(self) -> list[int]:
        """The generations that the consumer has, as of the last look at the `refusals`."""
        return [self._entry(number).generation for number in range(self._returned, self._pushed)]

    def refusals(self) -> Iterator[str]:
        """Take back what the consumer is done with."""
        taken = min(self._load("taken"), self._pushed)
        while self._returned < taken:
            entry, self._returned = self._entry(self._returned), self._returned + 1
            if entry.refusal:
                yield entry.refusal.decode(errors="replace")

    def push(self, parts: PartSet, label: bytes) -> None:
        where = parts.generation, parts.labels, parts.parts, len(parts.shape), parts.base, parts.shape
        self._entries[self._pushed % len(self._entries)] = StepEntry(self.steps, *where, label)
        self._pushed += 1
        self._store("pushed", self._pushed)
        self.skip()

    def skip(self) -> None:
        self.steps += 1
        self._store("steps", self.steps)

    def is_modelled(self) -> bool:
        """Whether the latest model has every step. It asks for one that does."""
        self._store("wanted", self.steps)
        return self._load("modelled") >= self.steps

    def unmodelled(self) -> int:
        """How many steps have come since the last model that was waited for."""
        return max(self.steps - self._load("modelled"), 0)

    def newer_model(self) -> Fitted | None:
        """The consumer removes a model when it has named the next."""
        while (serial := self._load("model")) != self._serial:
            self._serial, home = serial, Home(self._control.home.run, self._counters.model_writer)
            with suppress(segment.MissingSegmentError):
                return read_model(home.latest(serial))
        return None


class Inbox(_Queue):
    """The consumer's end."""

    def __init__(self, control: Control) -> None:
        super().__init__(control, segment.attach(control.home.steps, writable=True))
        self._next = self._load("taken")

    def counters(self) -> tuple[int, int]:
        """They change when the producer has anything new to say."""
        return self._counters.steps, self._counters.wanted

    def is_wanted(self, steps: int) -> bool:
        """Whether the producer waits for a model, and one of so many steps would do."""
        return bool(self._counters.modelled < self._load("wanted") <= steps)

    def find(self, step: int) -> tuple[PartSet, str] | bool:
        """The step's parts and label; or else whether it was skipped. Earlier steps go back to the producer."""
        steps, pushed = self._load("steps"), self._load("pushed")  # in this order, since a push counts its step last
        if not 0 <= pushed - self._next <= len(self._entries):
            raise InputError(f"segment {self._control.home.steps}: {pushed} steps are pushed, and {self._next} taken")
        while self._next < pushed and self._entry(self._next).step < step:
            self._next += 1
            self._store("taken", self._next)
        if self._next == pushed or (entry := StepEntry.from_buffer_copy(self._entry(self._next))).step > step:
            return self._next < pushed or steps > step
        shape, count = checked_shape(entry.shape[: checked_order(entry.order)]), entry.parts
        checked_part_count(count or 1)
        return PartSet(entry.generation, count, shape, entry.base, entry.labels), entry.label.decode(errors="replace")

    def refuse(self, why: str) -> None:
        """Of the step that was found last."""
        self._entry(self._next).refusal = as_message(why)

    def name_model(self, writer: int, serial: int) -> None:
        self._counters.model_writer = writer
        self._store("model", serial)

    def mark_modelled(self, steps: int) -> None:
        self._store("modelled", steps)


def _size(entries: int) -> int:
    return sizeof(QueueHeader) + entries * sizeof(StepEntry)
