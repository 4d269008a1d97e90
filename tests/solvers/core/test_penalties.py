"""The contract that every penalty keeps, and a toy penalty in a whole fit and in `transform`."""

import itertools

import naive
import numpy as np
import pytest
from helpers import planted
from scipy.optimize import minimize, nnls
from toys.penalty import Negative

import shmbridge as sb
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.factors.balance import grams_of
from shmbridge.solvers.core.penalties.by_mode import DataSize, ModeConstraints, SharedFactor
from shmbridge.solvers.core.penalties.constraints import CONSTRAINTS, Column, RowScales
from shmbridge.solvers.core.penalties.guard import Guard
from shmbridge.solvers.core.penalties.penalty import Iterate
from shmbridge.solvers.core.penalties.ridge import Ridge
from shmbridge.solvers.core.penalties.setting import combination_in
from shmbridge.solvers.core.penalties.sizes import ComponentSizes
from shmbridge.solvers.core.rows.algebra import damped_inverse, damped_solve, descend_by_columns, nonnegative

SHAPE = 7, 6, 5
RESIDUAL = 50.0
CHARGED = [name for name, each in CONSTRAINTS.items() if each.default_strength] + ["negative"]
STRONGLY = [name + {"l1": ":0.3", "smooth": ":5"}.get(name, "") for name in CHARGED]


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(CONSTRAINTS, "negative", Negative())


def cancelling_factors():
    random = np.random.default_rng(0)
    factors = [random.normal(size=(length, 3)) for length in SHAPE]
    for factor, sign in zip(factors, (-1, 1, 1), strict=True):
        factor[:, 1] = sign * factor[:, 0] + 0.2 * factor[:, 1]
    return factors


def penalty_named(name, factors):
    if name == "ridge":
        return Ridge(0.7, 1.0, 100.0)
    if name == "sizes":
        return ComponentSizes(0.7)
    if name == "guard":
        return Guard(Team(), 100.0)

    def shared(mode):
        scales = RowScales(np.linspace(0.5, 1.5, SHAPE[mode]), np.linspace(2, 0, SHAPE[mode]))
        return SharedFactor(Team(), np.arange(SHAPE[mode]), lambda: factors[mode], scales)

    penalty = ModeConstraints(1, combination_in(name), shared(1), DataSize(0.8, 100.0), uneven={0: shared(0)})
    for mode in range(3):
        penalty.note_change(mode)
    return penalty


def value_of(name, factors):
    return penalty_named(name, factors).value(Iterate(grams_of(factors), RESIDUAL))


def objective_of(terms, rows, present):
    """What the `terms` add to the objectives of all `rows`, by their definitions."""
    total = terms.columns.penalty(rows) if terms.columns else 0.0
    if terms.quadratic:
        total += np.vdot(rows @ terms.quadratic.matrix - 2 * terms.quadratic.side, rows)
    if terms.ridge:
        total += terms.ridge.shares @ rows**2 @ terms.ridge.diagonal
    if terms.proximal:
        total += 2 * np.vdot(present @ terms.proximal.slopes, rows)
        total += np.sum(terms.proximal.weights * (rows - present) ** 2)
    return total


@pytest.mark.parametrize("mode", range(3))
@pytest.mark.parametrize("name", ["ridge", "sizes", "guard", *CHARGED, "+".join(CHARGED)])
def test_a_penaltys_terms_have_the_gradient_of_its_value(name, mode):
    factors = cancelling_factors()
    terms = penalty_named(name, factors).terms(mode, Iterate(grams_of(factors), RESIDUAL))
    change = 1e-6 * np.random.default_rng(1).normal(size=factors[mode].shape)
    above, below = ([f + side * change if k == mode else f for k, f in enumerate(factors)] for side in (1, -1))
    by_value = value_of(name, above) - value_of(name, below)
    by_terms = objective_of(terms, above[mode], factors[mode]) - objective_of(terms, below[mode], factors[mode])
    assert by_value != 0
    assert by_terms == pytest.approx(by_value, rel=1e-5)


@pytest.mark.parametrize("name", ["ridge", "guard", *CHARGED])
def test_a_penalty_does_not_depend_on_which_mode_holds_a_components_size(name):
    a, b, c = cancelling_factors()
    scales = np.array([0.1, 1, 30])
    assert value_of(name, [a / scales, b * scales, c]) == pytest.approx(value_of(name, [a, b, c]))


@pytest.mark.parametrize("name", CHARGED)
def test_a_constraint_states_the_degree_of_its_measure_and_whether_it_spans_rows(name):
    constraint = CONSTRAINTS[name]
    columns = np.random.default_rng(0).normal(size=(10, 3))
    whole = constraint.measure(columns)
    assert constraint.measure(3 * columns) == pytest.approx(3**constraint.degree * whole)
    if not constraint.spans_rows:
        assert constraint.measure(columns[:4]) + constraint.measure(columns[4:]) == pytest.approx(whole)


@pytest.mark.parametrize(
    "text",
    ["+".join(some) for count in (1, 2, 3) for some in itertools.combinations([*STRONGLY, "nonneg"], count)],
)
def test_best_columns_never_lose_and_end_at_the_minimum(text):
    random = np.random.default_rng(1)
    target = random.normal(size=15)
    weights = random.random(15) + 0.1
    combination = combination_in(text)
    bound = combination.is_bounded
    scales = RowScales(np.ones(15), np.linspace(0, 2, 15))

    def objective(a):
        return weights @ (a - target) ** 2 + combination.penalty(a, scales)

    column = np.ones(15)
    for _ in range(2000):
        before = objective(column)
        column = combination.best(Column(target, weights, column, bound, scales))
        assert objective(column) <= before + 1e-12
        if objective(column) > before - 1e-14:
            break
    # The column is split into its two signs, in which l1 is smooth.
    bounds = [(0, None)] * 15 + [(0, 0 if bound else None)] * 15
    assert objective(column) <= minimize(lambda z: objective(z[:15] - z[15:]), np.ones(30), bounds=bounds).fun + 1e-7


def test_a_toy_penalty_works_in_a_whole_fit_and_in_transform():
    random = np.random.default_rng(0)
    truth = planted((30, 8, 6), 2)
    truth = sb.Model(truth.weights, [np.maximum(truth.factors[0], 0), *truth.factors[1:]])
    clean = naive.full(truth)
    x = clean + 0.3 * clean.std() * random.normal(size=clean.shape)
    bounded = sb.decompose(x, 2, constraints={0: "nonneg"})
    plain = sb.decompose(x, init=bounded)
    model = sb.decompose(x, init=bounded, constraints={0: "negative:20"}, tol=1e-8)

    def negative_part(rows):
        return np.minimum(rows * np.sign(rows.sum(axis=0)), 0)

    assert 0 < np.abs(negative_part(model.factors[0])).sum() < 0.2 * np.abs(negative_part(plain.factors[0])).sum()
    charged = 20 * np.square(np.minimum(model.factors[0], 0) * model.weights).sum()
    assert model.report["penalty"] == pytest.approx(charged / np.square(x).sum(), rel=1e-6)
    np.testing.assert_allclose(model.transform(x[:9], 0).factors[0], model.factors[0][:9], atol=1e-5)


def test_the_damped_solves_are_those_of_the_damped_matrices():
    random = np.random.default_rng(0)
    sizes = np.array([1e-40, 1, 1e40])
    roots = random.normal(size=(4, 5, 3))
    matrices = roots.transpose(0, 2, 1) @ roots
    sides = random.normal(size=(4, 3))
    expected = np.linalg.inv(matrices * (1 + 0.1 * np.eye(3)))
    scaled = matrices * sizes * sizes[:, None]
    lengths = np.sqrt(np.einsum("irr->ir", scaled))
    np.testing.assert_allclose(damped_inverse(scaled, lengths, 0.1) * sizes * sizes[:, None], expected)
    solved = damped_solve(scaled, sides * sizes, lengths, 0.1) * sizes
    np.testing.assert_allclose(solved, np.einsum("irs,is->ir", expected, sides))


@pytest.mark.parametrize("is_shared", [True, False])
def test_the_descent_by_columns_solves_non_negative_least_squares(is_shared):
    random = np.random.default_rng(0)
    designs = np.tile(random.normal(size=(8, 3)), (4, 1, 1)) if is_shared else random.normal(size=(4, 8, 3))
    data = random.normal(size=(4, 8))
    matrices = designs.transpose(0, 2, 1) @ designs
    sides = np.einsum("icr,ic->ir", designs, data)
    systems = matrices[0] if is_shared else matrices
    rows = descend_by_columns(systems, sides, np.ones((4, 3)), 200, np.ones(3, bool), nonnegative)
    np.testing.assert_allclose(rows, [nnls(*each)[0] for each in zip(designs, data, strict=True)], atol=1e-10)
