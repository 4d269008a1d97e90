"""Both ends in this process, through real segments."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import TWO_BOXES, arrived, is_same_tensor, random_model, random_tensor, two_box_tensor

import shmbridge as sb
from shmbridge.bridge import segment


def answer(shared, **fit):
    with sb.attach(shared.meta, timeout=0) as x:
        x.reply(sb.decompose(x, **fit))
    return shared.wait()


def mapping_of(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= array.ctypes.data and array.ctypes.data + array.nbytes <= stop:
            return line.split()[1], line.split()[-1]
    return None


def test_views_lie_in_the_shared_mapping_and_parts_are_exact(flights):
    with sb.publish(flights, parts=3, meta="x.meta") as shared, sb.attach("x.meta") as x:
        assert (x.shape, x.nnz, x.base) == (flights.shape, flights.nnz, 0)
        for number, part in enumerate(x.parts):
            path = f"/dev/shm/{shared.writer_id.part(1, number)}"
            for view in part.coords, part.values:
                assert mapping_of(view) == ("r--s", path) and view.ctypes.data % 64 == 0
                with pytest.raises(ValueError, match="WRITEABLE"):
                    view.flags.writeable = True
            assert 0 <= os.path.getsize(path) - 704 - part.nnz * 20 < 64
        assert np.array_equal(np.hstack([part.coords for part in x.parts]), flights.coords)
        shared.parts[1].values[7] = 42
        assert x.parts[1].values[7] == 42


def test_views_outlive_close_and_then_free_the_mapping(flights):
    with sb.publish(flights) as shared, sb.attach(shared.meta) as x:
        values = x.parts[0].values
    assert values.sum() == flights.values.sum()
    del values
    gc.collect()
    assert shared.writer_id.run not in Path("/proc/self/maps").read_text()


def test_the_model_comes_back_whole(flights):
    with sb.publish(flights, rank=16, max_iters=3, seed=4) as shared:
        model = answer(shared, max_iters=2)
    direct = sb.decompose(flights, 16, max_iters=2, seed=4)
    assert all(map(np.array_equal, model.arrays().values(), direct.arrays().values()))
    assert (model.fit, len(model.history), model.stop_reason) == (direct.fit, 2, "max_iters")


@pytest.mark.parametrize(
    ("index_type", "value_type", "base", "interleaved", "sorted_by"),
    [
        (np.uint64, np.float64, 1, True, None),
        (np.int32, np.float32, -3, False, (2, 0, 1)),
        (np.uint32, np.float64, 3_000_000_000, False, None),
    ],
)
def test_any_layout_filled_in_place_gives_the_same_fits(index_type, value_type, base, interleaved, sorted_by):
    x = two_box_tensor()
    order = np.lexsort(x.coords[list(sorted_by[::-1])]) if sorted_by else np.random.default_rng(0).permutation(x.nnz)
    pieces = [order[x.coords[0, order] < 4], order[x.coords[0, order] >= 4]]
    boxes = [sb.Box(box).shifted(base) for box in TWO_BOXES]
    layout = {"index_type": index_type, "value_type": value_type, "interleaved": interleaved, "sorted_by": sorted_by}
    with sb.allocate(x.shape, boxes, list(map(len, pieces)), base=base, **layout) as shared:
        for part, piece in zip(shared.parts, pieces, strict=True):
            part.coords[:], part.values[:] = x.coords[:, piece] + np.int64(base), x.values[piece]
            assert part.coords.flags.f_contiguous == interleaved
        shared.ask(rank=3, max_iters=5)
        assert answer(shared).fit == pytest.approx(sb.decompose(x, 3, max_iters=5).fit, abs=1e-10)
        shared.ask(loss="poisson", max_iters=2, epoch_iters=50)
        model = answer(shared)
        assert model.loss == pytest.approx(naive.poisson_loss(x, model))


def test_a_thousand_parts_need_no_more_descriptors():
    x, descriptors = random_tensor((40, 40, 40), 3000), len(os.listdir("/proc/self/fd"))
    with sb.publish(x, 1100) as shared, sb.attach(shared.meta) as attached:
        assert len(attached.parts) == 1100 and len(os.listdir("/proc/self/fd")) < descriptors + 10
        assert sb.decompose(attached, 3, max_iters=2).fit == pytest.approx(sb.decompose(x, 3, max_iters=2).fit)


def test_rounds_with_new_values_settings_patterns_and_guesses():
    x, other = two_box_tensor(), random_tensor((5, 6, 4), 60)
    with sb.publish(x, 2, rank=3, max_iters=4) as shared, sb.attach(shared.meta) as attached:

        def serve():
            assert attached.next_round(timeout=0)
            attached.reply(sb.decompose(attached))
            return shared.wait()

        attached.reply(sb.decompose(attached))
        first = shared.wait()
        assert shared.wait() is first
        with pytest.raises(sb.ShmBridgeError, match="round 1 is over"):
            sb.decompose(attached)
        for part in shared.parts:
            part.values[:] *= 2
        shared.ask()
        np.testing.assert_allclose(serve().weights, 2 * first.weights)
        shared.load(other)
        shared.ask(rank=2)
        assert serve().fit == pytest.approx(sb.decompose(other, 2, max_iters=4).fit)
        guess = random_model(other.shape, 4)
        shared.ask(init=guess)
        assert serve().fit == pytest.approx(sb.decompose(other, init=guess, max_iters=4).fit)
        assert len(segment.own_segments(shared.writer_id.name("part-"))) == 2 and shared.round == attached.round == 4
        shared.close()
        assert not attached.next_round()


def test_only_one_consumer_has_a_round_and_the_producer_keeps_off_it():
    with sb.publish(two_box_tensor(), rank=3) as shared, sb.attach(shared.meta) as winner:
        with pytest.raises(sb.WaitTimeoutError, match="another consumer has the round"):
            sb.attach(shared.meta, timeout=0.05)
        for interfere in shared.ask, lambda: shared.load(two_box_tensor()):
            with pytest.raises(sb.ShmBridgeError, match="a consumer is working on round 1"):
                interfere()
        winner.reply(sb.decompose(winner))
        assert shared.wait().rank == 3


def test_a_round_can_be_tried_again_after_a_failure():
    with sb.publish(two_box_tensor(), rank=3) as shared:
        sb.attach(shared.meta).close()  # only looking
        sb.attach(shared.meta, timeout=0).close()
        with pytest.raises(sb.PeerError, match="left without a reply"):
            shared.wait()
        with pytest.raises(sb.WaitTimeoutError, match="no consumer attached"):
            shared.wait(timeout=0.01)
        assert answer(shared).rank == 3


def test_a_reply_of_the_wrong_shape_is_refused():
    with sb.publish(two_box_tensor()) as shared:
        with pytest.raises(sb.InputError, match="shape 8 x 6"), sb.attach(shared.meta) as x:
            x.reply(random_model((8, 6), 2))
        with pytest.raises(sb.InputError, match="shape 8 x 6"):
            shared.wait()


def test_a_reply_after_the_producer_left_leaves_nothing():
    with sb.publish(two_box_tensor()) as shared, sb.attach(shared.meta) as x:
        shared.close()
        with pytest.raises(sb.PeerError, match="the producer closed"):
            x.reply(random_model(x.shape, 2))


def test_attached_procs_go_on_when_segments_are_removed_under_them():
    with sb.publish(two_box_tensor(), meta="x.meta") as shared, sb.attach("x.meta") as x:
        for name in segment.own_segments(shared.writer_id.name("")):
            segment.unlink(name)
        with pytest.raises(sb.InputError, match="were removed"):
            sb.attach("x.meta")
        x.reply(sb.decompose(x, 3))
        assert shared.wait().rank == 3
        shared.ask()
        assert x.next_round() and x.parts[0].values.sum() == two_box_tensor().values.sum()


def test_the_consumers_rank_or_guess_overrides_the_producers():
    x = two_box_tensor()
    with sb.publish(x, init=random_model(x.shape, 2), max_iters=1) as shared:
        assert answer(shared, rank=3).rank == 3
        shared.ask(rank=4)
        assert answer(shared, init=random_model(x.shape, 2)).rank == 2
        with pytest.raises(sb.InputError, match="guess has rank 2"):
            shared.ask(rank=3, init=random_model(x.shape, 2))


def test_a_failed_reallocation_does_not_leave_the_old_model_current():
    with sb.publish(two_box_tensor(), rank=3) as shared:
        answer(shared)
        with pytest.raises(sb.ShmBridgeError, match="too small"):
            shared.reallocate([2**16] * 3, [[(0, 2**16)] * 3], [2**48])
        with pytest.raises(sb.ShmBridgeError, match="no parts"):
            shared.wait()


@pytest.mark.system
def test_a_part_above_two_gib():
    count, space = 2**31 // 16 + 1000, os.statvfs("/dev/shm")
    if space.f_bavail * space.f_frsize < 2 * 16 * count:
        pytest.skip("/dev/shm is too small")
    with sb.allocate((2**14, 2**14), [[(0, 2**14)] * 2], [count], sorted_by=(0, 1)) as shared:
        (part,) = shared.parts
        for start in range(0, count, 2**22):
            cells = np.arange(start, min(start + 2**22, count), dtype=np.int32)
            part.coords[:, start : start + 2**22] = cells >> 14, cells & (2**14 - 1)
        part.values[-1] = 7  # past the 2 GiB mark
        shared.ask(rank=1, max_iters=1)
        model = answer(shared)
    assert model.weights == pytest.approx([7]) and [np.abs(f).argmax() for f in model.factors] == [2**13, 999]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sb.publish(x, 0), "1 to 65,536 parts"),
        (lambda x: sb.publish(x, partition="even"), "balanced or uniform"),
        (lambda x: sb.publish(x, boxes=TWO_BOXES[:1]), "in none of the boxes"),
        (lambda x: sb.publish(x, boxes=[*TWO_BOXES, [(0, 1)] * 3]), "boxes 0 and 2 overlap"),
        (lambda x: sb.publish(x, boxes=[(0, 8), (0, 6), (0, 7)]), "pair of integers"),
        (lambda x: sb.publish(x, rnak=3), "unknown setting"),
        (lambda x: sb.publish(x, loss=sb.Loss(lambda x, m: m, lambda x, m: 1)), "cannot carry your own loss"),
        (lambda x: sb.publish(x, meta="absent/x.meta"), "cannot write"),
        (lambda x: sb.publish("x.tns"), "expected a sparse or dense tensor"),
        (lambda x: sb.allocate(x.shape, TWO_BOXES, [1]), "2 boxes but 1 nonzero counts"),
        (lambda x: sb.allocate(x.shape, TWO_BOXES, [1, 49]), "cannot hold 49"),
        (lambda x: sb.allocate(x.shape, TWO_BOXES, [1, 1], index_type=np.int16), "32- or 64-bit"),
        (lambda x: sb.allocate([2**32], [[(0, 2**32)]], [1], index_type=np.int32), "int32 cannot hold"),
        (lambda x: sb.allocate(x.shape, TWO_BOXES, [1, 1], sorted_by=(0, 1)), "each of the 3 modes"),
    ],
)
def test_bad_arguments_leave_nothing(call, message):
    with pytest.raises(sb.InputError, match=message):
        call(two_box_tensor())


def test_importing_starts_neither_mpi_nor_numba():
    script = "import sys, shmbridge.cli.main; print([m for m in ('numba', 'mpi4py.MPI') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("parts", [1, 3])
def test_publish_sorts_in_the_order_asked_for(flights, parts):
    with sb.publish(flights, parts, sorted_by=[2, 0, 1]) as shared, sb.attach(shared.meta) as x:
        assert is_same_tensor(arrived(x), flights) and x[tuple(flights.coords[:, 77])] == flights.values[77]
        for part in x.parts:
            assert part.sorted_by == (2, 0, 1) and (np.diff(np.lexsort(part.coords[[1, 0, 2]])) == 1).all()
    with pytest.raises(sb.InputError, match="sorted_by"):
        sb.publish(flights, parts, sorted_by=[2, 0, 5])
