"""Initial factors: a caller's model, or random rows that do not depend on which proc draws them."""

from collections.abc import Iterator

import numpy as np

from shmbridge.kernels.cpu.threads import even_spans
from shmbridge.solvers.factors import Factors
from shmbridge.tensor.model import Matrix, Model

_CHUNK = 1 << 17  # entries drawn at a time


def fill_random(factors: Factors, seed: int) -> None:
    for mode, (start, stop) in enumerate(factors.window):
        for first, chunk in _random_rows(seed, mode, start, stop, factors.rank):
            factors.of(mode)[first - start : first - start + len(chunk), : factors.rank] = chunk


def random_grams(factors: Factors, seed: int) -> Matrix:
    """Of the whole factors, rows that no proc holds included."""
    team = factors.team
    grams = np.zeros((len(factors.shape), factors.rank, factors.rank))
    for mode, length in enumerate(factors.shape):
        for _, chunk in _random_rows(seed, mode, *even_spans(0, length, team.size)[team.proc], factors.rank):
            grams[mode] += chunk.T @ chunk
    return team.sum(grams)


def _random_rows(seed: int, mode: int, start: int, stop: int, rank: int) -> Iterator[tuple[int, Matrix]]:
    bits = np.random.PCG64([seed, mode])
    bits.advance(start * rank)  # one draw makes one entry
    generator, step = np.random.Generator(bits), max(_CHUNK // rank, 1)
    for first in range(start, stop, step):
        yield first, generator.random((min(step, stop - first), rank))


def fill_from_model(factors: Factors, model: Model | None, with_weights: bool, upright: bool = False) -> Matrix:
    """Hand out proc 0's `model`, and return its Gram matrices. Without its weights, columns peak at 1.

    `upright` flips columns in pairs, which keeps the model, so that as many as possible are positive.
    """
    team = factors.team
    grams = np.zeros((len(factors.shape), factors.rank, factors.rank))
    windows = team.gather(factors.window)
    scales = None if model is None else _column_scales(model, with_weights, upright)
    for mode in range(len(factors.shape)):
        pieces = []
        if model is not None and scales is not None:
            whole = model.factors[mode] * scales[mode]
            grams[mode] = whole.T @ whole
            pieces = [whole[slice(*window[mode])] for window in windows]
        factors.of(mode)[:, : factors.rank] = team.scatter(pieces)
    return team.broadcast(grams)


def _column_scales(model: Model, with_weights: bool, upright: bool) -> Matrix:
    """With weights, each component's size is spread evenly over the modes."""
    peaks = np.array([np.abs(factor).max(axis=0) for factor in model.factors])
    scales: Matrix = 1 / np.where(peaks > 0, peaks, 1)
    if with_weights:
        root = 1 / len(peaks)
        scales *= np.abs(model.weights) ** root * (peaks**root).prod(axis=0)
        scales[0] *= np.sign(model.weights)
    if upright:
        for mode, factor in enumerate(model.factors[1:], start=1):
            scales[[0, mode]] *= np.where(factor.sum(axis=0) < 0, -1, 1)
    return scales
