"""Run a producer's rounds. In each, it asks for a model of its parts, and waits for the consumer's reply."""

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
from shmbridge.polling import Poller
from shmbridge.solvers.request.guesses import settings_of_guess
from shmbridge.solvers.request.overrides import overridden, warn_of_dropped
from shmbridge.solvers.request.requests import as_request, checked_settings, model_grows, takes_only_listed
from shmbridge.tensor import Fitted
from shmbridge.tensor.boxes.box import format_shape

log = logging.getLogger(__name__)

GiveUp = Callable[[], Exception | None]  # is polled during a wait, and returns an error to end that wait with


class Round(NamedTuple):
    """A Round is a request for a model, with all that it takes to offer that request again."""

    contents: Contents
    parts: PartSet
    request: dict[str, Any]
    guess: Fitted | None  # on proc 0
    missing: Any  # the value of that setting, on proc 0


class _Poll(NamedTuple):
    """A _Poll is what one proc sees while it waits for a reply."""

    status: Status | None
    reason_to_give_up: Exception | None
    is_overdue: bool


class Rounds:
    """Rounds offers a producer's requests to consumers, one at a time, and collects their models.

    Each proc is a writer with a state of its own, and that of proc 0 is the one that decides. Every method but `held`
    and `poll` is collective.
    """

    def __init__(self, team: Team, writer: Writer, buffers: Buffers) -> None:
        self._team = team
        self._writer = writer
        self._buffers = buffers
        self.number = 0  # of the last round; the first one is 1
        self.is_offered = False  # from when READY is raised until the end of that round has been seen
        self.last: Round | None = None
        self.watch: Watch | None = None  # over the parts of the last round
        self.settings: dict[str, Any] = {}  # which carry over to the next round
        self.only_listed = False  # whether those settings take the unlisted cells as unknown
        self._carried_missing: CarriedMissing | None = None  # on proc 0
        self._written_metadata: Metadata | None = None

    def held(self) -> list[int]:
        """Return the generations of the buffers that a consumer may be reading. There is at most one."""
        return [self.last.parts.generation] if self.last and self.is_offered else []

    def ask(self, init: Fitted | PathLike | None, fit: Mapping[str, Any], extra_lines: Mapping[str, Any] = {}) -> None:
        """Offer a new round, which asks for a model of the current parts.

        `init` is the guess, and `fit` has the settings that differ from the last round's. `extra_lines` are added to
        the request, but are not settings. All of them are checked before the last round is withdrawn.
        """
        team = self._team
        contents = self._buffers.contents
        with team.together():
            fit = checked_settings(fit)
            parts = self._buffers.current
            grows = model_grows(fit | self.settings)  # If so, the guess need not match the tensor.
            guess = as_guess(init, None if grows else contents.labels) if team.proc == 0 else None
            if guess:
                fit |= settings_of_guess(guess, None if grows else parts.shape, fit)
            carried_missing = self._carried_missing
            given_missing = fit.pop("missing", None)
            if team.proc == 0 and given_missing is not None:
                carried_missing = CarriedMissing(given_missing, contents.labels)
            missing: Any = carried_missing.at(contents.labels) if carried_missing else None
        if contents.nan_is_missing:  # The protocol has no other way to say so.
            missing = with_own_nan(missing, (part.values for part in self._buffers.parts), team)
        settings = team.on_first(lambda: self._merged_settings(fit, missing, contents.own_missing.says_anything))
        only_listed = team.on_first(lambda: takes_only_listed(settings | {"missing": missing}))
        if only_listed and contents.has_added_zeros:
            raise InputError(
                "this fit takes only the listed cells, but the zeros that have cell weights were listed too; "
                "load the tensor with only_listed=True"
            )

        self.withdraw()
        self.settings = settings
        self.only_listed = only_listed
        self._carried_missing = carried_missing
        self.watch = None
        self.last = Round(contents, parts, settings | dict(extra_lines), guess, missing)
        self.ask_again()

    def ask_again(self) -> None:
        """Offer the last request as a new round. The new number wakes even a consumer that has seen the old one."""
        assert self.last
        contents, _, request, guess, missing = self.last
        metadata = replace(contents.metadata, fit=self.settings)
        is_first_proc = self._team.proc == 0
        with self._team.together():
            marks_cells = is_first_proc and request.get("missing") == "marked"
            marked = (missing, contents.own_missing) if marks_cells else None
            self._writer.write_round(self.number + 1, guess, marked)
            if is_first_proc and metadata != self._written_metadata:
                self._writer.metadata_file.write(metadata)
        self.number += 1
        self.offer()
        if not self._written_metadata:
            _log_published(metadata, is_dense=bool(contents.layout.dense))
        self._written_metadata = metadata

    def offer(self) -> None:
        """Raise READY for the last round. Proc 0 goes last, so a consumer that sees its READY finds all the others'."""
        is_first_proc = self._team.proc == 0
        with self._team.together():
            if not is_first_proc:
                self._raise_ready()
        with self._team.together():
            if is_first_proc:
                self._raise_ready()
        self.is_offered = True

    def _raise_ready(self) -> None:
        assert self.last
        has_guess = self.last.guess is not None
        self._writer.offer(self.number, self.last.request, has_guess, self.last.parts, self._buffers.count)

    def withdraw(self, even_if_running: bool = False) -> None:
        """Take back any round that is on offer, by returning to WRITING. Refuse if a consumer is working on it.

        Proc 0 goes first, so that no consumer can claim the round while the other procs take it back.
        """
        is_withdrawn = self._team.on_first(lambda: self._writer.withdraw(even_if_running))
        if not is_withdrawn:
            raise ShmBridgeError(f"a consumer is working on round {self.number}; wait() for it first")
        with self._team.together():
            self._writer.withdraw(even_if_running=True)
        self.is_offered = False

    def wait(self, poller: Poller, give_up: GiveUp) -> Fitted:
        """Wait for the reply to the round on offer, and return its model. `poller` is for a consumer to appear."""
        change = self.watch.change() if self.watch else None  # The checksums are taken while the consumer works.
        is_unclaimed = False  # as last seen, since a stopped process that holds the lock hides the state

        def look() -> _Poll:
            return _Poll(self.poll(), give_up(), poller.timed_out)

        while True:
            reason = give_up()  # This comes before the state is read, so that a reply that was made in time counts.
            own = _Poll(self.poll(), reason, poller.timed_out)
            polls = self._team.gather_all(own)
            deciding = polls[0]
            if deciding.status and deciding.status.state == State.DONE:
                return self._collect(change)
            if failure := self.failure([poll.status for poll in polls]):
                self.withdraw(even_if_running=True)
                raise failure
            for poll in polls:
                if poll.reason_to_give_up:
                    raise poll.reason_to_give_up
            if deciding.status:
                is_unclaimed = deciding.status.state != State.RUNNING
            if deciding.is_overdue and is_unclaimed:
                raise self.timeout_error(poller)
            self._team.await_change(look, own)

    def poll(self) -> Status | None:
        """Return this writer's status, or None if another process keeps its record locked."""
        with suppress(ControlBusyError):
            return self._writer.poll()
        return None

    def failure(self, statuses: Sequence[Status | None]) -> ShmBridgeError | None:
        """Return the error to raise if the `statuses` of all procs show that the consumer failed, and otherwise None.

        A consumer proc that fails leaves its message on its own node, and then the job ends. Proc 0 may see only that
        end. So all procs look once more, and a message from a known proc is preferred.
        """
        failures = _failures_of_latest_claim(statuses)
        if not failures:
            return None
        failures += _failures_of_latest_claim(self._team.gather_all(self.poll()))
        from_known_procs = [failure for failure in failures if failure.failed_proc >= 0]
        status = (from_known_procs or failures)[0]
        if status.fault == Fault.BAD_INPUT:
            return InputError(status.message)
        who = f"consumer proc {status.failed_proc}" if from_known_procs else "the consumer"
        return PeerError(f"{who} failed: {status.message}")

    def timeout_error(self, poller: Poller) -> WaitTimeoutError:
        """Return the error to raise when no consumer has appeared in time."""
        meta = self._team.on_first(lambda: self._writer.metadata_file.path)
        return WaitTimeoutError(f"no consumer attached to {meta} within {poller.seconds:g} s")

    def _merged_settings(self, fit: dict[str, Any], missing: Any, has_own_missing: bool) -> dict[str, Any]:
        """Return the last round's settings as overridden by `fit` and `missing`, in the form that a request has."""
        earlier = {name: value for name, value in self.settings.items() if name != "missing"}
        given = fit if missing is None else fit | {"missing": missing}
        values = overridden(earlier, given)
        request = as_request(values)
        warn_of_dropped(earlier, values)
        if has_own_missing and missing != "none":
            return request | {"missing": "marked"}
        return request

    def _collect(self, change: InputError | None) -> Fitted:
        """End a round that is DONE, and return its model. Raise `change` instead if the parts were written to."""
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


def _failures_of_latest_claim(statuses: Sequence[Status | None]) -> list[Status]:
    """Return the FAILED statuses that have proc 0's ticket. Any others are left over from an earlier consumer."""
    ticket = statuses[0].ticket if statuses[0] else None
    return [status for status in statuses if status and status.state == State.FAILED and status.ticket == ticket]


def _log_published(metadata: Metadata, is_dense: bool) -> None:
    entry_count = sum(part.nnz for part in metadata.parts)
    entries = f"{entry_count:,} {'cells' if is_dense else 'nonzeros'}"
    log.info("published %s: %s in %d part(s)", format_shape(metadata.shape), entries, len(metadata.parts))
