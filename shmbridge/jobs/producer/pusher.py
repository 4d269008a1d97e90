"""A producer's stream: handing over one step after another, and fetching the model of them all."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

from shmbridge.bridge.layout import State
from shmbridge.bridge.steps import PUSHED
from shmbridge.bridge.writer import Status, Writer
from shmbridge.errors import InputError, PeerError, ShmBridgeError, spelled
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.producer.buffers import Buffers, Contents
from shmbridge.jobs.producer.rounds import GiveUp, Rounds
from shmbridge.parallel.team import Team
from shmbridge.polling import DEFAULT_TIMEOUT, Patience
from shmbridge.solvers.request.requests import checked_settings
from shmbridge.tensor import Fitted, Model
from shmbridge.tensor.missing import Unlisted

log = logging.getLogger(__name__)


class Pusher:
    """The whole stream is one round, which stays on offer whoever fails. `push` and `wait` are collective."""

    def __init__(
        self,
        team: Team,
        writer: Writer,
        buffers: Buffers,
        rounds: Rounds,
        init: Fitted | PathLike | None,
        fit: Mapping[str, Any],
    ) -> None:
        self._team, self._writer, self._buffers, self._rounds, self._pid = team, writer, buffers, rounds, os.getpid()
        with team.together():
            self._fit = {"stream": rounds.settings.get("stream", 0)} | checked_settings(fit)
            self._outbox = writer.open_outbox(buffers.count)
        self._told = team.on_first(lambda: writer.poll().ticket)  # the last ticket that needs no report of a failure
        rounds.ask(init, self._fit, PUSHED)
        self._init = init
        self._model: Fitted | None = None
        self._refusals: list[str] = []  # that have not been raised yet
        self._is_handed = False  # the only buffer, whose push was cut short
        self._has_told_of_zeros = False
        self._needs_consumer = not buffers.skips  # and has not just been told that there is none

    def held(self) -> list[int]:
        for refusal in self._outbox.refusals():
            log.warning("%s", refusal)
            self._refusals.append(refusal)
        return self._outbox.held()

    def push(self, label: bytes, init: Fitted | PathLike | None, fit: Mapping[str, Any], patience: Patience) -> bool:
        buffers = self._buffers
        with self._team.together():
            self._check_same(init, checked_settings(fit))
            parts = buffers.current
            if self._rounds.settings.get("missing") != "none":
                self._check_complete(buffers.contents)
        has_room = True
        if buffers.skips:
            has_room = self._agree(buffers.spare(self.held()) > 1)
            if failure := self._new_failure():
                log.warning("%s; steps are skipped until another consumer attaches", failure)
        elif buffers.count > 1:
            self._await(lambda: buffers.spare(self.held()) > 0, patience)
        if not self._is_handed:
            with self._team.together():
                self._raise_refusals()
        if not has_room:
            self._outbox.skip()
        elif not self._is_handed:
            self._outbox.push(parts, label)
        if buffers.count == 1:
            self._is_handed = True
            self._await(lambda: not self.held(), patience)
            self._is_handed = False
        buffers.rotate(self.held())
        self._needs_consumer = not buffers.skips
        return has_room

    def wait(self, patience: Patience, give_up: GiveUp) -> Fitted:
        self.check_pushed()
        self._await(self._outbox.is_modelled, patience, give_up)
        with self._team.together():
            self._raise_refusals()
            if not (model := self.latest()):
                raise InputError("no step of the stream was taken, so there is no model")
        return model

    def latest(self) -> Fitted | None:
        self._model = self._outbox.newer_model() or self._model
        return self._model

    def check_pushed(self) -> None:
        if self._is_handed:
            raise ShmBridgeError("the last push failed; push that step again first")

    def drain(self, may_fail: bool) -> ShmBridgeError | None:
        """Before the parts are removed, let a consumer take the steps that it was handed. Not collective.

        If it `may_fail`, this returns the error to raise for steps that were lost or refused.
        """
        if os.getpid() != self._pid:  # a forked child owns nothing
            return None
        must_wait = may_fail and self._needs_consumer
        patience = Patience(DEFAULT_TIMEOUT if must_wait else 0)
        while left := self._outbox.unmodelled():
            held, status = self.held(), self._rounds.poll()
            if self._writer.has_consumer(status):
                if not held:
                    break
            elif patience.spent or not (status and status.state == State.READY):
                loss = PeerError(f"the stream ends with no consumer, and no model has its last {left} step(s)")
                if not must_wait and self._team.proc == 0:
                    log.warning("%s", loss)
                return loss if must_wait else None
            patience.nap()
        refusal = self._new_refusal()
        return refusal if may_fail else None

    def _raise_refusals(self) -> None:
        if refusal := self._new_refusal():
            raise refusal

    def _new_refusal(self) -> InputError | None:
        """Return one error for the steps that the consumer has left out since the last call."""
        self.held()
        refusals, self._refusals = self._refusals, []
        if len(refusals) > 1:
            return InputError(f"{refusals[0]}; so were {len(refusals) - 1} more")
        return InputError(refusals[0]) if refusals else None

    def _check_complete(self, contents: Contents) -> None:
        own, metadata = contents.own_missing, contents.metadata
        lacks_rows = sum(part.nnz for part in metadata.parts) < math.prod(metadata.shape)
        if own.cells.size or (lacks_rows and own.unlisted == Unlisted.UNKNOWN):
            raise InputError("a stream does not do missing cells; take this step's as zeros with missing='none'")
        # One step's few values are too little to end a running stream on.
        if lacks_rows and own.unlisted == Unlisted.IN_DOUBT and not self._has_told_of_zeros:
            log.warning("a stream takes the cells without rows as zeros, which lie far outside this step's values")
            self._has_told_of_zeros = True

    def _check_same(self, init: Fitted | PathLike | None, fit: Mapping[str, Any]) -> None:
        if init is not None and not _is_same_init(init, self._init):
            raise InputError(f"only the first push can give {spelled('init')}; the stream has begun without this one")
        for name, value in fit.items():
            if _plain(value) != _plain(self._fit.get(name)):
                raise InputError(
                    f"a stream keeps the settings of its first push, and {spelled(name)} differs from those"
                )

    def _agree(self, answer: bool) -> bool:
        return not self._team.any(not answer)

    def _new_failure(self) -> ShmBridgeError | None:
        statuses = self._team.gather_all(self._rounds.poll())
        if statuses[0] and statuses[0].ticket > self._told and (failure := self._rounds.failure(statuses)):
            self._told = statuses[0].ticket
            return failure
        return None

    def _await(self, is_over: Callable[[], bool], patience: Patience, give_up: GiveUp = lambda: None) -> None:
        def look() -> tuple[bool, Status | None, Exception | None, bool]:
            return is_over(), self._rounds.poll(), give_up(), patience.spent

        while not self._agree(is_over()):
            seen = _, status, reason, is_spent = look()
            if self._agree(seen[0]):
                return
            if failure := self._new_failure():
                self._needs_consumer = False
                raise failure
            is_late = is_spent and bool(status and status.state != State.RUNNING)
            reasons, lates = zip(*self._team.gather_all((reason, is_late)), strict=True)
            if any(reasons):
                raise next(filter(None, reasons))
            if lates[0]:
                self._needs_consumer = False
                raise self._rounds.timed_out(patience)
            self._team.await_change(look, seen)


def _is_same_init(later: Fitted | PathLike, first: Fitted | PathLike | None) -> bool:
    """Say whether both name the same file, or both are models of the same stream."""
    if isinstance(later, str | os.PathLike) and isinstance(first, str | os.PathLike):
        return os.path.abspath(later) == os.path.abspath(first)
    if isinstance(later, Model) and isinstance(first, Model):
        return later.stream_state == first.stream_state
    return later is first


def _plain(setting: Any) -> Any:
    """A loss goes by its name."""
    return getattr(setting, "name", setting)
