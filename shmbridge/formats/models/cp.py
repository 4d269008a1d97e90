"""The family of CP models."""

from typing import Any

import numpy as np

from shmbridge.formats.models.family import Description, Family, TableRows, in_words, largest
from shmbridge.tensor import Model
from shmbridge.tensor.models import cancelling

MOST_COMPONENTS = 32  # in a plot


def _ktensor(pyttb: Any, model: Model) -> Any:
    return pyttb.ktensor([np.array(factor, order="F") for factor in model.factors], model.weights.copy())


def _cp_tensor(tensorly: Any, model: Model) -> Any:
    return tensorly.cp_tensor.CPTensor((tensorly.tensor(model.weights), list(map(tensorly.tensor, model.factors))))


class Cp(Family[Model]):
    name, model_type, code, mark = "CP", Model, 1, "weights"
    column, text_format, exports = "component", "ktensor", {"pyttb": _ktensor, "tensorly": _cp_tensor}

    def standard(self, model: Model) -> Model:
        return model.normalized()

    def size(self, model: Model) -> str:
        return f"rank {model.rank}"

    def describe(self, model: Model, top: int) -> Description:
        """Each component's weight, and in each mode its largest entries by label."""
        agreements = (model.is_ours and model.report.get("component_agreement")) or [None] * model.rank
        cancels = cancelling.cancelling(model)
        description = Description({"rank": model.rank, "components": []}, [])
        for column, (weight, agreement) in enumerate(zip(model.weights.tolist(), agreements, strict=False)):
            modes = {name: largest(model, mode, column, top) for mode, name in enumerate(model.labels.names)}
            description.data["components"].append(
                {"weight": weight, "agreement": agreement, "cancels": column in cancels, "modes": modes}
            )
            heading = f"component {column + 1}: weight {weight:.6g}"
            heading += "" if agreement is None else f", agreement {agreement:.2f}"
            heading += ", mostly cancelled by others" * (column in cancels)
            description.sections.append((heading, [("", name, in_words(entries)) for name, entries in modes.items()]))
        return description

    def column_titles(self, model: Model) -> list[str]:
        return [f"{number}\nweight\n{weight:.4g}" for number, weight in enumerate(model.weights[:MOST_COMPONENTS], 1)]

    def tables(self, model: Model) -> dict[str, TableRows]:
        return {"weights": [("component", "weight"), *enumerate(model.weights.tolist(), start=1)]}
