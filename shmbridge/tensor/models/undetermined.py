"""Name the components of a CP model that its data do not determine."""

from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted


def undetermined(model: Fitted) -> list[int]:
    """Return the numbers, from 0, of the components that still drifted when the fit had nothing left to gain."""
    marks = model.report.get("component_determined") if model.is_ours else None
    if not (isinstance(model, Model) and isinstance(marks, list) and len(marks) == model.rank):
        return []  # A report can be edited, or be carried over to another model.
    return [column for column, is_determined in enumerate(marks) if not is_determined]


def undetermined_in_words(model: Fitted) -> str | None:
    """Return a clause that names those components, counting from 1, or None if there are none."""
    numbers = [str(column + 1) for column in undetermined(model)]
    if not numbers:
        return None
    *others, last = numbers
    if not others:
        return f"the data do not determine component {last}"
    if len(numbers) == len(model.report["component_determined"]):
        return "the data determine the components' sum, but none of them by itself"
    return f"the data do not determine components {', '.join(others)} and {last}"
