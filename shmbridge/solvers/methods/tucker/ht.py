"""This module fits a hierarchical Tucker model to a dense tensor, by truncating from the leaves to the root.

Each node of a binary tree stands for a set of modes. A leaf truncates its mode's axis to a basis. An inner node merges
the truncated axes of its two children into one, and truncates that. The nodes' squared errors add up to the model's.
"""

from collections.abc import Iterator

from shmbridge.solvers.core.task.solver import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.completion import Completion
from shmbridge.solvers.methods.tucker.dense.truncation import (
    TruncatedAxis,
    Truncation,
    truncation_order,
    whole_tensor,
)
from shmbridge.solvers.methods.tucker.dense.unfolded import Spectrum, Unfolded, by_gram
from shmbridge.solvers.methods.tucker.ht_method import HtOptions
from shmbridge.tensor import HtModel, Matrix
from shmbridge.tensor.models.hierarchical import Node, children, tree


def solver(task: Task[HtOptions]) -> Solver:
    """Return the solver of the method ht."""
    return Completion(task, Ht) if task.tensor.mask else Ht(task)


class Ht(Solver):
    """Ht is the solver for a complete tensor."""

    def __init__(self, task: Task[HtOptions]) -> None:
        order = len(task.tensor.shape)
        self._team = task.tensor.team
        self._nodes = tree(order)
        self._leaves = self._nodes[:order]  # by mode
        self._inner_nodes = self._nodes[order:]  # each after its children
        self._root = self._nodes[-1]
        self._ranks = task.options.ranks_for(self._nodes)
        steps = len(self._nodes) - 1  # the root has rank 1, and loses nothing
        self._truncation = Truncation(whole_tensor(task), steps, task.options.error_bound)
        self._scale = self._truncation.core.scale
        self._bases: dict[Node, Matrix] = {}
        self.figures = {"nodes": []}
        self.plan: list[str] = []

    def iterations(self) -> Iterator[Figures | None]:
        """Make the one iteration that there is, with a pause after each node."""
        truncation = self._truncation
        early_spectra = self._spectra_of_short_leaves()
        leaf_ranks = [self._ranks.get(leaf) for leaf in self._leaves]
        leaves = [self._leaves[mode] for mode in truncation_order(truncation.core.shape, leaf_ranks)]
        axes = list(self._leaves)  # the node that each axis of the core stands for
        for node in leaves + self._inner_nodes:
            if len(node) > 1:
                axis = axes.index(children(node)[0])
                truncation.core = truncation.core.merged(axis)
                axes[axis : axis + 2] = [node]
            truncated = truncation.truncate(axes.index(node), self._ranks.get(node), early_spectra.get(node))
            self._bases[node] = truncated.basis
            if node != self._root:
                self._add_to_report(node, truncated)
            yield None
        self.figures |= {"fit": 1 - truncation.error, "error": truncation.error}
        self.figures["nodes"].sort(key=lambda entry: self._nodes.index(tuple(entry["modes"])))
        yield {"fit": 1 - truncation.error}

    def model(self) -> HtModel:
        last_core = self._truncation.core.gathered()  # a single number, which goes into the root
        if self._team.proc != 0:
            return HtModel(None)
        bases = dict(self._bases)
        for node in self._inner_nodes:  # a basis of the merged axis becomes a transfer tensor
            left_rank, right_rank = (bases[child].shape[-1] for child in children(node))
            bases[node] = bases[node].reshape(left_rank, right_rank, -1)
        bases[self._root] = bases[self._root] * (last_core.item() / self._scale)
        return HtModel(bases)

    def _add_to_report(self, node: Node, truncated: TruncatedAxis) -> None:
        entry = {
            "modes": list(node),
            "rank": truncated.rank,
            "error": truncated.error,
            "singular_values": truncated.singular_values.tolist(),
        }
        self.figures["nodes"].append(entry)
        self.plan.append(f"modes {list(node)}: rank {truncated.rank} by a {truncated.algorithm}")

    def _spectra_of_short_leaves(self) -> dict[Node, Spectrum]:
        """Return the spectra of short leaves that have the same length, found in batches before any truncation.

        This pays on a device that is quick at Gram matrices and slow at single eigenproblems. On the CPU it finds none.
        """
        core = self._truncation.core
        short_modes = [mode for mode, length in enumerate(core.shape) if length <= core.engine.largest_batched_order]
        modes = [mode for mode in short_modes if not core.is_tall(mode) and core.spans([mode])]
        spectra: dict[Node, Spectrum] = {}
        for length in sorted({core.shape[mode] for mode in modes}):
            batch = [mode for mode in modes if core.shape[mode] == length]
            if len(batch) > 1:
                for mode, spectrum in zip(batch, by_gram([Unfolded(core, mode) for mode in batch]), strict=True):
                    spectra[self._leaves[mode]] = spectrum
        return spectra
