"""A hierarchical Tucker model (Grasedyck 2010), on the balanced tree of its modes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import checked_shape, format_shape
from shmbridge.tensor.labels.labels import Labels, PerMode
from shmbridge.tensor.models.compressed import Compressed
from shmbridge.tensor.models.fitted import Matrix, finite_array, held_elsewhere, numbered

Node = tuple[int, ...]  # its modes


def children(node: Node) -> tuple[Node, Node]:
    half = (len(node) + 1) // 2
    return node[:half], node[half:]


def tree(order: int) -> list[Node]:
    """The leaves by mode, then the inner nodes from the smallest up. The root is last."""
    nodes = [tuple(range(order))]
    for node in nodes:
        nodes += children(node) if len(node) > 1 else ()
    return sorted(nodes, key=lambda node: (len(node), node))


class HtModel(Compressed):
    """A leaf's basis is a matrix: mode length x rank. An inner node's is its transfer tensor, left rank x right rank x
    rank, over its children's. The root has rank 1, and its basis is the tensor. The arrays are read-only.
    """

    def __init__(
        self,
        bases: Mapping[Node, ArrayLike] | None,
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
    ) -> None:
        self.report, self._bases = dict(report or {}), None
        if bases is not None:
            self._bases = _checked({node: finite_array(basis, "bases") for node, basis in bases.items()})
            self.labels = Labels.of(checked_shape(self.shape), labels)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        nodes = tree(len(numbered(arrays, "leaf")) or 1)
        return cls({node: arrays[_name(node)] for node in nodes if _name(node) in arrays}, report=report)

    def arrays(self) -> dict[str, Matrix]:
        return {_name(node): basis for node, basis in self.bases.items()}

    @property
    def bases(self) -> Mapping[Node, Matrix]:
        if self._bases is None:
            raise held_elsewhere()
        return self._bases

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """The leaves' bases."""
        return tuple(basis for node, basis in self.bases.items() if len(node) == 1)

    @property
    def ranks(self) -> dict[Node, int]:
        """Of every node but the root."""
        return {node: basis.shape[-1] for node, basis in list(self.bases.items())[:-1]}

    def _expanded(self, leaves: Sequence[Matrix], node: Node = (), weights: Matrix | None = None) -> Matrix:
        """The basis of `node`, or the root, at every combination of these rows of the leaves, times `weights`."""
        node = node or tuple(range(len(leaves)))
        basis = leaves[node[0]] if len(node) == 1 else self.bases[node]
        basis = basis if weights is None else basis @ weights
        if len(node) == 1:
            return basis
        cells = {child: math.prod(len(leaves[mode]) for mode in child) for child in children(node)}
        wide, narrow = sorted(cells, key=cells.__getitem__, reverse=True)
        axes = (0, 1, 2) if wide < narrow else (1, 0, 2)
        folded = self._expanded(leaves, narrow) @ basis.transpose(axes)
        flat = folded.reshape(len(folded), -1)
        # The wide side gets the fewer columns: its rank's, or the narrow side's.
        values = (
            self._expanded(leaves, wide, flat) if flat.shape[1] < len(flat) else self._expanded(leaves, wide) @ flat
        )
        values = values.reshape(cells[wide], *folded.shape[1:]).transpose(axes)
        return values.reshape(math.prod(cells.values()), basis.shape[2])

    def _combined(self, leaves: Sequence[Matrix], /) -> Matrix:
        rows: dict[Node, Matrix] = {}
        for node, basis in self.bases.items():
            if len(node) == 1:
                rows[node] = leaves[node[0]]
            else:
                left, right = map(rows.pop, children(node))
                rows[node] = np.einsum("cb,cbr->cr", right, np.tensordot(left, basis, 1))
        return rows.popitem()[1][:, 0]

    def __repr__(self) -> str:
        if self._bases is None:
            return "<HtModel, held by proc 0>"
        ranks = ", ".join(map(str, self.ranks.values())) or 1
        return f"<HtModel of ranks {ranks}, {format_shape(self.shape)}{self._outcome()}>"


def _name(node: Node) -> str:
    return f"leaf_{node[0]}" if len(node) == 1 else f"transfer_{node[0]}_{node[-1]}"


def _checked(bases: dict[Node, Matrix]) -> dict[Node, Matrix]:
    """In the order of `tree`."""
    nodes = tree(sum(len(node) == 1 for node in bases) or 1)
    if set(bases) != set(nodes):
        raise InputError(f"a hierarchical Tucker model needs the nodes {nodes}, found {list(bases)!r:.200}")
    for node in nodes:
        shape, above = bases[node].shape, tuple(bases[child].shape[-1] for child in children(node) if len(node) > 1)
        if len(shape) != (3 if above else 2) or shape[: len(above)] != above or 0 in shape:
            raise InputError(
                f"the basis of node {node} has shape {shape}, which does not fit its children's ranks {above}"
            )
    if bases[nodes[-1]].shape[-1] != 1:
        raise InputError(f"the root must have rank 1, found {bases[nodes[-1]].shape[-1]}")
    return {node: bases[node] for node in nodes}
