"""Build the model of a stream's steps so far, with its labels and its report."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmbridge.solvers.methods.stream.state.records import encoded
from shmbridge.solvers.methods.stream.state.state import StreamState
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Labels, Matrix, Model
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names
from shmbridge.tensor.models.cancelling import cancelling


def model_of(stream: Stream, report: Mapping[str, Any]) -> Model:
    """Return the model of a stream that has taken at least one step. Its report extends the given `report`.

    The stream is left as it is, so that a later model does not depend on how often one was asked for.
    """
    state = stream.state
    rank = stream.options.rank
    step_mode = int(stream.options.stream or 0)
    (step_rows, *used_rows), loss = _narrowed(stream)
    factors = [np.zeros((catalogue.length, rank)) for catalogue in state.catalogues]
    for mode, rows in enumerate(used_rows):
        factors[mode][state.catalogues[mode].used] = rows
    factors.insert(step_mode, step_rows)
    weights = np.full(rank, 1 / (state.scale or 1))
    model = Model(weights, factors, labels=_labels(state, step_mode)).normalized()
    model.report = {
        **report,
        "kind": "dense" if state.is_dense else "sparse",
        "shape": list(model.shape),
        "nnz": state.entries,
        "iterations": len(step_rows),
        "scored_mode": step_mode,
        "scores": list(state.scores),
        "skipped": list(state.skipped),
        **_figures(stream, loss, math.prod(model.shape)),
    }
    if columns := cancelling(model):
        model.report["cancelling"] = columns
    model.stream_state = encoded(state.records())
    return model


def _figures(stream: Stream, loss: float, cells: int) -> dict[str, float]:
    """Estimate how well a model with this `loss` explains all steps, where the stream's totals allow that."""
    options = stream.options
    totals = stream.state.totals
    if options.forget < 1 or options.is_sampled or not totals.squares:
        return {}
    excess = max(loss - stream.fit.fitter.least_loss_in_closed_form(totals), 0)
    if options.loss.is_least_squares:
        return {"fit": 1 - math.sqrt(excess / totals.squares)}
    return {"misfit": math.sqrt(excess / cells)}


def _narrowed(stream: Stream) -> tuple[list[Matrix], float]:
    """Return factors of the rank that was asked for, with the steps' first, and an estimate of their loss.

    They cover the waiting steps too. If every step was all zeros, the steps' factor is the only one.
    """
    state = stream.state
    summary = state.summary
    rows = state.rows.whole()
    loss = state.loss
    if refit := stream.fit.refit_of_waiting_steps():
        summary = refit.summary
        rows = np.vstack([rows @ refit.change_of_basis, refit.rows])
        loss += refit.loss
    if not rows.size:
        return [np.zeros((len(state.labels), stream.options.rank))], 0.0
    factors, added_loss = stream.fit.fitter.narrowed(summary, rows, stream.fit.random())
    return factors, loss + added_loss


def _labels(state: StreamState, step_mode: int) -> Labels:
    """Return the labels of all modes, with those of the steps as mode `step_mode`."""
    names = [catalogue.name for catalogue in state.catalogues]
    texts = [catalogue.texts for catalogue in state.catalogues]
    shape = [catalogue.length for catalogue in state.catalogues]
    if tuple(names) == default_names(len(names)):  # these hold the modes' numbers, which the steps' mode shifts
        names = [name for mode, name in enumerate(default_names(len(names) + 1)) if mode != step_mode]
    step_name = state.step_name or "step"
    while step_name in names:
        step_name += "s"
    names.insert(step_mode, step_name)
    texts.insert(step_mode, _step_texts(state))
    shape.insert(step_mode, len(state.labels))
    texts_by_name = dict(zip(names, texts, strict=True))
    return Labels(tuple(shape), texts_by_name, state.base, timekeeping.from_data(state.timekeeping))


def _step_texts(state: StreamState) -> list[str] | None:
    """Return the steps' labels, or None if they need none. A step without one goes by its number, so that gaps show."""
    if not state.skipped and all(label is None for label in state.labels):
        return None
    numbers = np.delete(np.arange(state.step_count), state.skipped).tolist()
    return [str(number) if label is None else label for number, label in zip(numbers, state.labels, strict=True)]
