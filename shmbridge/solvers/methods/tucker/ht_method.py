"""This module declares the method ht and its settings."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

from shmbridge.errors import InputError
from shmbridge.solvers.core.task.options import DEFAULT_RANK
from shmbridge.solvers.core.task.record import Method
from shmbridge.solvers.core.task.settings import RANKS, Setting
from shmbridge.solvers.methods.tucker.options import TruncationOptions
from shmbridge.tensor.models.hierarchical import Node, tree

_RANK = Setting(RANKS, "R", "One for all nodes, or one for each.", carries=lambda rank: isinstance(rank, int))


@dataclass(frozen=True)
class HtOptions(TruncationOptions):
    """HtOptions are the settings of a hierarchical Tucker fit, which has a rank at each node of a tree of modes."""

    rank: Annotated[int, _RANK] = DEFAULT_RANK
    node_ranks: Any = None  # in place of `rank`: a list in the order of `tree`, or a dict by each node's modes

    @classmethod
    def of(cls, **values: Any) -> Self:
        cls.check_tol(values)
        if isinstance(values.get("rank"), list | dict):
            values["node_ranks"] = values.pop("rank")
        return cls(**values)

    @property
    def plain_rank(self) -> int | list[int] | None:
        if isinstance(self.node_ranks, dict):
            order = len(self.node_ranks) // 2 + 1  # A tree over N modes has 2 N - 2 nodes below its root.
            nodes = tree(order)
            ranks = self.ranks_for(nodes)
            return [ranks[node] for node in nodes[:-1]]
        if self.tol:
            return None
        return self.node_ranks or self.rank

    def ranks_for(self, nodes: list[Node]) -> dict[Node, int]:
        """Return the rank of each of the `nodes` but the root, which is last. If `tol` decides them, return none."""
        given = self.node_ranks
        below = nodes[:-1]
        if given is None:
            return {} if self.tol and not self.caps_ranks else dict.fromkeys(below, self.rank)
        is_complete = set(given) == set(below) if isinstance(given, dict) else len(given) == len(below)
        if not is_complete:
            raise InputError(
                f"ht takes one rank, or one for each of the nodes {', '.join(map(str, below))}; found {given}"
            )
        return given if isinstance(given, dict) else dict(zip(below, given, strict=True))


HT = Method(
    "ht",
    "hierarchical Tucker",
    HtOptions,
    "shmbridge.solvers.methods.tucker.ht:solver",
    family="hierarchical Tucker",
    unit=None,
    tensors=("dense",),
    gpu_tensors=("dense",),
    missing_in=("dense",),
    rivals=("rank", "tol"),
)
