"""Run a producer's stream: hand over one step after another, and fetch the model of them all."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shmbridge.bridge.layout import State
from shmbridge.bridge.steps import PUSHED
from shmbridge.bridge.writer import Status, Writer
from shmbridge.errors import InputError, PeerError, ShmBridgeError, as_keyword
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.producer.buffers import Buffers, Contents
from shmbridge.jobs.producer.rounds import GiveUp, Rounds
from shmbridge.parallel.team import Team
from shmbridge.polling import DEFAULT_TIMEOUT, Poller
from shmbridge.solvers.request.requests import checked_settings
from shmbridge.tensor import Fitted, Model
from shmbridge.tensor.missing import Unlisted

log = logging.getLogger(__name__)


class _Poll(NamedTuple):
    """A _Poll is what one proc sees while it waits for the consumer."""

    is_done: bool
    status: Status | None
    reason_to_give_up: Exception | None
    is_overdue: bool


class Pusher:
    """A Pusher hands a producer's buffers to a consumer as the steps of a stream.

    The whole stream is one round. That round stays on offer if a consumer fails, so that another can go on with it.
    The constructor, `push` and `wait` are collective.
    """

    def __init__(
        self,
        team: Team,
        writer: Writer,
        buffers: Buffers,
        rounds: Rounds,
        init: Fitted | PathLike | None,
        fit: Mapping[str, Any],
    ) -> None:
        """Offer the stream's round, with the settings `fit` and any earlier stream's model `init`."""
        self._team = team
        self._writer = writer
        self._buffers = buffers
        self._rounds = rounds
        self._pid = os.getpid()
        with team.together():
            self._settings = {"stream": rounds.settings.get("stream", 0)} | checked_settings(fit)
            self._outbox = writer.open_outbox(buffers.count)
        # Each consumer's claim has a higher ticket than the last. Failures up to this ticket are not news.
        self._reported_ticket = team.on_first(lambda: writer.poll().ticket)
        rounds.ask(init, self._settings, PUSHED)
        self._init = init
        self._model: Fitted | None = None
        self._refusals: list[str] = []  # the consumer's reasons for leaving steps out, until they are raised
        self._is_mid_push = False  # whether the only buffer was handed over, and the wait to get it back has not ended
        self._has_warned_of_zeros = False
        # Closing waits for a consumer to appear, unless steps may be lost anyway, or the user has just had an error.
        self._awaits_consumer_at_close = not buffers.skips_when_full

    def held(self) -> list[int]:
        """Take back the buffers that the consumer is done with, and return the generations of those it still holds."""
        for refusal in self._outbox.refusals():
            log.warning("%s", refusal)
            self._refusals.append(refusal)
        return self._outbox.held()

    def push(self, label: bytes, init: Fitted | PathLike | None, fit: Mapping[str, Any], poller: Poller) -> bool:
        """Hand the current buffer over as the next step, and move to a free one. Return False if it was skipped."""
        buffers = self._buffers
        with self._team.together():
            self._check_same_request(init, checked_settings(fit))
            parts = buffers.current
            if self._rounds.settings.get("missing") != "none":
                self._check_nothing_missing(buffers.contents)
        has_room = self._make_room(poller)
        if not self._is_mid_push:
            with self._team.together():
                self._raise_refusals()
        if not has_room:
            self._outbox.skip()
        elif not self._is_mid_push:  # Otherwise this call repeats one that failed, and the step is in the queue.
            self._outbox.push(parts, label)
        if buffers.count == 1:
            self._is_mid_push = True
            self._await(lambda: not self.held(), poller)
            self._is_mid_push = False
        buffers.rotate(self.held())
        self._awaits_consumer_at_close = not buffers.skips_when_full
        return has_room

    def _make_room(self, poller: Poller) -> bool:
        """Wait until there is a free buffer to move to, or else return False if this step is to be skipped."""
        buffers = self._buffers
        if buffers.skips_when_full:
            # One spare buffer must be left after this push, so that a skipped step has another to move to.
            has_room = self._on_all_procs(buffers.spare(self.held()) > 1)
            if failure := self._new_failure():
                log.warning("%s; steps are skipped until another consumer attaches", failure)
            return has_room
        if buffers.count > 1:
            self._await(lambda: buffers.spare(self.held()) > 0, poller)
        return True

    def wait(self, poller: Poller, give_up: GiveUp) -> Fitted:
        """Ask for the model of all steps so far, wait for it, and return it."""
        self.check_last_push_ended()
        self._await(self._outbox.is_modelled, poller, give_up)
        with self._team.together():
            self._raise_refusals()
            model = self.latest()
            if not model:
                raise InputError("no step of the stream was taken, so there is no model")
        return model

    def latest(self) -> Fitted | None:
        """Return the newest model that the consumer has published, if any."""
        self._model = self._outbox.newer_model() or self._model
        return self._model

    def check_last_push_ended(self) -> None:
        if self._is_mid_push:
            raise ShmBridgeError("the last push failed; push that step again first")

    def drain(self, may_fail: bool) -> ShmBridgeError | None:
        """Let a consumer take the steps that are still in the queue, before their parts are removed.

        If the caller `may_fail`, return the error that it is to raise for any steps that were lost or refused.
        Otherwise lost steps get only a warning, and a consumer that has yet to appear is not waited for.
        """
        if os.getpid() != self._pid:  # A forked child owns nothing.
            return None
        must_wait = may_fail and self._awaits_consumer_at_close
        poller = Poller(DEFAULT_TIMEOUT if must_wait else 0)
        while steps_left := self._outbox.unmodelled():
            held = self.held()
            status = self._rounds.poll()
            is_on_offer = status and status.state == State.READY
            if self._writer.has_consumer(status):
                if not held:
                    break
            elif poller.timed_out or not is_on_offer:
                error = PeerError(f"the stream ends with no consumer, and no model has its last {steps_left} step(s)")
                if must_wait:
                    return error
                if self._team.proc == 0:
                    log.warning("%s", error)
                return None
            poller.nap()
        refusal = self._new_refusal()
        return refusal if may_fail else None

    def _raise_refusals(self) -> None:
        if refusal := self._new_refusal():
            raise refusal

    def _new_refusal(self) -> InputError | None:
        """Return one error for the steps that the consumer has left out since the last call."""
        self.held()  # This collects the refusals.
        refusals = self._refusals
        self._refusals = []
        if len(refusals) > 1:
            return InputError(f"{refusals[0]}; so were {len(refusals) - 1} more")
        return InputError(refusals[0]) if refusals else None

    def _check_nothing_missing(self, contents: Contents) -> None:
        """Refuse a step that has missing cells, and warn once of one whose unlisted cells may not be true zeros."""
        missing = contents.own_missing
        metadata = contents.metadata
        has_unlisted_cells = sum(part.nnz for part in metadata.parts) < math.prod(metadata.shape)
        if missing.cells.size or (has_unlisted_cells and missing.unlisted == Unlisted.UNKNOWN):
            raise InputError("a stream does not do missing cells; take this step's as zeros with missing='none'")
        # A whole tensor would be refused for this, but one step's few values are too little to end a running stream on.
        if has_unlisted_cells and missing.unlisted == Unlisted.IN_DOUBT and not self._has_warned_of_zeros:
            log.warning("a stream takes the cells without rows as zeros, which lie far outside this step's values")
            self._has_warned_of_zeros = True

    def _check_same_request(self, init: Fitted | PathLike | None, fit: Mapping[str, Any]) -> None:
        """Refuse a push whose `init` or settings differ from those of the first push."""
        if init is not None and not _is_same_init(init, self._init):
            raise InputError(
                f"only the first push can give {as_keyword('init')}; the stream has begun without this one"
            )
        for name, value in fit.items():
            if _comparable(value) != _comparable(self._settings.get(name)):
                raise InputError(
                    f"a stream keeps the settings of its first push, and {as_keyword(name)} differs from those"
                )

    def _on_all_procs(self, flag: bool) -> bool:
        """Tell whether `flag` is true on every proc."""
        return not self._team.any(not flag)

    def _new_failure(self) -> ShmBridgeError | None:
        """Return the error of a consumer that has failed, but only once for each consumer. This is collective."""
        statuses = self._team.gather_all(self._rounds.poll())
        deciding = statuses[0]
        if not deciding or deciding.ticket <= self._reported_ticket:
            return None
        failure = self._rounds.failure(statuses)
        if failure:
            self._reported_ticket = deciding.ticket
        return failure

    def _await(self, is_done: Callable[[], bool], poller: Poller, give_up: GiveUp = lambda: None) -> None:
        """Wait until `is_done` returns true on every proc.

        Raise if the consumer fails, if `give_up` returns an error, or if no consumer is at work once `poller` ends.
        """

        def look() -> _Poll:
            return _Poll(is_done(), self._rounds.poll(), give_up(), poller.timed_out)

        while not self._on_all_procs(is_done()):
            seen = look()
            if self._on_all_procs(seen.is_done):  # The wait below is for a change, and would miss this.
                return
            if failure := self._new_failure():
                self._awaits_consumer_at_close = False
                raise failure
            is_unclaimed = bool(seen.status and seen.status.state != State.RUNNING)
            verdicts = self._team.gather_all((seen.reason_to_give_up, seen.is_overdue and is_unclaimed))
            for reason, _ in verdicts:
                if reason:
                    raise reason
            _, has_timed_out = verdicts[0]  # by proc 0's clock
            if has_timed_out:
                self._awaits_consumer_at_close = False
                raise self._rounds.timeout_error(poller)
            self._team.await_change(look, seen)


def _is_same_init(later: Fitted | PathLike, first: Fitted | PathLike | None) -> bool:
    """Tell whether two values of `init` name the same file, or are models of the same stream."""
    if isinstance(later, str | os.PathLike) and isinstance(first, str | os.PathLike):
        return os.path.abspath(later) == os.path.abspath(first)
    if isinstance(later, Model) and isinstance(first, Model):
        return later.stream_state == first.stream_state
    return later is first


def _comparable(setting: Any) -> Any:
    """Return the name of a loss, and any other setting's value as it is."""
    return getattr(setting, "name", setting)
