"""Cell weights on their way from a Python producer to a consumer."""

import sys

import numpy as np
import pytest
from helpers import TWO_BOXES, mpiexec, options_of, random_model, served, two_box_tensor

import shmbridge as sb
from shmbridge.bridge import segment
from shmbridge.bridge.layout import CELL_WEIGHTS, PartHeader
from shmbridge.bridge.parts import wrap_part
from shmbridge.bridge.reader import Reader
from shmbridge.formats.reader import Source
from shmbridge.jobs.producer.publish import load_for_own_consumers
from shmbridge.jobs.read import read_tensor

SHAPE = (8, 6, 7)
WHOLE = sb.Box.whole(SHAPE)
WEIGHTS = 2.0 + np.arange(WHOLE.cells).reshape(SHAPE)  # Each cell has its own, so none can be taken for another's.
ARRAY = np.random.default_rng(0).random(SHAPE)


def arrived_weights(x):
    """Return the weights that the solvers would get, with 1 in the cells that have none."""
    tensor = x.distributed
    assert tensor.has_weights
    found = np.ones(x.shape)
    for block in tensor.blocks:
        found[block.box.slices()] = block.cell_weights
    for share in tensor.shares:
        found[tuple(share.part.coords - share.part.base)] = share.part.cell_weights
    return found


def weights_of_entries(x):
    expected = np.ones(SHAPE)
    expected[tuple(x.coords)] = WEIGHTS[tuple(x.coords)]
    return expected


@pytest.mark.parametrize("layout", [{}, {"parts": 5, "sorted_by": (2, 0, 1), "interleaved": True}])
def test_a_sparse_tensors_weights_follow_their_entries(layout):
    x = two_box_tensor()
    with sb.publish(x.with_cell_weights(WEIGHTS[tuple(x.coords)]), **layout) as shared, sb.attach(shared.meta) as got:
        assert np.array_equal(arrived_weights(got), weights_of_entries(x))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_dense_tensors_weights_may_be_constant_along_a_mode(order):
    x = np.asarray(ARRAY, order=order)
    with sb.publish(x, 3, cell_weights=WEIGHTS[:, :1]) as shared, sb.attach(shared.meta) as got:
        assert (arrived_weights(got) == WEIGHTS[:, :1]).all()


def test_a_tensor_that_is_still_in_its_file_has_its_weights_written_for_it():
    np.save("x.npy", ARRAY)
    x = read_tensor(Source("x.npy", in_place=True)).with_cell_weights(WEIGHTS)
    with sb.Publication() as shared:
        assert load_for_own_consumers(shared, x, 2, "balanced", options_of(rank=2))
        shared.ask()
        with sb.attach(shared.meta) as got:
            assert np.array_equal(arrived_weights(got), WEIGHTS)


@pytest.mark.parametrize(
    "fit", [{"missing": "unlisted"}, {"missing": sb.Missing(unlisted=True)}, {"loss": "zero-truncated-poisson"}]
)
def test_weights_do_not_make_unknown_cells_known(fit):
    x = two_box_tensor()
    with sb.publish(x, cell_weights=WEIGHTS, **fit) as shared:
        assert shared.parts[0].nnz == x.nnz
        shared.load(x, cell_weights=WEIGHTS)
        assert shared.parts[0].nnz == x.nnz
    with sb.publish(x, cell_weights=WEIGHTS) as shared:
        assert shared.parts[0].nnz == WHOLE.cells
        with pytest.raises(sb.InputError, match="only_listed=True"):
            shared.ask(**fit)


@pytest.mark.parametrize("kind", [sb.DenseTensor, lambda array: sb.DenseTensor(array).to_sparse()])
@pytest.mark.parametrize(("scale", "value_type"), [(1e27, np.float32), (1e-50, np.float64)])
def test_float32_values_are_widened_only_for_weights_that_would_underflow(kind, scale, value_type):
    x = kind(ARRAY.astype(np.float32))
    with sb.publish(x, 2, cell_weights=scale * WEIGHTS) as shared, sb.attach(shared.meta) as got:
        assert got.parts[0].values.dtype == value_type
        np.testing.assert_allclose(arrived_weights(got), scale * WEIGHTS, rtol=1e-7)


@pytest.mark.parametrize("layout", [{"nnz": [5]}, {}, {"ghosts": (1, 0, 2), "order": "F", "value_type": np.float32}])
def test_weights_start_at_one_are_not_copied_and_are_watched(layout):
    with sb.allocate(SHAPE, [WHOLE], cell_weights=True, **layout) as shared:
        written = shared.parts[0].cell_weights
        assert (written == 1).all()
        shared.ask()
        with sb.attach(shared.meta) as got:
            seen = got.parts[0].cell_weights
            assert not seen.flags.writeable
            if not layout:
                assert np.shares_memory(got.distributed.blocks[0].cell_weights, seen)
            written.flat[-1] = 7
            assert seen.flat[-1] == 7
            got.reply(random_model(SHAPE, 1))
        with pytest.raises(sb.InputError, match="wrote to its part"):
            shared.wait()


def test_each_buffer_has_its_own_weights_and_new_parts_keep_having_them():
    with sb.allocate(SHAPE, [WHOLE.shifted(1)], base=1, ghosts=1, buffers=2, cell_weights=True) as shared:
        for scale in 1, 2:
            assert (shared.parts[0].cell_weights == 1).all()
            shared.parts[0].cell_weights[...] = scale * WEIGHTS
            shared.ask()
            assert not shared.previous[0].cell_weights.flags.writeable
            with sb.attach(shared.meta) as got:
                assert np.array_equal(arrived_weights(got), scale * WEIGHTS)
                got.reply(random_model(SHAPE, 1))
        shared.reallocate(SHAPE, [WHOLE.shifted(1)])
        assert (shared.parts[0].cell_weights == 1).all()
        shared.reallocate(SHAPE, [WHOLE.shifted(1)], cell_weights=False)
        assert shared.parts[0].cell_weights is None
        with pytest.raises(sb.InputError, match="True or False, found ndarray"):
            shared.reallocate(SHAPE, [WHOLE.shifted(1)], cell_weights=WEIGHTS)


def test_both_ends_of_a_stream_refuse_weights():
    with sb.allocate(SHAPE, [WHOLE], buffers=3, cell_weights=True) as shared:
        with pytest.raises(sb.InputError, match="a stream takes no cell weights"):
            shared.push(rank=1)
        reader = Reader(shared.writer_id.run)
        with pytest.raises(sb.InputError, match="a stream takes no cell weights"):
            reader.map_part(0, 1, 0)
        reader.close()


def test_a_consumer_refuses_weights_in_only_some_parts():
    with sb.publish(two_box_tensor(), boxes=TWO_BOXES, cell_weights=WEIGHTS, missing="unlisted") as shared:
        memory = segment.attach(shared.writer_id.part(1, 1), writable=True)
        PartHeader.from_buffer(memory).storage -= CELL_WEIGHTS
        with pytest.raises(sb.InputError, match="cell weights in all parts or in none"):
            sb.attach(shared.meta)


def test_weights_must_lie_inside_their_segment_and_apart_from_the_coordinates():
    with sb.allocate(SHAPE, [WHOLE], [5], cell_weights=True) as shared:
        name = shared.writer_id.part(1, 0)
        memory = segment.attach(name).copy()
    header = PartHeader.from_buffer(memory)
    header.coords_offset, header.values_offset = header.values_offset, header.coords_offset
    with pytest.raises(sb.InputError, match="coordinates and cell weights apart"):
        wrap_part(memory, name)
    header.coords_offset = header.values_offset
    header.values_offset += 128
    with pytest.raises(sb.InputError, match="expected cell weights aligned to 64 within"):
        wrap_part(memory, name)


def test_two_procs_fit_with_the_weights_as_one_process_does(processes):
    fit = {"init": random_model(SHAPE, 2), "method": "als", "max_iters": 5, "tol": 0}
    with served(processes, 2) as on_two_procs:
        for x in ARRAY, two_box_tensor():
            expected = sb.decompose(x, cell_weights=WEIGHTS, **fit)
            for parts in 1, 3:
                model = on_two_procs(x, {"parts": parts, "cell_weights": WEIGHTS}, **fit)
                np.testing.assert_allclose(model[...], expected[...], atol=1e-8)
            assert not np.allclose(expected[...], sb.decompose(x, **fit)[...], atol=1e-3)


TWO_WRITERS = """
import numpy as np
from mpi4py import MPI
import shmbridge as sb

comm = MPI.COMM_WORLD
array, weights = np.load("array.npy"), np.load("weights.npy")
cells = np.array(np.nonzero(array))[:, comm.rank :: 2]
share = sb.SparseTensor(cells, array[tuple(cells)], array.shape, cell_weights=weights[tuple(cells)])
with sb.Publication("x.meta", comm) as shared:
    for mistake in "none" if comm.rank else None, weights:
        try:
            shared.load(share, cell_weights=mistake)
        except sb.InputError as error:
            print(error)
    shared.load(share, 3, sorted_by=(1, 2, 0))
    shared.ask()
    shared.wait()
"""


def test_procs_that_publish_together_send_each_other_the_weights(processes):
    np.save("array.npy", ARRAY)
    np.save("weights.npy", WEIGHTS)
    producer = processes.start(*mpiexec(2), sys.executable, "-c", TWO_WRITERS)
    with sb.attach("x.meta", timeout=60) as got:
        assert np.array_equal(arrived_weights(got), WEIGHTS)
        got.reply(random_model(SHAPE, 1))
    assert producer.finish(0).stdout.count("every proc must give cell weights, or none") == 2
    assert producer.stdout.count("the weights of its own share") == 2
