"""The steps that samplers share, and the uniform sample."""

import numpy as np
import pytest

from shmbridge.parallel.team import Team
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.core.cells.samples.drawing import CellHash, every_cell, is_among, systematic_sample
from shmbridge.solvers.core.cells.samples.uniform import uniform_sample


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_hashes_find_exactly_the_listed_cells(share):
    random = np.random.default_rng(0)
    cells = every_cell((6, 5, 4))
    is_listed = random.random(len(cells)) < share
    hash_of = CellHash(3, random)
    assert np.array_equal(is_among(hash_of(cells), np.sort(hash_of(cells[is_listed]))), is_listed)


def test_a_systematic_sample_has_each_index_about_as_often_as_expected():
    random = np.random.default_rng(0)
    probabilities = random.dirichlet(np.ones(20))
    counts = np.bincount(systematic_sample(probabilities.cumsum(), 500, random), minlength=20)
    assert np.abs(counts - 500 * probabilities).max() < 1


def test_a_uniform_sample_stands_for_all_cells():
    random = np.random.default_rng(0)
    array = 1.0 * random.poisson(0.2, (1, 200, 150))
    listed = CellList(np.argwhere(array), array[array > 0])
    sample = uniform_sample([listed], array.shape, 2000, True, Team(), random)
    assert np.array_equal(sample.values, array[*sample.coords.T])
    assert sample.weights[sample.values == 0].sum() == pytest.approx(np.sum(array == 0))
    assert sample.weights @ sample.values == pytest.approx(array.sum(), rel=0.1)
