"""The steps that a producer pushes. One goes back only once it is in the journal, so a death loses and repeats none."""

import logging
import time
from collections.abc import Callable

from shmbridge.bridge.journal import Journal
from shmbridge.bridge.layout import MAX_BUFFERS
from shmbridge.bridge.reader import ProducerClosedError
from shmbridge.bridge.steps import Inbox, PartSet
from shmbridge.errors import InputError, PeerError, ShmBridgeError, spelled
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.holding import Holding, Whole
from shmbridge.jobs.consumer.output import WORK_PER_SAVE
from shmbridge.jobs.processes.signals import pending_signal
from shmbridge.jobs.stream.feed import Feed, Presence
from shmbridge.jobs.watch import Watch
from shmbridge.polling import Patience
from shmbridge.solvers.methods.stream.state.records import encoded
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Box, DensePart, Labels, Model, Part
from shmbridge.tensor.boxes.tiling import check_boxes
from shmbridge.tensor.missing import OwnMissing

log = logging.getLogger(__name__)


class Pushed(Feed):
    def __init__(self, x: Attachment, mode: int | str) -> None:
        self._x, self._team, self._node = x, x.team, x.node
        self._reader, self._claim = x.current()
        if str(mode).isdecimal() and int(mode):
            raise InputError(f"pushed steps are the model's first mode, so {spelled('stream')} can only name it")
        self.run, self.mode_name = self._reader.run, None if str(mode).isdecimal() else str(mode)
        with self._team.together():
            self._inboxes = {writer: Inbox(self._reader.controls[writer]) for writer in self._node.leads}
        self._decider = self._team.gather_all(0 in self._inboxes).index(True)
        self._journal = Journal(self._reader.controls[0].home) if 0 in self._inboxes else None
        self._found: dict[int, tuple[PartSet, str]] = {}  # by writer
        self._mapped: dict[tuple[int, int, int], Part | DensePart] = {}  # by writer, generation and number
        self._labels: tuple[tuple[object, ...], Labels] | None = None
        self._watch: Watch | None = None
        self._shown, self._next_show = -1, 0.0
        self._end: ShmBridgeError | None = None
        self._seen: object = None

    def recovered(self) -> bytes:
        with self._team.together():
            data = self._journal.read() if self._journal else b""
        return b"".join(self._team.gather(data))

    def find(self, number: int) -> Presence:
        """A step counts only if every writer handed it over. Those that were handed outlast their producer."""
        with self._team.together():
            self._seen = self._look()
            end = self._producers_end()  # first, so that nothing can have come after it
            own = {writer: inbox.find(number) for writer, inbox in self._inboxes.items()}
        ends, everyones = zip(*self._team.gather_all((end, own)), strict=True)
        answers = {writer: answer for theirs in everyones for writer, answer in theirs.items()}
        self._found = {writer: answer for writer, answer in answers.items() if not isinstance(answer, bool)}
        if len(self._found) == len(answers):
            return Presence.HERE
        if False not in answers.values():
            return Presence.SKIPPED
        if not any(ends):
            return Presence.NOT_YET
        self._end = next((end for end in ends if end and not isinstance(end, ProducerClosedError)), None)
        return Presence.NEVER

    def await_news(self) -> None:
        """Or a second, after which a model or a checkpoint may be due."""
        patience, seen = Patience(1), self._seen
        self._team.await_change(lambda: (self._look(), patience.spent, pending_signal() or None), (seen, False, None))

    def _look(self) -> object:
        return [inbox.counters() for inbox in self._inboxes.values()], self._producers_end() is None

    def check_producer(self) -> None:
        """Raises once the last step of a producer that died has been taken."""
        if self._end:
            raise self._end

    def _producers_end(self) -> ShmBridgeError | None:
        try:
            self._reader.check_producer()
        except PeerError as error:
            return error
        return None

    def step(self, number: int) -> Step:
        team, (first, label) = self._team, self._found[0]
        if any((each.shape, each.base) != (first.shape, first.base) for each, _ in self._found.values()):
            raise InputError("every writer must give a step the same shape and the same base")
        with team.together():
            parts = self._parts(first.base)
        described = team.gather_all([(part.box, part.nnz) for part in parts] if self._inboxes else [])
        boxes, nnz = (
            [box for theirs in described for box, _ in theirs],
            sum(n for theirs in described for _, n in theirs),
        )
        labels = self._labels_of(first, boxes)
        whole = Whole(first.shape, first.base, nnz, boxes, OwnMissing())
        holding = Holding(self._node, whole, [part.nnz for part in parts], parts.__getitem__)
        self._watch = Watch(holding.parts, 1)
        return Step(holding.distributed, labels, label or None)

    def _parts(self, base: int) -> list[Part | DensePart]:
        """This node's. Mappings are kept for as long as their buffer may come round again."""
        sets = {writer: self._found[writer][0] for writer in self._node.writers}
        reach = min(max(self._claim.buffers, 1), MAX_BUFFERS)
        self._mapped = {
            key: part for key, part in self._mapped.items() if abs(sets[key[0]].generation - key[1]) < reach
        }
        keys = [(writer, each.generation, number) for writer, each in sets.items() for number in range(each.parts)]
        self._mapped |= {key: self._reader.map_part(*key) for key in keys if key not in self._mapped}
        if any(self._mapped[key].base != base for key in keys):
            raise InputError(f"expected every part of a step to count from {base}")
        return [self._mapped[key] for key in keys]

    def _labels_of(self, first: PartSet, boxes: list[Box]) -> Labels:
        """The boxes are checked here too, since neither changes between the steps of a simulation."""
        if not self._labels or self._labels[0] != (key := (first.labels, first.shape, first.base, boxes)):
            self._team.on_first(lambda: check_boxes(boxes, first.shape, first.base))
            labels = self._labels[1] if self._labels and self._labels[0][:3] == key[:3] else self._read_labels(first)
            self._labels = (first.labels, first.shape, first.base, boxes), labels
        return self._labels[1]

    def _read_labels(self, first: PartSet) -> Labels:
        if not first.labels:
            return Labels(first.shape, base=first.base)
        return self._team.on_first(
            lambda: Labels.from_json(first.shape, self._reader.read_labels(first.labels)), self._decider
        )

    def check_unchanged(self) -> None:
        watch, self._watch = self._watch, None
        if watch and (change := watch.change()):
            raise change

    def refuse(self, number: int, error: InputError) -> None:
        self._watch = None
        log.warning("%s", why := f"step {number} was left out: {error}")
        if 0 in self._inboxes:
            self._inboxes[0].refuse(why)

    def settle(self, number: int, stream: Stream) -> None:
        changes = self._to_decider(lambda: encoded(stream.unsaved()))
        journal = self._journal
        has_room = self._team.broadcast(journal is not None and journal.has_room(len(changes)), self._decider)
        whole = b"" if has_room else self._to_decider(lambda: encoded(stream.state.records()))
        with self._team.together():
            if journal and has_room:
                journal.append(changes)
            elif journal:
                journal.replace(whole, lambda: not isinstance(self._producers_end(), ProducerClosedError))
        with self._team.together():
            for inbox in self._inboxes.values():
                inbox.find(number)

    def _to_decider(self, made: Callable[[], bytes]) -> bytes:
        data = b"" if self._team.proc else made()
        return (
            self._team.scatter([data * (p == self._decider) for p in range(self._team.size)]) if self._decider else data
        )

    def show(self, number: int, model: Callable[[], Model | None]) -> None:
        """When the producer waits for it, and otherwise as often as costs little."""
        own = any(inbox.is_wanted(number) for inbox in self._inboxes.values())
        wants, dues = zip(*self._team.gather_all((own, time.monotonic() >= self._next_show)), strict=True)
        if not (any(wants) or (dues[0] and number > self._shown)):
            return
        began = time.monotonic()
        if latest := model():
            if any(wants):
                self._x.save_if_asked(latest)
            if number > self._shown:
                self._publish(self._claim.ticket << 32 | number % 2**32, self._node.for_leaders(latest))
        for inbox in self._inboxes.values() if any(wants) else ():
            inbox.mark_modelled(number)
        self._shown, self._next_show = number, time.monotonic() + WORK_PER_SAVE * (time.monotonic() - began)

    def _publish(self, serial: int, model: Model) -> None:
        with self._team.together():
            if writers := list(self._inboxes):
                with self._reader.publishing(writers[0], serial, model):
                    for inbox in self._inboxes.values():
                        inbox.name_model(writers[0], serial)

    def close(self) -> None:
        if self._journal:
            self._journal.close()
