"""A sparse tensor's products with Tucker factors agree with those of the dense array."""

from dataclasses import replace

import naive
import numpy as np
import pytest
from helpers import random_tensor

from shmbridge.kernels.runtime import threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.methods.tucker.sparse import chains, trees
from shmbridge.solvers.methods.tucker.sparse.bases import Bases

CASES = [
    ((40,), [1], 20),
    ((30, 9), [5, 3], 100),
    ((50, 40, 30), [5, 1, 3], 900),
    ((3, 70, 4, 60), [2, 9, 4, 3], 20_000),  # long queues and long fibers
    ((4, 3, 5, 2, 6), [3, 2, 4, 2, 3], 300),
]


def check(x, ranks, budget, order=None):
    """Check the core and every mode's rows, with the entries in this `order`. Return the plan that was used."""
    random = np.random.default_rng(0)
    tensor = DistributedTensor.alone(x)
    array = 0.5 * naive.dense(x)
    if order is not None:
        part = tensor.shares[0].part
        part = replace(part, coords=part.coords.take(order, 1), values=part.values[order], sorted_by=None)
        part.coords.flags.writeable = part.values.flags.writeable = False
        tensor = replace(tensor, shares=[replace(tensor.shares[0], part=part)])
    bases = Bases(tensor, ranks)
    core = random.normal(size=ranks)
    factors = [bases.of(mode)[:, :rank] for mode, rank in enumerate(ranks)]
    for factor in factors:
        factor[...] = random.normal(size=factor.shape)
    with threads.Threads(3) as pool:
        products = chains.Chains(tensor, bases, 0.5, pool, budget)
        for mode, rank in enumerate(ranks):
            np.testing.assert_allclose(products.core(), naive.times(array, [f.T for f in factors]), atol=1e-10)
            rest = naive.times(array, [None if k == mode else f.T for k, f in enumerate(factors)])
            sums = products.rows(mode, core)
            expected = naive.unfolding(rest, mode) @ naive.unfolding(core, mode).T
            np.testing.assert_allclose(sums.sum(axis=0)[:, :rank], expected, atol=1e-10)
            assert not sums[..., rank:].any()
            sums[...] = 0
            factors[mode][...] = random.normal(size=factors[mode].shape)
            products.note_change(mode)
    return products.plan[0]


@pytest.fixture(autouse=True)
def on_every_thread(monkeypatch):
    monkeypatch.setattr(threads, "MIN_TASK_WORK", 1)


@pytest.mark.parametrize(("shape", "ranks", "nnz"), CASES)
@pytest.mark.parametrize("budget", [0, 1 << 30])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_products_match_dense_ones(monkeypatch, shape, ranks, nnz, budget, is_sorted):
    monkeypatch.setattr(trees, "CACHED_LOOKUP_COST", 1 << 30)
    x = random_tensor(shape, nnz)
    order = None if is_sorted else np.random.default_rng(0).permutation(x.nnz)
    plan = check(x, ranks, budget, order)
    assert "as stored" in plan
    if not budget:
        assert "keeping" not in plan


def test_a_poor_order_is_walked_through_a_list_and_long_fibers_keep_their_sums():
    plan = check(random_tensor((3000, 4, 3), 9000), [4, 3, 2], 1 << 30)
    assert plan.startswith("a tree of the modes 2 (3), 1 (12), 0")
    assert "sorted list, keeping" in plan


def test_rows_of_several_blocks_with_prefetching(monkeypatch):
    monkeypatch.setattr(chains, "CACHED_BYTES", 0)
    assert "as stored" in check(random_tensor((9, 8, 90), 900), [8, 6, 70], 1 << 30)
