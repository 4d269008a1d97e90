"""This module is the consumer's side of a run: it claims a round, maps the parts, and reports the outcome."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from shmbridge.bridge import plain_yaml, segment
from shmbridge.bridge.control import CLAIM, Control, ControlBusyError
from shmbridge.bridge.guess_segment import read_guess
from shmbridge.bridge.layout import ControlRecord, Fault, State, as_message, expect
from shmbridge.bridge.metadata import Metadata, PartEntry
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.parts import wrap_part
from shmbridge.bridge.steps import NO_WEIGHTED_STEPS
from shmbridge.bridge.tables import read_labels, read_missing, write_model
from shmbridge.errors import InputError, PeerError, ShmBridgeError, describe
from shmbridge.tensor import DensePart, Fitted, Missing, Part
from shmbridge.tensor.missing import OwnMissing

# A request may give `missing` only as one of these. Any other text would name a file for the consumer to read.
_REQUESTABLE_MISSING = None, "none", "unlisted", "nan", "marked"


class ProducerClosedError(PeerError):
    """The producer finished and removed its tensor."""


class Claim(NamedTuple):
    """A Claim is a round that a consumer has won, with the fields that writer 0's control record had just then."""

    round: int
    ticket: int  # the number of this claim; a round that failed can be claimed again, with a higher ticket
    generation: int  # of the set of parts that holds the tensor
    request: bytes  # the fit's settings, as lines of YAML
    has_guess: bool
    has_labels: bool
    buffers: int  # how many sets of parts the producer fills in turn; 0 means 1

    def is_of(self, metadata: Metadata) -> bool:
        """Tell whether `metadata` describes the claimed parts.

        The metadata names the generation of the first buffer, and those of the other buffers follow it.
        """
        return 0 <= self.generation - metadata.generation < max(self.buffers, 1)

    def settings(self) -> dict[str, Any]:
        """Parse the request, and return its settings by name."""
        try:
            settings = plain_yaml.load_mapping(self.request)
            missing = settings.get("missing")
            if missing not in _REQUESTABLE_MISSING:
                raise InputError(f"expected missing to be none, unlisted, nan or marked, found {missing!r:.80}")
            return settings
        except InputError as error:
            raise InputError(f"the producer's request is not valid: {error}") from None


class Reader:
    """A Reader is one consumer process's hold on a run. It has a lease on each live writer of this node."""

    def __init__(self, run: str) -> None:
        self.run = run
        writer_ids = {WriterId.of(name) for name in segment.own_segments(f"shmbridge-{run}-")}
        writer_ids.add(WriterId(run, 0))
        self.controls: dict[int, Control] = {}  # by writer, for the writers on this node
        for writer_id in sorted(writer_ids):
            if control := Control.open(writer_id):
                self.controls[writer_id.writer] = control

    @property
    def sees_live_decider(self) -> bool:
        """Tell whether writer 0, whose state decides for the whole run, is alive on this node."""
        return 0 in self.controls and self.controls[0].owner_alive

    def offer(self) -> object:
        """Return a value to poll, which changes whenever `try_claim` may have another answer."""
        with suppress(ControlBusyError):
            record = self.controls[0].read(brief=True)
            return record.state, record.round, record.ticket, self.controls[0].held_by_another(CLAIM)
        return object()  # The state is unknown, so return something that equals no earlier value.

    def try_claim(self, after_round: int) -> Claim | State | None:
        """Claim a round later than `after_round`, if one is on offer, and return the Claim.

        A round is on offer again if its consumer has failed or died. If there is none to claim, return writer 0's
        state, or None if a stopped process holds the mutex.
        """
        control = self.controls[0]
        with suppress(ControlBusyError), control.edit(brief=True) as record:
            is_open = record.state in (State.READY, State.RUNNING, State.FAILED) and record.round > after_round
            if not (is_open and control.try_lock(CLAIM)):
                return State(record.state)
            record.state = State.RUNNING
            record.ticket += 1
            return Claim(
                round=record.round,
                ticket=record.ticket,
                generation=record.generation,
                request=record.request,
                has_guess=bool(record.has_guess),
                has_labels=bool(record.has_labels),
                buffers=record.buffers,
            )
        return None

    def follow(self, claim: Claim, metadata: Metadata | None, writers: Collection[int]) -> None:
        """Extend a claim that was won on writer 0 to `writers`, by setting their states to RUNNING with its ticket.

        Check that each of them offers the same round, and that it agrees with `metadata` if that is given.
        """
        for writer in writers:
            name = self.controls[writer].writer_id.control
            with self.controls[writer].edit() as record:
                if record.ticket < claim.ticket and record.state != State.WRITING:
                    record.state = State.RUNNING
                    record.ticket = claim.ticket
            _require_running(record, claim)
            expect(name, "round", claim.round, record.round)
            if metadata:
                expect(name, "generation", claim.generation, record.generation)
                expect(name, "shape", metadata.shape, tuple(record.shape[: record.order]))
                expect(name, "base", metadata.base, record.base)
                listed_parts = sum(part.writer == writer for part in metadata.parts)
                expect(name, "a part count of", listed_parts, record.parts)

    def map_part(self, writer: int, generation: int, number: int) -> Part | DensePart:
        """Return one of a writer's parts of a pushed step, as read-only views of its segment."""
        part = self._map(writer, generation, number)
        if part.cell_weights is not None:
            raise InputError(NO_WEIGHTED_STEPS)
        return part

    def _map(self, writer: int, generation: int, number: int) -> Part | DensePart:
        name = WriterId(self.run, writer).part(generation, number)
        return wrap_part(segment.attach(name), name)

    def attach(self, entry: PartEntry, generation: int, base: int) -> Part | DensePart:
        """Map the part that `entry` describes, from the buffer of this `generation`, and check that the two agree."""
        part = self._map(entry.writer, generation, entry.number)
        expect(entry.segment, "box", entry.box, part.box)
        expect(entry.segment, "a nonzero count of", entry.nnz, part.nnz)
        expect(entry.segment, "base", base, part.base)
        return part

    def read_guess(self, claim: Claim) -> Fitted:
        """Return the initial model that the producer gave for the claimed round."""
        return read_guess(WriterId(self.run, 0).guess(claim.round))

    def read_labels(self, generation: int) -> bytes:
        """Return the labels that go with the parts of this `generation`, as JSON."""
        return read_labels(WriterId(self.run, 0).labels(generation))

    def read_missing(self, claim: Claim) -> tuple[Missing, OwnMissing]:
        """Return the missing cells that the request marks, and those that belong to the tensor itself."""
        return read_missing(WriterId(self.run, 0).missing(claim.round))

    def check_producer(self, claim: Claim | None = None) -> None:
        """Raise PeerError if a writer on this node has closed or died, or if the `claim` no longer stands."""
        for control in self.controls.values():
            alive = control.owner_alive
            if alive and claim is None:
                continue
            try:
                record = control.read(brief=True)
            except ControlBusyError:
                if alive:
                    continue
                record = ControlRecord()  # Nothing shows that the writer closed, so it is reported as dead.
            if record.closed:
                raise ProducerClosedError("the producer closed the tensor")
            if not alive:
                raise PeerError("the producer died")
            if claim:
                _require_running(record, claim)

    @contextmanager
    def making_result(self, claim: Claim, writer: int) -> Iterator[str]:
        """Yield the name of the result's segment under `writer`, which the caller then creates.

        If the producer has gone or has withdrawn the round by then, remove the segment again and raise PeerError.
        """
        name = WriterId(self.run, writer).result(claim.ticket)
        yield name
        try:
            self.check_producer(claim)
        except PeerError:
            segment.unlink(name)  # Nobody else is left to remove it.
            raise

    @contextmanager
    def publishing(self, writer: int, serial: int, model: Fitted) -> Iterator[None]:
        """Write a stream's newest model, yield while the caller announces it, and then remove the earlier models."""
        writer_id = WriterId(self.run, writer)
        newest = writer_id.latest(serial)
        write_model(newest, model)
        yield
        for name in segment.own_segments(writer_id.name("latest-")):
            # If the writer has gone, remove the newest model too, since nobody else may be left to do so.
            if name != newest or not self.controls[writer].owner_alive:
                segment.unlink(name)

    def finish(self, claim: Claim, writer: int, result_writer: int) -> None:
        """Set the state of `writer` to DONE, and tell it that this node's result is named after `result_writer`."""
        with self.controls[writer].edit() as record:
            _require_running(record, claim)
            record.state = State.DONE
            record.result_writer = result_writer
            self.controls[writer].unlock(CLAIM)

    def fail(self, claim: Claim, proc: int, error: BaseException) -> None:
        """Set the state of this node's writers to FAILED, with `error` as the reason, unless one is recorded already.

        A writer whose record cannot be changed is skipped. The producer still finds out, once the claim lease is free.
        """
        message = as_message(describe(error))
        if isinstance(error, ShmBridgeError) and error.proc is not None:
            proc = error.proc
        for control in self.controls.values():
            with suppress(ShmBridgeError), control.edit(brief=True) as record:
                if record.state == State.RUNNING and record.ticket == claim.ticket:
                    record.state = State.FAILED
                    record.failed_proc = proc
                    record.message = message
                    record.fault = Fault.BAD_INPUT if isinstance(error, InputError) else Fault.OTHER

    def release_claim(self) -> None:
        if 0 in self.controls:
            self.controls[0].unlock(CLAIM)

    def close(self) -> None:
        """Drop all of this process's leases."""
        while self.controls:
            _, control = self.controls.popitem()
            control.close()


def _require_running(record: ControlRecord, claim: Claim) -> None:
    """Raise PeerError if `record` shows that another proc has failed the claimed round, or that it was withdrawn."""
    if record.ticket == claim.ticket and record.state == State.FAILED:
        error = PeerError(record.message.decode(errors="replace"))
        error.proc = record.failed_proc
        raise error
    if record.ticket != claim.ticket or record.state != State.RUNNING:
        raise PeerError(f"the producer withdrew round {claim.round}")
