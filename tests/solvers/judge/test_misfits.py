import naive
import numpy as np
import pytest
from helpers import from_dense, planted

import shmbridge as sb
from shmbridge.solvers.judge.diagnostics import misfits

TRUTH = planted((14, 12, 10), 3, draw="sparse")
RATES = 5 * naive.full(TRUTH)
MODEL = sb.Model(5 * TRUTH.weights, TRUTH.factors)
COUNTS = np.random.default_rng(0).poisson(RATES).astype(float)
PEAK = np.unravel_index(RATES.argmax(), RATES.shape)
COUNTS[PEAK] = 0  # so the worst cell is not even stored


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_worst_cells_match_brute_force(loss):
    deviance = RATES - COUNTS - COUNTS * np.log((RATES + 1e-10) / np.maximum(COUNTS, 1))
    excess = (COUNTS - RATES) ** 2 if loss == "gaussian" else deviance
    worst = sb.worst_cells(MODEL, from_dense(COUNTS), 30, loss=loss)
    assert [cell.excess for cell in worst] == pytest.approx(np.sort(excess, axis=None)[:-31:-1])
    assert worst[0][:4] == (PEAK, tuple(map(str, PEAK)), 0, pytest.approx(RATES.max()))


def test_a_large_tensors_zeros_are_sought_where_components_peak(monkeypatch):
    monkeypatch.setattr(misfits, "CANDIDATES", 100)
    assert sb.worst_cells(MODEL, from_dense(COUNTS))[0].cell == PEAK


def test_unknown_cells_are_never_listed():
    x, hole = from_dense(COUNTS), sb.Missing(np.array(PEAK)[:, None])
    assert PEAK not in [cell.cell for cell in sb.worst_cells(MODEL, x, missing=hole)]
    assert all(cell.value for cell in sb.worst_cells(MODEL, x, 100, missing="unlisted"))
    with pytest.raises(sb.InputError, match="give the same `missing`"):
        sb.worst_cells(sb.decompose(x, 3, missing=hole, max_iters=1), x)


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_dense_tensors_worst_cells_are_found_across_its_tiles(order, monkeypatch):
    monkeypatch.setattr(misfits, "CHUNK_LENGTH", 50)
    random = np.random.default_rng(1)
    weights = random.integers(3, size=COUNTS.shape).astype(float)
    is_hidden = np.quantile((COUNTS - RATES) ** 2, 0.9) < (COUNTS - RATES) ** 2
    is_nan = random.random(COUNTS.shape) < 0.1
    x = np.array(np.where(is_nan, np.nan, COUNTS), order=order)
    missing = sb.Missing(np.array(np.nonzero(is_hidden)), nan=True)
    worst = sb.worst_cells(MODEL, x, 7, missing=missing, cell_weights=weights)
    excess = (COUNTS - RATES) ** 2 * weights * ~(is_hidden | is_nan)
    assert [np.ravel_multi_index(cell.cell, x.shape) for cell in worst] == np.argsort(-excess, axis=None)[:7].tolist()
