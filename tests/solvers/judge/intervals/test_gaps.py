"""Which missing cells count as gaps, and where their placebos go."""

import numpy as np
import pytest
from helpers import from_dense, listed

import shmbridge as sb
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.judge.intervals.gaps import gaps_in, least_gap
from shmbridge.solvers.judge.intervals.placebos import MOST_PLACEBOS, placebos_for
from shmbridge.solvers.judge.intervals.sample import MOST_CELLS, cells_from, known_among
from shmbridge.tensor.boxes.ranges import are_inside
from shmbridge.tensor.chunks import CHUNK_LENGTH
from shmbridge.tensor.losses import GAUSSIAN

SHAPE = 20, 30, 12
DATA = np.random.default_rng(0).integers(1, 100, SHAPE).astype(float)
BOX = [[3, 5], [22, 30], [0, 12]]
ALL_CELLS = np.indices(SHAPE).reshape(3, -1)
STORAGES = "nan", "cells", "unlisted"


def marks_of(boxes):
    marks = np.zeros(SHAPE, bool)
    for box in boxes:
        marks[tuple(slice(*each) for each in box)] = True
    return marks


def observed(hidden, storage):
    """Return the data without the `hidden` cells, and their mask."""
    x, missing = {
        "nan": (sb.DenseTensor(np.where(hidden, np.nan, DATA)), sb.Missing(nan=True)),
        "cells": (from_dense(DATA), sb.Missing(np.nonzero(hidden))),
        "unlisted": (listed(DATA, ~hidden), sb.Missing(unlisted=True)),
    }[storage]
    return as_observed(DistributedTensor.alone(x), missing, GAUSSIAN)


@pytest.mark.parametrize("storage", STORAGES)
def test_a_block_is_one_gap_however_it_is_marked(storage):
    assert gaps_in(*observed(marks_of([BOX]), storage)).tolist() == [BOX]


def test_a_box_is_a_gap_unless_it_is_tiny():
    missing = sb.Missing(boxes=[BOX, [[9, 10], [0, 1], [0, 2]]])
    assert gaps_in(*as_observed(DistributedTensor.alone(from_dense(DATA)), missing, GAUSSIAN)).tolist() == [BOX]


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("share", [0.01, 0.1, 0.45, 0.9])
def test_scattered_cells_form_no_gap(storage, share):
    assert not len(gaps_in(*observed(np.random.default_rng(1).random(SHAPE) < share, storage)))


@pytest.mark.parametrize("storage", STORAGES)
def test_a_gap_is_told_from_the_scattered_cells_around_it(storage):
    hidden = marks_of([BOX]) | (np.random.default_rng(1).random(SHAPE) < 0.1)
    assert gaps_in(*observed(hidden, storage)).tolist() == [BOX]


def test_a_gap_is_found_among_more_cells_than_are_sorted_at_once():
    box = [[3, 5], [10, 70], [0, 60]]
    data = np.random.default_rng(1).random((70, 80, 60))
    data[data < 0.3] = np.nan
    data[3:5, 10:70] = np.nan
    assert np.isnan(data).sum() > CHUNK_LENGTH
    tensor = DistributedTensor.alone(sb.DenseTensor(data))
    assert gaps_in(*as_observed(tensor, sb.Missing(nan=True), GAUSSIAN)).tolist() == [box]


def test_the_least_gap_is_the_first_length_that_chance_seldom_reaches():
    # With a tenth missing, 2 * 10^4 * 0.1^L falls under 0.01 between L = 6 and 7.
    assert least_gap((100, 100), 1000) == 7


def test_placebos_are_the_gap_in_a_quarter_of_the_other_slices():
    placebos = placebos_for(np.array([[[7, 8], [19, 31]]]), (40, 31), np.random.default_rng(0))
    states = set(placebos[:, 0, 0].tolist())
    assert len(states) == len(placebos) == 10
    assert 7 not in states
    assert (np.diff(placebos[:, 0]) == 1).all()
    assert (placebos[:, 1] == [19, 31]).all()


def test_placebos_keep_their_thickness_and_stay_few_and_inside():
    placebos = placebos_for(np.array([[[0, 3], [0, 5]]]), (10_000, 5), np.random.default_rng(0))
    assert len(placebos) == MOST_PLACEBOS
    assert (np.diff(placebos[:, 0]) == 3).all()
    for seed in range(20):
        assert placebos_for(np.array([[[0, 3], [0, 5]]]), (8, 5), np.random.default_rng(seed))[:, 0].max() <= 8


@pytest.mark.parametrize("storage", STORAGES)
def test_the_known_cells_of_some_boxes_come_with_their_values(storage):
    hidden = np.random.default_rng(1).random(SHAPE) < 0.3
    boxes = np.array([BOX, [[4, 8], [20, 25], [1, 3]]])
    cells, values = known_among(cells_from(boxes, np.random.default_rng(0)), *observed(hidden, storage))
    assert sorted(cells.T.tolist()) == np.argwhere(marks_of(boxes) & ~hidden).tolist()
    assert np.array_equal(values, DATA[tuple(cells)])


def test_huge_boxes_are_sampled_by_their_sizes():
    boxes = np.array([[[0, 1], [0, 10**15]], [[1, 4], [0, 10**15]]])
    cells = cells_from(boxes, np.random.default_rng(0))
    assert np.bincount(cells[0]) == pytest.approx([MOST_CELLS / 4] * 4, rel=0.1)


def test_cells_are_found_in_boxes_that_overlap():
    corners = np.random.default_rng(0).integers(0, np.array(SHAPE)[:, None] + 1, (15, 3, 2))
    boxes = np.sort(corners)
    assert np.array_equal(are_inside(boxes, ALL_CELLS), marks_of(boxes).ravel())
