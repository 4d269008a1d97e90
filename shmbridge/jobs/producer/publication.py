"""Define the Publication, which is the producer's end of a shared tensor, on one proc or on many."""

import logging
import operator
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmbridge.bridge.metadata import Metadata, PartEntry
from shmbridge.bridge.names import WriterId, new_run_id
from shmbridge.bridge.parts import PartLayout
from shmbridge.bridge.steps import NO_WEIGHTED_STEPS
from shmbridge.bridge.writer import Writer
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.weighting import with_cell_weights
from shmbridge.jobs.endpoint import Endpoint
from shmbridge.jobs.processes.signals import before_fatal_signal, cancel_before_fatal_signal
from shmbridge.jobs.producer.buffers import Buffers, Contents
from shmbridge.jobs.producer.dense_parts import dense_layout, fill, own_boxes
from shmbridge.jobs.producer.distribute import Boxes, distribute
from shmbridge.jobs.producer.pusher import Pusher
from shmbridge.jobs.producer.rounds import GiveUp, Rounds
from shmbridge.jobs.producer.weights import type_to_hold, wants_weights
from shmbridge.jobs.watch import Watch
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.world import team_of
from shmbridge.polling import DEFAULT_TIMEOUT, Poller
from shmbridge.tensor import Box, DenseTensor, Fitted, Labels, Missing, Shape, Tensor
from shmbridge.tensor.boxes.box import MAX_INDEX, checked_shape
from shmbridge.tensor.boxes.partition import check_partition
from shmbridge.tensor.boxes.tiling import check_boxes
from shmbridge.tensor.labels.labels import PerMode, checked_texts
from shmbridge.tensor.missing import OwnMissing
from shmbridge.tensor.sparse import index_dtype

log = logging.getLogger(__name__)

_MAX_ENTRIES = 2**48  # of one part; no address space holds more


class Publication(Endpoint):
    """A Publication is a tensor that this process has put into shared memory, for a consumer to decompose.

    `publish` and `allocate` return one that has parts. One that is made directly has none until `load` or `reallocate`.
    There are two ways to get a model:

    - In a round, `ask` requests a model of the parts, and `wait` returns it.
    - In a stream, `push` hands the parts over as one step, and `wait` returns the model of all steps so far.

    Closing it removes its segments and its metadata file, and so does the end of the program. Use it in a ``with``
    statement, or call `close`. With several procs, all must call each method but `latest`, and in the same order.

    The attribute `meta` is the path of the metadata file, which consumers attach to. `labels` has the tensor's labels.
    """

    def __init__(
        self,
        meta: PathLike | None = None,
        comm: Any = None,
        *,
        buffers: int = 1,
        when_full: str = "wait",
        watched: bool = True,
    ) -> None:
        """Begin a publication that has no parts yet.

        `meta` is the path for the metadata file, which by default goes into /dev/shm. `comm` is an mpi4py communicator
        whose procs publish together. `buffers` and `when_full` are as for `allocate`.

        If the parts are `watched`, checksums detect any write to them during a round. Turn that off only if no other
        code can reach them.
        """
        super().__init__(team_of(comm))
        self._is_watched = watched
        self.seconds: dict[str, float] = {}  # spent on making the parts, by phase, for the next model's report
        self.labels: Labels
        self._writer: Writer
        self._layout = PartLayout(np.int64)
        self._pusher: Pusher | None = None  # from the first push on
        self._model: Fitted | None = None  # of the last round that was answered
        self._is_answered = False  # whether that model answers the latest request
        with self.closing_on_error(), self.operation("publish"):
            self.writer_id = WriterId(self.team.broadcast(new_run_id()), self.team.proc)
            self.team.before_abort = lambda _: self._close_writer()
            with self.team.together():
                self._writer = Writer(self.writer_id, meta)
                before_fatal_signal(self._writer.close)
                self._buffers = Buffers(self._writer, buffers, when_full)
            if self._procs_differ((buffers, when_full)):
                raise InputError("every proc must give the same buffers and the same when_full")
            self._rounds = Rounds(self.team, self._writer, self._buffers)
            self.meta: Path = self.team.on_first(lambda: self._writer.metadata_file.path)

    @property
    def parts(self) -> list[Any]:
        """Return this proc's parts, whose arrays are views of shared memory.

        Each part has a `box`, `values` and `cell_weights`, which may be None. A sparse one also has `coords`.

        With one buffer, you may write to them before the first `ask`, and between `wait` and the next `ask`. With
        several buffers you may always write to them, but `ask` and `push` move to another set, so read this property
        again after each.
        """
        return self._buffers.parts

    @property
    def previous(self) -> list[Any]:
        """Return the parts that the last `push` or `ask` moved on from. You may write only to their ghost cells."""
        return self._buffers.previous

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the shape of the whole tensor. In a stream, that is the shape of one step."""
        return self._buffers.contents.metadata.shape

    @property
    def round(self) -> int:
        """Return the number of the latest round, counted from 1. It is 0 until the first `ask`."""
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
        cell_weights: Any = None,
        only_listed: bool | None = None,
        dtype: str = "float64",
    ) -> None:
        """Replace the parts with a copy of the tensor `x`. Follow this with `ask`, `wait` or `push`.

        The arguments are those of `publish`, except that by default there are as many `parts` as before. `dtype` is
        that of the fit, and decides the type in which a dense tensor's values are stored.

        A zero of a sparse tensor that gets one of the `cell_weights` becomes an entry, unless the fit will take
        `only_listed` cells. By default, that goes by the last round's settings.
        """
        team = self.team
        began = time.perf_counter()
        if parts is None and boxes is None and not self._buffers.is_empty:
            parts = len(self._buffers.contents.metadata.parts)
        log.info("partitioning", extra={"transient": True})
        with self.operation("load"):
            only_listed = team.broadcast(self._rounds.only_listed if only_listed is None else only_listed)
            with team.together():
                given = as_tensor(x)
                x = with_cell_weights(given, cell_weights, only_listed)
                check_partition(1, partition)  # This checks only the name, since `boxes` may set the count.
            if self._procs_differ(type(x)):
                raise InputError("every proc must give the same kind of tensor, sparse or dense")
            has_weights = x.cell_weights is not None
            self._check_procs_agree_on_weights(has_weights)
            has_added_zeros = team.any(not x.is_dense and x.nnz > given.nnz)
            own_missing = self._gathered_missing(x)
            sort_modes = None if sorted_by is None else tuple(sorted_by)
            if isinstance(x, DenseTensor):
                layout = replace(dense_layout(x, dtype), interleaved=interleaved, sorted_by=sort_modes)
                shape = x.shape
                local_boxes = own_boxes(x, team, parts, boxes)
                counts = None
            else:
                shape, selections = distribute(x, team, parts, partition, boxes)
                procs_types = team.gather_all(type_to_hold(x.cell_weights, x.values.dtype))
                value_type = np.result_type(*procs_types, *(selection.source.values for selection in selections))
                local_boxes = [selection.box for selection in selections]
                counts = [selection.nnz for selection in selections]
                with team.together():
                    if sort_modes is None:
                        sort_modes = tuple(range(len(shape)))
                    if index_type is None:
                        index_type = index_dtype(shape)
                    layout = PartLayout(
                        index_type, value_type, interleaved=interleaved, sorted_by=sort_modes, has_weights=has_weights
                    )
                    layout.check(local_boxes)
                    selections = [selection.sorted_by(sort_modes) for selection in selections]
        partitioned = time.perf_counter()

        nan_is_missing = isinstance(x, DenseTensor) and x.nan_is_missing
        self._allocate(shape, local_boxes, counts, layout, x.labels, own_missing, nan_is_missing, has_added_zeros)
        if isinstance(x, DenseTensor):
            with self.operation("fill"):
                fill(self.parts, x, team)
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
        cell_weights: bool | None = None,
    ) -> None:
        """Replace the parts with empty ones, for you to fill in place. Follow that with `ask`, `wait` or `push`.

        `shape`, `boxes`, `nnz` and `labels` are as for `allocate`. Unless you give a `layout`, the new parts have the
        same types, base, order and ghosts as the old ones. They have cell weights if those had, unless `cell_weights`
        says otherwise. The new weights are all 1.
        """
        layout = layout or self._layout
        with self.operation("allocate"):
            with self.team.together():
                if cell_weights is not None:
                    layout = replace(layout, has_weights=wants_weights(cell_weights))
            self._check_procs_agree_on_weights(layout.has_weights)
        self._allocate(shape, boxes, nnz, layout, labels, OwnMissing())

    def ask(self, *, init: Fitted | PathLike | None = None, **fit: Any) -> None:
        """Start a round, which offers the parts to a consumer and asks for their model. `wait` returns that model.

        `fit` has settings as for `decompose`. Those of the last round carry over, unless `fit` changes them. `init` is
        a model to start from, or its file.

        With one buffer, the parts must not change until `wait` returns. With several, this first waits for the round
        before, and afterwards moves `parts` to another set, which you can fill while this one is being fitted.
        """
        rounds = self._rounds
        has_several_buffers = self._buffers.count > 1
        if has_several_buffers and rounds.is_offered and not self._pusher:
            self.wait()
        with self.operation("ask"):
            if self._pusher:
                raise ShmBridgeError("cannot ask after a push: wait returns the model of the steps so far")
            rounds.ask(init, fit)
            self._is_answered = False
            if self._is_watched:  # The checksums are taken after the offer, so that the consumer can begin meanwhile.
                rounds.watch = Watch(self.parts, default_threads(self.team))
            if has_several_buffers:
                self._buffers.rotate(rounds.held())

    def push(
        self, label: Any = None, *, init: Fitted | PathLike | None = None, timeout: float | None = None, **fit: Any
    ) -> bool:
        """Hand the parts over as the next step of a stream, and move `parts` to a free set.

        `label` names the step in the model. The first push gives the stream's settings as `fit`, and as `init` any
        earlier stream's model to go on from. Later pushes may only repeat those.

        If no set is free, this waits for the consumer, and `timeout` is as for `wait`. With ``when_full="skip"``, it
        leaves the step out instead. Return False for a step that was skipped, and otherwise True.

        If the consumer has left out an earlier step as not valid, this raises InputError, once. After any error, the
        step is still in `parts`, and must be pushed again.
        """
        poller = _poller_for(timeout)
        with self.operation("push"):
            with self.team.together():
                if self._layout.has_weights:
                    raise InputError(NO_WEIGHTED_STEPS)
                encoded_label = b"" if label is None else checked_texts([label])[0].encode(errors="replace")
            if not self._pusher:
                self._pusher = Pusher(self.team, self._writer, self._buffers, self._rounds, init, fit)
                self._drain_at_exit = weakref.finalize(self, self._pusher.drain, may_fail=False)
            return self._pusher.push(encoded_label, init, fit, poller)

    def latest(self) -> Fitted | None:
        """Return the newest model that has come back, or None if none has. This neither waits nor is collective."""
        return self._pusher.latest() if self._pusher else self._model

    def offer_again(self) -> None:
        """Offer the same round once more, to a new consumer. The consumers that have served it are not woken."""
        with self.operation("offer"):
            self._rounds.withdraw()
            self._is_answered = False
            self._rounds.offer()

    def wait(self, timeout: float | None = None, *, give_up: GiveUp = lambda: None) -> Fitted:
        """Wait for the model of this round, or of all steps that were pushed, and return it.

        If nothing has been asked of these parts yet, this first asks with the settings so far.

        A consumer has `timeout` seconds to appear, 600 by default, and then WaitTimeoutError is raised. One that has
        attached is waited for as long as it lives. If it refuses the data or the settings, this raises InputError, and
        if it fails in another way, PeerError. After an error, another call asks again.

        The function `give_up` is called again and again during the wait. If it returns an exception, that is raised.
        """
        rounds = self._rounds
        poller = _poller_for(timeout)
        if self._pusher:
            with self.operation("wait"):
                return self._pusher.wait(poller, give_up)
        if self._model and self._is_answered:
            return self._model
        # With several buffers, `parts` has moved on, so a round that failed is repeated on the parts that it had.
        can_repeat_last = rounds.last and self._buffers.count > 1
        if not rounds.is_offered and not can_repeat_last:
            self.ask(init=rounds.last.guess if rounds.last else None)
        with self.operation("wait"):
            if not rounds.is_offered:
                rounds.ask_again()
            model = rounds.wait(poller, give_up)
        consumers_seconds = model.report.get("seconds")
        if isinstance(consumers_seconds, dict):  # Another program's report may hold anything.
            model.report["seconds"] = self.seconds | consumers_seconds
        self.seconds = {}
        self._model = model
        self._is_answered = True
        return model

    def _procs_differ(self, value: object) -> bool:
        """Tell whether any two procs give different values."""
        return len(set(self.team.gather_all(value))) > 1

    def _check_procs_agree_on_weights(self, has_weights: bool) -> None:
        if self._procs_differ(has_weights):
            raise InputError("every proc must give cell weights, or none")

    def _gathered_missing(self, x: Tensor) -> OwnMissing:
        """Return the missing cells of all procs' shares `x`. Only proc 0 gets the list, and the others an empty one."""
        cells_by_proc = self.team.gather(x.missing_cells) or [Missing().cells]
        return OwnMissing(np.hstack(cells_by_proc), self.team.broadcast(x.own_missing.unlisted))

    def _allocate(
        self,
        shape: Iterable[int],
        boxes: Boxes,
        nnz: Sequence[int] | None,
        layout: PartLayout,
        labels: Labels | PerMode | None,
        own_missing: OwnMissing,
        nan_is_missing: bool = False,
        has_added_zeros: bool = False,
    ) -> None:
        """Replace the parts with empty ones for this proc's `boxes`. The old parts stay if an argument is refused."""
        team = self.team
        buffers = self._buffers
        began = time.perf_counter()
        with self.operation("allocate"):
            if self._pusher:
                self._pusher.check_last_push_ended()
            with team.together():
                shape = checked_shape(shape)
                local_boxes = [Box(box) for box in boxes]
                counts = _entry_counts(local_boxes, nnz, layout)
            self._check_procs_agree(shape, layout.base, local_boxes)
            with team.together():
                layout.check(local_boxes)
            checked_labels = team.on_first(lambda: Labels.of(shape, labels, layout.base))

            if buffers.count == 1 and not self._pusher:  # The last round's parts are about to go, and the round too.
                self._rounds.withdraw()
                self._rounds.last = None
                self._rounds.watch = None
                self._is_answered = False
            self._layout = layout
            self.labels = checked_labels
            metadata = self._next_metadata(shape, layout.base, local_boxes, counts)
            with team.together():
                contents = Contents(metadata, layout, self.labels, own_missing, nan_is_missing, has_added_zeros)
                held = self._pusher.held() if self._pusher else self._rounds.held()
                buffers.replace(contents, held, is_stream=self._pusher is not None)
            self.seconds = {"publish": time.perf_counter() - began}

    def _check_procs_agree(self, shape: Shape, base: int, local_boxes: list[Box]) -> None:
        """Check that all procs give the same shape and base, and that their boxes lie inside it and do not overlap."""
        by_proc = self.team.gather_all(_Allocation(shape, base, local_boxes))
        if any(theirs.shape != shape or theirs.base != base for theirs in by_proc) or abs(base) >= MAX_INDEX:
            raise InputError("every proc must give the same shape and the same base, below 2^62 in size")
        self.team.on_first(lambda: check_boxes([box for theirs in by_proc for box in theirs.boxes], shape, base))

    def _next_metadata(self, shape: Shape, base: int, local_boxes: list[Box], counts: list[int]) -> Metadata:
        """Return the metadata of the next allocation, which lists the parts of all procs."""
        generation = self._buffers.next_generation
        local_entries = [
            PartEntry(self.writer_id.part(generation, number), box, count)
            for number, (box, count) in enumerate(zip(local_boxes, counts, strict=True))
        ]
        gathered = self.team.gather_all((os.uname().nodename, local_entries))
        hosts = tuple(host for host, _ in gathered)
        all_entries = tuple(entry for _, entries in gathered for entry in entries)
        return Metadata(self.writer_id.run, hosts, generation, shape, base, all_entries)

    def _close_writer(self) -> None:
        if hasattr(self, "_writer"):  # The constructor may have failed before it made one.
            self._writer.close()
            cancel_before_fatal_signal(self._writer.close)

    def _release(self, error: BaseException | None) -> None:
        stream_error = None
        try:
            if self._pusher:
                is_undrained = self._drain_at_exit.detach()
                is_being_stopped = not isinstance(error, Exception | None)  # as by Ctrl-C, which must not have to wait
                if is_undrained and not is_being_stopped:
                    stream_error = self._pusher.drain(may_fail=not error)
            if error:  # This cannot wait for the other procs, since they may be about to end the job.
                self._close_writer()
            self.team.leave(error)
        finally:
            self._close_writer()
            if hasattr(self, "_rounds"):
                self._buffers.clear()
                self._rounds.watch = None
        if stream_error:
            raise stream_error


class _Allocation(NamedTuple):
    """An _Allocation is what one proc asks to allocate."""

    shape: Shape
    base: int
    boxes: list[Box]


def _poller_for(timeout: float | None) -> Poller:
    return Poller(DEFAULT_TIMEOUT if timeout is None else timeout)


def _entry_counts(boxes: list[Box], nnz: Sequence[int] | None, layout: PartLayout) -> list[int]:
    """Return how many entries each box's part has: `nnz` for sparse parts, and all of its cells for dense ones."""
    if (nnz is None) != bool(layout.dense):
        raise InputError("nnz, a count for each box, is needed for sparse parts, and only for those")
    # A box that stops before it starts can have a negative count of cells. It gets a better message later.
    capacities = [abs(box.cells) for box in boxes]
    counts = capacities if nnz is None else _as_whole_numbers(nnz)
    if len(boxes) != len(counts):
        raise InputError(f"there are {len(boxes)} boxes but {len(counts)} nonzero counts")
    for box, count, capacity in zip(boxes, counts, capacities, strict=True):
        if not 0 <= count <= min(capacity, _MAX_ENTRIES):
            raise InputError(f"box {box} cannot hold {count} distinct nonzeros")
    return counts


def _as_whole_numbers(nnz: Sequence[int]) -> list[int]:
    try:
        return [operator.index(count) for count in nnz]
    except TypeError:
        raise InputError(f"nnz is a list with one whole number per box, found {nnz!r:.80}") from None
