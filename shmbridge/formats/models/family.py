"""Define what a family of models tells the code that stores, describes, plots and exports its models."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from shmbridge.formats.models.entries import entries_in_words, largest_entries
from shmbridge.tensor import Fitted, Matrix

ModelT = TypeVar("ModelT", bound=Fitted)
Tables = dict[str, Iterable[Sequence[object]]]  # The rows of each table, with the header first, by its file's stem.

# By default a plot shows this many columns of each factor. They are ordered by size, so the first say the most.
_MOST_PLOTTED_VECTORS = 5


class Section(NamedTuple):
    """A Section is a table for people to read, under a heading that may be empty."""

    heading: str
    rows: Sequence[Sequence[object]]


class Description(NamedTuple):
    """A Description is what `show` says of a model: `data` for its JSON, and `sections` for people."""

    data: dict[str, Any]
    sections: list[Section]


class Series(NamedTuple):
    """A Series is the points of one line in a chart."""

    x: Sequence[Any]
    y: Sequence[float]


class Chart(NamedTuple):
    """A Chart is a panel of lines at the top of a model's plot."""

    title: str
    x_label: str
    y_label: str
    lines: Mapping[str, Series]  # Each is under its name in the legend, or under "" if it needs none.
    is_logarithmic: bool = False  # This concerns the y axis.


class Variable(NamedTuple):
    """A Variable says how one of a model's arrays appears in an xarray Dataset."""

    name: str
    dimensions: Sequence[str | None]  # A name for each axis, or None to drop an axis of length 1.


class Family(Generic[ModelT]):
    """A Family is the record of one kind of model, such as CP.

    A subclass sets the first four attributes. Everything else has a default that needs only the model's factors.
    """

    name: str
    model_type: type[ModelT]
    code: int  # The family's number in the protocol.
    marker_array: str  # The name of an array that no other family has, by which a file shows its family.

    column = "vector"  # What a column of a factor is called.
    can_be_guess = False  # Whether a fit can start from such a model, which must then have `rearranged`.
    text_format: str | None = None  # The name of a writer of text that can hold such a model, if there is one.
    # Under the name of another library, a function that takes its module and a model, and returns its own object.
    exports: Mapping[str, Callable[[Any, Any], Any]] = {}

    def standard(self, model: ModelT) -> ModelT:
        """Return the model in the form in which it is shown."""
        return model

    def size(self, model: ModelT) -> str:
        """Return the model's size in words, such as "ranks 3, 4, 2"."""
        ranks = [str(factor.shape[1]) for factor in model.factors]
        return f"ranks {', '.join(ranks)}"

    def quality(self, model: ModelT) -> dict[str, str]:
        """Return lines for people on how good the model is, by their keys. They join those that its method reports."""
        return {}

    def describe(self, model: ModelT, top: int) -> Description:
        """Describe the model by the `top` largest entries of its columns. By default, only the first are shown."""
        first_vectors = {name: largest_entries(model, mode, 0, top) for mode, name in enumerate(model.labels.names)}
        rows = [("", name, entries_in_words(entries)) for name, entries in first_vectors.items()]
        return Description({"first_vectors": first_vectors}, [Section(f"{self.column} 1", rows)])

    def column_titles(self, model: ModelT) -> list[str]:
        """Return a title for each column of the factors that a plot is to show, from the first on."""
        columns = max(factor.shape[1] for factor in model.factors)
        return [f"{self.column} {column + 1}" for column in range(min(columns, _MOST_PLOTTED_VECTORS))]

    def slice_figures(self, model: ModelT) -> dict[str, list[Matrix]]:
        """Return the figures that a plot shows below the factors, by title.

        Each has a vector for each mode, with a number or NaN for each slice.
        """
        return {}

    def charts(self, model: ModelT) -> list[Chart]:
        """Return the charts that a plot shows above the factors, beside those of the fit."""
        return []

    def variables(self, model: ModelT) -> dict[str, Variable]:
        """Return how the model's arrays appear in xarray, under the names that they have in `arrays`."""
        mode_by_identity = {id(factor): name for name, factor in zip(model.labels.names, model.factors, strict=True)}
        variables = {}
        for key, array in model.arrays().items():
            if mode_name := mode_by_identity.get(id(array)):
                variables[key] = Variable(f"factor_{mode_name}", [mode_name, f"{mode_name}_{self.column}"])
            else:
                variables[key] = Variable(key, [f"{key}_axis_{axis}" for axis in range(array.ndim)])
        return variables

    def tables(self, model: ModelT) -> Tables:
        """Return the tables that are saved for a spreadsheet beside the factors."""
        return {}
