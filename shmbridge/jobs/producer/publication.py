"""The producer's end of a hand-off, over one proc or many."""

import logging
import operator
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmbridge.bridge.metadata import Metadata, PartEntry
from shmbridge.bridge.names import Home, new_run_id
from shmbridge.bridge.parts import PartLayout
from shmbridge.bridge.writer import Writer
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.jobs.endpoint import Endpoint
from shmbridge.jobs.processes.signals import before_fatal_signal, cancel_before_fatal_signal
from shmbridge.jobs.producer.buffers import Buffers, Contents
from shmbridge.jobs.producer.dense_parts import fill, own_boxes
from shmbridge.jobs.producer.distribute import Boxes, distribute
from shmbridge.jobs.producer.pusher import Pusher
from shmbridge.jobs.producer.rounds import GiveUp, Rounds
from shmbridge.jobs.watch import Watch
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.world import team_of
from shmbridge.polling import DEFAULT_TIMEOUT, Patience
from shmbridge.tensor import Box, DenseTensor, Fitted, Labels, Missing
from shmbridge.tensor.boxes.box import MAX_INDEX, checked_shape
from shmbridge.tensor.boxes.partition import check_partition
from shmbridge.tensor.boxes.tiling import check_boxes
from shmbridge.tensor.labels.labels import PerMode, checked_texts
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.sparse import index_dtype

log = logging.getLogger(__name__)


class Publication(Endpoint):
    """A tensor in shared memory. With several procs, every method but `latest` is collective."""

    def __init__(
        self,
        meta: PathLike | None = None,
        comm: Any = None,
        *,
        buffers: int = 1,
        when_full: str = "wait",
        watched: bool = True,
    ) -> None:
        """Parts that no code of the user's can reach need not be `watched` for writes."""
        super().__init__(team_of(comm))
        self._is_watched = watched
        self.seconds: dict[str, float] = {}
        self.labels: Labels
        self._writer: Writer
        self._layout = PartLayout(np.int64)
        self._pusher: Pusher | None = None
        self._model: Fitted | None = None  # of the last round that was answered
        self._is_answered = False  # for the parts as they are
        with self.closing_on_error(), self.verb("publish"):
            self.home = Home(self.team.broadcast(new_run_id()), self.team.proc)
            self.team.last_words = lambda _: self._close_writer()
            with self.team.together():
                self._writer = Writer(self.home, meta)
                before_fatal_signal(self._writer.close)
                self._buffers = Buffers(self._writer, buffers, when_full)
            if len(set(self.team.gather_all((buffers, when_full)))) > 1:
                raise InputError("every proc must give the same buffers and the same when_full")
            self._rounds = Rounds(self.team, self._writer, self._buffers)
            self.meta: Path = self.team.on_first(lambda: self._writer.metadata_file.path)

    @property
    def parts(self) -> list[Any]:
        """This proc's. With one buffer, they may be changed between `wait` and the next `ask`; with more, always."""
        return self._buffers.parts

    @property
    def previous(self) -> list[Any]:
        """The parts that the last `push` or `ask` moved on from. Only their ghosts may be written to."""
        return self._buffers.previous

    @property
    def shape(self) -> tuple[int, ...]:
        return self._buffers.contents.metadata.shape

    @property
    def round(self) -> int:
        return self._rounds.number

    def load(
        self,
        x: Any,
        parts: int | None = None,
        *,
        partition: str = "balanced",
        boxes: Boxes | None = None,
        index_type: DTypeLike | None = None,
        interleaved: bool = False,
        sorted_by: Iterable[int] | None = None,
        dtype: str = "float64",
    ) -> None:
        """Replace the parts with those of `x`, as `publish` makes them; by default as many as before."""
        began = time.perf_counter()
        if parts is None and boxes is None and not self._buffers.is_empty:
            parts = len(self._buffers.contents.metadata.parts)
        log.info("partitioning", extra={"transient": True})
        with self.verb("load"):
            with self.team.together():
                x = as_tensor(x)
                check_partition(1, partition)
            if len(set(self.team.gather_all(type(x)))) > 1:
                raise InputError("every proc must give the same kind of tensor, sparse or dense")
            missing_cells = np.hstack(self.team.gather(x.missing_cells) or [Missing().cells])
            own_missing = OwnMissing(missing_cells, self.team.broadcast(x.own_missing.unlisted))
            order = None if sorted_by is None else tuple(sorted_by)
            if isinstance(x, DenseTensor):
                layout = PartLayout(np.int64, x.value_type(dtype), 0, interleaved, order, x.order)
                shape, own, counts = x.shape, own_boxes(x, self.team, parts, boxes), None
            else:
                shape, selections = distribute(x, self.team, parts, partition, boxes)
                values = np.result_type(*self.team.gather_all(x.values.dtype), *(s.source.values for s in selections))
                own, counts = [selection.box for selection in selections], [selection.nnz for selection in selections]
                with self.team.together():
                    order = tuple(range(len(shape))) if order is None else order
                    indices = index_dtype(shape) if index_type is None else index_type
                    (layout := PartLayout(indices, values, 0, interleaved, order)).check(own)
                    selections = [selection.sorted_by(order) for selection in selections]
        partitioned = time.perf_counter()
        self._allocate(
            shape,
            own,
            counts,
            layout,
            x.labels,
            own_missing,
            isinstance(x, DenseTensor) and x.nan_is_missing,
        )
        if isinstance(x, DenseTensor):
            with self.verb("fill"):
                fill(self.parts, x, self.team)
        else:
            for selection, part in zip(selections, self.parts, strict=True):
                selection.copy_to(part)
        self.seconds = {"partition": partitioned - began, "publish": time.perf_counter() - partitioned}

    def reallocate(
        self,
        shape: Iterable[int],
        boxes: Boxes,
        nnz: Sequence[int] | None = None,
        layout: PartLayout | None = None,
        *,
        labels: Labels | PerMode | None = None,
    ) -> None:
        """Replace the parts with empty ones, as `allocate` makes them; by default in the same layout as before."""
        self._allocate(shape, boxes, nnz, layout or self._layout, labels, OwnMissing())

    def _allocate(
        self,
        shape: Iterable[int],
        boxes: Boxes,
        nnz: Sequence[int] | None,
        layout: PartLayout,
        labels: Labels | PerMode | None,
        own_missing: OwnMissing,
        nan_is_missing: bool = False,
    ) -> None:
        team, buffers, began = self.team, self._buffers, time.perf_counter()
        with self.verb("allocate"):
            if self._pusher:
                self._pusher.check_pushed()
            with team.together():
                shape, own = checked_shape(shape), [Box(box) for box in boxes]
                if (nnz is None) != bool(layout.dense):
                    raise InputError("nnz, a count for each box, is needed for sparse parts, and only for those")
                counts = [abs(box.cells) for box in own] if nnz is None else _checked_counts(nnz)
                _check_counts_fit(own, counts)
            everyone = team.gather_all((shape, layout.base, own))
            if any(theirs[:2] != (shape, layout.base) for theirs in everyone) or abs(layout.base) >= MAX_INDEX:
                raise InputError("every proc must give the same shape and the same base, below 2^62 in size")
            team.on_first(lambda: check_boxes([box for *_, theirs in everyone for box in theirs], shape, layout.base))
            with team.together():
                layout.check(own)
            named = team.on_first(lambda: Labels.of(shape, labels, layout.base))
            if buffers.count == 1 and not self._pusher:
                self._rounds.take_back()
                self._rounds.last = self._rounds.watch = None
                self._is_answered = False
            generation, self._layout, self.labels = buffers.next_generation, layout, named
            entries = [
                PartEntry(self.home.part(generation, n), *each) for n, each in enumerate(zip(own, counts, strict=True))
            ]
            hosts, by_proc = zip(*team.gather_all((os.uname().nodename, entries)), strict=True)
            parts = tuple(entry for theirs in by_proc for entry in theirs)
            metadata = Metadata(self.home.run, hosts, generation, shape, layout.base, parts)
            with team.together():
                contents = Contents(metadata, layout, self.labels, own_missing, nan_is_missing)
                buffers.replace(contents, (self._pusher or self._rounds).held(), bool(self._pusher))
            self.seconds = {"publish": time.perf_counter() - began}

    def ask(self, *, init: Fitted | PathLike | None = None, **fit: Any) -> None:
        """Start a round: raise READY. Settings carry over from the last round unless `fit` changes them.

        With several buffers, this first waits for the round before, and then moves `parts` to another set.
        """
        rounds, has_spare = self._rounds, self._buffers.count > 1
        if has_spare and rounds.is_offered and not self._pusher:
            self.wait()
        with self.verb("ask"):
            if self._pusher:
                raise ShmBridgeError("cannot ask after a push: wait returns the model of the steps so far")
            rounds.ask(init, fit)
            self._is_answered = False
            if self._is_watched:  # while the consumer begins
                rounds.watch = Watch(self.parts, default_threads(self.team))
            if has_spare:
                self._buffers.rotate(rounds.held())

    def push(
        self, label: Any = None, *, init: Fitted | PathLike | None = None, timeout: float | None = None, **fit: Any
    ) -> bool:
        """Hand the parts over as the next step of a stream, and move `parts` to a free set. False if it was skipped.

        The first push gives the stream's settings, and any earlier stream's model to go on from. `timeout` is as for
        `wait`. If the consumer has left out an earlier step as not valid, this raises InputError, once. After any
        error, the step is still in `parts`, to be pushed again.
        """
        patience = Patience(DEFAULT_TIMEOUT if timeout is None else timeout)
        with self.verb("push"):
            with self.team.together():
                text = b"" if label is None else checked_texts([label])[0].encode(errors="replace")
            if not self._pusher:
                self._pusher = Pusher(self.team, self._writer, self._buffers, self._rounds, init, fit)
                self._drain_at_exit = weakref.finalize(self, self._pusher.drain, may_fail=False)
            return self._pusher.push(text, init, fit, patience)

    def latest(self) -> Fitted | None:
        """The newest model that this proc can have without waiting, if there is one yet."""
        return self._pusher.latest() if self._pusher else self._model

    def offer_again(self) -> None:
        """Let one more consumer take this round. Those that have served it are not woken."""
        with self.verb("offer"):
            self._rounds.take_back()
            self._is_answered = False
            self._rounds.offer()

    def wait(self, timeout: float | None = None, *, give_up: GiveUp = lambda: None) -> Fitted:
        """The model of this round, or of every step that was pushed.

        A consumer has `timeout` seconds (600) to appear, and then as long as it lives. After an error, another call
        asks again. `give_up` is polled, and an error it returns is raised.
        """
        rounds, patience = self._rounds, Patience(DEFAULT_TIMEOUT if timeout is None else timeout)
        if self._pusher:
            with self.verb("wait"):
                return self._pusher.wait(patience, give_up)
        if self._model and self._is_answered:
            return self._model
        if not (rounds.is_offered or (rounds.last and self._buffers.count > 1)):
            self.ask(init=rounds.last.guess if rounds.last else None)
        with self.verb("wait"):
            if not rounds.is_offered:
                rounds.ask_again()
            model = rounds.wait(patience, give_up)
        if isinstance(seconds := model.report.get("seconds"), dict):
            model.report["seconds"] = self.seconds | seconds
        self.seconds, self._model, self._is_answered = {}, model, True
        return model

    def _close_writer(self) -> None:
        if hasattr(self, "_writer"):
            self._writer.close()
            cancel_before_fatal_signal(self._writer.close)

    def _release(self, error: BaseException | None) -> None:
        loss = None
        try:
            if self._pusher and self._drain_at_exit.detach() and isinstance(error, Exception | None):
                loss = self._pusher.drain(may_fail=not error)
            if error:  # at once, since the other procs may be about to end the job
                self._close_writer()
            self.team.leave(error)
        finally:
            self._close_writer()
            if hasattr(self, "_rounds"):
                self._buffers.clear()
                self._rounds.watch = None
        if loss:
            raise loss


def _checked_counts(nnz: Sequence[int]) -> list[int]:
    try:
        return [operator.index(count) for count in nnz]
    except TypeError:
        raise InputError(f"nnz is a list with one whole number per box, found {nnz!r:.80}") from None


def _check_counts_fit(boxes: list[Box], counts: list[int]) -> None:
    if len(boxes) != len(counts):
        raise InputError(f"there are {len(boxes)} boxes but {len(counts)} nonzero counts")
    for box, count in zip(boxes, counts, strict=True):
        if not 0 <= count <= min(abs(box.cells), 2**48):
            raise InputError(f"box {box} cannot hold {count} distinct nonzeros")
