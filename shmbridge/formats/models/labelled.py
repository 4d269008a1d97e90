"""A model as pandas and xarray have it. Labels that are all numbers or all dates become such."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from shmbridge.formats.models.families import family_of
from shmbridge.on_demand import library
from shmbridge.tensor import Fitted, Labels
from shmbridge.tensor.labels import dates
from shmbridge.tensor.labels.labels import as_text

_ISO = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?)?")


def typed(labels: Labels, mode: int) -> np.ndarray[Any, Any]:
    """``007`` stays text, since no number would be written so."""
    if not (texts := labels[mode]):
        return np.arange(labels.shape[mode]) + labels.base
    for kind in np.int64, np.float64:
        with suppress(ValueError, OverflowError):
            numbers = np.array(texts, object).astype(kind)
            written = (
                text.rstrip("0").removesuffix(".") if "." in text and "e" not in text else text for text in texts
            )
            if np.isfinite(numbers).all() and list(written) == list(map(as_text, numbers.tolist())):
                return numbers
    clocks = [text.removesuffix(dates.offset(text)) if " " in text else text for text in texts]
    if all(map(str.__ne__, clocks, texts)):  # in bins, only the times that the clock shows twice have offsets
        clocks = list(texts)
    with suppress(ValueError):
        if all(map(_ISO.fullmatch, clocks)):
            return np.array(clocks, "M8[us]")
    return np.array(texts, object)


def to_pandas(model: Fitted, mode: int | str) -> Any:
    pandas, labels = library("pandas"), model.labels
    factor = model.factors[number := labels.mode_meant(mode)]
    columns = pandas.RangeIndex(1, factor.shape[1] + 1, name=family_of(model).column)
    return pandas.DataFrame(factor, pandas.Index(typed(labels, number), name=labels.names[number]), columns, copy=True)


def to_xarray(model: Fitted) -> Any:
    """A factor is named ``factor_`` and its mode. Components count from 1, as `show` has them."""
    labels, arrays = model.labels, {}
    for key, (name, axes) in family_of(model).axes(model).items():
        array = model.arrays()[key]
        kept = [axis for axis in axes if axis]
        arrays[name] = (
            kept,
            np.array(array).reshape([length for length, axis in zip(array.shape, axes, strict=True) if axis]),
        )
    coordinates = {
        axis: np.arange(1, size + 1)
        for axes, array in arrays.values()
        for axis, size in zip(axes, array.shape, strict=True)
    }
    coordinates |= {name: typed(labels, mode) for mode, name in enumerate(labels.names)}
    figures = (
        {key: model.report.get(key) for key in ("method", "fit", "loss", "explained", "stop_reason")}
        if model.is_ours
        else {}
    )
    return library("xarray").Dataset(
        arrays, coordinates, {key: value for key, value in figures.items() if value is not None}
    )
