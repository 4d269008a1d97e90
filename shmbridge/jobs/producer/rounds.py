"""A producer's rounds: asking for a model of its parts, and waiting for the reply."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from shmbridge.bridge.control import ControlBusyError
from shmbridge.bridge.layout import Fault, State
from shmbridge.bridge.metadata import Metadata
from shmbridge.bridge.steps import PartSet
from shmbridge.bridge.writer import Status, Writer
from shmbridge.errors import InputError, PeerError, ShmBridgeError, WaitTimeoutError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.missing.setting import CarriedMissing
from shmbridge.formats.models.model_file import as_guess
from shmbridge.jobs.job import with_own_nan
from shmbridge.jobs.producer.buffers import Buffers, Contents
from shmbridge.jobs.watch import Watch
from shmbridge.parallel.team import Team
from shmbridge.polling import Patience
from shmbridge.solvers.request.guesses import settings_of_guess
from shmbridge.solvers.request.overrides import name_dropped, overridden
from shmbridge.solvers.request.requests import as_request, checked_settings, model_grows
from shmbridge.tensor import Fitted
from shmbridge.tensor.boxes.box import format_shape

log = logging.getLogger(__name__)

GiveUp = Callable[[], Exception | None]


class Round(NamedTuple):
    """All that it takes to offer it again."""

    contents: Contents
    parts: PartSet
    request: dict[str, Any]
    guess: Fitted | None  # on proc 0, as is the next
    missing: Any


class Rounds:
    """Every call is collective."""

    def __init__(self, team: Team, writer: Writer, buffers: Buffers) -> None:
        self._team, self._writer, self._buffers = team, writer, buffers
        self.number, self.is_offered = 0, False  # from READY until its end has been seen
        self.last: Round | None = None
        self.watch: Watch | None = None
        self.settings: dict[str, Any] = {}  # they carry over
        self._missing: CarriedMissing | None = None  # on proc 0
        self._written: Metadata | None = None

    def held(self) -> list[int]:
        return [self.last.parts.generation] if self.last and self.is_offered else []

    def ask(self, init: Fitted | PathLike | None, fit: Mapping[str, Any], more: Mapping[str, Any] = {}) -> None:
        """For a model of the current parts. `more` are lines of the request that are not settings."""
        team, contents = self._team, self._buffers.contents
        with team.together():
            fit, parts = checked_settings(fit), self._buffers.current
            grows = model_grows(fit | self.settings)
            if guess := None if team.proc else as_guess(init, None if grows else contents.labels):
                fit |= settings_of_guess(guess, None if grows else parts.shape, fit)
            carried, given = self._missing, fit.pop("missing", None)
            if team.proc == 0 and given is not None:
                carried = CarriedMissing(given, contents.labels)
            missing: Any = carried.at(contents.labels) if carried else None
        if contents.nan_is_missing:  # The protocol has no other way to say so.
            missing = with_own_nan(missing, (part.values for part in self._buffers.parts), team)
        settings = team.on_first(lambda: self._with_earlier(fit, missing, contents.own_missing.says_anything))
        self.take_back()
        self.settings, self._missing, self.watch = settings, carried, None
        self.last = Round(contents, parts, settings | dict(more), guess, missing)
        self.ask_again()

    def ask_again(self) -> None:
        """Under a new number, which wakes a consumer that has seen it."""
        assert self.last
        contents, _, request, guess, missing = self.last
        metadata, is_first = replace(contents.metadata, fit=self.settings), self._team.proc == 0
        with self._team.together():
            marked = (missing, contents.own_missing) if is_first and request.get("missing") == "marked" else None
            self._writer.write_round(self.number + 1, guess, marked)
            if is_first and metadata != self._written:
                self._writer.metadata_file.write(metadata)
        self.number += 1
        self.offer()
        if not self._written:
            what = f"{sum(part.nnz for part in metadata.parts):,} {'cells' if contents.layout.dense else 'nonzeros'}"
            log.info("published %s: %s in %d part(s)", format_shape(metadata.shape), what, len(metadata.parts))
        self._written = metadata

    def offer(self) -> None:
        assert self.last
        _, parts, request, guess, _ = self.last
        for deciding in False, True:  # READY is raised last where it decides
            with self._team.together():
                if deciding == (self._team.proc == 0):
                    self._writer.offer(self.number, request, guess is not None, parts, self._buffers.count)
        self.is_offered = True

    def take_back(self, even_if_running: bool = False) -> None:
        """Return to WRITING, first where it decides."""
        if not self._team.on_first(lambda: self._writer.withdraw(even_if_running)):
            raise ShmBridgeError(f"a consumer is working on round {self.number}; wait() for it first")
        with self._team.together():
            self._writer.withdraw(even_if_running=True)
        self.is_offered = False

    def wait(self, patience: Patience, give_up: GiveUp) -> Fitted:
        change = self.watch.change() if self.watch else None  # while the consumer works
        unclaimed = False  # as last seen; a stopped process can hide the state
        while True:
            reason = give_up()  # before the state is read, so that a reply made in time counts
            own = self.poll(), reason, patience.spent
            statuses, reasons, spent = zip(*self._team.gather_all(own), strict=True)
            if statuses[0] and statuses[0].state == State.DONE:
                return self._collect(change)
            if failure := self.failure(statuses):
                self.take_back(even_if_running=True)
                raise failure
            if any(reasons):
                raise next(filter(None, reasons))
            unclaimed = statuses[0].state != State.RUNNING if statuses[0] else unclaimed
            if spent[0] and unclaimed:
                raise self.timed_out(patience)
            self._team.await_change(lambda: (self.poll(), give_up(), patience.spent), own)

    def poll(self) -> Status | None:
        """Not collective."""
        with suppress(ControlBusyError):
            return self._writer.poll()
        return None

    def failure(self, statuses: Sequence[Status | None]) -> ShmBridgeError | None:
        """A proc's own words, on whichever node, tell more than the dropped lock that followed them."""
        if not (failures := _failures(statuses)):
            return None
        failures += _failures(self._team.gather_all(self.poll()))
        status = next((failure for failure in failures if failure.failed_proc >= 0), failures[0])
        if status.fault == Fault.BAD_INPUT:
            return InputError(status.message)
        who = f"consumer proc {status.failed_proc}" if status.failed_proc >= 0 else "the consumer"
        return PeerError(f"{who} failed: {status.message}")

    def timed_out(self, patience: Patience) -> WaitTimeoutError:
        meta = self._team.on_first(lambda: self._writer.metadata_file.path)
        return WaitTimeoutError(f"no consumer attached to {meta} within {patience.seconds:g} s")

    def _with_earlier(self, fit: dict[str, Any], missing: Any, has_own_missing: bool) -> dict[str, Any]:
        earlier = {name: value for name, value in self.settings.items() if name != "missing"}
        request = as_request(values := overridden(earlier, fit if missing is None else fit | {"missing": missing}))
        name_dropped(earlier, values)
        return request | ({"missing": "marked"} if has_own_missing and missing != "none" else {})

    def _collect(self, change: InputError | None) -> Fitted:
        assert self.last
        self.is_offered = False
        with self._team.together():
            if change:
                raise change
            model = self._writer.read_result()
            if not model_grows(self.settings):
                model.check_shape(self.last.parts.shape, "the consumer's model")
                model.labels = self.last.contents.labels
        self._writer.remove_results()
        return model


def _failures(statuses: Sequence[Status | None]) -> list[Status]:
    """Of the latest claim only."""
    ticket = statuses[0].ticket if statuses[0] else None
    return [status for status in statuses if status and status.state == State.FAILED and status.ticket == ticket]
