import numpy as np
import pytest

import shmbridge as sb
from shmbridge.jobs.read import Source, read_tensor
from shmbridge.tensor import dense

ARRAY = np.arange(2 * 7 * 5).reshape(2, 7, 5)


@pytest.mark.parametrize("array", [ARRAY.astype(">u2"), np.asfortranarray(ARRAY, "f4"), ARRAY[:1, :1], ARRAY > 40])
def test_a_file_left_in_place_fills_parts_piece_by_piece(array, monkeypatch):
    monkeypatch.setattr(dense, "PIECE_CELLS", 3)
    np.save("x.npy", array)
    x = read_tensor(Source("x.npy", in_place=True))
    with sb.publish(x, 3) as shared:
        assert all(np.array_equal(part.values, array[part.box.slices()]) for part in shared.parts)
    assert x.stored and x.order == sb.DenseTensor(array).order and np.array_equal(x.array, array)


def test_what_was_read_does_not_change_with_its_file():
    np.save("x.npy", ARRAY)
    x = sb.read("x.npy")
    np.save("x.npy", -ARRAY)
    assert np.array_equal(x.array, ARRAY)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("array", "message"),
    [(ARRAY * 0, "all zeros"), (ARRAY * 1j, "real numbers"), (ARRAY[:0], "mode lengths"), (np.float64(1), "1 to 32")],
)
def test_arrays_that_are_no_tensors(array, message, in_place):
    np.save("x.npy", array)
    with pytest.raises(sb.InputError, match=message):
        read_tensor(Source("x.npy", in_place=in_place))
