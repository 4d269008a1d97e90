"""This module says which procs of a team serve which writers, and what each proc holds of those writers' parts.

A writer is one process of the producer, with its own segments on its own node.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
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
    """A Node is the group of procs that see the same segments as this one, with the writers that they serve."""

    team: Team
    procs: list[int]
    writers: list[int]

    @classmethod
    def of(cls, reader: Reader, hosts: Sequence[str], team: Team) -> "Node":
        """Return this proc's node. `hosts` has each writer's host name. Collective.

        Procs are grouped by the writers whose segments they can see. Host names would not do: containers can share a
        /dev/shm under different names, or have separate ones under the same name.
        """
        visible_here = tuple(reader.controls)
        procs_that_see = defaultdict(list)
        for proc, visible in enumerate(team.gather_all(visible_here)):
            procs_that_see[visible].append(proc)
        serving_procs: dict[int, list[int]] = {}
        for visible, procs in procs_that_see.items():
            for writer in visible:
                serving_procs.setdefault(writer, procs)  # Of several nodes that see a writer, the first serves it.
        for writer, host in enumerate(hosts):
            if writer not in serving_procs:
                raise unreachable(host, team)
        own_procs = procs_that_see[visible_here]
        return cls(team, own_procs, [writer for writer in range(len(hosts)) if serving_procs[writer] == own_procs])

    @property
    def leads(self) -> list[int]:
        """Return the writers whose state this proc changes: all of the node's if it is the node's first proc."""
        return self.writers if self.team.proc == self.procs[0] else []

    def for_leaders(self, value: Any) -> Any:
        """Return proc 0's `value` on proc 0 and on each proc that leads a writer, and None elsewhere. Collective."""
        is_leader = self.team.gather_all(bool(self.leads))
        copies = [value if leads and proc != 0 else None for proc, leads in enumerate(is_leader)]
        copy = self.team.scatter(copies)
        return value if self.team.proc == 0 else copy


class Whole(NamedTuple):
    """A Whole describes the tensor that the parts of all nodes make together."""

    shape: Shape
    base: int  # the first index of every mode
    nnz: int
    boxes: Sequence[Box]  # of all parts, counted from the base
    own_missing: OwnMissing


class Holding:
    """A Holding is this proc's share of its node's parts."""

    def __init__(
        self, node: Node, whole: Whole, counts: Sequence[int], part: Callable[[int], Part | DensePart]
    ) -> None:
        """Share out the node's parts, which have these `counts` of entries. ``part(n)`` maps the nth. Collective."""
        self._team = node.team
        self._whole = whole
        with node.team.together():
            place_in_node = node.procs.index(node.team.proc)
            portions = share_out(counts, len(node.procs))[place_in_node]
            parts = [part(portion.part) for portion in portions]
        are_dense = [isinstance(held, DensePart) for held in parts]
        self.is_dense = _all_or_none(are_dense, node.team, "the parts to be all sparse or all dense")
        have_weights = [held.cell_weights is not None for held in parts]
        self.has_weights = _all_or_none(have_weights, node.team, "cell weights in all parts or in none")
        self._shares: list[Share] = []
        self._dense_pieces: list[DensePart] = []
        for held, portion in zip(parts, portions, strict=True):
            if isinstance(held, DensePart):
                self._dense_pieces += held.pieces(*portion.entries, portion.slabs)
            else:
                self._shares.append(Share.of(held, portion))
        sparse_pieces = [share.part.entries(*share.entries) for share in self._shares]
        self.parts: list[Any] = [*sparse_pieces, *self._dense_pieces]  # views of just this proc's entries

    @cached_property
    def distributed(self) -> DistributedTensor:
        """Return the tensor as the solvers take it, with boxes that count from 0.

        The solvers need contiguous blocks, so this copies the inside of any dense part that has ghost cells.
        """
        shape, base, nnz, boxes, own_missing = self._whole
        blocks = [replace(piece.packed(), box=piece.box.shifted(-base), base=0) for piece in self._dense_pieces]
        boxes = [box.shifted(-base) for box in boxes]
        return DistributedTensor(
            self._team,
            shape,
            nnz,
            boxes,
            self._shares,
            blocks,
            self.is_dense,
            own_missing,
            has_weights=self.has_weights,
        )


def _all_or_none(own_answers: Sequence[bool], team: Team, expected: str) -> bool:
    """Return the answer that the parts of all procs share. Refuse a mix, and say what was `expected`. Collective."""
    answers = set().union(*team.gather_all(set(own_answers)))
    if len(answers) > 1:
        raise InputError(f"expected {expected}, found both kinds")
    return True in answers
