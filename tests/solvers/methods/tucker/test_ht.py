import json
import os
import tracemalloc

import naive
import numpy as np
import pytest
from helpers import from_dense, in_process, planted_tucker, random_model, relative_error, shared_file

import shmbridge as sb
from shmbridge.kernels.device import Device
from shmbridge.kernels.runtime import threads
from shmbridge.solvers.methods.tucker.dense.unfolded import Unfolded

SMOOTH = 1 / (1 + np.indices((14, 11, 13, 12)).T @ [1, 1.5, 0.7, 2.2])  # in Fortran order; its spectra fall steadily


def ht(array, rank=None, **fit):
    return sb.decompose(array, rank, method="ht", **fit)


@pytest.fixture(params=["whole", "tiled"])
def tiling(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(threads, "MIN_TASK_WORK", 1)
        monkeypatch.setattr(Device, "tile_cells", 64)
    return {"threads": 3}


@pytest.mark.parametrize(
    "shape", [(9,), (8, 7), (9, 8, 7), (4, 300, 5), (7, 6, 1, 5), (6, 5, 7, 5, 4), (4, 5, 4, 4, 5, 4)]
)
@pytest.mark.parametrize("decay", [1, 1e-3])
@pytest.mark.parametrize("order", "CF")
def test_planted_tensors_are_recovered(shape, decay, order, tiling):
    array = planted_tucker(shape, 3, decay=decay).copy(order)
    for model in ht(array, 3, **tiling), ht(array, tol=1e-12, **tiling):
        assert relative_error(array, model[...]) < 1e-12 and model.error < 1e-12
        assert max(model.ranks.values(), default=1) <= 3
        for basis in list(model.bases.values())[:-1]:
            columns = basis.reshape(-1, basis.shape[-1])
            np.testing.assert_allclose(columns.T @ columns, np.eye(basis.shape[-1]), atol=1e-12)


@pytest.mark.parametrize("tol", [10.0**-power for power in range(1, 14)])
@pytest.mark.parametrize("array", [SMOOTH, np.ascontiguousarray(SMOOTH.reshape(-1, 6, 2))], ids=["even", "tall"])
def test_tolerances_are_met_without_waste(array, tol, tiling):
    model = ht(array, tol=tol, **tiling)
    error = relative_error(array, model[...])
    assert error <= tol and model.error == pytest.approx(error, rel=1e-3, abs=1e-14)
    assert model.fit == 1 - model.error and model.report["rank"] is None
    unfolded = np.linalg.svd(array.reshape(len(array), -1), compute_uv=False)
    least = (np.sqrt(np.cumsum(unfolded[::-1] ** 2)) > tol / 3 * np.linalg.norm(array)).sum()
    assert model.ranks[0,] <= least


def test_gram_matrices_serve_wherever_they_are_precise_enough(monkeypatch):
    slow, by_qr = [], Unfolded.by_qr
    monkeypatch.setattr(Unfolded, "by_qr", lambda unfolded: slow.append(unfolded.size) or by_qr(unfolded))
    assert ht(SMOOTH, tol=1e-4).error <= 1e-4 and not slow
    assert ht(SMOOTH, tol=1e-10).error <= 1e-10 and slow


def test_ranks_by_node_do_as_well_as_the_plain_algorithm():
    array, ranks = SMOOTH + np.random.default_rng(0).normal(size=SMOOTH.shape) / 1e3, [2, 3, 4, 3, 5, 4]
    model = ht(array, ranks)
    assert list(model.ranks) == [(0,), (1,), (2,), (3,), (0, 1), (2, 3)] and list(model.ranks.values()) == ranks
    assert model.error == pytest.approx(relative_error(array, model[...]))
    assert model.error <= 1.01 * relative_error(array, naive.hierarchical_tucker(array, model.ranks))
    assert ht(array, dict(reversed(model.ranks.items()))).error == model.error
    assert model.compression == model.report["compression"] == array.size / (24 + 39 + 44 + 42 + 30 + 48 + 20)


@pytest.mark.parametrize(
    ("array", "fit"),
    [
        (SMOOTH * 1e200, {}),
        (SMOOTH * 1e-200, {}),
        ((SMOOTH * 1e37).astype("f4"), {"dtype": "float32"}),
        (SMOOTH.astype("f4"), {}),
        (SMOOTH, {"dtype": "float32"}),
    ],
)
def test_any_scale_and_type(array, fit):
    scale = float(array.max())
    assert relative_error(array.astype(float) / scale, ht(array, tol=1e-5, **fit)[...] / scale) <= 1e-5


def test_indian_pines():
    array = np.load(shared_file("data/indian-pines.npy"))
    model = ht(array, [29, 29, 40, 40])
    assert model.error == pytest.approx(relative_error(array.astype(float), model[...])) and model.error <= 0.0486


def test_elements_slices_and_sums_without_the_whole():
    model = ht(SMOOTH, 3)
    whole = model[...]
    for key in (1, 2, 3, -1), 5, (slice(2, 9, 3), 0), (..., 4), (1, ..., slice(None, None, -1)), (0, slice(0)):
        assert model[key] == pytest.approx(whole[key])
    assert model.predict(np.indices(model.shape)) == pytest.approx(whole)
    assert model.total([(0, 3), (1, 2), (0, 11), (5, 9)]) == pytest.approx(whole[:3, 1:2, :, 5:9].sum())
    for key in (99,), ([1, 2],), (0, 0, 0, 0, 0), True:
        with pytest.raises(IndexError):
            model[key]
    leaves = {(mode,): np.ones((10**5, 1)) for mode in range(4)}
    huge = sb.HtModel(leaves | {node: [[[2]]] for node in [(0, 1), (2, 3), (0, 1, 2, 3)]})
    assert huge[7, :, 8, 9].tolist() == [8] * 10**5


@pytest.mark.parametrize("key", [(..., 0), (0,), (slice(None), 0)])
def test_a_slice_takes_about_its_own_memory(key):
    random = np.random.default_rng(0)
    inner = {(0, 1): random.random((20, 20, 20)), (0, 1, 2): random.random((20, 20, 1))}
    model = sb.HtModel({(mode,): random.random((300, 20)) for mode in range(3)} | inner)
    tracemalloc.start()
    size, peak = model[key].nbytes, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * size


def test_it_is_saved_and_shown():
    tensor = sb.DenseTensor(SMOOTH, {"a": list("abcdefghijkl"), "b": None, "c": None, "d": None})
    model = ht(tensor, 3, output="m.npz")
    loaded = sb.load_model("m.npz")
    assert np.array_equal(loaded[...], model[...]) and (loaded.labels, loaded.report) == (tensor.labels, model.report)
    np.save("x.npy", SMOOTH)
    shown = json.loads(in_process("show", "m.npz", "--plot", "m.png", "--csv", "out", "--worst", "x.npy", "--json"))
    assert shown["error"] == model.error and shown["nodes"][0]["first_vector"][0]["label"] == "a"
    assert shown["worst"][0]["excess"] == pytest.approx(((SMOOTH - model[...]) ** 2).max())
    assert len(os.listdir("out")) == 4 and "compression" in in_process("show", "m.npz")
    with pytest.raises(sb.InputError, match="must be a CP or a Tucker model"):
        sb.decompose(SMOOTH, init="m.npz")


@pytest.mark.parametrize(
    ("x", "fit", "message"),
    [
        (from_dense(SMOOTH), {}, "sparse; it is never densified"),
        (SMOOTH, {"rank": 3, "tol": 0.1}, "either `rank`"),
        (SMOOTH, {"tol": 1e-15}, "from 1e-13"),
        (SMOOTH, {"tol": 1e-6, "dtype": "float32"}, "from 1e-05"),
        (SMOOTH, {"rank": [1, 2]}, r"one for each of the nodes \(0,\), .*\(2, 3\)"),
        (SMOOTH, {"starts": 2}, "does not apply to the method ht"),
        (SMOOTH, {"init": random_model(SMOOTH.shape, 2)}, "takes no guess"),
        (SMOOTH * 0, {}, "all zeros"),
        (np.array([[1, np.nan]]), {}, "must be finite"),
    ],
)
def test_bad_input_is_refused(x, fit, message):
    with pytest.raises(sb.InputError, match=message):
        ht(x, **fit)
