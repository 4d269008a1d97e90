"""One producer process's share of a run: its segments, and its moves in the state machine."""

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from shmbridge.bridge import plain_yaml, segment
from shmbridge.bridge.control import CLAIM, OWNER, USERS, Control
from shmbridge.bridge.layout import REQUEST_BYTES, ControlRecord, Fault, State, expect
from shmbridge.bridge.metafile import MetadataFile
from shmbridge.bridge.names import Home
from shmbridge.bridge.parts import PartLayout, create_part
from shmbridge.bridge.steps import Outbox, PartSet
from shmbridge.bridge.sweep import remove_members, sweep
from shmbridge.bridge.tables import read_model, write_labels, write_missing, write_model
from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.tensor import Box, DensePart, Fitted, Labels, Missing, Model, Part
from shmbridge.tensor.missing import OwnMissing

CONSUMER_DIED = b"it was killed, or exited, before it replied"


class Status(NamedTuple):
    """The state, in which a consumer that died shows as FAILED."""

    state: State
    ticket: int
    fault: int
    failed_proc: int
    message: str


class Writer:
    """Everything it made is removed by `close`, by garbage collection or at exit; after a kill, by the next sweep."""

    def __init__(self, home: Home, meta: PathLike | None = None) -> None:
        sweep()
        self.home = home
        self._control = Control.create(home)
        files: list[MetadataFile] = []
        self.close = weakref.finalize(self, _remove_all, self._control, files, os.getpid())
        try:
            if home.writer == 0:
                path = segment.SHM_DIR / home.name("meta") if meta is None else meta
                self.metadata_file = MetadataFile(path, home.run)
                files.append(self.metadata_file)
        except BaseException:
            self.close()
            raise

    def create_parts(
        self, generation: int, boxes: Sequence[Box], counts: Sequence[int], layout: PartLayout
    ) -> list[Part | DensePart]:
        headers = [layout.header(box, nnz) for box, nnz in zip(boxes, counts, strict=True)]
        segment.require_space(sum(header.header.size for header in headers))
        return [create_part(self.home.part(generation, number), header) for number, header in enumerate(headers)]

    def remove_parts(self, generation: int) -> None:
        remove_members(self.home, f"part-{generation}-")

    def write_labels(self, generation: int, labels: Labels) -> None:
        write_labels(self.home.labels(generation), labels)

    def remove_labels(self, generation: int) -> None:
        segment.unlink(self.home.labels(generation))

    def open_outbox(self, buffers: int) -> Outbox:
        segment.unlink(self.home.steps)  # of a stream that could not begin
        return Outbox(self._control, buffers)

    def write_round(
        self, round_number: int, guess: Model | None, marked: tuple[Missing | None, OwnMissing] | None
    ) -> None:
        """What a request has beyond its text."""
        for prefix in "guess-", "missing-":
            remove_members(self.home, prefix)
        if marked is not None:
            write_missing(self.home.missing(round_number), *marked)
        if guess is not None:
            write_model(self.home.guess(round_number), guess)

    def offer(self, round_number: int, request: dict[str, Any], has_guess: bool, parts: PartSet, buffers: int) -> None:
        """Raise READY."""
        text = "".join(f"{plain_yaml.dump({name: value})[1:-1]}\n" for name, value in request.items()).encode()
        if len(text) >= REQUEST_BYTES:
            raise InputError(f"the fit settings take {len(text)} bytes, and the limit is {REQUEST_BYTES - 1}")
        with self._control.edit() as record:
            record.state, record.round, record.request, record.has_guess = State.READY, round_number, text, has_guess
            record.generation, record.parts, record.has_labels = parts.generation, parts.parts, bool(parts.labels)
            record.order, record.shape, record.base, record.buffers = len(parts.shape), parts.shape, parts.base, buffers

    def poll(self) -> Status:
        with self._control.edit(brief=True) as record:
            self._notice_death(record)
            message = record.message.decode(errors="replace")
            return Status(State(record.state), record.ticket, record.fault, record.failed_proc, message)

    def has_consumer(self, status: Status | None) -> bool:
        """Only writer 0 has the claim lock, so the others go by the lease."""
        return (not status or status.state == State.RUNNING) and self._control.held_by_another(USERS)

    def withdraw(self, even_if_running: bool) -> bool:
        """Go back to WRITING. A consumer still at work finds out, and its reply is not taken."""
        with self._control.edit() as record:
            self._notice_death(record)
            if record.state == State.RUNNING and not even_if_running:
                return False
            record.state = State.WRITING
        self.remove_results()
        return True

    def _notice_death(self, record: ControlRecord) -> None:
        if self.home.writer == 0 and record.state == State.RUNNING and not self._control.held_by_another(CLAIM):
            record.state, record.fault, record.failed_proc = State.FAILED, Fault.OTHER, -1
            record.message = CONSUMER_DIED

    def read_result(self) -> Fitted:
        record = self._control.read()
        expect(self.home.control, "state", State.DONE.value, record.state)
        return read_model(Home(self.home.run, record.result_writer).result(record.ticket))

    def remove_results(self) -> None:
        remove_members(self.home, "result-")


def _remove_all(control: Control, files: list[MetadataFile], pid: int) -> None:
    if os.getpid() != pid:  # a forked child owns nothing
        return
    with control:
        for file in files:
            file.remove()
        control.mark_closed()
        control.unlock(OWNER)  # first: a consumer that creates its result from now on sees this, and removes it
        remove_members(control.home)
        segment.unlink(control.home.control)
