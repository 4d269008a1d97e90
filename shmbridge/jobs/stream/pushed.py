"""Feed a stream with the steps that a producer pushes.

A step's buffer goes back to the producer only once the step's effect is in the journal. So if the consumer dies, the
next one neither loses a step nor takes one twice.
"""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from shmbridge.bridge.journal import Journal
from shmbridge.bridge.layout import MAX_BUFFERS
from shmbridge.bridge.reader import ProducerClosedError
from shmbridge.bridge.steps import Absence, Inbox, PartSet, QueuedStep
from shmbridge.errors import InputError, PeerError, ShmBridgeError, as_keyword
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.holding import Holding, Whole
from shmbridge.jobs.consumer.output import WORK_PER_SAVE
from shmbridge.jobs.processes.signals import pending_signal
from shmbridge.jobs.stream.feed import Feed, Presence
from shmbridge.jobs.watch import Watch
from shmbridge.polling import Poller
from shmbridge.solvers.methods.stream.state.records import encoded
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Box, DensePart, Labels, Model, Part
from shmbridge.tensor.boxes.tiling import check_boxes
from shmbridge.tensor.missing import OwnMissing

log = logging.getLogger(__name__)

_LONGEST_WAIT = 1  # seconds for a step, after which a model or a checkpoint may be due
_STEP_BITS = 32  # A model's serial number has the count of steps in these low bits, and the consumer's ticket above.


class _PartId(NamedTuple):
    """A _PartId names the segment of one part."""

    writer: int
    generation: int
    number: int


class _LastLabels(NamedTuple):
    """A _LastLabels holds the labels and the checked boxes of the last step, which the next is likely to share."""

    key: tuple[object, ...]  # all that the labels depend on: the generation of their segment, the shape and the base
    labels: Labels
    boxes: list[Box]


class PushedSteps(Feed):
    """PushedSteps is the feed of the steps that a producer pushes. To the supervisor, it is also the `Peer`.

    Each of the producer's writers has a queue, which one consumer proc on its node reads. The proc that reads writer
    0's queue also keeps the journal. That need not be proc 0, which has the stream's state.
    """

    def __init__(self, x: Attachment, mode: int | str) -> None:
        """Open the queues of the producer that `x` is attached to. `mode` is 0, or a name for the mode of the steps."""
        self._attachment = x
        self._team = x.team
        self._node = x.node
        self._reader, self._claim = x.current()
        is_number = str(mode).isdecimal()
        if is_number and int(mode) != 0:
            raise InputError(f"pushed steps are the model's first mode, so {as_keyword('stream')} can only name it")
        self.run = self._reader.run
        self.mode_name = None if is_number else str(mode)
        with self._team.together():
            self._inboxes = {writer: Inbox(self._reader.controls[writer]) for writer in self._node.leads}
        keeps_journal = 0 in self._inboxes
        self._journal_proc = self._team.gather_all(keeps_journal).index(True)
        self._journal = Journal(self._reader.controls[0].writer_id) if keeps_journal else None

        # What the last `find` saw.
        self._seen: object = None
        self._found: dict[int, QueuedStep] = {}  # by writer
        self._producers_failure: ShmBridgeError | None = None  # set once the feed has ended, unless it was closed

        # What is kept from one step to the next.
        self._mapped: dict[_PartId, Part | DensePart] = {}
        self._last_labels: _LastLabels | None = None
        self._watch: Watch | None = None

        self._steps_in_last_model = -1
        self._next_model_at = 0.0

    def recovered_state(self) -> bytes:
        with self._team.together():
            data = self._journal.read() if self._journal else b""
        return b"".join(self._team.gather(data))

    def find(self, number: int) -> Presence:
        """Look for a step in all writers' queues. It is here only if every writer has pushed it.

        Steps that were pushed can still be taken after the producer has closed or died.
        """
        with self._team.together():
            self._seen = self._look()
            own_end = self._producers_end()  # This comes first, so that no step can have been pushed after it.
            own_answers = {writer: inbox.find(number) for writer, inbox in self._inboxes.items()}
        ends, answers_by_proc = zip(*self._team.gather_all((own_end, own_answers)), strict=True)
        answers = {writer: answer for theirs in answers_by_proc for writer, answer in theirs.items()}
        self._found = {writer: answer for writer, answer in answers.items() if isinstance(answer, QueuedStep)}
        if len(self._found) == len(answers):
            return Presence.HERE
        if Absence.NOT_YET not in answers.values():
            return Presence.SKIPPED
        if not any(ends):
            return Presence.NOT_YET
        failures = (end for end in ends if end and not isinstance(end, ProducerClosedError))
        self._producers_failure = next(failures, None)
        return Presence.NEVER

    def await_news(self) -> None:
        """Wait until a queue changes, the producer ends or a signal arrives, but no longer than _LONGEST_WAIT."""
        poller = Poller(_LONGEST_WAIT)

        def look() -> tuple[object, bool, int | None]:
            return self._look(), poller.timed_out, pending_signal()

        nothing_new = self._seen, False, None
        self._team.await_change(look, nothing_new)

    def _look(self) -> object:
        """Return a value that changes whenever the producer adds a step, asks for a model, or ends."""
        counters = [inbox.counters() for inbox in self._inboxes.values()]
        return counters, self._producers_end() is None

    def check_producer(self) -> None:
        """Raise if the producer has died, but only once all the steps that it pushed have been taken."""
        if self._producers_failure:
            raise self._producers_failure

    def _producers_end(self) -> ShmBridgeError | None:
        """Return the error that says how the producer has ended, or None if it is still there."""
        try:
            self._reader.check_producer()
        except PeerError as error:
            return error
        return None

    def step(self, number: int) -> Step:
        team = self._team
        first, label = self._found[0]  # Writer 0 gives the labels, of the step and of its modes.
        if any(other.shape != first.shape or other.base != first.base for other, _ in self._found.values()):
            raise InputError("every writer must give a step the same shape and the same base")
        with team.together():
            parts = self._nodes_parts(first.base)
        # All procs of a node see the same parts, so only the one with the queues lists them.
        listed = [(part.box, part.nnz) for part in parts] if self._inboxes else []
        all_listed = [pair for theirs in team.gather_all(listed) for pair in theirs]
        boxes = [box for box, _ in all_listed]
        nnz = sum(count for _, count in all_listed)
        labels = self._check_boxes_and_get_labels(first, boxes)
        whole = Whole(first.shape, first.base, nnz, boxes, OwnMissing())
        holding = Holding(self._node, whole, [part.nnz for part in parts], parts.__getitem__)
        self._watch = Watch(holding.parts, threads=1)
        return Step(holding.distributed, labels, label or None)

    def _nodes_parts(self, base: int) -> list[Part | DensePart]:
        """Map and return this node's parts of the step that was found, and check that they count from `base`."""
        part_sets = {writer: self._found[writer].parts for writer in self._node.writers}
        # A mapping is kept while its buffer may come round again. The buffers in use have consecutive generations.
        buffer_count = min(max(self._claim.buffers, 1), MAX_BUFFERS)
        self._mapped = {
            part_id: part
            for part_id, part in self._mapped.items()
            if abs(part_sets[part_id.writer].generation - part_id.generation) < buffer_count
        }
        part_ids = [
            _PartId(writer, part_set.generation, number)
            for writer, part_set in part_sets.items()
            for number in range(part_set.parts)
        ]
        new_ids = [part_id for part_id in part_ids if part_id not in self._mapped]
        self._mapped |= {part_id: self._reader.map_part(*part_id) for part_id in new_ids}
        parts = [self._mapped[part_id] for part_id in part_ids]
        if any(part.base != base for part in parts):
            raise InputError(f"expected every part of a step to count from {base}")
        return parts

    def _check_boxes_and_get_labels(self, first: PartSet, boxes: list[Box]) -> Labels:
        """Check a step's `boxes`, and return the labels of its modes. `first` is writer 0's share of the step.

        In a simulation, neither changes between steps, so the work for the last step is reused where it can be.
        """
        last = self._last_labels
        key = first.labels, first.shape, first.base
        if last and last.key == key and last.boxes == boxes:
            return last.labels
        self._team.on_first(lambda: check_boxes(boxes, first.shape, first.base))
        labels = last.labels if last and last.key == key else self._read_labels(first)
        self._last_labels = _LastLabels(key, labels, boxes)
        return labels

    def _read_labels(self, first: PartSet) -> Labels:
        if not first.labels:
            return Labels(first.shape, base=first.base)
        return self._team.on_first(
            lambda: Labels.from_json(first.shape, self._reader.read_labels(first.labels)), root=self._journal_proc
        )

    def check_unchanged(self) -> None:
        watch = self._watch
        self._watch = None
        change = watch.change() if watch else None
        if change:
            raise change

    def refuse(self, number: int, error: InputError) -> None:
        """Tell the producer why the step is left out, and let the stream go on."""
        self._watch = None
        reason = f"step {number} was left out: {error}"
        log.warning("%s", reason)
        if 0 in self._inboxes:
            self._inboxes[0].refuse(reason)

    def commit(self, number: int, stream: Stream) -> None:
        """Save the stream's latest changes in the journal, and then give back the buffers of the steps before `number`.

        Once the journal has grown too long, it is replaced by a snapshot of the whole state.
        """
        journal = self._journal
        changes = self._sent_to_journal_proc(lambda: encoded(stream.unsaved()))
        has_room = self._team.broadcast(journal is not None and journal.has_room(len(changes)), self._journal_proc)
        snapshot = b"" if has_room else self._sent_to_journal_proc(lambda: encoded(stream.state.records()))
        with self._team.together():
            if journal and has_room:
                journal.append(changes)
            elif journal:
                journal.replace(snapshot, lambda: isinstance(self._producers_end(), ProducerClosedError))
        with self._team.together():
            for inbox in self._inboxes.values():
                inbox.find(number)  # Looking for a step gives back all those before it.

    def _sent_to_journal_proc(self, encode: Callable[[], bytes]) -> bytes:
        """Call `encode` on proc 0. Return its result on the proc that keeps the journal, and no bytes on the others."""
        data = encode() if self._team.proc == 0 else b""
        if self._journal_proc == 0:
            return data
        return self._team.scatter([data if proc == self._journal_proc else b"" for proc in range(self._team.size)])

    def offer_model(self, number: int, make_model: Callable[[], Model | None]) -> None:
        """Publish the model if the producer is waiting for it, and otherwise only so often that it costs little."""
        is_wanted_here = any(inbox.is_wanted(number) for inbox in self._inboxes.values())
        is_due_here = time.monotonic() >= self._next_model_at
        wanted_by_proc, due_by_proc = zip(*self._team.gather_all((is_wanted_here, is_due_here)), strict=True)
        is_wanted = any(wanted_by_proc)
        has_new_steps = number > self._steps_in_last_model
        if not (is_wanted or (due_by_proc[0] and has_new_steps)):
            return
        began = time.monotonic()
        if model := make_model():
            if is_wanted:
                self._attachment.save_if_asked(model)
            if has_new_steps:
                serial = (self._claim.ticket << _STEP_BITS) | (number % 2**_STEP_BITS)
                self._publish(serial, self._node.for_leaders(model))
        if is_wanted:
            for inbox in self._inboxes.values():
                inbox.mark_modelled(number)
        self._steps_in_last_model = number
        now = time.monotonic()
        self._next_model_at = now + WORK_PER_SAVE * (now - began)

    def _publish(self, serial: int, model: Model) -> None:
        """Write `model` into one segment on each node, and announce that segment to all writers of the node."""
        with self._team.together():
            if self._inboxes:
                first_writer = next(iter(self._inboxes))
                with self._reader.publishing(first_writer, serial, model):
                    for inbox in self._inboxes.values():
                        inbox.name_model(first_writer, serial)

    def close(self) -> None:
        if self._journal:
            self._journal.close()
