"""The family of Tucker models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmbridge.formats.models.compressed import CompressedFamily
from shmbridge.formats.models.family import Axes, Chart, Description, Section, Tables, in_words, largest
from shmbridge.tensor import Matrix, TuckerModel
from shmbridge.tensor.models.tucker import unfolded


def _ttensor(pyttb: Any, model: TuckerModel) -> Any:
    core = pyttb.tensor(np.array(model.core, order="F"), copy=False)
    return pyttb.ttensor(core, [np.array(factor, order="F") for factor in model.factors], copy=False)


def _tucker_tensor(tensorly: Any, model: TuckerModel) -> Any:
    return tensorly.tucker_tensor.TuckerTensor((tensorly.tensor(model.core), list(map(tensorly.tensor, model.factors))))


class Tucker(CompressedFamily[TuckerModel]):
    name, model_type, code, mark = "Tucker", TuckerModel, 5, "core"
    exports = {"pyttb": _ttensor, "tensorly": _tucker_tensor}  # noqa: RUF012 (a Mapping)
    can_be_guess = True

    def describe(self, model: TuckerModel, top: int) -> Description:
        """The `top` first vectors of each mode, and the core's largest entries, which say which of them go together."""
        squares, modes, sections = _shares(model), {}, []
        for mode, name in enumerate(model.labels.names):
            shares = unfolded(squares, mode).sum(axis=1)[:top].tolist()
            modes[name] = [{"share": s, "entries": largest(model, mode, k, top)} for k, s in enumerate(shares)]
            rows = [("", f"{k}", f"{v['share']:.1%}", in_words(v["entries"])) for k, v in enumerate(modes[name], 1)]
            sections.append(Section(f"{name}: the first vectors, with their shares of the core's sum of squares", rows))
        places = np.argsort(-squares, axis=None, kind="stable")[:top]
        entries: list[dict[str, Any]] = [
            {"vectors": [int(k) + 1 for k in cell], "value": float(model.core[cell]), "share": float(squares[cell])}
            for cell in zip(*np.unravel_index(places, model.ranks), strict=True)
        ]
        table = [(*model.labels.names, "value", "share")]
        table += [(*map(str, each["vectors"]), f"{each['value']:.6g}", f"{each['share']:.1%}") for each in entries]
        data = {"ranks": list(model.ranks), "error": model.error, "compression": model.compression}
        return Description(
            data | {"modes": modes, "core": entries}, [*sections, Section("the core's largest entries", table)]
        )

    def charts(self, model: TuckerModel) -> list[Chart]:
        squares = _shares(model)
        lines = {
            name: (range(1, rank + 1), np.sqrt(unfolded(squares, mode).sum(axis=1)).tolist())
            for mode, (name, rank) in enumerate(zip(model.labels.names, model.ranks, strict=True))
        }
        return [Chart("the core's slices", "vector", "share of the norm", lines, bool(squares.any()))]

    def axes(self, model: TuckerModel) -> Axes:
        return super().axes(model) | {"core": ("core", [f"{name}_{self.column}" for name in model.labels.names])}

    def tables(self, model: TuckerModel) -> Tables:
        def rows() -> Iterator[tuple[object, ...]]:
            yield *(f"vector of mode {mode + 1}" for mode in range(len(model.ranks))), "value"
            yield from ((*(k + 1 for k in cell), float(value)) for cell, value in np.ndenumerate(model.core))

        return {"core": rows()}


def _shares(model: TuckerModel) -> Matrix:
    squares = (model.core / (np.abs(model.core).max() or 1)) ** 2
    return np.asarray(squares / (squares.sum() or 1))
