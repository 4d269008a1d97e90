"""This module has the record of the family of CP models."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shmbridge.formats.models.entries import entries_in_words, largest_entries
from shmbridge.formats.models.family import Description, Family, Section, Tables, Variable
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.models.cancelling import cancelling
from shmbridge.tensor.models.cp import CP
from shmbridge.tensor.models.diagnostics import (
    Diagnostics,
    as_percent,
    core_in_words,
    has_spare_component,
    leverages,
    telling_core,
)
from shmbridge.tensor.models.undetermined import undetermined

# A plot shows at most this many components. Each has a row of about an inch, and more would be too tall to read.
_MOST_PLOTTED_COMPONENTS = 32


def _as_pyttb(pyttb: Any, model: Model) -> Any:
    factors = [np.array(factor, order="F") for factor in model.factors]
    return pyttb.ktensor(factors, model.weights.copy())


def _as_tensorly(tensorly: Any, model: Model) -> Any:
    factors = [tensorly.tensor(factor) for factor in model.factors]
    return tensorly.cp_tensor.CPTensor((tensorly.tensor(model.weights), factors))


class CpFamily(Family[Model]):
    """CpFamily is the family of CP models, which are shown component by component."""

    name = CP
    model_type = Model
    code = 1
    marker_array = "weights"
    column = "component"
    can_be_guess = True
    text_format = "ktensor"
    exports = {"pyttb": _as_pyttb, "tensorly": _as_tensorly}  # noqa: RUF012 (a Mapping)

    def standard(self, model: Model) -> Model:
        return model.normalized()

    def size(self, model: Model) -> str:
        return f"rank {model.rank}"

    def quality(self, model: Model) -> dict[str, str]:
        """Return the share that the model explains, and its core consistency where that tells something."""
        diagnostics = model.diagnostics
        if not diagnostics:
            return {}
        is_least_squares = not model.is_ours or model.report["settings"].get("loss", "gaussian") == "gaussian"
        spread = "variance" if is_least_squares else "deviance"
        lines = {"explains": f"{as_percent(diagnostics.explained)} of the {spread}"}
        if faded := int(np.count_nonzero(model.weights == 0)):
            lines["explains"] += f", with {model.rank - faded} of its components; the others have faded to zero"
        consistency = telling_core(diagnostics.core_consistency, diagnostics.weakest)
        if consistency is not None and is_least_squares and len(model.shape) > 2:
            lines["core"] = f"consistency {core_in_words(consistency)} of 100"
            if has_spare_component(consistency, diagnostics.weakest):
                lines["core"] += f", and one component adds only {diagnostics.weakest:.3%}, so the rank may be too high"
        return lines

    def describe(self, model: Model, top: int) -> Description:
        """Describe each component by its weight and its `top` largest entries, and list the `top` worst slices."""
        components = _components(model, top)
        data: dict[str, Any] = {"rank": model.rank, "components": components}
        sections = [
            _component_section(number, component)
            for number, component in enumerate(components, start=1)
            if component["weight"]
        ]
        if diagnostics := model.diagnostics:
            worst = {name: diagnostics.slices(mode)[:top] for mode, name in enumerate(model.labels.names)}
            data["explained"] = diagnostics.explained
            data["core_consistency"] = diagnostics.core_consistency
            data["slices"] = {}
            rows = []
            for name, slices in worst.items():
                data["slices"][name] = [each._asdict() for each in slices]
                rows.append(("", name, ", ".join(f"{each.label} ({each.residual:.3g})" for each in slices)))
            sections.append(Section("the slices explained worst, with their residuals over the average", rows))
        return Description(data, sections)

    def column_titles(self, model: Model) -> list[str]:
        count = np.clip(np.count_nonzero(model.weights), 1, _MOST_PLOTTED_COMPONENTS)
        return [f"{number}\nweight\n{weight:.4g}" for number, weight in enumerate(model.weights[:count], start=1)]

    def slice_figures(self, model: Model) -> dict[str, list[Matrix]]:
        diagnostics = model.diagnostics
        if not diagnostics:
            return {}
        return {
            "residual": [_residuals(diagnostics, mode, length) for mode, length in enumerate(model.shape)],
            "leverage": [leverages(factor) for factor in model.factors],
        }

    def variables(self, model: Model) -> dict[str, Variable]:
        """Return the variables, in which all factors share one dimension of components."""
        names = model.labels.names
        component = f"{self.column}_" if self.column in names else self.column  # a mode may have that name
        variables = {"weights": Variable("weights", [component])}
        for kind in "factor", "variance":
            for mode, name in enumerate(names):
                variables[f"{kind}_{mode}"] = Variable(f"{kind}_{name}", [name, component])
        for mode, name in enumerate(names):
            variables[f"noise_{mode}"] = Variable(f"noise_{name}", [name])
        offset_dimensions = [None if mode == model.centred_mode else name for mode, name in enumerate(names)]
        variables["offsets"] = Variable("offsets", offset_dimensions)
        present = model.arrays()
        return {key: variable for key, variable in variables.items() if key in present}

    def tables(self, model: Model) -> Tables:
        tables: Tables = {"weights": [("component", "weight"), *enumerate(model.weights.tolist(), start=1)]}
        if model.offsets is not None:
            tables["offsets"] = _offset_rows(model, model.offsets)
        return tables


def _components(model: Model, top: int) -> list[dict[str, Any]]:
    """Return the figures of each component, and its `top` largest entries in each mode, as `show` writes its JSON."""
    unknown = [None] * model.rank
    diagnostics = model.diagnostics
    shares = diagnostics.component_explained if diagnostics else unknown
    agreements = model.report.get("component_agreement") if model.is_ours else None  # only several starts give these
    cancelling_columns = cancelling(model)
    undetermined_columns = undetermined(model)
    figures = zip(model.weights.tolist(), shares, agreements or unknown, strict=False)
    components = []
    for column, (weight, share, agreement) in enumerate(figures):
        entries = {name: largest_entries(model, mode, column, top) for mode, name in enumerate(model.labels.names)}
        components.append(
            {
                "weight": weight,
                "explained": share,
                "agreement": agreement,
                "cancels": column in cancelling_columns,
                "determined": column not in undetermined_columns,
                "modes": entries,
            }
        )
    return components


def _component_section(number: int, component: dict[str, Any]) -> Section:
    """Return one of the `_components` for people to read."""
    heading = f"component {number}: weight {component['weight']:.6g}"
    if component["explained"] is not None:
        heading += f", explains {component['explained']:z.1%}"
    if component["agreement"] is not None:
        heading += f", agreement {component['agreement']:.2f}"
    if component["cancels"]:
        heading += ", mostly cancelled by others"
    if not component["determined"]:
        heading += ", not determined by the data"
    return Section(heading, [("", name, entries_in_words(entries)) for name, entries in component["modes"].items()])


def _residuals(diagnostics: Diagnostics, mode: int, length: int) -> Matrix:
    """Return the residual of each slice of a mode, or NaN for a slice that the diagnostics do not list."""
    residuals = np.full(length, np.nan)
    for each in diagnostics.slices(mode):
        residuals[each.position] = each.residual
    return residuals


def _offset_rows(model: Model, offsets: Matrix) -> Iterator[tuple[object, ...]]:
    """Yield a header, and then each offset with its labels in the modes that were not centred."""
    labels = model.labels
    modes = [mode for mode in range(len(model.shape)) if mode != model.centred_mode]
    yield "offset", *(labels.names[mode] for mode in modes)
    for cell, offset in np.ndenumerate(offsets):
        yield float(offset), *(labels.text(mode, cell[mode]) for mode in modes)
