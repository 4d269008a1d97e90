"""This module is the producer's side of a run: it creates the segments, offers rounds, and reads the results."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmbridge.bridge import plain_yaml, segment
from shmbridge.bridge.control import CLAIM, OWNER, USERS, Control
from shmbridge.bridge.guess_segment import write_guess
from shmbridge.bridge.layout import REQUEST_BYTES, ControlRecord, Fault, State, expect
from shmbridge.bridge.metafile import MetadataFile
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.parts import PartLayout, create_part
from shmbridge.bridge.steps import Outbox, PartSet
from shmbridge.bridge.sweep import remove_members, sweep
from shmbridge.bridge.tables import read_model, write_labels, write_missing
from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.tensor import Box, DensePart, Fitted, Labels, Missing, Part
from shmbridge.tensor.missing import OwnMissing

# The producer records these itself when it finds that the consumer has died.
_CONSUMER_DIED = b"it was killed, or exited, before it replied"
_UNKNOWN_PROC = -1


class Status(NamedTuple):
    """A Status is a writer's state and latest ticket. The other fields say what went wrong if the state is FAILED."""

    state: State
    ticket: int
    fault: int
    failed_proc: int
    message: str


class Writer:
    """A Writer owns the segments of one producer process. Writer 0 also owns the metadata file, at the path `meta`.

    All of them are removed by `close`, by garbage collection or at exit. If the process is killed, the next sweep
    removes the segments.
    """

    def __init__(self, writer_id: WriterId, meta: PathLike | None = None) -> None:
        sweep()
        self.writer_id = writer_id
        self._control = Control.create(writer_id)
        files: list[MetadataFile] = []  # The finalizer must not refer to self, so it finds the metadata file here.
        self.close = weakref.finalize(self, _remove_all, self._control, files, os.getpid())
        try:
            if writer_id.writer == 0:
                path = segment.SHM_DIR / writer_id.name("meta") if meta is None else meta
                self.metadata_file = MetadataFile(path, writer_id.run)
                files.append(self.metadata_file)
        except BaseException:
            self.close()
            raise

    def create_parts(
        self, generation: int, boxes: Sequence[Box], counts: Sequence[int], layout: PartLayout
    ) -> list[Part | DensePart]:
        """Create a part for each box, with room for the number of entries in `counts`, and return writable views."""
        headers = [layout.header(box, nnz) for box, nnz in zip(boxes, counts, strict=True)]
        segment.require_space(sum(header.header.size for header in headers))
        return [create_part(self.writer_id.part(generation, number), header) for number, header in enumerate(headers)]

    def remove_parts(self, generation: int) -> None:
        remove_members(self.writer_id, f"part-{generation}-")

    def write_labels(self, generation: int, labels: Labels) -> None:
        write_labels(self.writer_id.labels(generation), labels)

    def remove_labels(self, generation: int) -> None:
        segment.unlink(self.writer_id.labels(generation))

    def open_outbox(self, buffers: int) -> Outbox:
        """Create the queue for a stream's steps, with one entry for each buffer."""
        segment.unlink(self.writer_id.steps)  # A stream that could not begin may have left one.
        return Outbox(self._control, buffers)

    def write_round(
        self, round_number: int, guess: Fitted | None, marked: tuple[Missing | None, OwnMissing] | None
    ) -> None:
        """Write the segments that go with a request, and remove those of earlier rounds.

        `guess` is the initial model. `marked` has the missing cells that the request marks, and the tensor's own.
        """
        for prefix in "guess-", "missing-":
            remove_members(self.writer_id, prefix)
        if marked is not None:
            write_missing(self.writer_id.missing(round_number), *marked)
        if guess is not None:
            write_guess(self.writer_id.guess(round_number), guess)

    def offer(self, round_number: int, request: dict[str, Any], has_guess: bool, parts: PartSet, buffers: int) -> None:
        """Offer a round to consumers: record the request and the parts that it is about, and set the state to READY."""
        text = plain_yaml.dump_lines(request).encode()
        if len(text) >= REQUEST_BYTES:
            raise InputError(f"the fit settings take {len(text)} bytes, and the limit is {REQUEST_BYTES - 1}")
        with self._control.edit() as record:
            record.state = State.READY
            record.round = round_number
            record.request = text
            record.has_guess = has_guess
            record.generation = parts.generation
            record.parts = parts.parts
            record.has_labels = bool(parts.labels)
            record.order = len(parts.shape)
            record.shape = parts.shape
            record.base = parts.base
            record.buffers = buffers

    def poll(self) -> Status:
        """Return the current status. On writer 0, a round whose consumer has died shows as FAILED."""
        with self._control.edit(brief=True) as record:
            self._notice_death(record)
            message = record.message.decode(errors="replace")
            return Status(State(record.state), record.ticket, record.fault, record.failed_proc, message)

    def has_consumer(self, status: Status | None) -> bool:
        """Tell whether a live consumer is serving the round. `status` is the latest poll, or None if that failed.

        Only writer 0 has a claim lease, so this goes by the users lease, which every writer has.
        """
        may_be_running = status is None or status.state == State.RUNNING
        return may_be_running and self._control.held_by_another(USERS)

    def withdraw(self, even_if_running: bool) -> bool:
        """Take the round back, by setting the state to WRITING, and return whether that was done.

        While a consumer is at work, this is done only with `even_if_running`. The consumer then finds out, and its
        reply is not taken.
        """
        with self._control.edit() as record:
            self._notice_death(record)
            if record.state == State.RUNNING and not even_if_running:
                return False
            record.state = State.WRITING
        self.remove_results()
        return True

    def _notice_death(self, record: ControlRecord) -> None:
        """Mark a running round as FAILED if its claim lease is free, which means that the consumer has died."""
        if self.writer_id.writer == 0 and record.state == State.RUNNING and not self._control.held_by_another(CLAIM):
            record.state = State.FAILED
            record.fault = Fault.OTHER
            record.failed_proc = _UNKNOWN_PROC
            record.message = _CONSUMER_DIED

    def read_result(self) -> Fitted:
        """Return the model that the consumer replied with. The state must be DONE."""
        record = self._control.read()
        expect(self.writer_id.control, "state", State.DONE.value, record.state)
        return read_model(WriterId(self.writer_id.run, record.result_writer).result(record.ticket))

    def remove_results(self) -> None:
        remove_members(self.writer_id, "result-")


def _remove_all(control: Control, files: list[MetadataFile], pid: int) -> None:
    """End a writer, in the order that the protocol prescribes. `pid` is the process that created the writer."""
    if os.getpid() != pid:  # A forked child owns nothing.
        return
    with control:
        for file in files:
            file.remove()
        control.mark_closed()
        # Drop the lease before removing the members. A consumer that creates its result later then sees that the
        # producer has gone, and removes the result itself.
        control.unlock(OWNER)
        remove_members(control.writer_id)
        segment.unlink(control.writer_id.control)
