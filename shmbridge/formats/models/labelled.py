"""Export a model to pandas and xarray. Labels that are all numbers, or all dates, get those types there."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.formats.models.families import family_of
from shmbridge.on_demand import library
from shmbridge.tensor import Fitted, Labels
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.labels import as_text
from shmbridge.tensor.labels.order import Texts

# A month, a day or a time in ISO's form, without an offset from UTC.
_ISO_TIME = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?)?")
# The figures of a report that become the attributes of a Dataset.
_ATTRIBUTES = ("method", "fit", "loss", "explained", "stop_reason")


def to_pandas(model: Fitted, mode: int | str) -> Any:
    """Return a copy of one factor as a DataFrame, as `Fitted.to_pandas` describes it."""
    pandas = library("pandas")
    mode = model.labels.mode_meant(mode)
    factor = model.factors[mode]
    index = pandas.Index(typed_labels(model.labels, mode), name=model.labels.names[mode])
    columns = pandas.RangeIndex(1, factor.shape[1] + 1, name=family_of(model).column)
    return pandas.DataFrame(factor, index, columns, copy=True)


def to_xarray(model: Fitted) -> Any:
    """Return copies of the model's arrays as a Dataset. Dimensions other than modes count from 1, as in `show`."""
    arrays = model.arrays()
    variables = {}
    coordinates = {}
    for key, variable in family_of(model).variables(model).items():
        dimensions = []
        shape = []
        for dimension, length in zip(variable.dimensions, arrays[key].shape, strict=True):
            if dimension:
                dimensions.append(dimension)
                shape.append(length)
                coordinates[dimension] = np.arange(1, length + 1)
        variables[variable.name] = dimensions, np.array(arrays[key]).reshape(shape)
    for mode, name in enumerate(model.labels.names):
        coordinates[name] = typed_labels(model.labels, mode)
    report = model.report if model.is_ours else {}
    attributes = {key: report[key] for key in _ATTRIBUTES if report.get(key) is not None}
    return library("xarray").Dataset(variables, coordinates, attributes)


def typed_labels(labels: Labels, mode: int) -> NDArray[Any]:
    """Return a mode's labels as integers, floats or times if all are such, and otherwise as texts.

    A mode without labels gives its indices, counted from the base.
    """
    texts = labels[mode]
    if not texts:
        return np.arange(labels.shape[mode]) + labels.base
    typed = _as_numbers(texts, np.int64)
    if typed is None:
        typed = _as_numbers(texts, np.float64)
    if typed is None:
        typed = _as_times(texts)
    return np.array(texts, object) if typed is None else typed


def _as_numbers(texts: Texts, number_type: type) -> NDArray[Any] | None:
    """Return the texts as numbers, or None unless each is written as its number would be. So ``007`` stays text."""
    try:
        numbers: NDArray[Any] = np.array(texts, object).astype(number_type)
    except (ValueError, OverflowError):
        return None
    if not np.isfinite(numbers).all():
        return None
    rewritten = list(map(as_text, numbers.tolist()))
    return numbers if rewritten == list(map(_without_trailing_zeros, texts)) else None


def _without_trailing_zeros(number: str) -> str:
    """Return ``1.50`` as ``1.5``, and ``2.0`` as ``2``."""
    has_plain_decimals = "." in number and "e" not in number
    return number.rstrip("0").removesuffix(".") if has_plain_decimals else number


def _as_times(texts: Texts) -> NDArray[np.datetime64] | None:
    """Return the texts as times without a zone, or None unless all are in ISO's form."""
    # Among bins of local time, only those that the clock shows twice have an offset from UTC, and it is dropped.
    # If every label has one, the offsets are the user's own, and the labels stay text.
    local = [text.removesuffix(dates.offset(text)) if " " in text else text for text in texts]
    all_have_offsets = all(without_offset != text for without_offset, text in zip(local, texts, strict=True))
    if all_have_offsets or not all(map(_ISO_TIME.fullmatch, local)):
        return None
    try:
        return np.array(local, "datetime64[us]")
    except ValueError:
        return None
