import tracemalloc

import naive
import numpy as np
import pytest
from helpers import TWO_BOXES, random_tensor, two_box_tensor

import shmbridge as sb


@pytest.mark.parametrize("sorted_by", [(0, 1, 2), (2, 0, 1), None])
def test_every_cell_of_an_attached_tensor(sorted_by):
    x, array = two_box_tensor(), naive.dense(two_box_tensor())
    order = np.lexsort(x.coords[list(sorted_by[::-1])]) if sorted_by else np.arange(x.nnz)[::-1]
    pieces = order[x.coords[0, order] < 4], order[x.coords[0, order] >= 4], order[:0]
    boxes = [sb.Box(box).shifted(1) for box in (*TWO_BOXES, [(0, 2), (4, 6), (0, 7)])]
    layout = {"base": 1, "index_type": np.uint64, "interleaved": True, "sorted_by": sorted_by}
    with sb.allocate(x.shape, boxes, list(map(len, pieces)), **layout) as shared:
        for part, piece in zip(shared.parts, pieces, strict=True):
            part.coords[:], part.values[:] = x.coords[:, piece] + 1, x.values[piece]
        shared.ask()
        with sb.attach(shared.meta) as attached:
            assert np.array_equal(attached[tuple(np.indices(x.shape))], array)
            assert [attached[cell] for cell in np.ndindex(x.shape)] == array.ravel().tolist()
            assert np.array_equal(attached[[5, 5, -1], 4, [[3], [6]]], array[[5, 5, -1], 4, [[3], [6]]])
            assert attached[[], [], []].shape == (0,)


def test_a_look_up_copies_nothing_of_the_part():
    x = random_tensor((3_000_000_000, 900, 800), 300_000)
    with sb.publish(x, interleaved=True) as shared, sb.attach(shared.meta) as attached:
        tracemalloc.start()
        found = attached[tuple(x.coords[:, ::3000])]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert np.array_equal(found, x.values[::3000]) and peak < x.values.nbytes / 20


@pytest.mark.parametrize(
    "key", [(0, 0), (8, 0, 0), (0, -7, 0), (0.5, 0, 0), (slice(None), 0, 0), ([True], 0, 0), ([0, 1], [0, 1, 1], 0)]
)
def test_bad_keys(key):
    with pytest.raises(IndexError):
        two_box_tensor()[key]
