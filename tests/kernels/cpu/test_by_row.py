import naive
import numpy as np
import pytest
from helpers import stacked
from scipy.special import digamma

from shmbridge.kernels.cpu.by_row import gamma_rows
from shmbridge.kernels.cpu.by_row.products import sum_moments
from shmbridge.kernels.cpu.by_row.systems import SWEEPS, solve_each
from shmbridge.kernels.cpu.tiles import tile_width
from shmbridge.tensor.part import read_only

SHAPE = 50, 9, 7
NOISE = 0.3


def problem(rank, counts):
    """Factors, their variances, and so many cells for each row of mode 0."""
    stack, random = stacked(SHAPE, rank)[0], np.random.default_rng(rank)
    variances = random.random(stack.shape) * (np.arange(stack.shape[1]) < rank)
    cells = np.column_stack([random.integers(50, 59, counts.sum()), random.integers(59, 66, counts.sum())])
    constants = {"COLUMNS": stack.shape[1], "WIDTH": tile_width(stack.shape[1]), "OTHERS": 2, "LOOKAHEAD": 4}
    return stack, variances, read_only(cells.astype(np.uint16)), np.cumsum([0, *counts]), constants | {"SPREADS": True}


def moments_of(stack, variances, cells):
    products = stack[cells].prod(axis=1)
    return np.vstack([products.T @ products, (stack**2 + variances)[cells].prod(axis=1).sum(axis=0)])


@pytest.mark.parametrize("rank", [3, 70])
def test_the_moments_of_rows(rank):
    stack, variances, cells, starts, constants = problem(rank, np.arange(50) * 2)
    listed, columns = np.array([40, 0, 3]), stack.shape[1]
    out = np.ones((3, (columns + 1) * columns))
    sum_moments(out, stack, variances, cells, starts, listed, **constants)
    for found, row in zip(out.reshape(3, -1, columns), listed, strict=True):
        expected = moments_of(stack, variances, cells[starts[row] : starts[row + 1]])
        np.testing.assert_allclose(
            [*np.triu(found[:-1]), found[-1]], [*np.triu(expected[:-1]), expected[-1]], atol=1e-9
        )


@pytest.mark.parametrize("rank", [1, 3, 19])
@pytest.mark.parametrize(
    ("kinds", "most_cells"),
    [(np.arange(50) % 3, 40), (np.zeros(50, int), 0), (np.arange(50) // 41, 0), (np.zeros(50, int), 1)],
)
@pytest.mark.parametrize(("nonneg", "sign"), [(False, 1.0), (False, -1.0), (True, 1.0)])
def test_each_row_is_solved_as_if_alone(rank, kinds, most_cells, nonneg, sign):
    random = np.random.default_rng(0)
    stack, variances, cells, starts, constants = problem(rank, random.integers(most_cells + 1, size=50))
    pairs = np.array([(j, k) for j in range(50, 59) for k in range(59, 66)])
    by_kind = np.array([50 * (1 + kind) * moments_of(stack, variances, pairs) for kind in range(3)])
    received = np.array([moments_of(stack, variances, pairs[first::9]) for first in range(3)])
    plan = np.column_stack([np.arange(50), kinds, np.zeros((50, 2), int)])[:-3]
    plan[[20, 30], 2:] = (0, 2), (2, 3)
    shared, prior = (np.vstack([np.eye(rank) + level, random.normal(size=rank)]) for level in (0.5, 2))
    strengths = np.where(np.arange(50) % 7, 1, random.random(50))
    brake = np.vstack([random.normal(size=(rank, rank)), random.random(rank)]) / 1e3
    sums = random.normal(size=(2, 50, stack.shape[1])) * 100

    expected, expected_variances, expected_sums = stack[:50, :rank].copy(), variances[:50, :rank].copy(), np.zeros(4)
    for row, kind, low, high in plan:
        own = moments_of(stack, variances, cells[starts[row] : starts[row + 1]]) + received[low:high].sum(axis=0)
        moments, side = by_kind[kind] + sign * own, sums[:, row, :rank].sum(axis=0)
        gram, squares = moments[:rank, :rank], moments[-1, :rank]
        system = gram + np.diag(gram.trace() * brake[-1]) + shared[:-1]
        system += strengths[row] * (prior[:-1] + np.diag(squares - gram.diagonal()))
        pulled = side + shared[-1] + strengths[row] * prior[-1] + gram.trace() * expected[row] @ brake[:-1]
        a = naive.descend(expected[row], pulled, system, SWEEPS) if nonneg else np.linalg.solve(system, pulled)
        expected[row], expected_variances[row] = a, (v := NOISE / (squares + (shared + prior).diagonal()))
        expected_sums += a @ side, a @ gram @ a, squares @ v + (squares - gram.diagonal()) @ a**2, np.log(v).sum()

    totals, arguments = (
        np.zeros((rank + 2, rank)),
        (plan, sign * by_kind, received.reshape(3, -1), shared, prior, strengths, brake, NOISE),
    )
    found = solve_each(stack, variances, 0, sums, cells, starts, sign, *arguments, 1e-12, nonneg, totals, **constants)
    np.testing.assert_allclose(stack[:50, :rank], expected, atol=1e-11)
    np.testing.assert_allclose(variances[:50, :rank], expected_variances)
    np.testing.assert_allclose(found, expected_sums, atol=1e-9)
    rows, doubts = expected[:-3], expected_variances[:-3]
    np.testing.assert_allclose(totals, [*np.tril(rows.T @ rows), rows.sum(axis=0), doubts.sum(axis=0)], atol=1e-10)
    assert not sums[:, :-3].any()


def test_a_singular_system_gets_a_finite_solution():
    design = np.array([[1.0, 1, 0, 2], [2, 2, 0, 1]])
    stack, variances, cells, starts, constants = problem(4, np.zeros(50, int))
    gram, sums = design.T @ design, (np.array([3.0, 4]) @ design).reshape(1, 1, 4)
    systems = np.zeros((1, 4), int), np.vstack([gram, gram.diagonal()])[None], np.empty((0, 0))
    terms = np.zeros((5, 4)), np.zeros((5, 4)), np.ones(50), np.empty((0, 4)), NOISE, 1e-12, False, np.zeros((6, 4))
    solve_each(stack, variances, 0, sums, cells, starts, 1.0, *systems, *terms, **constants)
    np.testing.assert_allclose(design @ stack[0], [3, 4])


def test_the_update_under_a_gamma_prior():
    random, listed, level_strength = np.random.default_rng(0), np.arange(1, 40, 2), 1.5
    factor, ratios, variances = random.random((3, 40, 4))
    seen, roots, levels, given = (random.random(shape) for shape in [(20, 4), (20, 4), (20, 3), (5, 4)])
    row_strengths = random.random(20)
    to_counts, centres, strengths, anchor_counts, anchor_share = given
    counts, exposures = factor[listed] * (ratios[listed] + anchor_counts * seen), (seen + anchor_share) * centres
    trust = strengths / (strengths + exposures * levels[:, :1])
    level = (level_strength + (trust * counts).sum(axis=1)) / (level_strength + (trust * exposures).sum(axis=1))
    means = centres * level[:, None]
    full = (strengths + counts) / (strengths / means + seen + anchor_share)  # the mean of a Gamma distribution
    acting = row_strengths[:, None] * strengths
    new = (acting + counts) / (acting / means + seen + anchor_share)
    step = np.sqrt(new) - np.sqrt(factor[listed] * to_counts)
    onward = (step * (np.sqrt(factor[listed] * to_counts) - roots + step / 100)).sum(axis=0)

    sums, totals = ratios[None].copy(), np.zeros((8, 4))
    arguments = listed, seen, roots, levels, row_strengths, given, level_strength, NOISE, totals
    gamma_rows.update_by_prior(factor, sums, variances, *arguments, COLUMNS=4)
    np.testing.assert_allclose([(factor * sums[0])[listed], roots**2], [new, new])
    np.testing.assert_allclose(levels[:, 0], level)
    assert (variances[listed] > NOISE / (strengths + counts)).all()
    expected = (
        (full / means - 1).sum(0),
        np.log(full / means).sum(0),
        np.log1p(counts / strengths).sum(0),
        onward,
        new.sum(0),
    )
    np.testing.assert_allclose(totals[[2, 4, 5, 6, 7]], expected)
    gaps = [np.log(shapes) - digamma(shapes) for shapes in (strengths / NOISE, (strengths + counts) / NOISE)]
    np.testing.assert_allclose(totals[3], (gaps[0] - gaps[1]).sum(axis=0), rtol=0.06)
