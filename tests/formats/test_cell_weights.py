"""Cell weights come from a table's column, a file or an array, and no conversion drops them."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import in_process

import shmbridge as sb
from shmbridge.formats.tables import table, tally
from shmbridge.jobs.read import weighted

RATES = {"a": list("pppqqrr"), "b": list("xxyxyxy"), "v": [1, 5, 3, 7, None, 2, 4], "w": [3, 1, None, 0, 0, 2.5, 1]}
MEANS = {"modes": "a,b", "value": "v", "aggregate": "mean", "cell_weights": "w"}


def by_cell(x):
    return dict(zip(map(tuple, x.coords.T.tolist()), zip(x.values, x.cell_weights, strict=True), strict=True))


def read_table(rows, **options):
    Path("t.csv").write_text(f"a,b,v,w / {rows}".replace(" / ", "\n"))
    return sb.read("t.csv", modes="a,b", value="v", cell_weights="w", **options)


@pytest.mark.parametrize("name", ["t.csv", "german.csv", "t.parquet", "t.xlsx", "frame"])
def test_a_mean_is_weighted_and_its_cell_gets_the_sum_of_the_weights(name):
    frame = pd.DataFrame(RATES)
    writers = {
        "t.csv": lambda: frame.to_csv(name, index=False),
        "german.csv": lambda: frame.astype({"v": "Int64"}).to_csv(name, index=False, sep=";", decimal=","),
        "t.parquet": lambda: frame.to_parquet(name),
        "t.xlsx": lambda: frame.to_excel(name, index=False),
    }
    if name in writers:
        writers[name]()
    x = sb.read(name, **MEANS) if name in writers else sb.from_table(frame, **MEANS)
    assert by_cell(x) == {(0, 0): (2, 4), (0, 1): (3, 1), (1, 0): (7, 0), (2, 0): (2, 2.5), (2, 1): (4, 1)}
    assert x.missing_cells.tolist() == [[1], [1]]


def test_weights_survive_the_merging_of_batches(monkeypatch):
    frame = pd.concat([pd.DataFrame(RATES)] * 4)
    whole = sb.from_table(frame, **MEANS)
    monkeypatch.setattr(tally, "BATCH_ROWS", 2)
    monkeypatch.setattr(table, "BATCH_ROWS", 2)
    assert by_cell(sb.from_table(frame, **MEANS)) == by_cell(whole)
    with pytest.raises(sb.InputError, match=r"cell \(p, x\) have different weights, 1 and 3.*`aggregate='mean'`"):
        sb.from_table(frame, "a,b", "v", cell_weights="w")


def test_empty_weights_are_counted_in_a_warning(caplog):
    rows = {"day": [1, 2, 3], "rate": [0.1, 0.2, None], "people": [None, 5, None]}
    assert sb.from_table(rows, ["day"], "rate", cell_weights="people").cell_weights.tolist() == [1, 5]
    assert "1 row(s) have an empty weight" in caplog.text


def test_rows_that_are_summed_share_their_weight():
    x = read_table("p,x,1,2 / p,x,3,2 / p,x,NA,0 / q,x,2, / Total,Total,6,9")
    assert by_cell(x) == {(0, 0): (4, 2), (1, 0): (2, 1)}


@pytest.mark.parametrize("bad", ["-1", "many", "inf", "1e31"])
def test_a_bad_weight_is_refused_with_its_column_and_row(bad):
    with pytest.raises(sb.InputError, match=r"line 3: .* in the column 'w'"):
        read_table(f"p,x,1,2 / p,y,3,{bad}")
    with pytest.raises(sb.InputError, match=r"the column 'w'.* in row 1"):
        sb.from_table({"a": [1, 2, 3], "w": ["1", bad, "2"]}, "a", cell_weights="w")


@pytest.mark.parametrize("base", [0, 1])
def test_a_file_of_weights_counts_as_the_data_do(base):
    np.savetxt("x.tns", [[base, base, 5], [base + 1, base + 1, 6], [base + 2, base + 2, 7]], "%d")
    np.savetxt("w.tns", [[base + 1, base + 1, 3], [base + 1, base + 2, 4]], "%d")
    listed = {(0, 0): (5, 1), (1, 1): (6, 3), (2, 2): (7, 1)}
    assert by_cell(sb.read("x.tns", cell_weights="w.tns")) == listed | {(1, 2): (0, 4)}
    assert by_cell(sb.read("x.tns", cell_weights="w.tns", missing="unlisted")) == listed
    assert sb.read("x.tns", cell_weights="none").cell_weights is None


def test_weights_whose_base_nothing_shows_are_refused():
    Path("w.tns").write_text("1 1 3\n")
    with pytest.raises(sb.InputError, match="from 0 or from 1"):
        weighted(sb.DenseTensor(np.ones((3, 3))), "w.tns")
    sb.write(sb.SparseTensor([[0], [0]], [3.0], (3, 3)), "w.tns")
    assert weighted(sb.DenseTensor(np.ones((3, 3))), "w.tns").cell_weights[0].tolist() == [3, 1, 1]


def test_weights_may_be_another_array_of_the_file_and_constant_along_a_mode():
    with h5py.File("x.h5", "w") as file:
        file["v"] = np.ones((2, 3))
        file["area"] = [[2, np.nan, 0]]
    assert sb.read("x.h5", variable="v", cell_weights="area").cell_weights.tolist() == [[2, 1, 0]] * 2
    described = json.loads(in_process("info", "x.h5", "--variable", "v", "--cell-weights", "area", "--json"))
    assert described["cell_weights"] == {"min": 0, "max": 2, "zeros": 2}


def test_named_weights_are_paired_by_their_modes_names():
    x = sb.DenseTensor(np.ones((2, 2, 3)), {"time": None, "lat": ["n", "s"], "lon": None})
    area = np.arange(6.0).reshape(3, 2)
    assert np.array_equal(weighted(x, sb.DenseTensor(area, {"lon": None, "lat": ["n", "s"]})).cell_weights[1], area.T)
    with pytest.raises(sb.InputError, match="different labels for lat"):
        weighted(x, sb.DenseTensor(area, {"lon": None, "lat": ["s", "n"]}))


def test_a_missing_cell_gets_no_stored_zero_and_other_shapes_are_refused():
    x = sb.SparseTensor([[0], [0]], [5.0], (2, 2), missing_cells=[[1], [1]])
    assert by_cell(weighted(x, np.array([[2, 1], [3, 4]]))) == {(0, 0): (5, 2), (1, 0): (0, 3)}
    with pytest.raises(sb.InputError, match="weights have shape 3"):
        weighted(x, np.ones((3, 2)))


def test_nothing_drops_weights_or_overwrites_them():
    np.save("x.npy", np.ones((2, 2)))
    np.save("w.npy", np.ones((2, 2)))
    x = sb.read("x.npy", cell_weights="w.npy")
    assert "with cell weights" in repr(x)
    for convert in sb.to_scipy, sb.to_pydata, sb.to_tensorly, lambda x: sb.write(x, "y.npz"):
        with pytest.raises(sb.InputError, match="no place for cell weights"):
            convert(x)
    with pytest.raises(sb.InputError, match="no place for cell weights"):
        in_process("convert", "x.npy", "y.tns", "--cell-weights", "w.npy")
    with pytest.raises(sb.InputError, match="or the cell weights; choose another name"):
        in_process("run", "x.npy", "--cell-weights", "w.npy", "-o", "w.npy")
