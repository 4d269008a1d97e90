"""This module has the record of the family of Tucker models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmbridge.formats.models.compressed import CompressedFamily
from shmbridge.formats.models.entries import entries_in_words, largest_entries
from shmbridge.formats.models.family import Chart, Description, Section, Series, Tables, Variable
from shmbridge.tensor import Matrix, TuckerModel
from shmbridge.tensor.models.tucker import unfolded


def _as_pyttb(pyttb: Any, model: TuckerModel) -> Any:
    core = pyttb.tensor(np.array(model.core, order="F"), copy=False)
    factors = [np.array(factor, order="F") for factor in model.factors]
    return pyttb.ttensor(core, factors, copy=False)


def _as_tensorly(tensorly: Any, model: TuckerModel) -> Any:
    factors = [tensorly.tensor(factor) for factor in model.factors]
    return tensorly.tucker_tensor.TuckerTensor((tensorly.tensor(model.core), factors))


class TuckerFamily(CompressedFamily[TuckerModel]):
    """TuckerFamily is the family of Tucker models, which are shown by their first vectors and their core."""

    name = "Tucker"
    model_type = TuckerModel
    code = 5
    marker_array = "core"
    can_be_guess = True
    exports = {"pyttb": _as_pyttb, "tensorly": _as_tensorly}  # noqa: RUF012 (a Mapping)

    def describe(self, model: TuckerModel, top: int) -> Description:
        """Describe the `top` first vectors of each mode, and the core's largest entries, which join those vectors."""
        core_shares = _core_shares(model)
        vectors_by_mode = {}
        sections = []
        for mode, name in enumerate(model.labels.names):
            vectors = []
            rows = []
            for column, share in enumerate(_vector_shares(core_shares, mode)[:top].tolist()):
                entries = largest_entries(model, mode, column, top)
                vectors.append({"share": share, "entries": entries})
                rows.append(("", str(column + 1), f"{share:.1%}", entries_in_words(entries)))
            vectors_by_mode[name] = vectors
            sections.append(Section(f"{name}: the first vectors, with their shares of the core's sum of squares", rows))

        core_entries = _largest_core_entries(model, core_shares, top)
        core_rows = [(*model.labels.names, "value", "share")]
        for entry in core_entries:
            core_rows.append((*map(str, entry["vectors"]), f"{entry['value']:.6g}", f"{entry['share']:.1%}"))
        sections.append(Section("the core's largest entries", core_rows))
        data = {
            "ranks": list(model.ranks),
            "error": model.error,
            "compression": model.compression,
            "modes": vectors_by_mode,
            "core": core_entries,
        }
        return Description(data, sections)

    def charts(self, model: TuckerModel) -> list[Chart]:
        """Return a chart of how the norms of the core's slices fall off in each mode."""
        core_shares = _core_shares(model)
        lines = {}
        for mode, (name, rank) in enumerate(zip(model.labels.names, model.ranks, strict=True)):
            norms = np.sqrt(_vector_shares(core_shares, mode))
            lines[name] = Series(range(1, rank + 1), norms.tolist())
        is_nonzero = bool(core_shares.any())  # a logarithmic axis needs a positive value
        return [Chart("the core's slices", "vector", "share of the norm", lines, is_logarithmic=is_nonzero)]

    def variables(self, model: TuckerModel) -> dict[str, Variable]:
        """Return the variables, in which each axis of the core shares its dimension with a factor's columns."""
        core = Variable("core", [f"{name}_{self.column}" for name in model.labels.names])
        return super().variables(model) | {"core": core}

    def tables(self, model: TuckerModel) -> Tables:
        return {"core": _core_rows(model)}


def _core_shares(model: TuckerModel) -> Matrix:
    """Return each core entry's share of the core's sum of squares. A core of zeros gives zeros."""
    peak = np.abs(model.core).max() or 1  # this is divided out, or the squares could overflow
    squares = (model.core / peak) ** 2
    return np.asarray(squares / (squares.sum() or 1))


def _vector_shares(core_shares: Matrix, mode: int) -> Matrix:
    """Return the share that goes with each vector of a mode, which is the sum over its slice of the core."""
    return np.asarray(unfolded(core_shares, mode).sum(axis=1))


def _largest_core_entries(model: TuckerModel, core_shares: Matrix, count: int) -> list[dict[str, Any]]:
    """Return the `count` largest entries of the core, each with the numbers from 1 of the vectors that it joins."""
    flat_indices = np.argsort(-core_shares, axis=None, kind="stable")[:count]
    entries = []
    for cell in zip(*np.unravel_index(flat_indices, model.ranks), strict=True):
        numbers = [int(index) + 1 for index in cell]
        entries.append({"vectors": numbers, "value": float(model.core[cell]), "share": float(core_shares[cell])})
    return entries


def _core_rows(model: TuckerModel) -> Iterator[tuple[object, ...]]:
    """Yield a header, and then each entry of the core after its indices, which count from 1."""
    yield *(f"vector of mode {mode + 1}" for mode in range(len(model.ranks))), "value"
    for cell, value in np.ndenumerate(model.core):
        yield *(index + 1 for index in cell), float(value)
