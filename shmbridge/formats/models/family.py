"""What a family of models is, to the code that stores, describes, plots and exports them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shmbridge.tensor import Fitted, Matrix

ModelT = TypeVar("ModelT", bound=Fitted)
Axes = dict[str, tuple[str, list[str | None]]]
Tables = dict[str, Iterable[Sequence[object]]]

MOST_VECTORS = 5  # of each factor, in a plot


class Section(NamedTuple):
    """A Section is a table for people to read, under a heading that may be empty."""

    heading: str
    rows: Sequence[Sequence[object]]


class Description(NamedTuple):
    data: dict[str, Any]  # for programs
    sections: list[Section]  # for people


class Chart(NamedTuple):
    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, tuple[Sequence[Any], Sequence[float]]]  # x and y, by their name in a legend if they have one
    is_logarithmic: bool = False


class Family(Generic[ModelT]):
    """A subclass sets the first four attributes. Every other has a default that needs only the model's factors."""

    name: str
    model_type: type[ModelT]  # which names its arrays
    code: int  # in the protocol
    mark: str  # the name of an array that no other family has

    column = "vector"  # what a factor's column is called
    can_be_guess = False  # whether a fit can start from such a model, which must then have `rearranged`
    text_format: str | None = None  # the writer that holds it, beside npz
    exports: Mapping[str, Callable[[Any, Any], Any]] = {}  # by library: from its module and a model, to its object

    def standard(self, model: ModelT) -> ModelT:
        """The form in which it is shown."""
        return model

    def size(self, model: ModelT) -> str:
        return f"ranks {', '.join(str(factor.shape[1]) for factor in model.factors)}"

    def quality(self, model: ModelT) -> dict[str, str]:
        """Lines for people, beside what its method reports."""
        return {}

    def describe(self, model: ModelT, top: int) -> Description:
        """With the `top` entries of its columns."""
        firsts = {name: largest(model, mode, 0, top) for mode, name in enumerate(model.labels.names)}
        rows = [("", name, in_words(entries)) for name, entries in firsts.items()]
        return Description({"first_vectors": firsts}, [Section(f"{self.column} 1", rows)])

    def column_titles(self, model: ModelT) -> list[str]:
        """Of those that a plot shows."""
        count = min(max(factor.shape[1] for factor in model.factors), MOST_VECTORS)
        return [f"{self.column} {number + 1}" for number in range(count)]

    def by_slice(self, model: ModelT) -> dict[str, list[Matrix]]:
        """Below the columns in a plot: by title, a number for each index of each mode, or NaN."""
        return {}

    def charts(self, model: ModelT) -> list[Chart]:
        """Above the columns in a plot."""
        return []

    def axes(self, model: ModelT) -> Axes:
        """For xarray, by the model's arrays: a name, and one for each axis, or None to leave that out."""
        names, axes = {id(factor): name for name, factor in zip(model.labels.names, model.factors, strict=True)}, Axes()
        for key, array in model.arrays().items():
            if name := names.get(id(array)):
                axes[key] = f"factor_{name}", [name, f"{name}_{self.column}"]
            else:
                axes[key] = key, [f"{key}_axis_{axis}" for axis in range(array.ndim)]
        return axes

    def tables(self, model: ModelT) -> Tables:
        """For a spreadsheet, beside the factors: by the file's stem, with the header first."""
        return {}


def leading(column: Matrix, count: int) -> list[int]:
    """Return the indices of the largest entries in size, without those under a hundredth of the first."""
    sizes = np.abs(column)
    return [index for index in np.argsort(-sizes, kind="stable")[:count].tolist() if sizes[index] > sizes.max() / 100]


def largest(model: Fitted, mode: int, column: int, top: int) -> list[dict[str, Any]]:
    values = model.factors[mode][:, column]
    return [{"label": model.labels.text(mode, index), "value": float(values[index])} for index in leading(values, top)]


def in_words(entries: list[dict[str, Any]]) -> str:
    return ", ".join(f"{entry['label']} ({entry['value']:.2g})" for entry in entries)
