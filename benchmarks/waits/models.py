"""These cases use a finished CP model. Most floors are the few lines of numpy that give the bare numbers."""

from collections.abc import Iterator

import numpy as np

import shmbridge as sb
from benchmarks.waits.case import START_NUMBA, START_NUMPY, START_PLOTS, Case, shmbridge
from benchmarks.waits.files import numpy_archive, read, to_disk
from benchmarks.waits.inputs import Input, Inputs


def cases(inputs: Inputs) -> Iterator[Case]:
    arrays = inputs.small_array, inputs.large_array
    tables = inputs.small_table, inputs.large_table
    for given in *arrays, *tables:
        yield Case("predict", "Python", given, predict, {"numpy": numpy_predict})
        yield Case("intervals", "Python", given, intervals, {"numpy, twice": (numpy_predict, numpy_predict)})
        yield Case("transform", "Python", given, transform, {"numpy lstsq": numpy_transform})
        yield Case("diagnose", "Python", given, diagnose, {"numpy residuals": numpy_residuals})
        yield Case("worst_cells", "Python", given, worst_cells, {"numpy residuals": numpy_residuals})
        yield Case("save_model", "Python", given, save, {"numpy and fsync": numpy_save})
        yield Case("load_model", "Python", given, load, {"numpy": numpy_archive("model.npz")})
    for given in arrays:
        yield Case("transform one slice", "Python", given, transform_slice, {"numpy lstsq": numpy_transform_slice})
        yield Case("rebuild", "Python", given, lambda given: given.model[...], {"numpy": numpy_rebuild})
    for given in tables:
        yield Case("predict a table", "Python", given, predict_table, {"pandas and numpy": pandas_predict})
        yield Case("save_factors", "Python", given, save_factors, {"pandas": pandas_factors})
    for given in inputs.small_array, inputs.large_table:
        judging = START_NUMBA, load, read("npz")
        yield Case("save_plot", "Python", given, plot, {"matplotlib, as many panels": matplotlib_plot})
        yield Case("show", "command", given, show, {"start + Python": (START_NUMPY, load)})
        yield Case("show --plot", "command", given, show_plot, {"start + Python": (START_PLOTS, load, plot)})
        yield Case("show --worst", "command", given, show_worst, {"start + Python": (*judging, diagnose, worst_cells)})
        yield Case("score", "command", given, score, {"start + Python": (*judging, transform)})


def predict(given: Input) -> object:
    return given.model.predict(given.cells)


def predict_table(given: Input) -> object:
    return given.model.predict(given.raw)


def intervals(given: Input) -> object:
    return given.model.predict(given.cells, interval=0.9)


def transform(given: Input) -> object:
    return given.model.transform(given.x, 0)


def transform_slice(given: Input) -> object:
    return given.model.transform(given.raw[0], 0)


def diagnose(given: Input) -> object:
    return sb.diagnose(given.model, given.x)


def worst_cells(given: Input) -> object:
    return sb.worst_cells(given.model, given.x)


def save(given: Input) -> None:
    sb.save_model(given.model, given.output("npz"))


def load(given: Input) -> object:
    return sb.load_model(given.file("model.npz"))


def save_factors(given: Input) -> None:
    sb.save_factors(given.model, given.output("factors"))


def plot(given: Input) -> None:
    sb.save_plot(given.model, given.output("png"))


def show(given: Input, *more: object) -> None:
    shmbridge("show", given.file("model.npz"), *more)


def show_plot(given: Input) -> None:
    show(given, "--plot", given.output("png"))


def show_worst(given: Input) -> None:
    show(given, "--worst", given.file("npz"))


def score(given: Input) -> None:
    shmbridge("score", given.file("model.npz"), given.file("npz"), "--mode", 0)


def _numpy_values(model: sb.Model, cells: object) -> np.ndarray:
    products = model.factors[0].take(cells[0], axis=0)
    for factor, indices in zip(model.factors[1:], cells[1:], strict=True):
        products *= factor.take(indices, axis=0)
    return products @ model.weights


def numpy_predict(given: Input) -> object:
    return _numpy_values(given.model, given.cells)


def pandas_predict(given: Input) -> object:
    """Number each column's labels, and take those rows of the factors. No label is looked up, and no time is binned."""
    columns = [given.raw[mode.partition(":")[0]] for mode in given.modes]
    cells = [column.factorize()[0] % length for column, length in zip(columns, given.x.shape, strict=True)]
    return _numpy_values(given.model, cells)


def _design(model: sb.Model) -> np.ndarray:
    """Return the Khatri-Rao product of a three-way model's last two factors, with its weights."""
    _, second, third = model.factors
    return (second[:, None] * model.weights * third).reshape(-1, model.rank)


def numpy_rebuild(given: Input) -> np.ndarray:
    return (given.model.factors[0] @ _design(given.model).T).reshape(given.x.shape)


def numpy_residuals(given: Input) -> object:
    """Sum the stored cells' squared errors by slice."""
    if not given.modes:
        squares = np.square(given.raw - numpy_rebuild(given))
        return squares.sum(axis=(1, 2)), squares.sum(axis=(0, 2)), squares.sum(axis=(0, 1))
    squares = np.square(given.x.values - _numpy_values(given.model, given.x.coords))
    return [np.bincount(indices, squares) for indices in given.x.coords]


def numpy_transform(given: Input) -> object:
    """Solve the normal equations of the first mode, without scores."""
    model = given.model
    _, second, third = model.factors
    gram = (second.T @ second) * (third.T @ third) * np.outer(model.weights, model.weights)
    if not given.modes:
        return np.linalg.lstsq(gram, (given.raw.reshape(len(given.raw), -1) @ _design(model)).T)
    rows, second_rows, third_rows = given.x.coords
    products = second.take(second_rows, axis=0) * third.take(third_rows, axis=0) * given.x.values[:, None]
    sums = np.add.reduceat(products, np.flatnonzero(np.diff(rows, prepend=-1)))
    return np.linalg.lstsq(gram, (sums * model.weights).T)


def numpy_transform_slice(given: Input) -> object:
    return np.linalg.lstsq(_design(given.model), given.raw[0].ravel())


def numpy_save(given: Input) -> None:
    np.savez(given.output("npz"), given.model.weights, *given.model.factors)
    to_disk(given.output("npz"))


def pandas_factors(given: Input) -> None:
    for mode in range(len(given.x.shape)):
        given.model.to_pandas(mode).to_csv(given.output("csv"))


def matplotlib_plot(given: Input) -> None:
    """Draw each column of each factor as a line, in a grid with the two rows that our plot has for diagnostics."""
    from matplotlib.figure import Figure

    model = given.model
    figure = Figure(figsize=(4 * len(model.shape), model.rank + 2))
    for component, row in enumerate(figure.subplots(model.rank + 2, len(model.shape))):
        for factor, panel in zip(model.factors, row, strict=True):
            panel.plot(factor[:, component % model.rank])
    figure.savefig(given.output("png"))
