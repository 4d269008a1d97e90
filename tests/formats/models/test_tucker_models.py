import csv
import json
import os
import tracemalloc

import naive
import numpy as np
import pytest
from helpers import from_dense, in_process, random_model, random_tucker, relative_error

import shmbridge as sb

LABELS = {"day": list("abcdef"), "=cell": None, "depth": None, "kind": ["x", "y", "z", "w"]}
PLAIN = random_tucker((6, 7, 5, 4), (2, 3, 4, 2))
MODEL = sb.TuckerModel(PLAIN.core, PLAIN.factors, labels=LABELS)
WHOLE = naive.times(MODEL.core, MODEL.factors)


def test_cells_slices_and_sums():
    for key in (1, 2, 3, -1), 5, (slice(2, 9, 3), 0), (..., 3), (1, ..., slice(None, None, -1)), (0, slice(0)), ...:
        assert MODEL[key] == pytest.approx(WHOLE[key])
    assert MODEL.predict(np.indices(MODEL.shape)) == pytest.approx(WHOLE)
    assert MODEL.total(day="c", kind="y") == pytest.approx(WHOLE[2, ..., 1].sum())
    huge = sb.TuckerModel(np.ones((2, 2, 2)), [np.ones((10**5, 2))] * 3)
    assert huge[7, :, 8].tolist() == [8] * 10**5


@pytest.mark.parametrize(
    ("core", "factors"), [(np.ones((2, 2)), [np.ones((3, 2))]), (np.ones(2), [np.ones((3, 1))]), ([np.nan], [[[1]]])]
)
def test_arrays_that_make_no_model_are_refused(core, factors):
    with pytest.raises(sb.InputError, match="core"):
        sb.TuckerModel(core, factors)


def test_it_is_saved_shown_drawn_and_exported():
    x = sb.DenseTensor(WHOLE + np.random.default_rng(0).normal(size=WHOLE.shape), LABELS)
    model = sb.decompose(x, [2, 3, 4, 2], method="tucker", output="m.npz")
    loaded, stored = sb.load_model("m.npz"), np.load("m.npz")
    assert np.array_equal(loaded[...], model[...]) and (loaded.labels, loaded.report) == (x.labels, model.report)
    assert stored["core"].shape == (2, 3, 4, 2) and stored["factor_3"].shape == (4, 2) and stored["format_version"] == 2
    sb.write(from_dense(x.array), "x.tns")
    shown = json.loads(in_process("show", "m.npz", "--plot", "m.png", "--csv", "out", "--worst", "x.tns", "--json"))
    assert shown["worst"][0]["excess"] == pytest.approx(((x.array - model[...]) ** 2).max())
    assert abs(shown["core"][0]["value"]) == np.abs(model.core).max() and os.path.getsize("m.png")
    assert sum(vector["share"] for vector in shown["modes"]["depth"]) == pytest.approx(1)
    with open("out/core.csv", encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[-1] == ["2", "3", "4", "2", repr(model.core[-1, -1, -1, -1].item())]
    assert "ranks 2, 3, 4, 2" in in_process("show", "m.npz")
    sb.save_factors(random_model((3, 4), 2), "out")
    assert "core.csv" not in os.listdir("out")


def test_the_worst_cells_of_a_large_sparse_tensor_include_its_zeros():
    factors = [np.eye(300, 2)[:, ::step] + np.eye(300, 2, -2) / 2 for step in (1, -1, 1)]
    model = sb.TuckerModel(np.arange(8.0).reshape(2, 2, 2), factors)
    corner = model[:4, :4, :4].copy()
    corner[1, 0, 1] = 0
    x = sb.SparseTensor(np.nonzero(corner), corner[corner != 0], model.shape)
    assert sb.worst_cells(model, x, 1)[0][:1] == ((1, 0, 1),)


def test_to_and_from_pyttb_and_tensorly():
    pyttb, tensorly = pytest.importorskip("pyttb"), pytest.importorskip("tensorly")
    theirs = sb.to_pyttb(MODEL), sb.to_tensorly(MODEL)
    assert theirs[0].full().data == pytest.approx(WHOLE) and tensorly.tucker_to_tensor(theirs[1]) == pytest.approx(
        WHOLE
    )
    with_sparse_core = pyttb.ttensor(theirs[0].core.to_sptensor(), theirs[0].factor_matrices)
    for other in *theirs, with_sparse_core:
        assert sb.as_model(other)[...] == pytest.approx(WHOLE)


@pytest.mark.parametrize("kind", [np.asarray, np.asfortranarray, from_dense])
@pytest.mark.parametrize("mode", [0, 2, 3])
def test_new_slices_get_their_least_squares_rows_and_scores(kind, mode):
    random = np.random.default_rng(0)
    data = np.take(WHOLE, [1, 0, 2], mode)
    np.moveaxis(data, mode, 0)[1] += random.normal(size=np.delete(data.shape, mode))
    new = PLAIN.transform(kind(data), mode)
    design = naive.unfolding(
        naive.times(PLAIN.core, [None if k == mode else f for k, f in enumerate(PLAIN.factors)]), mode
    )
    rows, *_ = np.linalg.lstsq(design.T, naive.unfolding(data, mode).T)
    assert new.factors[mode] == pytest.approx(rows.T) and np.array_equal(new.core, PLAIN.core)
    assert (new.scores > 3).tolist() == [False, True, False]
    assert new.error == pytest.approx(relative_error(data, new[...]))


def test_new_data_by_label_and_what_is_refused():
    x = sb.DenseTensor(WHOLE[2:4, ..., ::-1][..., :3], LABELS | {"day": ["new", "newer"], "kind": ["w", "z", "y"]})
    sb.save_model(MODEL, "m.npz")
    sb.write(x, "x.npz")
    assert "newer" in in_process("score", "m.npz", "x.npz", "--mode", "day", "-o", "new.npz")
    assert sb.load_model("new.npz")[...] == pytest.approx(WHOLE[2:4])
    with pytest.raises(sb.InputError, match="least squares only"):
        MODEL.transform(WHOLE, 0, loss="poisson")


def test_rebuilt_data_have_the_labels_and_the_units_of_the_original():
    sb.save_model(MODEL, "m.npz")
    in_process("convert", "m.npz", "x.npy", "--slice", "1:3,0")
    assert sb.read("x.npy").labels[0] == ("b", "c")
    with pytest.raises(sb.InputError, match="holds other labels"):
        in_process("convert", "m.npz", "x.npy", "--slice", "0,0")
    logs = sb.Model([1.0], [[[0.5], [2.0]], [[1.0]]], report={"shmbridge": 1, "settings": {"loss": "poisson-log"}})
    sb.write(logs, "y.npy")
    assert np.load("y.npy") == pytest.approx(np.exp([[0.5], [2.0]]))


def test_rebuilding_takes_little_memory(monkeypatch):
    monkeypatch.setattr(sb.tensor.dense, "PIECE_CELLS", 1 << 14)
    model = random_tucker((100, 100, 100), (5, 5, 5))
    tracemalloc.start()
    sb.write(model, "x.npy")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < os.path.getsize("x.npy") / 10


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("m.npz x.npy --slice 6", "cannot take 6 of mode 0, whose length is 6"),
        ("m.npz x.npy --slice 1,2,3,0,0", "up to 4 modes"),
        ("m.npz x.npy --slice a:b", "as in 3,:,10:20"),
        ("m.npz x.npy --slice ::0", "cannot take"),
        ("m.npz x.npy --slice 3:3", "has no cell"),
        ("m.npz x.npz --slice 3", "as .npy"),
        ("m.npz x.tns", "only as npz, or rebuilt as npy"),
        ("data.npy x.npy --slice 3", "holds a tensor"),
        ("huge.npz x.npy", "8.00e.21 GB, and the disk has"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(words, message):
    sb.save_model(MODEL, "m.npz")
    sb.save_model(random_model((1000,) * 10, 1), "huge.npz")
    np.save("data.npy", WHOLE)
    with pytest.raises(sb.InputError, match=message):
        in_process("convert", *words.split())
    assert len(os.listdir()) == 3
