"""The pieces of a default fit, each against its naive twin."""

import itertools

import naive
import numpy as np
import pytest
from helpers import planted, random_model, random_tensor, solver_of

import shmbridge as sb
from shmbridge.kernels.cpu.updates.momentum import LEAST_KEPT
from shmbridge.kernels.runtime import threads as threading
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.methods.als import peaks
from shmbridge.solvers.methods.als.gauss_newton import system
from shmbridge.solvers.methods.recipes.momentum import Momentum
from shmbridge.solvers.methods.recipes.narrowing import by_dropping, by_merging
from shmbridge.solvers.methods.recipes.settling import Components


def grams_of(factors):
    return np.array([factor.T @ factor for factor in factors])


def tensor_of(factors):
    return naive.full(sb.Model(np.ones(factors[0].shape[1]), factors))


@pytest.mark.parametrize(("shape", "rank"), [((6, 5), 2), ((7, 6, 5), 3), ((4, 3, 2, 5), 5), ((9, 8, 7), 18)])
def test_a_gauss_newton_step_solves_the_damped_normal_equations(shape, rank, monkeypatch):
    monkeypatch.setattr(system, "ROUNDS", 500)
    monkeypatch.setattr(system, "GOAL", 1e-14)
    factors, damping = planted(shape, rank).factors, 0.1
    jacobian = naive.jacobian(factors)
    normal, descent = jacobian.T @ jacobian, np.random.default_rng(0).normal(size=(sum(shape), rank))
    with solver_of(np.ones(shape), rank=rank, method="als") as solver:
        equations = system.System(solver.work)
        equations.prepare(factors, grams_of(factors), 0.0, damping)
        expected = np.linalg.solve(normal + damping * np.diag(normal.diagonal()), descent.ravel())
        np.testing.assert_allclose(equations.solve(descent).ravel(), expected, atol=1e-5 * np.abs(expected).max())


def test_a_bent_step_is_nearer_to_what_the_linear_system_foresaw():
    factors = planted((7, 6, 5), 3).factors
    step = 0.05 * np.vstack(
        [factor @ np.random.default_rng(mode).normal(size=(3, 3)) for mode, factor in enumerate(factors)]
    )
    foreseen = tensor_of(factors).ravel() + naive.jacobian(factors) @ step.ravel()
    with solver_of(np.ones((7, 6, 5)), rank=3, method="als") as solver:
        equations = system.System(solver.work)
        equations.prepare(factors, grams_of(factors), 0.0, 1e-6)
        bent, straight = equations.moved(step), np.split(np.vstack(factors) + step, [7, 13])
    assert np.linalg.norm(tensor_of(bent).ravel() - foreseen) < np.linalg.norm(tensor_of(straight).ravel() - foreseen)


@pytest.mark.parametrize("rank", [3, 70])
@pytest.mark.parametrize(("in_roots", "lowest"), [(False, -np.inf), (False, 0.0), (True, -np.inf)])
def test_momentum(rank, in_roots, lowest, monkeypatch):
    monkeypatch.setattr(threading, "MIN_TASK_WORK", 1)
    shape, scales = (70, 5, 9), 1 + np.random.default_rng(0).random((3, rank))
    first, second = (random_model(shape, rank, seed).factors for seed in (1, 2))
    with solver_of(np.ones(shape), rank=rank, method="als") as solver, threading.Threads(3) as threads:
        momentum = Momentum(solver.work, threads, in_roots, [lowest == 0] * 3)
        for factors in first, second:
            solver.work.set_rows(factors)
            moments = momentum.push(scales, np.inf)
        for old, new, scale, rows, moment in zip(first, second, scales, solver.work.rows(), moments, strict=True):
            old, new = ((each * scale) ** (0.5 if in_roots else 1) for each in (old, new))
            expected = np.maximum(new + (new - old) / 4, LEAST_KEPT * new if in_roots else lowest) ** (1 + in_roots)
            np.testing.assert_allclose(rows, expected, atol=1e-12)
            np.testing.assert_allclose(moment, expected.sum(axis=0) if in_roots else expected.T @ expected)


def test_dropping_costs_least_of_all_ways_to_refit_one_mode():
    factors = random_model((9, 8, 7), 5).factors
    narrow = [factor @ mix for factor, mix in zip(factors, by_dropping(grams_of(factors), 4), strict=True)]
    whole, costs = tensor_of(factors), []
    for dropped, mode in itertools.product(range(5), range(3)):
        a, b = (np.delete(factor, dropped, axis=1) for k, factor in enumerate(factors) if k != mode)
        unfolded = np.moveaxis(whole, mode, -1).reshape(len(a) * len(b), -1)
        costs.append(np.linalg.lstsq((a[:, None] * b).reshape(-1, 4), unfolded)[1].sum())
    assert ((tensor_of(narrow) - whole) ** 2).sum() == pytest.approx(min(costs), rel=1e-5)


def test_merging_joins_the_components_that_differ_in_one_mode_only():
    factors = [factor.copy() for factor in random_model((9, 8, 7), 4).factors]
    for factor in factors[:2]:
        factor[:, 3] = 2 * factor[:, 1]
    mixes = by_merging(grams_of(map(np.sqrt, factors)), 3)
    np.testing.assert_allclose(tensor_of(list(map(np.matmul, factors, mixes))), tensor_of(factors))


def test_a_components_move_is_the_norm_of_its_change():
    before = planted((9, 8, 7), 3).factors
    after = [factor + 1e-6 * np.random.default_rng(0).normal(size=factor.shape) for factor in before]
    team = DistributedTensor.alone(random_tensor((2, 2), 2)).team
    new, old = (Components(team, [factor.copy() for factor in each]) for each in (after, before))
    changes = [tensor_of([f[:, [r]] for f in after]) - tensor_of([f[:, [r]] for f in before]) for r in range(3)]
    np.testing.assert_allclose(new.moves_since(old), list(map(np.linalg.norm, changes)), rtol=1e-4)


def test_ties_among_the_largest_values_do_not_depend_on_the_order():
    x = random_tensor((50, 40, 30), 5000, values=lambda count: 1.0 + (np.arange(count) % 700 == 0))
    order = np.random.default_rng(0).permutation(x.nnz)
    sizes, cells = peaks.largest(x.values, x.coords.astype(int), 20)
    assert sizes.tolist() == sorted(x.values, reverse=True)[:20]
    assert np.array_equal(peaks.largest(x.values[order], x.coords[:, order].astype(int), 20)[1], cells)
