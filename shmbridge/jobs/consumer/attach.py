"""This module is the consumer's end of a hand-off, over one proc or many."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from shmbridge import on_demand
from shmbridge.bridge.metadata import Metadata, PartEntry
from shmbridge.bridge.metafile import MetadataReader
from shmbridge.bridge.reader import Claim, ProducerClosedError, Reader
from shmbridge.bridge.steps import PUSHED
from shmbridge.errors import InputError, PeerError, ShmBridgeError
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.consumer.holding import Holding, Node, Whole
from shmbridge.jobs.consumer.output import Checkpoints, producers_file
from shmbridge.jobs.consumer.rendezvous import find_producer, win_round
from shmbridge.jobs.consumer.result import write_result
from shmbridge.jobs.endpoint import Endpoint
from shmbridge.jobs.watch import Watch
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.striped_files import save_together
from shmbridge.parallel.team import Team
from shmbridge.parallel.world import team_of, world_comm
from shmbridge.polling import DEFAULT_TIMEOUT, Poller
from shmbridge.solvers.request.requests import model_grows
from shmbridge.tensor import Coords, DensePart, Fitted, Labels, Part
from shmbridge.tensor.lookup import look_up
from shmbridge.tensor.missing import OwnMissing

T = TypeVar("T")
F = TypeVar("F", bound=Fitted)


def attach(meta: PathLike, *, comm: Any = None, timeout: float | None = None) -> "Attachment":
    """Wait for READY, claim the round, and map this proc's parts. Call it on every proc of `comm` (``COMM_WORLD``).

    By default a producer has 600 seconds to appear, and then as long as it lives; `timeout` bounds both waits.
    """
    return Attachment(meta, team_of(world_comm() if comm is None else comm), timeout)


class Attachment(Endpoint):
    """An Attachment is a consumer's hold on a producer's tensor, for one round after another.

    `parts` are read-only views of this proc's entries. `request` has the settings that the producer asked for, and
    `guess` its initial model, if any, on proc 0.

    Methods are collective, but for indexing, `check_producer` and `check_unchanged`.
    Closing without a reply tells the producer that the round failed.
    """

    def __init__(self, meta: PathLike, team: Team, timeout: float | None) -> None:
        super().__init__(team)
        self._file = MetadataReader(meta)
        self._reader: Reader | None = None
        self._claim: Claim | None = None  # of the current round, until its reply
        # The parts by generation and segment name. They stay mapped between rounds, even if their names are unlinked.
        self._mapped: dict[tuple[int, str], Part | DensePart] = {}
        self._holding: Holding | None = None
        self.saves_to: str | None = None  # where the producer wants its model
        self.checkpoints: Checkpoints | None = None  # of that file, once a fit of this round has begun
        self._watch: Watch | None = None
        self.round = 0
        self.parts: list[Any] = []
        self._labels: Labels | bytes | None = None  # JSON, until they are first wanted
        team.before_abort = self._report
        with self.closing_on_error(), self.operation("attach"):
            for_producer = Poller(DEFAULT_TIMEOUT if timeout is None else timeout)
            for_ready = Poller(timeout)
            self._metadata, self._reader = find_producer(self._file, team, for_producer)
            self._begin_round(self._reader, for_ready)

    def next_round(self, timeout: float | None = None) -> bool:
        """Wait, after a reply, for the producer to ask again. Return False once it has closed the tensor."""
        with self.operation("next_round"):
            if self._claim or not self._reader:
                raise ShmBridgeError(f"round {self.round} has had no reply yet")
            try:
                self._begin_round(self._reader, Poller(timeout))
            except ProducerClosedError:
                return False
        return True

    def reply(self, model: Fitted, *, is_saved: bool = False) -> None:
        """Hand proc 0's `model` back through each node's shared memory, and raise DONE.

        If the producer asked for a file, the model goes there too, unless it `is_saved` there by `decompose` already.
        """
        team = self.team
        with self.operation("reply"):
            reader, claim = self.current()
            shape = None if model_grows(self.request) else self.shape
            team.on_first(lambda: _check_reply(model, shape))
            with team.together():
                self.check_unchanged()
            if not is_saved:
                self.save_if_asked(model)
            if not self.is_pushed:  # A producer that pushes steps has had its model already, and has gone.
                write_result(model, self.node, reader, claim)
                self._raise_done(reader, claim)
            self._claim = None

    def _raise_done(self, reader: Reader, claim: Claim) -> None:
        """Raise DONE for every writer. Writer 0 comes last, since its state decides for all."""
        writers = self.node.leads
        others = [writer for writer in writers if writer != 0]
        deciding = [writer for writer in writers if writer == 0]
        for group in others, deciding:
            with self.team.together():
                for writer in group:
                    reader.finish(claim, writer, result_writer=writers[0])

    def producers_path(self) -> Path | None:
        """Return the file in which the producer wants its model, once it is known to be one that may be replaced."""
        name = self.saves_to
        return self.team.on_first(lambda: producers_file(name, self.round)) if name else None

    def save_if_asked(self, model: Fitted) -> None:
        """Save `model` where the producer has asked for that, in place of any checkpoint of this round."""
        path = self.producers_path()
        if not path:
            return
        if self.checkpoints:
            self.checkpoints.finish(model)
        else:
            save_together(model, path, self.team)

    def fail(self, error: BaseException) -> None:
        """End the round with FAILED in place of a reply, and stay attached."""
        self._report(error)  # This comes first, in case the other procs are not failing too.
        with self.operation("fail"):
            reader, _ = self.current()
            reader.release_claim()
            self._claim = None

    def broadcast(self, model: F) -> F:
        """Give every proc the factors that `decompose` left on proc 0."""
        with self.operation("broadcast"):
            return self.team.broadcast(model)

    def check(self) -> None:
        """Check indices, order, duplicates and values, as `decompose` does first. This is for a solver of your own.

        `reply` then also checks that the parts have not changed since.
        """
        with self.operation("check"):
            self.current()
            self._watch = self._watch or Watch(self.parts, default_threads(self.team))
            self.check_contents()

    def check_contents(self) -> None:
        """Check the parts as `check` does, without watching them for changes afterwards."""
        on_demand.survey.check_contents(self.distributed)

    @contextmanager
    def watching_parts(self, threads: int | None = None) -> Iterator[None]:
        """Let `check_unchanged` compare the parts, inside this block, with what they were at its start."""
        self.current()
        cores = default_threads(self.team)
        earlier = self._watch
        self._watch = earlier or Watch(self.parts, threads or cores)
        try:
            yield
        finally:
            self._watch = earlier

    def check_unchanged(self) -> None:
        """Raise if the parts are being watched, and have been written to."""
        change = self._watch.change() if self._watch else None
        if change:
            raise change

    @property
    def distributed(self) -> DistributedTensor:
        """Return the tensor as the solvers take it. It is empty if the producer pushes steps."""
        return self._holding.distributed if self._holding else DistributedTensor(self.team, (), 0, [], [])

    @property
    def labels(self) -> Labels:
        if not isinstance(self._labels, Labels):
            text = self._labels
            self._labels = Labels(self.shape, base=self.base) if text is None else Labels.from_json(self.shape, text)
        return self._labels

    def __getitem__(self, key: Any) -> Any:
        """Return the value at one 0-based index per mode, or the values at arrays of them, from this node's parts."""
        self.current()
        return look_up(key, self.shape, self._boxes, lambda number: self._part(self._metadata.parts[number]))

    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def _part(self, entry: PartEntry) -> Part | DensePart:
        """Return the part that this entry of the metadata describes, and map it if it is not mapped yet."""
        reader, claim = self.current()
        if entry.writer not in reader.controls:
            raise InputError(f"the box {entry.box} is on {self._metadata.hosts[entry.writer]}, and not on this node")
        key = claim.generation, entry.segment
        if key not in self._mapped:
            self._mapped[key] = reader.attach(entry, claim.generation, self._metadata.base)
        return self._mapped[key]

    def check_producer(self) -> None:
        """Raise if this node's producer has died or withdrawn the round."""
        reader, claim = self.current()
        reader.check_producer(claim)

    def current(self) -> tuple[Reader, Claim]:
        """Return the reader of the producer's segments and the claim on the round, or raise if the round is over."""
        if self._closed or not (self._reader and self._claim):
            raise ShmBridgeError(f"round {self.round} is over, and the producer may be changing the tensor")
        return self._reader, self._claim

    def _begin_round(self, reader: Reader, poller: Poller) -> None:
        """Wait for the next round and claim it. Then read its request, and map its parts."""
        team = self.team
        claim = win_round(reader, team, self.round, poller)
        began = time.perf_counter()
        self._claim = claim
        self._watch = None
        self._holding = None
        self.parts = []
        with team.together():
            self.request = claim.settings()
            self.is_pushed = PUSHED.items() <= self.request.items()  # Then each step names its own parts.
        if not (self.is_pushed or claim.is_of(self._metadata)):  # The producer has replaced its parts.
            self._mapped = {}
            self._labels = None
            self._metadata = team.on_first(lambda: self._reread(claim))

        metadata = self._metadata
        self.node = Node.of(reader, metadata.hosts, team)
        with team.together():
            reader.follow(claim, None if self.is_pushed else metadata, self.node.leads)
            guess = reader.read_guess(claim) if claim.has_guess and 0 in self.node.leads else None
        self.guess: Fitted | None = next(filter(None, team.gather(guess)), None)
        self.round = claim.round
        self.shape = metadata.shape
        self.base = metadata.base
        self.is_dense = False
        self.has_weights = False  # whether every part has `cell_weights`
        self.nnz = sum(entry.nnz for entry in metadata.parts)
        self._boxes = [entry.box.shifted(-self.base) for entry in metadata.parts]

        self._take_file_to_save()
        self._read_missing_cells(reader, claim)
        if self.is_pushed:
            settings = {name: value for name, value in self.request.items() if name not in PUSHED}
            self.request = {"stream": 0} | settings
        else:
            self._hold(reader, claim)
        self.seconds = {"attach": time.perf_counter() - began}

    def _take_file_to_save(self) -> None:
        """Move `save` from the request to `saves_to`. A bad name is refused now, and not only after the fit."""
        name = self.request.pop("save", None)
        if name is not None:
            self.team.on_first(lambda: producers_file(name, self.round))
        self.saves_to = name
        self.checkpoints = None

    def _read_missing_cells(self, reader: Reader, claim: Claim) -> None:
        """Replace ``missing: marked`` in the request with the cells that it stands for, and set `own_missing`."""
        self.own_missing = OwnMissing()  # the tensor's own, beside any that the request names
        if self.request.get("missing") != "marked":
            return
        asked, self.own_missing = self._from_decider(lambda: reader.read_missing(claim))
        if asked.hides_any:
            self.request["missing"] = asked
        else:
            del self.request["missing"]

    @property
    def missing_cells(self) -> Coords:
        """Return the cells that the tensor itself marks as missing, as modes x count indices."""
        return self.own_missing.cells

    def _hold(self, reader: Reader, claim: Claim) -> None:
        """Get the labels, and map this proc's share of its node's parts."""
        metadata = self._metadata
        if claim.has_labels and self._labels is None:
            self._labels = self._from_decider(lambda: reader.read_labels(metadata.generation))
        entries = [entry for entry in metadata.parts if entry.writer in self.node.writers]
        whole = Whole(self.shape, self.base, self.nnz, [entry.box for entry in metadata.parts], self.own_missing)
        self._holding = Holding(self.node, whole, [entry.nnz for entry in entries], lambda n: self._part(entries[n]))
        self.parts = self._holding.parts
        self.is_dense = self._holding.is_dense
        self.has_weights = self._holding.has_weights

    def _from_decider(self, read: Callable[[], T]) -> T:
        """Call `read` on the proc that leads writer 0, which alone has some segments, and give all its result."""
        leader = self.team.gather_all(0 in self.node.leads).index(True)
        return self.team.on_first(read, leader)

    def _reread(self, claim: Claim) -> Metadata:
        """Return the metadata as it is now, after the producer has replaced its parts."""
        metadata = self._file.read()
        if not (metadata and metadata.run == self._metadata.run and claim.is_of(metadata)):
            raise InputError(f"{self._file.path} does not describe generation {claim.generation} of the run's parts")
        return metadata

    def _report(self, error: BaseException) -> None:
        """Tell the producer that the round has failed with `error`, unless the round is over."""
        if self._reader and self._claim:
            self._reader.fail(self._claim, self.team.proc, error)

    def _release(self, error: BaseException | None) -> None:
        try:
            if error:
                self._report(error)
            self.team.leave(error)
            self._report(PeerError("it left without a reply"))  # After `leave`, so that a real error wins.
        finally:
            if self._reader:
                self._reader.close()
            self._watch = None
            self.parts = []
            self._mapped = {}
            self._holding = None


def _check_reply(model: Fitted, shape: tuple[int, ...] | None) -> None:
    """Refuse a reply that is no model, or that lacks the tensor's `shape` if one is given."""
    if not isinstance(model, Fitted):
        raise InputError(f"expected a Model to reply with, found {type(model).__name__}")
    model.check_shape(shape or model.shape, "the model")
