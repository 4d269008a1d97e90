"""The producer's end of a hand-off, over one proc or many."""

import logging
import operator
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from shmbridge.bridge.control import ControlBusyError
from shmbridge.bridge.layout import Fault, State
from shmbridge.bridge.metadata import Metadata
from shmbridge.bridge.names import Home, new_run_id
from shmbridge.bridge.parts import PartLayout
from shmbridge.bridge.polling import DEFAULT_TIMEOUT, Patience
from shmbridge.bridge.writer import Status, Writer
from shmbridge.errors import InputError, PeerError, ShmBridgeError, WaitTimeoutError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.missing.setting import CarriedMissing
from shmbridge.formats.models.model_file import as_guess
from shmbridge.jobs.endpoint import Endpoint
from shmbridge.jobs.processes.signals import before_fatal_signal, cancel_before_fatal_signal
from shmbridge.jobs.producer.dense_parts import fill, own_boxes
from shmbridge.jobs.producer.distribute import Boxes, distribute
from shmbridge.jobs.watch import Watch
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.world import team_of
from shmbridge.solvers.overrides import name_dropped, overridden
from shmbridge.solvers.requests import as_request, checked_settings, rank_of_guess
from shmbridge.tensor import Box, DenseTensor, Fitted, Labels, Missing, Model
from shmbridge.tensor.boxes.box import MAX_INDEX, checked_shape, format_shape
from shmbridge.tensor.boxes.partition import check_partition
from shmbridge.tensor.boxes.tiling import check_boxes
from shmbridge.tensor.labels.labels import PerMode
from shmbridge.tensor.sparse import index_dtype

log = logging.getLogger(__name__)


class Round(NamedTuple):
    number: int = 0
    guess: Model | None = None  # on proc 0
    is_offered: bool = False  # from READY until its end has been seen
    model: Fitted | None = None
    watch: Watch | None = None


class Publication(Endpoint):
    """A tensor in shared memory. `parts` are this proc's, and may be changed between `wait` and the next `ask`.

    With several procs, every method is collective.
    """

    def __init__(self, meta: PathLike | None = None, comm: Any = None, *, watched: bool = True) -> None:
        """Parts that no code of the user's can reach need not be `watched` for writes."""
        super().__init__(team_of(comm))
        self._is_watched = watched
        self.parts: list[Any] = []
        self.seconds: dict[str, float] = {}
        self._writer: Writer
        self._metadata: Metadata | None = None
        self.labels: Labels
        self._written: Metadata | None = None
        self._layout = PartLayout(np.int64)
        self._generation = 0
        self._round = Round()
        self._missing: CarriedMissing | None = None  # on proc 0; like the other settings, it carries over
        self._own_missing_cells = Missing().cells  # on proc 0; they go with the parts
        with self.closing_on_error(), self.verb("publish"):
            self.home = Home(self.team.broadcast(new_run_id()), self.team.proc)
            self.team.last_words = lambda _: self._close_writer()
            with self.team.together():
                self._writer = Writer(self.home, meta)
                before_fatal_signal(self._writer.close)
            self.meta: Path = self.team.on_first(lambda: self._writer.metadata_file.path)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._contents().shape

    @property
    def round(self) -> int:
        return self._round.number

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
        if parts is None and boxes is None and self._metadata:
            parts = len(self._metadata.parts)
        log.info("partitioning", extra={"transient": True})
        with self.verb("load"):
            with self.team.together():
                x = as_tensor(x)
                check_partition(1, partition)
            if len(set(self.team.gather_all(type(x)))) > 1:
                raise InputError("every proc must give the same kind of tensor, sparse or dense")
            missing_cells = self.team.gather(x.missing_cells)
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
        self.reallocate(shape, own, counts, layout, labels=x.labels)
        if missing_cells:
            self._own_missing_cells = np.hstack(missing_cells)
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
        team, layout, began = self.team, layout or self._layout, time.perf_counter()
        with self.verb("allocate"):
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
            self._take_back()
            self.parts, self._metadata, self._layout = [], None, layout  # lets the old parts' space go first
            self._round = Round(self._round.number)
            self._generation, self._own_missing_cells = self._generation + 1, Missing().cells
            with team.together():
                created = self._writer.allocate(self._generation, shape, own, counts, layout)
                if team.proc == 0 and not (named.are_plain and named.base == layout.base):
                    self._writer.write_labels(self._generation, named)
            self.labels = named
            self.parts = [part for _, part in created]
            hosts, entries = zip(*team.gather_all((os.uname().nodename, [e for e, _ in created])), strict=True)
            parts = tuple(entry for theirs in entries for entry in theirs)
            fit = self._written.fit if self._written else {}
            self._metadata = Metadata(self.home.run, hosts, self._generation, shape, layout.base, parts, fit)
            self.seconds = {"publish": time.perf_counter() - began}

    def ask(self, *, init: Model | PathLike | None = None, **fit: Any) -> None:
        """Start a round: raise READY. Settings carry over from the last round unless `fit` changes them."""
        team = self.team
        with self.verb("ask"):
            contents = self._contents()
            with team.together():
                fit, guess = checked_settings(fit), None if team.proc else as_guess(init, self.labels)
                if guess:
                    fit["rank"] = rank_of_guess(guess, contents.shape, fit.get("rank"))
                carried, given = self._missing, fit.pop("missing", None)
                if team.proc == 0 and given is not None:
                    carried = CarriedMissing(given, self.labels)
                missing: Any = carried.at(self.labels) if carried else None
            request = team.on_first(lambda: self._request(fit, missing))
            self._take_back()
            self._metadata, number = replace(contents, fit=request), self._round.number + 1
            with team.together():
                self._missing, is_marked = carried, team.proc == 0 and request.get("missing") == "marked"
                self._writer.write_round(number, guess, (missing, self._own_missing_cells) if is_marked else None)
                if team.proc == 0 and self._metadata != self._written:
                    self._writer.metadata_file.write(self._metadata)
            first_time = not self._written
            self._written, self._round = self._metadata, Round(number, guess)
            self._offer()
            if self._is_watched:  # while the consumer begins
                self._round = self._round._replace(watch=Watch(self.parts, default_threads(team)))
        if first_time:
            nnz, parts = sum(part.nnz for part in contents.parts), len(contents.parts)
            what = f"{nnz:,} {'cells' if self._layout.dense else 'nonzeros'}"
            log.info("published %s: %s in %d part(s)", format_shape(contents.shape), what, parts)

    def offer_again(self) -> None:
        """Let one more consumer take this round. Those that have served it are not woken."""
        with self.verb("offer"):
            self._take_back()
            self._offer()

    def wait(self, timeout: float | None = None, *, give_up: Callable[[], Exception | None] = lambda: None) -> Fitted:
        """The model of this round. A consumer has `timeout` seconds (600) to appear, and then as long as it lives.

        After an error, another call asks again. `give_up` is polled, and an error it returns is raised.
        """
        if self._round.model:
            return self._round.model
        if not self._round.is_offered:
            self.ask(init=self._round.guess)
        team, patience = self.team, Patience(DEFAULT_TIMEOUT if timeout is None else timeout)
        unclaimed = False  # as last seen; a stopped process can hide the state
        with self.verb("wait"):
            change = self._round.watch.change() if self._round.watch else None  # while the consumer works
            while True:
                reason = give_up()  # before the state is read, so that a reply made in time counts
                statuses, reasons, spent = zip(*team.gather_all((self._poll(), reason, patience.spent)), strict=True)
                if statuses[0] and statuses[0].state == State.DONE:
                    return self._collect(change)
                if statuses[0] and _failures(statuses):
                    raise self._failure(statuses)
                if any(reasons):
                    raise next(filter(None, reasons))
                unclaimed = statuses[0].state != State.RUNNING if statuses[0] else unclaimed
                if spent[0] and unclaimed:
                    raise WaitTimeoutError(f"no consumer attached to {self.meta} within {patience.seconds:g} s")
                patience.nap()

    def _contents(self) -> Metadata:
        if self._metadata is None:
            raise ShmBridgeError("the shared tensor has no parts; load or allocate some")
        return self._metadata

    def _request(self, fit: dict[str, Any], missing: Any) -> dict[str, Any]:
        earlier = {name: value for name, value in self._contents().fit.items() if name != "missing"}
        request = as_request(values := overridden(earlier, fit if missing is None else fit | {"missing": missing}))
        name_dropped(earlier, values)
        return request | ({"missing": "marked"} if self._own_missing_cells.size and missing != "none" else {})

    def _poll(self) -> Status | None:
        with suppress(ControlBusyError):
            return self._writer.poll()
        return None

    def _offer(self) -> None:
        for deciding in False, True:  # READY is raised last where it decides
            with self.team.together():
                if deciding == (self.team.proc == 0):
                    self._writer.offer(self._round.number, self._contents().fit, self._round.guess is not None)
        self._round = self._round._replace(is_offered=True)

    def _take_back(self, even_if_running: bool = False) -> None:
        """Return to WRITING, first where it decides."""
        if not self.team.on_first(lambda: self._writer.withdraw(even_if_running)):
            raise ShmBridgeError(f"a consumer is working on round {self.round}; wait() for it first")
        with self.team.together():
            self._writer.withdraw(even_if_running=True)
        self._round = self._round._replace(is_offered=False, model=None)

    def _collect(self, change: InputError | None) -> Fitted:
        self._round = self._round._replace(is_offered=False)
        with self.team.together():
            if change:
                raise change
            model = self._writer.read_result()
            model.check_shape(self.shape, "the consumer's model")
        self._writer.remove_results()
        model.labels = self.labels
        if isinstance(seconds := model.report.get("seconds"), dict):
            model.report["seconds"] = self.seconds | seconds
        self.seconds, self._round = {}, self._round._replace(model=model)
        return model

    def _failure(self, statuses: Sequence[Status | None]) -> ShmBridgeError:
        """A proc's own words, on whichever node, tell more than the dropped lock that followed them."""
        failures = _failures(statuses) + _failures(self.team.gather_all(self._poll()))
        status = next((failure for failure in failures if failure.failed_proc >= 0), failures[0])
        self._take_back(even_if_running=True)
        if status.fault == Fault.BAD_INPUT:
            return InputError(status.message)
        who = f"consumer proc {status.failed_proc}" if status.failed_proc >= 0 else "the consumer"
        return PeerError(f"{who} failed: {status.message}")

    def _close_writer(self) -> None:
        if hasattr(self, "_writer"):
            self._writer.close()
            cancel_before_fatal_signal(self._writer.close)

    def _release(self, error: BaseException | None) -> None:
        try:
            if error:  # at once, since the other procs may be about to end the job
                self._close_writer()
            self.team.leave(error)
        finally:
            self._close_writer()
            self.parts, self._round = [], self._round._replace(watch=None)


def _failures(statuses: Sequence[Status | None]) -> list[Status]:
    """Of the latest claim only."""
    ticket = statuses[0].ticket if statuses[0] else None
    return [status for status in statuses if status and status.state == State.FAILED and status.ticket == ticket]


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
