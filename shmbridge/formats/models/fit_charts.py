"""Turn a fit's report into charts of how it converged, and of how the ranks that it tried compare."""

from typing import Any

import numpy as np

from shmbridge.formats.models.family import Chart, Series
from shmbridge.tensor import Fitted, Matrix
from shmbridge.tensor.models.diagnostics import with_telling_cores


def fit_charts(model: Fitted, unit: str) -> list[Chart]:
    """Return the charts of the fit that made a model. `unit` is what its history counts, such as "iteration"."""
    measure = "loss" if model.fit is None else "fit"
    charts = _convergence_charts(model.history, measure, unit)
    if sweep := model.report.get("sweep"):
        charts += _rank_charts(with_telling_cores(sweep["ranks"]), measure)
    return charts


def _convergence_charts(history: list[dict[str, Any]], measure: str, unit: str) -> list[Chart]:
    """Return a chart of each iteration's distance from the best `measure`, or no chart if all are the best.

    On its logarithmic scale, a slow tail shows where the fit or the loss itself would look flat.
    """
    values = np.array([entry[measure] for entry in history], float)
    best = np.nanmax(values) if measure == "fit" else np.nanmin(values)
    distances = np.abs(values - best)
    shown = np.flatnonzero(distances > 0)
    if not shown.size:
        return []
    line = Series((shown + 1).tolist(), distances[shown].tolist())
    return [Chart("convergence", unit, f"distance from the best {measure}", {"": line}, is_logarithmic=True)]


def _rank_charts(entries: list[dict[str, Any]], measure: str) -> list[Chart]:
    """Return a chart of how well each rank predicts, and one of how reliable it is if that was measured."""
    ranks = [str(entry["rank"]) for entry in entries]

    def by_rank(key: str) -> Matrix:
        """Return a figure for each rank, with NaN where there is none."""
        return np.array([entry.get(key) for entry in entries], float)

    charts = [Chart("prediction", "rank", f"held-out {measure}", {"": Series(ranks, by_rank("held_out").tolist())})]
    reliability = {
        "match of halves": by_rank("halves"),
        "core consistency": (by_rank("core_consistency") * 0.01).clip(0),  # from 0 to 1, like the match
    }
    lines = {name: Series(ranks, values.tolist()) for name, values in reliability.items() if not np.isnan(values).all()}
    if lines:
        charts.append(Chart("reliability", "rank", "", lines))
    return charts
