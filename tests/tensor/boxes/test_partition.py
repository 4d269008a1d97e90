import numpy as np
import pytest
from helpers import random_tensor, shared_file
from hypothesis import given
from hypothesis import strategies as st

import shmbridge as sb
from shmbridge.parallel.shares import share_out
from shmbridge.tensor.boxes.box import hull
from shmbridge.tensor.boxes.partition import PARTITIONS, grid_boxes, sample, sample_size
from shmbridge.tensor.boxes.tiling import check_boxes, gaps, locate

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=4).map(tuple)


def coverage(boxes, shape):
    counts = np.zeros(shape, int)
    for box in boxes:
        counts[tuple(slice(*mode) for mode in box)] += 1
    return counts


def imbalance(x, parts):
    boxes = grid_boxes(sample(x.coords, sample_size(parts)), x.shape, parts)
    return max(map(len, locate(x.coords, boxes, x.shape))) * parts / x.nnz


@given(shapes, st.integers(0, 60), st.integers(1, 24), st.sampled_from(PARTITIONS))
def test_any_part_count_tiles_the_space(shape, nnz, parts, partition):
    boxes = grid_boxes(random_tensor(shape, nnz).coords, shape, parts, partition)
    assert len(boxes) == parts
    assert (coverage(boxes, shape) == 1).all()


@given(shapes, st.data())
def test_overlaps_gaps_and_locations_match_brute_force(shape, data):
    box = st.tuples(*(st.lists(st.integers(0, n), min_size=2, max_size=2).map(sorted) for n in shape)).map(sb.Box)
    boxes = []
    for candidate in data.draw(st.lists(box, min_size=1, max_size=12)):
        if coverage([*boxes, candidate], shape).max() > 1:
            with pytest.raises(sb.InputError, match="overlap"):
                check_boxes([*boxes, candidate], shape)
        else:
            boxes.append(candidate)
    check_boxes(boxes, shape)
    assert (coverage(boxes + gaps(boxes, shape), shape) == 1).all()
    coords = np.array(np.nonzero(coverage(boxes, shape)))
    for box, positions in zip(boxes, locate(coords, boxes, shape), strict=True):
        assert np.array_equal(coords[:, positions], np.nonzero(coverage([box], shape)))


def test_a_pinwheel_which_no_straight_cut_separates():
    boxes = [sb.Box(box) for box in ([(0, 2), (0, 1)], [(2, 3), (0, 2)], [(1, 3), (2, 3)], [(0, 1), (1, 3)])]
    assert gaps(boxes, (3, 3)) == [((1, 2), (1, 2))]
    with pytest.raises(sb.InputError, match=r"\(1, 1\) is in none of the boxes"):
        locate(np.array([[0, 1], [0, 1]]), boxes, (3, 3))


@pytest.mark.parametrize("parts", [2, 3, 4, 7, 12])
def test_real_data_is_balanced(flights, parts):
    assert imbalance(flights, parts) < 1.03


def test_a_power_law_is_balanced():
    x = sb.read(shared_file("data/gcide-trigrams.tns.gz"))
    assert max(imbalance(x, parts) for parts in (2, 7, 64)) < 1.1


def test_a_hub_slice_and_correlated_modes_are_balanced():
    steps = np.arange(4000)
    hub = sb.SparseTensor(
        [np.r_[steps, 0 * steps], np.r_[0 * steps, steps % 100], np.r_[0 * steps, steps // 100]], [1] * 8000
    )
    assert imbalance(sb.SparseTensor([steps, steps], [1] * 4000), 16) < 1.01
    assert imbalance(hub, 2) < 1.1


def test_uniform_boxes_have_equal_widths(flights):
    assert [box[0] for box in grid_boxes(flights.coords, flights.shape, 2, "uniform")] == [(0, 182), (182, 365)]


@pytest.mark.parametrize("shape", [(3_000_000_000, 5, 5), (1605, 4198, 1631, 4209, 868131), (2**62, 2**62)])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_huge_shapes_do_not_overflow(shape, partition):
    x = random_tensor(shape, 1000)
    boxes = grid_boxes(x.coords, shape, 6, partition)
    check_boxes(boxes, shape)
    assert sum(box.cells for box in boxes) == sb.Box.whole(shape).cells
    assert max(map(len, locate(x.coords, boxes, shape))) < 220


@given(st.lists(st.sampled_from([0, 1, 2, 50, 1000]), max_size=9), st.integers(1, 9))
def test_procs_share_every_entry_and_every_box_once(counts, procs):
    portions = share_out(counts, procs)
    for part, count in enumerate(counts):
        own = [portion for proc in portions for portion in proc if portion.part == part]
        assert [n for portion in own for n in range(*portion.entries)] == list(range(count))
        assert own
        assert [(p.slab, p.slabs) for p in own] == [(slab, len(own)) for slab in range(len(own))]
    assert max(sum(p.entries[1] - p.entries[0] for p in proc) for proc in portions) <= 1.3 * sum(counts) / procs + 1


def test_nearly_equal_parts_are_kept_whole():
    assert [[p.entries for p in proc] for proc in share_out([105, 95, 100], 3)] == [[(0, 105)], [(0, 95)], [(0, 100)]]


@pytest.mark.parametrize("partition", ["balanced", "uniform"])
def test_a_run_of_boxes_is_a_compact_block(partition):
    coords = np.random.default_rng(0).integers(800, size=(3, 100_000))
    boxes = grid_boxes(coords, (800,) * 3, 64, partition)
    for first in range(0, 64, 8):
        assert hull(boxes[first : first + 8], 3).lengths == pytest.approx([400] * 3, rel=0.1)
