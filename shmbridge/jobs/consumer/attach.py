"""The consumer's end of a hand-off, over one proc or many."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from shmbridge.bridge.metadata import Metadata, PartEntry
from shmbridge.bridge.metafile import MetadataReader
from shmbridge.bridge.polling import DEFAULT_TIMEOUT, Patience
from shmbridge.bridge.reader import Claim, ProducerClosedError, Reader
from shmbridge.errors import InputError, PeerError, ShmBridgeError
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.consumer.rendezvous import find_producer, unreachable, win_round
from shmbridge.jobs.endpoint import Endpoint
from shmbridge.jobs.watch import Watch
from shmbridge.parallel.resources import default_threads
from shmbridge.parallel.shares import DistributedTensor, Portion, Share, share_out
from shmbridge.parallel.team import Team
from shmbridge.parallel.world import team_of, world_comm
from shmbridge.tensor import DensePart, Fitted, Labels, Missing, Model, Part
from shmbridge.tensor.lookup import look_up

T = TypeVar("T")
F = TypeVar("F", bound=Fitted)


def attach(meta: PathLike, *, comm: Any = None, timeout: float | None = None) -> "Attachment":
    """Wait for READY, claim the round, and map this proc's parts. Call it on every proc of `comm` (``COMM_WORLD``).

    By default a producer has 600 seconds to appear, and then as long as it lives; `timeout` bounds both waits.
    """
    return Attachment(meta, team_of(world_comm() if comm is None else comm), timeout)


class Attachment(Endpoint):
    """`parts` are read-only views of this proc's entries, and `request` is the fit that the producer asked for.

    Methods are collective, but for indexing, `check_producer` and `check_unchanged`.
    Closing without a reply tells the producer that the round failed.
    """

    def __init__(self, meta: PathLike, team: Team, timeout: float | None) -> None:
        super().__init__(team)
        self._file = MetadataReader(meta)
        self._reader: Reader | None = None
        self._claim: Claim | None = None  # until the reply
        self._mapped: dict[str, Part | DensePart] = {}  # kept between rounds, even if the names are removed
        self._leads: list[int] = []  # the writers whose state this proc changes
        self._watch: Watch | None = None
        self.round = 0
        self.parts: list[Any] = []
        self._labels: Labels | bytes | None = None  # parsed when first wanted
        team.last_words = self._report
        with self.closing_on_error(), self.verb("attach"):
            appearing, ready = Patience(DEFAULT_TIMEOUT if timeout is None else timeout), Patience(timeout)
            self._metadata, self._reader = find_producer(self._file, team, appearing)
            self._begin_round(self._reader, ready)

    def next_round(self, timeout: float | None = None) -> bool:
        """After a reply, wait for the producer to ask again. False once it has closed the tensor."""
        with self.verb("next_round"):
            if self._claim or not self._reader:
                raise ShmBridgeError(f"round {self.round} has had no reply yet")
            try:
                self._begin_round(self._reader, Patience(timeout))
            except ProducerClosedError:
                return False
        return True

    def reply(self, model: Fitted) -> None:
        """Hand proc 0's `model` back through each node's shared memory, and raise DONE."""
        team = self.team
        with self.verb("reply"):
            reader, claim = self._current()
            team.on_first(lambda: _check_reply(model, self.shape))
            with team.together():
                self.check_unchanged()
            leaders = team.gather_all(bool(self._leads))
            copy = team.scatter([model if leads and proc else None for proc, leads in enumerate(leaders)])
            with team.together():
                if self._leads:
                    reader.write_result(claim, self._leads[0], copy or model)
            for deciding in False, True:  # DONE is raised last where it decides
                with team.together():
                    for writer in self._leads:
                        if deciding == (writer == 0):
                            reader.finish(claim, writer, result_writer=self._leads[0])
            self._claim = None

    def fail(self, error: BaseException) -> None:
        """End the round with FAILED in place of a reply, and stay attached."""
        self._report(error)  # first, in case the other procs are not failing too
        with self.verb("fail"):
            reader, _ = self._current()
            reader.release_claim()
            self._claim = None

    def broadcast(self, model: F) -> F:
        """Give every proc the factors that `decompose` left on proc 0."""
        with self.verb("broadcast"):
            return self.team.broadcast(model)

    def check(self) -> None:
        """For a solver of your own: check indices, order, duplicates and values, as `decompose` does first.

        `reply` then also checks that the parts have not changed since.
        """
        from shmbridge.solvers.survey import check_contents  # loads Numba

        with self.verb("check"):
            self._current()
            self._watch = self._watch or Watch(self.parts, default_threads(self.team))
            check_contents(self.distributed)

    @contextmanager
    def watching_parts(self, threads: int | None = None) -> Iterator[None]:
        """Inside, `check_unchanged` compares the parts with what they were before."""
        self._current()
        cores = default_threads(self.team)
        earlier, self._watch = self._watch, self._watch or Watch(self.parts, threads or cores)
        try:
            yield
        finally:
            self._watch = earlier

    def check_unchanged(self) -> None:
        if self._watch and (change := self._watch.change()):
            raise change

    @property
    def labels(self) -> Labels:
        if not isinstance(self._labels, Labels):
            text = self._labels
            self._labels = Labels(self.shape, base=self.base) if text is None else Labels.from_json(self.shape, text)
        return self._labels

    def __getitem__(self, key: Any) -> Any:
        """The value at one 0-based index per mode, or the values at arrays of them, from any part on this node."""
        self._current()
        return look_up(key, self.shape, self.distributed.boxes, lambda number: self._part(self._metadata.parts[number]))

    __iter__ = None  # or Python would iterate by `__getitem__`

    def _part(self, entry: PartEntry) -> Part | DensePart:
        reader, _ = self._current()
        if entry.writer not in reader.controls:
            raise InputError(f"the box {entry.box} is on {self._metadata.hosts[entry.writer]}, and not on this node")
        if entry.segment not in self._mapped:
            self._mapped[entry.segment] = reader.attach(entry, self._metadata.base)
        return self._mapped[entry.segment]

    def check_producer(self) -> None:
        """Raise if this node's producer has died or withdrawn the round."""
        reader, claim = self._current()
        reader.check_producer(claim)

    def _current(self) -> tuple[Reader, Claim]:
        if self._closed or not (self._reader and self._claim):
            raise ShmBridgeError(f"round {self.round} is over, and the producer may be changing the tensor")
        return self._reader, self._claim

    def _begin_round(self, reader: Reader, patience: Patience) -> None:
        team = self.team
        self._claim = claim = win_round(reader, team, self.round, patience)
        began, self._watch = time.perf_counter(), None
        if claim.generation != self._metadata.generation:
            self._mapped, self._labels = {}, None
            self._metadata = team.on_first(lambda: self._reread(claim))
        metadata = self._metadata
        neighbours, writers = _my_node(reader, metadata, team)
        self._leads = writers if team.proc == neighbours[0] else []
        entries = [entry for entry in metadata.parts if entry.writer in writers]
        portions = share_out([entry.nnz for entry in entries], len(neighbours))[neighbours.index(team.proc)]
        with team.together():
            reader.follow(claim, metadata, self._leads)
            held = [(self._part(entries[portion.part]), portion) for portion in portions]
            self.request = claim.settings()
            guess = reader.read_guess(claim) if claim.has_guess and 0 in self._leads else None
        self.guess: Model | None = next(filter(None, team.gather(guess)), None)  # the producer's, on proc 0
        if claim.has_labels and self._labels is None:
            self._labels = self._from_decider(lambda: reader.read_labels(claim))
        self.missing_cells = Missing().cells  # the tensor's own, beside any in the request
        if self.request.get("missing") == "marked":
            self.request["missing"], self.missing_cells = self._from_decider(lambda: reader.read_missing(claim))
            if self.request["missing"].name == "none":
                del self.request["missing"]
        self.round, self.shape, self.base = claim.round, metadata.shape, metadata.base
        self.nnz = sum(entry.nnz for entry in metadata.parts)
        self._share_out(held)
        self.seconds = {"attach": time.perf_counter() - began}

    def _share_out(self, held: list[tuple[Part | DensePart, Portion]]) -> None:
        kinds = set().union(*self.team.gather_all({isinstance(part, DensePart) for part, _ in held}))
        if len(kinds) > 1:
            raise InputError("expected the parts to be all sparse or all dense, found both kinds")
        self.is_dense = True in kinds
        shares = [Share.of(part, portion) for part, portion in held if isinstance(part, Part)]
        pieces = [
            piece
            for part, portion in held
            if isinstance(part, DensePart)
            for piece in part.pieces(*portion.entries, portion.slabs)
        ]
        self.parts = [*(share.part.entries(*share.entries) for share in shares), *pieces]
        blocks = [DensePart(piece.values, piece.box.shifted(-self.base)) for piece in pieces]
        boxes = [entry.box.shifted(-self.base) for entry in self._metadata.parts]
        self.distributed = DistributedTensor(
            self.team, self.shape, self.nnz, boxes, shares, blocks, self.is_dense, self.missing_cells
        )

    def _from_decider(self, read: Callable[[], T]) -> T:
        """What only writer 0 holds, for every proc."""
        return self.team.on_first(read, self.team.gather_all(0 in self._leads).index(True))

    def _reread(self, claim: Claim) -> Metadata:
        metadata = self._file.read()
        if not metadata or (metadata.run, metadata.generation) != (self._metadata.run, claim.generation):
            raise InputError(f"{self._file.path} does not describe generation {claim.generation} of the run's parts")
        return metadata

    def _report(self, error: BaseException) -> None:
        if self._reader and self._claim:
            self._reader.fail(self._claim, self.team.proc, error)

    def _release(self, error: BaseException | None) -> None:
        try:
            if error:
                self._report(error)
            self.team.leave(error)
            self._report(PeerError("it left without a reply"))  # after `leave`, so that a real error comes first
        finally:
            if self._reader:
                self._reader.close()
            self._watch = None
            self.parts, self._mapped, self.distributed = [], {}, DistributedTensor(self.team, (), 0, [], [])


def _my_node(reader: Reader, metadata: Metadata, team: Team) -> tuple[list[int], list[int]]:
    """The procs that see the same segments as this one, and the writers that they serve.

    Host names would not do: containers can share a /dev/shm under different names, or hide it under the same one.
    """
    nodes = defaultdict(list)
    for proc, seen in enumerate(team.gather_all(tuple(reader.controls))):
        nodes[seen].append(proc)
    server = {writer: procs for seen, procs in reversed(nodes.items()) for writer in seen}  # the first node wins
    for writer, host in enumerate(metadata.hosts):
        if writer not in server:
            raise unreachable(host, team)
    neighbours = nodes[tuple(reader.controls)]
    return neighbours, [writer for writer in range(len(metadata.hosts)) if server[writer] is neighbours]


def _check_reply(model: Fitted, shape: tuple[int, ...]) -> None:
    if not isinstance(model, Fitted):
        raise InputError(f"expected a Model to reply with, found {type(model).__name__}")
    model.check_shape(shape, "the model")
