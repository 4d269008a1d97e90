"""Which of a team's procs serve which writers, and what each proc holds of their parts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from shmbridge.bridge.reader import Reader
from shmbridge.errors import InputError
from shmbridge.jobs.consumer.rendezvous import unreachable
from shmbridge.parallel.shares import DistributedTensor, Share, share_out
from shmbridge.parallel.team import Team
from shmbridge.tensor import Box, DensePart, Part, Shape
from shmbridge.tensor.missing import OwnMissing


class Node(NamedTuple):
    """The procs that see the same segments as this one, and the writers that they serve."""

    team: Team
    procs: list[int]
    writers: list[int]

    @classmethod
    def of(cls, reader: Reader, hosts: Sequence[str], team: Team) -> "Node":
        """Host names would not do: containers can share a /dev/shm under different names, or hide it under the same."""
        nodes = defaultdict(list)
        for proc, seen in enumerate(team.gather_all(tuple(reader.controls))):
            nodes[seen].append(proc)
        server = {writer: procs for seen, procs in reversed(nodes.items()) for writer in seen}  # the first node wins
        for writer, host in enumerate(hosts):
            if writer not in server:
                raise unreachable(host, team)
        procs = nodes[tuple(reader.controls)]
        return cls(team, procs, [writer for writer in range(len(hosts)) if server[writer] is procs])

    @property
    def leads(self) -> list[int]:
        """The writers whose state this proc changes."""
        return self.writers if self.team.proc == self.procs[0] else []

    def for_leaders(self, value: Any) -> Any:
        """Collective: proc 0's `value`, on each proc that leads a writer."""
        leaders = self.team.gather_all(bool(self.leads))
        copy = self.team.scatter([value if leads and proc else None for proc, leads in enumerate(leaders)])
        return copy if self.team.proc else value


class Whole(NamedTuple):
    """The tensor that the parts of all nodes make."""

    shape: Shape
    base: int
    nnz: int
    boxes: Sequence[Box]  # from the base
    own_missing: OwnMissing


class Holding:
    """This proc's share of its node's parts, which have these `counts` of entries. Making it is collective."""

    def __init__(
        self, node: Node, whole: Whole, counts: Sequence[int], part: Callable[[int], Part | DensePart]
    ) -> None:
        self._team, self._whole = node.team, whole
        with node.team.together():
            portions = share_out(counts, len(node.procs))[node.procs.index(node.team.proc)]
            held = [(part(portion.part), portion) for portion in portions]
        kinds = set().union(*node.team.gather_all({isinstance(each, DensePart) for each, _ in held}))
        if len(kinds) > 1:
            raise InputError("expected the parts to be all sparse or all dense, found both kinds")
        self.is_dense = True in kinds
        self._shares = [Share.of(each, portion) for each, portion in held if isinstance(each, Part)]
        self._pieces = [
            piece
            for each, portion in held
            if isinstance(each, DensePart)
            for piece in each.pieces(*portion.entries, portion.slabs)
        ]
        self.parts: list[Any] = [*(share.part.entries(*share.entries) for share in self._shares), *self._pieces]

    @cached_property
    def distributed(self) -> DistributedTensor:
        """The solvers need contiguous blocks, so this copies the inside of any part that has ghosts."""
        shape, base, nnz, boxes, own_missing = self._whole
        blocks = [DensePart(piece.packed().values, piece.box.shifted(-base)) for piece in self._pieces]
        boxes = [box.shifted(-base) for box in boxes]
        return DistributedTensor(self._team, shape, nnz, boxes, self._shares, blocks, self.is_dense, own_missing)
