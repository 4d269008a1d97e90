import naive
import numpy as np
import pytest

from shmbridge.kernels.cpu.systems import SWEEPS, solve_each


def problems(rank, kinds):
    random = np.random.default_rng(rank)
    designs = random.normal(size=(kinds.max() + 1, 2 * rank, rank))
    grams, ridges = designs.transpose(0, 2, 1) @ designs, random.random((len(designs), rank))
    return random.random((kinds.size, rank)), random.normal(size=(kinds.size, rank)), grams, ridges


@pytest.mark.parametrize("rank", [1, 3, 19])
@pytest.mark.parametrize("kinds", [np.arange(37), np.zeros(50, int), np.arange(90) // 41, np.arange(40) % 3])
@pytest.mark.parametrize("nonneg", [False, True])
def test_each_row_is_solved_as_if_alone(rank, kinds, nonneg):
    points, sides, grams, ridges = problems(rank, kinds)
    systems = [grams[kind] + np.diag(ridges[kind]) for kind in kinds]
    expected = [
        naive.descend(point, side, system, SWEEPS) if nonneg else np.linalg.solve(system, side)
        for point, side, system in zip(points, sides, systems, strict=True)
    ]
    solve_each(points, sides, grams, ridges, kinds, 1e-12, nonneg)
    np.testing.assert_allclose(points, expected, atol=1e-11)


def test_a_singular_system_gets_a_finite_solution():
    design = np.array([[1.0, 1, 0, 2], [2, 2, 0, 1]])
    gram, side, point = design.T @ design, np.array([3.0, 4]) @ design, np.zeros((1, 4))
    solve_each(point, side[None], gram[None], np.zeros((1, 4)), np.zeros(1, int), 1e-12, False)
    np.testing.assert_allclose(design @ point[0], [3, 4])
