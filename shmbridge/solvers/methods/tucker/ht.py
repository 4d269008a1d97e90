"""Hierarchical Tucker, truncating from the leaves to the root, so that the nodes' squared errors add up."""

from collections.abc import Iterator

from shmbridge.solvers.core.task.method import Figures, Solver, Task
from shmbridge.solvers.methods.tucker.dense.truncation import Truncation, modes_in_order, whole_tensor
from shmbridge.solvers.methods.tucker.dense.unfolded import Spectrum, Unfolded, by_gram
from shmbridge.solvers.methods.tucker.ht_method import HtOptions
from shmbridge.tensor import HtModel, Matrix
from shmbridge.tensor.models.hierarchical import Node, children, tree


class Ht(Solver):
    def __init__(self, task: Task[HtOptions]) -> None:
        self._team, self._nodes = task.tensor.team, tree(len(task.tensor.shape))
        self._ranks = task.options.ranks_for(self._nodes)
        self._left = Truncation(whole_tensor(task), len(self._nodes) - 1, task.options.error_bound)
        self._scale = self._left.core.scale
        self._bases: dict[Node, Matrix] = {}
        self.figures = {"nodes": []}
        self.plan: list[str] = []

    def iterations(self) -> Iterator[Figures | None]:
        """One, with a pause after each node."""
        axes: list[Node] = [node for node in self._nodes if len(node) == 1]  # of the core
        left, ahead = self._left, self._leaves_together()
        leaves = [axes[mode] for mode in modes_in_order(left.core.shape, list(map(self._ranks.get, axes)))]
        for node in leaves + self._nodes[len(axes) :]:
            if len(node) > 1:
                axis = axes.index(children(node)[0])
                axes[axis : axis + 2], left.core = [node], left.core.merged(axis)
            cut = left.cut(axes.index(node), self._ranks.get(node), ahead.get(node))
            self._bases[node] = cut.basis
            if node != self._nodes[-1]:
                entry = {"modes": list(node), "rank": cut.rank, "error": cut.error}
                self.figures["nodes"].append(entry | {"singular_values": cut.singular_values.tolist()})
                self.plan.append(f"modes {list(node)}: rank {cut.rank} by a {cut.way}")
            yield None
        self.figures |= {"fit": 1 - left.error, "error": left.error}
        self.figures["nodes"].sort(key=lambda entry: self._nodes.index(tuple(entry["modes"])))
        yield {"fit": 1 - left.error}

    def model(self) -> HtModel:
        bases, root, last_cell = dict(self._bases), self._nodes[-1], self._left.core.gathered()
        if self._team.proc:
            return HtModel(None)
        for node in self._nodes[len(self._nodes) // 2 + 1 :]:
            bases[node] = bases[node].reshape(*(bases[child].shape[-1] for child in children(node)), -1)
        return HtModel(bases | {root: bases[root] * (last_cell.item() / self._scale)})

    def _leaves_together(self) -> dict[Node, Spectrum]:
        """Short leaves of one length, on a device that is quick at Gram matrices and slow at single eigenproblems."""
        core, spectra = self._left.core, dict[Node, Spectrum]()
        short = (mode for mode, length in enumerate(core.shape) if length <= core.engine.largest_batched_order)
        modes = [mode for mode in short if not core.is_tall(mode) and core.spans([mode])]
        for length in sorted({core.shape[mode] for mode in modes}):
            if len(alike := [mode for mode in modes if core.shape[mode] == length]) > 1:
                spectra |= zip(
                    ((mode,) for mode in alike), by_gram([Unfolded(core, mode) for mode in alike]), strict=True
                )
        return spectra
