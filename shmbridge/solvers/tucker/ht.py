"""Hierarchical Tucker, truncating from the leaves to the root, so that the nodes' squared errors add up."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.losses import GAUSSIAN
from shmbridge.solvers.cp.layout import Layout
from shmbridge.solvers.method import Figures, Method, Solver, Task
from shmbridge.solvers.options import DEFAULT_RANK, Options
from shmbridge.solvers.settings import RANKS, ZERO_OR_MORE, Setting
from shmbridge.solvers.tucker.shrinking import ShrinkingTensor
from shmbridge.solvers.tucker.unfolded import Spectrum, Unfolded, by_gram
from shmbridge.tensor import HtModel, Matrix
from shmbridge.tensor.models.hierarchical import Node, children, tree

LEAST_TOL = {"float64": 1e-13, "float32": 1e-5}
RESOLVED = {"float64": 1e4, "float32": 1e2}  # times its rounding: a sum of a Gram matrix's eigenvalues that is trusted
NEGLIGIBLE = {"float64": 1e-13, "float32": 1e-4}  # a relative error that is not worth a QR factorisation

_RANK = Setting(RANKS, "R", "One for all nodes, or one for each.", carries=lambda rank: isinstance(rank, int))
_TOL = Setting(ZERO_OR_MORE, "X", "The relative error to meet, in place of a rank.", carries=lambda _: False)


@dataclass(frozen=True)
class HtOptions(Options):
    rank: Annotated[int, _RANK] = DEFAULT_RANK
    tol: Annotated[float, _TOL] = 0.0  # if not 0, it decides the ranks
    node_ranks: Any = None  # a list in the order of the tree, or a mapping from each node's modes

    @classmethod
    def of(cls, **values: Any) -> Self:
        least = LEAST_TOL[values.get("dtype", "float64")]
        if values.get("tol") and "rank" in values:
            raise InputError("the method ht takes either rank (--rank) or tol (--tol), since ranks decide the error")
        if "tol" in values and "rank" not in values and not least <= values["tol"] < 1:
            raise InputError(
                f"for the method ht, tol (--tol) is a relative error from {least:g} to under 1, in this dtype"
            )
        if isinstance(values.get("rank"), list | dict):
            values["node_ranks"] = values.pop("rank")
        return cls(**values)

    @property
    def plain_rank(self) -> int | list[int] | None:
        if not isinstance(self.node_ranks, dict):
            return None if self.tol else self.node_ranks or self.rank
        nodes = tree(len(self.node_ranks) // 2 + 1)
        ranks = self.ranks_for(nodes)
        return [ranks[node] for node in nodes[:-1]]

    def ranks_for(self, nodes: list[Node]) -> dict[Node, int]:
        """Of every node but the root, which is last; or of none, if they follow from `tol`."""
        given, below = self.node_ranks, nodes[:-1]
        if given is None:
            return {} if self.tol else dict.fromkeys(below, self.rank)
        if set(given) != set(below) if isinstance(given, dict) else len(given) != len(below):
            raise InputError(
                f"ht takes one rank, or one for each of the nodes {', '.join(map(str, below))}; found {given}"
            )
        return given if isinstance(given, dict) else dict(zip(below, given, strict=True))


class Ht(Solver):
    def __init__(self, task: Task[HtOptions]) -> None:
        tensor, options, engine = task.tensor, task.options, task.engine
        self._team, self._options, self._nodes = tensor.team, options, tree(len(tensor.shape))
        self._ranks, self._scale = options.ranks_for(self._nodes), _scale(task)
        self._core = ShrinkingTensor(engine, tensor.shape, engine.blocks(tensor), self._scale, np.dtype(options.dtype))
        self._bases: dict[Node, Matrix] = {}
        self._energy = self._lost = 0.0  # sums of squares: the tensor's, and what the nodes so far have dropped
        self.figures = {"nodes": []}
        self.plan: list[str] = []

    def iterations(self) -> Iterator[Figures | None]:
        """One, with a pause after each node."""
        axes: list[Node] = [node for node in self._nodes if len(node) == 1]  # of the core
        ahead = self._leaves_together()
        for node in self._leaves_in_order() + self._nodes[len(axes) :]:
            if len(node) > 1:
                axis = axes.index(children(node)[0])
                axes[axis : axis + 2], self._core = [node], self._core.merged(axis)
            self._truncate(node, axes.index(node), ahead.get(node))
            yield None
        error = math.sqrt(self._lost / self._energy)
        self.figures |= {"fit": 1 - error, "error": error}
        self.figures["nodes"].sort(key=lambda entry: self._nodes.index(tuple(entry["modes"])))
        yield {"fit": 1 - error}

    def model(self) -> HtModel:
        model, bases, root = HtModel(None), dict(self._bases), self._nodes[-1]
        last_cell = self._team.sum(np.array([sum(float(block.values.sum()) for block in self._core.blocks)], float))[0]
        if self._team.proc == 0:
            for node in self._nodes[len(self._nodes) // 2 + 1 :]:
                bases[node] = bases[node].reshape(*(bases[child].shape[-1] for child in children(node)), -1)
            model = HtModel(bases | {root: bases[root] * (last_cell / self._scale)})
        self.figures["compression"] = self._team.on_first(lambda: model.compression)
        return model

    def _leaves_in_order(self) -> list[Node]:
        """Those that shrink the tensor most for their work go first. The very first must not need the tensor moved."""
        shape = self._core.shape

        def urgency(leaf: Node) -> float:
            length = shape[leaf[0]]
            return (1 - min(self._ranks.get(leaf, 0) / length, 1)) / length

        leaves = sorted(self._nodes[: len(shape)], key=urgency, reverse=True)
        first = next((leaf for leaf in leaves if self._core.suits(leaf[0])), leaves[0])
        return [first, *(leaf for leaf in leaves if leaf != first)]

    def _leaves_together(self) -> dict[Node, Spectrum]:
        """Short leaves of one length, on a device that is quick at Gram matrices and slow at single eigenproblems.

        Their spectra are then the whole tensor's, which bound what each will drop from the shrunken one.
        """
        core, spectra = self._core, dict[Node, Spectrum]()
        short = (mode for mode, length in enumerate(core.shape) if length <= core.engine.longest_batched)
        modes = [mode for mode in short if not core.is_tall(mode) and core.suits(mode)]
        for length in sorted({core.shape[mode] for mode in modes}):
            if len(alike := [mode for mode in modes if core.shape[mode] == length]) > 1:
                spectra |= zip(
                    ((mode,) for mode in alike), by_gram([Unfolded(core, mode) for mode in alike]), strict=True
                )
        return spectra

    def _truncate(self, node: Node, axis: int, ahead: Spectrum | None) -> None:
        """By the Gram matrix, if its spectrum resolves what is dropped or if that is measured to be small enough."""
        unfolding, dtype = Unfolded(self._core, axis), self._options.dtype
        ahead = None if unfolding.is_tall else ahead
        spectrum, vectors = ahead or by_gram([unfolding])[0]
        self._energy = self._energy or float(spectrum.sum())
        rounding = float(np.finfo(dtype).eps * spectrum[0] * math.sqrt(unfolding.size))
        allowed, way = self._allowance(), "Gram matrix"
        rank, lost = self._choose(node, spectrum, max(allowed - 4 * rounding, 4 * rounding))
        is_resolved = lost > RESOLVED[dtype] * rounding or rank == unfolding.size
        basis, core, measured = unfolding.truncated(vectors[:, :rank], measure=bool(ahead) or not is_resolved)
        lost = lost if is_resolved and not ahead else measured
        if not is_resolved and lost > (allowed or NEGLIGIBLE[dtype] ** 2 * self._energy):
            del core
            (spectrum, vectors), way = unfolding.by_qr(), "QR factorisation"
            rank, lost = self._choose(node, spectrum, allowed)
            basis, core, _ = unfolding.truncated(vectors[:, :rank], measure=False)
        self._bases[node], self._core, self._lost = basis, core, self._lost + lost
        if node != self._nodes[-1]:
            values = np.sqrt(np.maximum(spectrum[:rank], 0) / self._energy).tolist()
            entry = {"modes": list(node), "rank": rank, "error": math.sqrt(lost / self._energy)}
            self.figures["nodes"].append(entry | {"singular_values": values})
            self.plan.append(f"modes {list(node)}: rank {rank} by a {way}")

    def _allowance(self) -> float:
        """The next node's equal share of what may still be lost. A little is kept back for rounding."""
        tol = max(self._options.tol * (1 - 1e-6) - LEAST_TOL[self._options.dtype] / 10, 0)
        return max(tol**2 * self._energy - self._lost, 0) / max(len(self._nodes) - 1 - len(self._bases), 1)

    def _choose(self, node: Node, spectrum: Matrix, allowed: float) -> tuple[int, float]:
        """The rank, and the sum of squares beyond it."""
        beyond = np.append(np.cumsum(spectrum[::-1])[::-1], 0)[1:]
        rank = min(self._ranks[node], spectrum.size) if node in self._ranks else 1 + int(np.argmax(beyond <= allowed))
        return rank, max(float(beyond[rank - 1]), 0)


def _scale(task: Task[HtOptions]) -> float:
    """One quick pass shows that most data are finite and of a size to square. Only the rest is surveyed."""
    from shmbridge.solvers.survey import survey

    tensor, threads = task.tensor, task.engine.threads
    with np.errstate(all="ignore"):
        own = sum(float(np.vdot(block.flat, block.flat)) for block in tensor.blocks)
    is_tame = tensor.team.broadcast(bool(1e-12 < tensor.team.sum(np.array([own], float))[0] < 1e24))
    return 1.0 if is_tame else survey(tensor, Layout(tensor.occupied), GAUSSIAN, threads).scale


HT = Method(
    "ht",
    "hierarchical Tucker",
    HtOptions,
    Ht,
    unit=None,
    tensors=("dense",),
    gpu_tensors=("dense",),
    rivals=("rank", "tol"),
)
