"""The family of CP models."""

from itertools import chain
from typing import Any

import numpy as np

from shmbridge.formats.models.family import Axes, Description, Family, Section, Tables, in_words, largest
from shmbridge.tensor import Matrix, Model
from shmbridge.tensor.models import cancelling
from shmbridge.tensor.models.cp import CP
from shmbridge.tensor.models.diagnostics import as_percent, core_in_words, has_spare_component, leverages, telling_core

MOST_COMPONENTS = 32  # in a plot


def _ktensor(pyttb: Any, model: Model) -> Any:
    return pyttb.ktensor([np.array(factor, order="F") for factor in model.factors], model.weights.copy())


def _cp_tensor(tensorly: Any, model: Model) -> Any:
    return tensorly.cp_tensor.CPTensor((tensorly.tensor(model.weights), list(map(tensorly.tensor, model.factors))))


class Cp(Family[Model]):
    name, model_type, code, mark = CP, Model, 1, "weights"
    column, text_format, exports = "component", "ktensor", {"pyttb": _ktensor, "tensorly": _cp_tensor}
    can_be_guess = True

    def standard(self, model: Model) -> Model:
        return model.normalized()

    def size(self, model: Model) -> str:
        return f"rank {model.rank}"

    def quality(self, model: Model) -> dict[str, str]:
        if not (found := model.diagnostics):
            return {}
        loss = model.report["settings"].get("loss", "gaussian") if model.is_ours else "gaussian"
        lines = {"explains": f"{as_percent(found.explained)} of the {'variance' if loss == 'gaussian' else 'deviance'}"}
        if faded := int(np.count_nonzero(model.weights == 0)):
            lines["explains"] += f", with {model.rank - faded} of its components; the others have faded to zero"
        core = telling_core(found.core_consistency, found.weakest)
        if core is not None and loss == "gaussian" and len(model.shape) > 2:
            lines["core"] = f"consistency {core_in_words(core)} of 100"
            if has_spare_component(core, found.weakest):
                lines["core"] += f", and one component adds only {found.weakest:.3%}, so the rank may be too high"
        return lines

    def describe(self, model: Model, top: int) -> Description:
        """Each component's weight, and in each mode its largest entries by label."""
        agreements = (model.is_ours and model.report.get("component_agreement")) or [None] * model.rank
        cancels = cancelling.cancelling(model)
        description = Description({"rank": model.rank, "components": []}, [])
        shares = found.component_explained if (found := model.diagnostics) else [None] * model.rank
        for column, (weight, share, agreement) in enumerate(
            zip(model.weights.tolist(), shares, agreements, strict=False)
        ):
            modes = {name: largest(model, mode, column, top) for mode, name in enumerate(model.labels.names)}
            figures = {"weight": weight, "explained": share, "agreement": agreement, "cancels": column in cancels}
            description.data["components"].append(figures | {"modes": modes})
            heading = f"component {column + 1}: weight {weight:.6g}"
            heading += "" if share is None else f", explains {share:z.1%}"
            heading += "" if agreement is None else f", agreement {agreement:.2f}"
            heading += ", mostly cancelled by others" * (column in cancels)
            if weight:
                description.sections.append(
                    Section(heading, [("", name, in_words(some)) for name, some in modes.items()])
                )
        if found:
            worst = {name: found.slices(mode)[:top] for mode, name in enumerate(model.labels.names)}
            description.data.update(explained=found.explained, core_consistency=found.core_consistency)
            description.data["slices"] = {name: [each._asdict() for each in some] for name, some in worst.items()}
            rows = [
                ("", name, ", ".join(f"{s.label} ({s.residual:.3g})" for s in some)) for name, some in worst.items()
            ]
            description.sections.append(
                Section("the slices explained worst, with their residuals over the average", rows)
            )
        return description

    def column_titles(self, model: Model) -> list[str]:
        weights = model.weights[: np.clip(np.count_nonzero(model.weights), 1, MOST_COMPONENTS)]
        return [f"{number}\nweight\n{weight:.4g}" for number, weight in enumerate(weights, 1)]

    def by_slice(self, model: Model) -> dict[str, list[Matrix]]:
        if not (found := model.diagnostics):
            return {}
        residuals = [np.full(length, np.nan) for length in model.shape]
        for mode, column in enumerate(residuals):
            for each in found.slices(mode):
                column[each.position] = each.residual
        return {"residual": residuals, "leverage": list(map(leverages, model.factors))}

    def axes(self, model: Model) -> Axes:
        names = model.labels.names
        component = self.column + "_" * (self.column in names)
        axes: Axes = {"weights": ("weights", [component])}
        for kind in "factor", "variance":
            axes |= {f"{kind}_{k}": (f"{kind}_{name}", [name, component]) for k, name in enumerate(names)}
        axes["offsets"] = "offsets", [None if k == model.centred_mode else name for k, name in enumerate(names)]
        return {key: each for key, each in axes.items() if key in model.arrays()}

    def tables(self, model: Model) -> Tables:
        tables: Tables = {"weights": [("component", "weight"), *enumerate(model.weights.tolist(), start=1)]}
        if model.offsets is not None:
            labels, modes = model.labels, [mode for mode in range(len(model.shape)) if mode != model.centred_mode]
            rows = ((float(x), *(labels.text(k, cell[k]) for k in modes)) for cell, x in np.ndenumerate(model.offsets))
            tables["offsets"] = chain([("offset", *(labels.names[mode] for mode in modes))], rows)
        return tables
