"""This module has the hierarchical Tucker model (Grasedyck 2010), and the balanced tree of modes on which it stands."""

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

Node = tuple[int, ...]  # A node of the tree is the modes below it, in order. So a leaf is one mode.


def children(node: Node) -> tuple[Node, Node]:
    """Return the left and the right child of an inner node. The left one takes the odd mode."""
    half = (len(node) + 1) // 2
    return node[:half], node[half:]


def tree(order: int) -> list[Node]:
    """Return the nodes for `order` modes: the leaves by mode, then the inner nodes from the smallest up to the root."""
    nodes = []
    unvisited = [tuple(range(order))]
    while unvisited:
        node = unvisited.pop()
        nodes.append(node)
        if len(node) > 1:
            unvisited.extend(children(node))
    return sorted(nodes, key=lambda node: (len(node), node))


class HtModel(Compressed):
    """An HtModel is a hierarchical Tucker model: a Tucker model whose core is factored again, along a binary tree.

    A node of the tree is a tuple of modes. The root has them all, and each node gives the first half of its modes,
    with the odd one, to its left child. Three modes have the nodes (0,), (1,), (2,), (0, 1) and (0, 1, 2).

    Each node stands for a basis U, with a row for each combination of its modes' indices and as many columns as the
    node's rank. A leaf stores U itself. An inner node stores a transfer tensor B, of shape left rank x right rank x
    rank, which combines the bases L and R of its children:

        U[(i, j), r] = sum over p and q of L[i, p] * R[j, q] * B[p, q, r]

    The root has rank 1, and its one column is the tensor. The arrays are read-only.
    """

    def __init__(
        self,
        bases: Mapping[Node, ArrayLike] | None,
        *,
        report: Mapping[str, Any] | None = None,
        labels: Labels | PerMode | None = None,
    ) -> None:
        """Make a model from `bases`, which has each leaf's matrix and each inner node's transfer tensor, by node.

        `labels` has a list of labels or None for each mode, or is a dict of those by the modes' names. `report` may
        hold any figures that JSON can. `bases` is None only on a proc that does not hold them.

        An InputError is raised if a node is absent, shapes disagree or a number is not finite.
        """
        self.report = dict(report or {})
        self._bases = None
        if bases is not None:
            self._bases = _in_tree_order({node: finite_array(basis, "bases") for node, basis in bases.items()})
            self.labels = Labels.of(checked_shape(self.shape), labels)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, ArrayLike], report: Mapping[str, Any] | None = None) -> Self:
        """Return the model that has these arrays, which are named as `arrays` names them."""
        order = max(len(numbered(arrays, "leaf")), 1)
        names = {node: _array_name(node) for node in tree(order)}
        return cls({node: arrays[name] for node, name in names.items() if name in arrays}, report=report)

    def arrays(self) -> dict[str, Matrix]:
        """Return the bases by name: ``leaf_0`` for mode 0's, and ``transfer_0_2`` for the node of modes 0 to 2."""
        return {_array_name(node): basis for node, basis in self.bases.items()}

    @property
    def bases(self) -> Mapping[Node, Matrix]:
        """Return each leaf's matrix and each inner node's transfer tensor, by node. Children precede their parent."""
        if self._bases is None:
            raise held_elsewhere()
        return self._bases

    @property
    def factors(self) -> tuple[Matrix, ...]:
        """Return the matrix of each mode's leaf, with a row for each index."""
        return tuple(basis for node, basis in self.bases.items() if len(node) == 1)

    @property
    def ranks(self) -> dict[Node, int]:
        """Return the rank of every node but the root, whose rank is always 1."""
        *below_root, _ = self.bases
        return {node: self.bases[node].shape[-1] for node in below_root}

    def _values_on_grid(self, leaves: Sequence[Matrix], /) -> Matrix:
        root = tuple(range(len(leaves)))
        return self._basis_on_grid(leaves, root)

    def _basis_on_grid(self, leaves: Sequence[Matrix], node: Node, multiplier: Matrix | None = None) -> Matrix:
        """Return a node's basis U, for all combinations of these rows of the `leaves`, or ``U @ multiplier``."""
        stored = leaves[node[0]] if len(node) == 1 else self.bases[node]
        if multiplier is not None:
            stored = stored @ multiplier
        if len(node) == 1:
            return stored

        # The child with fewer rows is multiplied in first, since that gives the smaller intermediate.
        left, right = children(node)
        row_counts = {child: math.prod(len(leaves[mode]) for mode in child) for child in (left, right)}
        if row_counts[left] >= row_counts[right]:
            long_child, short_child = left, right
            long_first = (0, 1, 2)
        else:
            long_child, short_child = right, left
            long_first = (1, 0, 2)  # this swap is its own inverse
        partial = self._basis_on_grid(leaves, short_child) @ stored.transpose(long_first)
        long_rank, short_rows, columns = partial.shape
        coefficients = partial.reshape(long_rank, -1)

        # The long child's basis is expanded with as few columns as possible: its own, or those of the product.
        if coefficients.shape[1] < long_rank:
            product = self._basis_on_grid(leaves, long_child, coefficients)
        else:
            product = self._basis_on_grid(leaves, long_child) @ coefficients
        left_first = product.reshape(row_counts[long_child], short_rows, columns).transpose(long_first)
        return left_first.reshape(row_counts[left] * row_counts[right], columns)

    def _values_from_rows(self, leaves: Sequence[Matrix], /) -> Matrix:
        rows: dict[Node, Matrix] = {}  # each cell's row of the basis, for the nodes whose parent is yet to come
        for node, stored in self.bases.items():
            if len(node) == 1:
                rows[node] = leaves[node[0]]
            else:
                left, right = map(rows.pop, children(node))
                rows[node] = np.einsum("cq,cqr->cr", right, np.tensordot(left, stored, 1))
        (root_rows,) = rows.values()
        return root_rows[:, 0]

    def __repr__(self) -> str:
        if self._bases is None:
            return "<HtModel, held by proc 0>"
        ranks = ", ".join(map(str, self.ranks.values())) or "1"  # a model of one mode has only its root
        return f"<HtModel of ranks {ranks}, {format_shape(self.shape)}{self._outcome()}>"


def _array_name(node: Node) -> str:
    return f"leaf_{node[0]}" if len(node) == 1 else f"transfer_{node[0]}_{node[-1]}"


def _in_tree_order(bases: dict[Node, Matrix]) -> dict[Node, Matrix]:
    """Return the bases in the order of `tree`. Refuse them unless they make up a whole tree whose ranks agree."""
    leaf_count = sum(len(node) == 1 for node in bases)
    nodes = tree(max(leaf_count, 1))
    if set(bases) != set(nodes):
        raise InputError(f"a hierarchical Tucker model needs the nodes {nodes}, found {list(bases)!r:.200}")
    for node in nodes:
        shape = bases[node].shape
        if len(node) == 1:
            child_ranks: tuple[int, ...] = ()
            fits = len(shape) == 2
        else:
            child_ranks = tuple(bases[child].shape[-1] for child in children(node))
            fits = shape[:-1] == child_ranks
        if not fits or 0 in shape:
            raise InputError(
                f"the basis of node {node} has shape {shape}, which does not fit its children's ranks {child_ranks}"
            )
    root_rank = bases[nodes[-1]].shape[-1]
    if root_rank != 1:
        raise InputError(f"the root must have rank 1, found {root_rank}")
    return {node: bases[node] for node in nodes}
