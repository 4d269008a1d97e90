import naive
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shmbridge as sb
from shmbridge.tensor.boxes import union
from shmbridge.tensor.missing import FOLDS, HELD_OUT, TRAINING, Fold, Marked

SHAPE = 5, 4, 6
EVERY_CELL = np.indices(SHAPE).reshape(3, -1)
boxes = st.tuples(*(st.lists(st.integers(0, n), min_size=2, max_size=2).map(sorted) for n in SHAPE))
cells = st.tuples(*(st.integers(0, n - 1) for n in SHAPE))


@given(st.lists(boxes, max_size=8), st.lists(cells, max_size=8), st.sampled_from([1, 1024]))
def test_each_marked_cell_is_held_once(boxes, cells, kept):
    missing = sb.Missing(np.array(cells, int).reshape(-1, 3).T, boxes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(union, "KEPT_BOXES", kept)
        marked = Marked(missing, SHAPE)
    expected = ~naive.observed_cells(SHAPE, missing)
    counts = np.zeros(SHAPE, int)
    np.add.at(counts, tuple(marked.cells), 1)
    for box in marked.boxes:
        counts[tuple(slice(*mode) for mode in box)] += 1
    assert np.array_equal(counts, expected)
    assert marked.count == expected.sum()
    assert np.array_equal(marked.contains(EVERY_CELL), expected.ravel())


def test_neighbouring_boxes_become_one():
    days = [[(day, day + 1), (3, 4), (0, 9)] for day in range(10, 5000)]
    assert Marked(sb.Missing(boxes=days), (6000, 5, 9)).boxes == [sb.Box([(10, 5000), (3, 4), (0, 9)])]


def test_a_fold_takes_an_equal_share_of_every_slice():
    shape = 3, 2 * FOLDS, 5 * FOLDS
    held, rest = (
        Fold(7, side).contains(np.indices(shape).reshape(3, -1)).reshape(shape) for side in (HELD_OUT, TRAINING)
    )
    assert (held != rest).all()
    assert (held.sum(axis=2) == 5).all()
    assert (held.sum(axis=1) == 2).all()
    assert (held.ravel() != Fold(8, HELD_OUT).contains(np.indices(shape).reshape(3, -1))).any()
