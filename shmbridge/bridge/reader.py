"""One consumer process's hold on a run: its leases on this node, and its moves in the state machine."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from shmbridge.bridge import plain_yaml, segment
from shmbridge.bridge.control import CLAIM, Control, ControlBusyError
from shmbridge.bridge.layout import ControlRecord, Fault, State, as_message, expect
from shmbridge.bridge.metadata import Metadata, PartEntry
from shmbridge.bridge.names import Home
from shmbridge.bridge.parts import wrap_part
from shmbridge.bridge.tables import read_labels, read_missing, read_model, write_model
from shmbridge.errors import InputError, PeerError, ShmBridgeError, describe
from shmbridge.tensor import DensePart, Fitted, Missing, Model, Part
from shmbridge.tensor.missing import OwnMissing


class ProducerClosedError(PeerError):
    """The producer finished and removed its tensor."""


class Claim(NamedTuple):
    round: int
    ticket: int
    generation: int
    request: bytes
    has_guess: bool
    has_labels: bool
    buffers: int

    def is_of(self, metadata: Metadata) -> bool:
        """The metadata describes the first of the buffers, whose generations follow each other."""
        return 0 <= self.generation - metadata.generation < max(self.buffers, 1)

    def settings(self) -> dict[str, Any]:
        try:
            settings = plain_yaml.load_mapping(self.request)
            if settings.get("missing") not in (None, "none", "unlisted", "nan", "marked"):  # never a file's name
                raise InputError(
                    f"expected missing to be none, unlisted, nan or marked, found {settings['missing']!r:.80}"
                )
            return settings
        except InputError as error:
            raise InputError(f"the producer's request is not valid: {error}") from None


class Reader:
    def __init__(self, run: str) -> None:
        self.run = run
        homes = {Home.of(name) for name in segment.own_segments(f"shmbridge-{run}-")} | {Home(run, 0)}
        self.controls = {home.writer: control for home in sorted(homes) if (control := Control.open(home))}

    @property
    def sees_live_decider(self) -> bool:
        return 0 in self.controls and self.controls[0].owner_alive

    def offer(self) -> object:
        """Something that changes whenever `try_claim` may have another answer."""
        with suppress(ControlBusyError):
            record = self.controls[0].read(brief=True)
            return record.state, record.round, record.ticket, self.controls[0].held_by_another(CLAIM)
        return object()

    def try_claim(self, after_round: int) -> Claim | State | None:
        """Take the round on offer, or say what state it is in. A round that another consumer failed is on offer."""
        control = self.controls[0]
        with suppress(ControlBusyError), control.edit(brief=True) as record:
            is_open = record.state in (State.READY, State.RUNNING, State.FAILED) and record.round > after_round
            if not (is_open and control.try_lock(CLAIM)):
                return State(record.state)
            record.state, record.ticket = State.RUNNING, record.ticket + 1
            extras = bool(record.has_guess), bool(record.has_labels), record.buffers
            return Claim(record.round, record.ticket, record.generation, record.request, *extras)
        return None

    def follow(self, claim: Claim, metadata: Metadata | None, writers: Collection[int]) -> None:
        """Raise RUNNING for the other writers, and check that each agrees with any metadata."""
        for writer in writers:
            name = self.controls[writer].home.control
            with self.controls[writer].edit() as record:
                if record.ticket < claim.ticket and record.state != State.WRITING:
                    record.state, record.ticket = State.RUNNING, claim.ticket
            _require_running(record, claim)
            expect(name, "round", claim.round, record.round)
            if metadata:
                expect(name, "generation", claim.generation, record.generation)
                expect(name, "shape", metadata.shape, tuple(record.shape[: record.order]))
                expect(name, "base", metadata.base, record.base)
                expect(name, "a part count of", sum(part.writer == writer for part in metadata.parts), record.parts)

    def map_part(self, writer: int, generation: int, number: int) -> Part | DensePart:
        name = Home(self.run, writer).part(generation, number)
        return wrap_part(segment.attach(name), name)

    def attach(self, entry: PartEntry, generation: int, base: int) -> Part | DensePart:
        """The `entry`'s part, or its twin in another buffer."""
        part = self.map_part(entry.writer, generation, entry.number)
        expect(entry.segment, "box", entry.box, part.box)
        expect(entry.segment, "a nonzero count of", entry.nnz, part.nnz)
        expect(entry.segment, "base", base, part.base)
        return part

    def read_guess(self, claim: Claim) -> Model:
        if not isinstance(guess := read_model(Home(self.run, 0).guess(claim.round)), Model):
            raise InputError("the producer's guess must be a CP model")
        return guess

    def read_labels(self, generation: int) -> bytes:
        return read_labels(Home(self.run, 0).labels(generation))

    def read_missing(self, claim: Claim) -> tuple[Missing, OwnMissing]:
        return read_missing(Home(self.run, 0).missing(claim.round))

    def check_producer(self, claim: Claim | None = None) -> None:
        """Raise if a writer on this node has gone, or has taken the round back."""
        for control in self.controls.values():
            alive = control.owner_alive
            if alive and claim is None:
                continue
            try:
                record = control.read(brief=True)
            except ControlBusyError:
                if alive:
                    continue
                record = ControlRecord()
            if record.closed:
                raise ProducerClosedError("the producer closed the tensor")
            if not alive:
                raise PeerError("the producer died")
            if claim:
                _require_running(record, claim)

    @contextmanager
    def making_result(self, claim: Claim, writer: int) -> Iterator[str]:
        """Inside, create the segment of this name."""
        yield (name := Home(self.run, writer).result(claim.ticket))
        try:
            self.check_producer(claim)
        except PeerError:
            segment.unlink(name)  # nobody else is left to do it
            raise

    @contextmanager
    def publishing(self, writer: int, serial: int, model: Fitted) -> Iterator[None]:
        """Inside, name a stream's new model to the producer. The earlier ones are removed afterwards."""
        home, name = Home(self.run, writer), Home(self.run, writer).latest(serial)
        write_model(name, model)
        yield
        for other in segment.own_segments(home.name("latest-")):
            if other != name or not self.controls[writer].owner_alive:  # nobody else may be left to do it
                segment.unlink(other)

    def finish(self, claim: Claim, writer: int, result_writer: int) -> None:
        """Raise DONE."""
        with self.controls[writer].edit() as record:
            _require_running(record, claim)
            record.state, record.result_writer = State.DONE, result_writer
            self.controls[writer].unlock(CLAIM)

    def fail(self, claim: Claim, proc: int, error: BaseException) -> None:
        """Raise FAILED on this node. The first failure stands, and the claim lock tells the rest."""
        message = as_message(describe(error))
        if isinstance(error, ShmBridgeError) and error.proc is not None:
            proc = error.proc
        for control in self.controls.values():
            with suppress(ShmBridgeError), control.edit(brief=True) as record:
                if record.state == State.RUNNING and record.ticket == claim.ticket:
                    record.state, record.failed_proc, record.message = State.FAILED, proc, message
                    record.fault = Fault.BAD_INPUT if isinstance(error, InputError) else Fault.OTHER

    def release_claim(self) -> None:
        if 0 in self.controls:
            self.controls[0].unlock(CLAIM)

    def close(self) -> None:
        while self.controls:
            self.controls.popitem()[1].close()


def _require_running(record: ControlRecord, claim: Claim) -> None:
    if record.ticket == claim.ticket and record.state == State.FAILED:
        error = PeerError(record.message.decode(errors="replace"))
        error.proc = record.failed_proc
        raise error
    if record.ticket != claim.ticket or record.state != State.RUNNING:
        raise PeerError(f"the producer withdrew round {claim.round}")
