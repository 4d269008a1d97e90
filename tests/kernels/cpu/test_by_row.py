"""The kernels that give each factor row a problem of its own agree with solving each row in numpy."""

import naive
import numpy as np
import pytest
from helpers import stacked
from scipy.special import digamma

from shmbridge.kernels.cpu.by_row import gamma_rows
from shmbridge.kernels.cpu.by_row.conjugate import STEPS, improve_rows
from shmbridge.kernels.cpu.by_row.products import sum_moments
from shmbridge.kernels.cpu.by_row.systems import FIRST_RECEIVED, SWEEPS, solve_each
from shmbridge.tensor.part import read_only

SHAPE = 50, 9, 7  # so the stack has mode 1 in its rows 50 to 58, and mode 2 in 59 to 65
NOISE = 0.3
SINGULAR = 1e-12


def problem(rank, counts):
    """Return a stack, its variances, so many cells for each row of mode 0, their starts, and the kernels' constants."""
    random = np.random.default_rng(rank)
    stack = stacked(SHAPE, rank)[0]
    columns = stack.shape[1]
    variances = random.random(stack.shape)
    variances[:, rank:] = 0
    cells = np.column_stack([random.integers(50, 59, counts.sum()), random.integers(59, 66, counts.sum())])
    constants = {"COLUMNS": columns, "OTHERS": 2, "LOOKAHEAD": 4, "SPREADS": True}
    constants["WEIGHTED"] = True
    return stack, variances, read_only(cells.astype(np.uint16)), np.cumsum([0, *counts]), constants


def weights_of(cells):
    return np.sin(cells @ [1, 0.1]) + 0.8  # a few are negative


def moments_of(stack, variances, cells):
    """Return the Gram matrix of the cells' products of rows, with the sum of their expected squares below it."""
    products = stack[cells].prod(axis=1)
    expected_squares = (stack**2 + variances)[cells].prod(axis=1)
    return np.vstack([weights_of(cells) * products.T @ products, weights_of(cells) @ expected_squares])


@pytest.mark.parametrize("rank", [3, 70])
def test_the_moments_of_rows(rank):
    stack, variances, cells, starts, constants = problem(rank, np.arange(50) * 2)
    listed = np.array([40, 0, 3])
    columns = stack.shape[1]
    out = np.ones((3, (columns + 1) * columns))
    sum_moments(out, stack, variances, cells, weights_of(cells), starts, listed, **constants)
    for found, row in zip(out.reshape(3, -1, columns), listed, strict=True):
        expected = moments_of(stack, variances, cells[starts[row] : starts[row + 1]])
        np.testing.assert_allclose(np.triu(found[:-1]), np.triu(expected[:-1]), atol=1e-9)
        np.testing.assert_allclose(found[-1], expected[-1], atol=1e-9)


@pytest.mark.parametrize("rank", [1, 3, 19])
@pytest.mark.parametrize(
    ("kinds", "most_cells"),
    [(np.arange(50) % 3, 40), (np.zeros(50, int), 0), (np.arange(50) // 41, 0), (np.zeros(50, int), 1)],
)
@pytest.mark.parametrize(("nonneg", "sign"), [(False, 1.0), (False, -1.0), (True, 1.0)])
def test_each_row_is_solved_as_if_alone(rank, kinds, most_cells, nonneg, sign):
    random = np.random.default_rng(0)
    stack, variances, cells, starts, constants = problem(rank, random.integers(most_cells + 1, size=50))
    every_cell = np.array([(j, k) for j in range(50, 59) for k in range(59, 66)])
    by_kind = np.array([50 * (1 + kind) * moments_of(stack, variances, every_cell) for kind in range(3)])
    received = np.array([moments_of(stack, variances, every_cell[first::9]) for first in range(3)])
    solved = 47  # the last three rows must stay as they are
    plan = np.column_stack([np.arange(50), kinds, np.zeros((50, 2), int)])[:solved]
    plan[20, FIRST_RECEIVED:] = 0, 2
    plan[30, FIRST_RECEIVED:] = 2, 3
    shared = np.vstack([np.eye(rank) + 0.5, random.normal(size=rank)])
    prior = np.vstack([np.eye(rank) + 2, random.normal(size=rank)])
    ridge = random.random(rank)
    shares = np.where(np.arange(50) % 11, 1, random.random(50))
    strengths = np.where(np.arange(50) % 7, 1, random.random(50))
    proximal = np.vstack([random.normal(size=(rank, rank)), random.random(rank)]) / 1e3
    sums = random.normal(size=(2, 50, stack.shape[1])) * 100

    expected_rows = stack[:50, :rank].copy()
    expected_variances = variances[:50, :rank].copy()
    expected_sums = np.zeros(4)
    for row, kind, first_received, end_received in plan:
        of_cells = moments_of(stack, variances, cells[starts[row] : starts[row + 1]])
        moments = by_kind[kind] + sign * (of_cells + received[first_received:end_received].sum(axis=0))
        gram = moments[:rank, :rank]
        squares = moments[-1, :rank]
        mttkrp = sums[:, row, :rank].sum(axis=0)
        old = expected_rows[row]
        system = gram + np.diag(gram.trace() * proximal[-1] + shares[row] * ridge) + shared[:-1]
        system += strengths[row] * (prior[:-1] + np.diag(squares - gram.diagonal()))
        right_side = mttkrp + shared[-1] + strengths[row] * prior[-1] + gram.trace() * old @ proximal[:-1]
        a = naive.descend(old, right_side, system, SWEEPS) if nonneg else np.linalg.solve(system, right_side)
        v = NOISE / (squares + (shared + prior).diagonal() + shares[row] * ridge)
        added_error = squares @ v + (squares - gram.diagonal()) @ a**2
        expected_rows[row] = a
        expected_variances[row] = v
        expected_sums += a @ mttkrp, a @ gram @ a, added_error, np.log(v).sum()

    totals = np.zeros((rank + 2, rank))
    systems = cells, weights_of(cells), starts, sign, plan, sign * by_kind, received.reshape(3, -1)
    terms = shared, ridge, shares, prior, strengths, proximal
    found = solve_each(stack, variances, 0, sums, *systems, *terms, NOISE, SINGULAR, nonneg, totals, **constants)
    np.testing.assert_allclose(stack[:50, :rank], expected_rows, atol=1e-11)
    np.testing.assert_allclose(variances[:50, :rank], expected_variances)
    np.testing.assert_allclose(found, expected_sums, atol=1e-9)
    rows = expected_rows[:solved]
    expected_totals = np.vstack([np.tril(rows.T @ rows), rows.sum(axis=0), expected_variances[:solved].sum(axis=0)])
    np.testing.assert_allclose(totals, expected_totals, atol=1e-10)
    assert not sums[:, :solved].any()


def test_conjugate_gradients_find_the_best_move_among_their_directions():
    rank = 19
    random = np.random.default_rng(0)
    stack, _, cells, starts, constants = problem(rank, random.integers(1, 40, size=50))
    weights = -5 * random.random(len(cells))
    shared = 3 * np.eye(rank) + 0.5
    at_present = shared - 0.1 * np.eye(rank)
    sums = np.pad(random.normal(size=(2, 50, rank)), ((0, 0), (0, 0), (0, stack.shape[1] - rank)))
    expected = stack[:50, :rank].copy()
    expected_sums = np.zeros(2)
    for row, a in enumerate(expected[:47]):
        own = slice(starts[row], starts[row + 1])
        products = stack[cells[own]].prod(axis=1)[:, :rank]
        of_cells = weights[own] * products.T @ products
        b = sums[:, row, :rank].sum(axis=0)
        residual = b - a @ (at_present - of_cells)
        operator = np.linalg.solve(shared, shared - of_cells)
        krylov = np.array(
            [np.linalg.matrix_power(operator, k) @ np.linalg.solve(shared, residual) for k in range(STEPS)]
        )
        a += np.linalg.solve(krylov @ (shared - of_cells) @ krylov.T, krylov @ residual) @ krylov
        expected_sums += a @ b, a @ of_cells @ a
    matrices = [np.pad(each, ((0, 0), (0, stack.shape[1] - rank))) for each in (at_present, np.linalg.inv(shared))]
    constants = {name: constants[name] for name in ("COLUMNS", "OTHERS", "LOOKAHEAD")}
    found = improve_rows(stack, 0, sums, cells, weights, starts, *matrices, np.arange(47), **constants)
    np.testing.assert_allclose(stack[:50, :rank], expected, atol=1e-7)
    np.testing.assert_allclose(found, expected_sums)


def test_a_singular_system_gets_a_finite_solution():
    design = np.array([[1.0, 1, 0, 2], [2, 2, 0, 1]])
    data = np.array([3.0, 4])
    stack, variances, cells, starts, constants = problem(4, np.zeros(50, int))
    gram = design.T @ design
    sums = (data @ design).reshape(1, 1, 4)
    plan = np.zeros((1, 4), int)
    by_kind = np.vstack([gram, gram.diagonal()])[None]
    systems = cells, weights_of(cells), starts, 1.0, plan, by_kind, np.empty((0, 0))
    no_terms = np.zeros((5, 4)), np.zeros(4), np.empty(0), np.zeros((5, 4)), np.ones(50), np.empty((0, 4))
    totals = np.zeros((6, 4))
    solve_each(stack, variances, 0, sums, *systems, *no_terms, NOISE, SINGULAR, False, totals, **constants)
    np.testing.assert_allclose(design @ stack[0], data)


def test_the_update_under_a_gamma_prior():
    random = np.random.default_rng(0)
    listed = np.arange(1, 40, 2)
    level_weight = 1.5
    factor, ratios, variances = random.random((3, 40, 4))
    observed_shares = random.random((20, 4))
    roots = random.random((20, 4))
    levels = random.random((20, 3))
    given = random.random((5, 4))
    strengths = random.random(20)

    to_counts, centres, weights, anchor_counts, anchor_share = given
    counts = factor[listed] * (ratios[listed] + anchor_counts * observed_shares)
    shares = observed_shares + anchor_share
    shrinkage = weights / (weights + shares * centres * levels[:, [gamma_rows.LEVEL]])
    level_counts = (shrinkage * counts).sum(axis=1)
    level_expected = (shrinkage * shares * centres).sum(axis=1)
    level = (level_weight + level_counts) / (level_weight + level_expected)
    prior_means = centres * level[:, None]
    posterior_means = (weights + counts) / (weights / prior_means + shares)  # a Gamma distribution's shape over rate
    row_weights = strengths[:, None] * weights
    new = (row_weights + counts) / (row_weights / prior_means + shares)
    old_roots = np.sqrt(factor[listed] * to_counts)
    step = np.sqrt(new) - old_roots
    summands = {
        gamma_rows.RATIOS_LESS_ONE: posterior_means / prior_means - 1,
        gamma_rows.LOG_RATIOS: np.log(posterior_means / prior_means),
        gamma_rows.LOG_SHAPE_RATIOS: np.log1p(counts / weights),
        gamma_rows.PROGRESS: step * (old_roots - roots + step / 100),
        gamma_rows.NEW_ENTRIES: new,
    }

    sums = ratios[None].copy()
    totals = np.zeros((8, 4))
    by_row = listed, observed_shares, roots, levels, strengths
    gamma_rows.update_by_prior(factor, sums, variances, *by_row, given, level_weight, NOISE, totals, COLUMNS=4)
    np.testing.assert_allclose((factor * sums[0])[listed], new)
    np.testing.assert_allclose(roots**2, new)
    np.testing.assert_allclose(levels[:, gamma_rows.LEVEL], level)
    assert (variances[listed] > NOISE / (weights + counts)).all()
    for row, summand in summands.items():
        np.testing.assert_allclose(totals[row], summand.sum(axis=0))

    def log_gap(shapes):
        return np.log(shapes) - digamma(shapes)

    decreases = log_gap(weights / NOISE) - log_gap((weights + counts) / NOISE)
    np.testing.assert_allclose(totals[gamma_rows.GAP_DECREASES], decreases.sum(axis=0), rtol=0.06)
