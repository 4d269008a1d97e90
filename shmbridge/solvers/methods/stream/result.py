"""The model of a stream's steps so far, with its labels and its report."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmbridge.solvers.methods.stream.records import encoded
from shmbridge.solvers.methods.stream.state import State
from shmbridge.solvers.methods.stream.stream import Stream
from shmbridge.tensor import Labels, Matrix, Model
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names
from shmbridge.tensor.models.cancelling import cancelling


def model_of(stream: Stream, report: Mapping[str, Any]) -> Model:
    """Of at least one step. It leaves the stream as it is, so that the answer does not depend on who asked when."""
    state, options = stream.state, stream.options
    (rows, *factors), loss = _narrowed(stream)
    wholes = [np.zeros((catalogue.length, options.rank)) for catalogue in state.catalogues]
    for whole, factor, catalogue in zip(wholes, factors, state.catalogues, strict=False):
        whole[catalogue.used] = factor
    wholes.insert(place := int(options.stream or 0), rows)
    weights = np.full(options.rank, 1 / (state.scale or 1))
    model = Model(weights, wholes, labels=_labels(state, place)).normalized()
    kind = "dense" if state.is_dense else "sparse"
    model.report = {**report, "kind": kind, "shape": list(model.shape), "nnz": state.entries, "iterations": len(rows)}
    model.report |= {"scored_mode": place, "scores": list(state.scores), "skipped": list(state.skipped)}
    model.report |= _figures(stream, loss, math.prod(model.shape))
    if columns := cancelling(model):
        model.report["cancelling"] = columns
    model.stream_state = encoded(state.records())
    return model


def _figures(stream: Stream, loss: float, cells: int) -> dict[str, float]:
    """Estimate how well the model explains all steps, where the stream's sums allow that."""
    options, totals = stream.options, stream.state.totals
    if options.forget < 1 or options.is_sampled or not totals.squares:
        return {}
    if options.loss.is_least_squares:
        return {"fit": 1 - math.sqrt(max(1 + loss / totals.squares, 0))}
    return {"misfit": math.sqrt(max(loss - totals.sum + totals.logs, 0) / cells)}


def _narrowed(stream: Stream) -> tuple[list[Matrix], float]:
    state = stream.state
    summary, rows, loss = state.summary, state.rows.whole(), state.loss
    if folded := stream.window_folded():
        summary, rows, loss = folded.summary, np.vstack([rows @ folded.turn, folded.rows]), loss + folded.loss
    if not rows.size:
        return [np.zeros((len(state.labels), stream.options.rank))], 0.0
    factors, more = stream.folding.narrowed(summary, rows, stream.random())
    return factors, loss + more


def _labels(state: State, place: int) -> Labels:
    """Steps without labels of their own go by their numbers, so that a gap shows."""
    numbers = np.delete(np.arange(state.count), state.skipped).tolist()
    steps = None
    if state.skipped or any(label is not None for label in state.labels):
        steps = [str(number) if label is None else label for number, label in zip(numbers, state.labels, strict=True)]
    names = [catalogue.name for catalogue in state.catalogues]
    if tuple(names) == default_names(len(names)):
        names = [name for mode, name in enumerate(default_names(len(names) + 1)) if mode != place]
    step_name = state.step_name or "step"
    while step_name in names:
        step_name += "s"
    texts, shape = [c.texts for c in state.catalogues], [c.length for c in state.catalogues]
    names.insert(place, step_name)
    texts.insert(place, steps)
    shape.insert(place, len(numbers))
    return Labels(
        tuple(shape), dict(zip(names, texts, strict=True)), state.base, timekeeping.from_data(state.timekeeping)
    )
