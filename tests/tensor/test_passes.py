"""Passes over long matrices give numpy's results, and the same ones on any number of threads."""

import threading

import numpy as np
import pytest

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.tensor import passes

LONG = np.random.default_rng(0).normal(size=(200_003, 7))
MIX = np.random.default_rng(1).normal(size=(7, 3))


@pytest.mark.parametrize("rows", [0, 5, len(LONG)])
def test_passes_equal_numpy(rows):
    matrix = LONG[:rows]
    with Threads(3) as threads, passes.passes_on(threads):
        np.testing.assert_allclose(passes.inner_products(matrix, matrix[:, :2]), matrix.T @ matrix[:, :2])
        np.testing.assert_allclose(passes.times_matrix(matrix, MIX), matrix @ MIX, atol=1e-12)
        in_place = matrix.copy()
        np.testing.assert_array_equal(passes.mapped_by_chunks(np.negative, in_place, in_place), -matrix)


def test_a_sum_does_not_depend_on_the_threads():
    with Threads(3) as threads, passes.passes_on(threads):
        shared = passes.inner_products(LONG, LONG)
    np.testing.assert_array_equal(shared, passes.inner_products(LONG, LONG))


def test_the_pool_serves_only_while_it_is_lent():
    def workers():
        return set(passes.by_chunks(lambda _: threading.get_ident(), LONG.shape))

    with Threads(2) as threads, passes.passes_on(threads):
        assert len(workers()) == 2
    assert workers() == {threading.get_ident()}
