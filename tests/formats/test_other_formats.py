import csv
import json
import os
from pathlib import Path

import naive
import numpy as np
import pytest
import pyttb
from helpers import SHARED, in_process, is_same_tensor, planted, shared_file

import shmbridge as sb

LISTING = SHARED / "formats" / "EXPECTED.tsv"
EXPECTED = list(csv.DictReader(LISTING.read_text().splitlines(), delimiter="\t")) if LISTING.exists() else []
SPTENSOR = "sptensor\n3\n2 3 4\n2\n1 1 2 1.5\n2 3 1 -2\n"
LABELS = {"day/" + "夜" * 60: ["é", ""], "mode 1": None, "dest": ["007", "NA", "=1+1", "x y"]}
X = sb.SparseTensor([[0, 1], [0, 1], [1, 0]], [0.1, -1 / 3e200], (2, 3, 4), LABELS)


def read(text, **options):
    Path("x.txt").write_text(text)
    return sb.read("x.txt", **options)


@pytest.mark.parametrize("row", EXPECTED, ids=lambda row: row["file"])
def test_other_tools_files(row):
    path = shared_file(f"formats/{row['file']}")
    if row["kind"] == "refused":
        with pytest.raises(sb.InputError):
            sb.read(path)
        return
    info = json.loads(in_process("info", path, "--json"))
    base = "-" if info["index_base"] is None else str(info["index_base"])
    found = info["kind"], "x".join(map(str, info["shape"])), base, str(info["nnz"])
    assert found == (row["kind"], row["shape"], row["base"], row["nnz"])
    assert (info["sum"], info["norm"]) == pytest.approx((float(row["sum"]), float(row["norm"])), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("genten/E_ktensor.txt", (2, 3, 3), 0.021),
        ("pyttb/ktensor.tns", (4, 5, 3), None),
        ("sparten/ktensor.tns", (5, 4, 3), None),
        ("sparten/Solution.txt", (10, 10, 10), None),
    ],
)
def test_other_tools_models(name, shape, first):
    model = sb.load_model(path := shared_file(f"formats/{name}"))
    assert model.shape == shape
    if "Solution" in name:
        assert model.total() == pytest.approx(1e6)  # the sum of the tensor that it was fitted to
    else:
        assert model.predict((0, 0, 0)) == pytest.approx(first or pyttb.import_data(str(path)).full()[0, 0, 0])


@pytest.mark.parametrize(
    "text",
    [
        SPTENSOR,
        "\ufeff" + SPTENSOR.replace("\n", " \r\n\r\n"),
        "My data\n// a comment\n" + SPTENSOR.upper().replace("1.5\n", "1.5\n// another\n"),
        SPTENSOR.replace(" ", ";").replace(".", ",").replace("r\n3\n", "r;;;\n3;;;\n"),
        "sptensor indices-start-at-zero\n3\n2 3 4\n2\n0 0 1 1.5\n1 2 0 -2\n",
        "3\n2\t3\t4\n1\t1\t2\t1.5\n2\t3\t1\t-2",
        "%%MatrixMarket tensor coordinate real general\n% note\n%\n2 3 4 2\n1 1 2 1.5\n2 3 1 -2\n",
        "# shape:\t2  3 4\n1 1 2 1.5\n2 3 1 -2\n",
    ],
)
def test_headers_as_people_save_them(text):
    assert is_same_tensor(read(text), sb.SparseTensor([[0, 1], [0, 2], [1, 0]], [1.5, -2], (2, 3, 4)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tensor\n2\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),
        ("tensor\r\n2\r\n2,3\r\n1,2,3\r\n\r\n4,5,6 # end", [[1, 3, 5], [2, 4, 6]]),
        ("%%MatrixMarket matrix array real general\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),
        ("matrix\n2\n2;3\n1,5;2;3\n4;5;6\n", [[1.5, 2, 3], [4, 5, 6]]),
    ],
)
def test_dense_text(text, expected):
    assert read(text).array.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPTENSOR.replace("\n2\n", "\n3\n"), "declares 3 entries, but holds 2"),
        (SPTENSOR.replace("\n2\n", "\n1\n"), "declares 1 entries, but holds 2"),
        (SPTENSOR.replace("2 3 1 -", "2 4 1 -"), "line 6: expected a whole index from 0 to 3"),
        (SPTENSOR.replace("1 1 2", "0 1 2"), "neither base fits"),
        (SPTENSOR.replace("2 3 4", "5 5 5"), "could count from 0.*--index-base"),
        (SPTENSOR.replace("3\n2 3 4", "2\n2 3"), "line 5: expected 2 indices, as declared"),
        ("sptensor\n3\n2 3 4\n", "ends before the number of entries"),
        ("%%MatrixMarket matrix coordinate real symmetric\n2 2 1\n2 1 1\n", "found 'matrix coordinate real symm"),
        ("tensor\n2\n2 2\n1\n2\n3\n", "has 4 values, but the file holds 3"),
        ("tensor\n2\n2 2\n1\n2\nx\n4\n", "line 6: expected a finite number, found 'x'"),
        ("tensor\n2\n2 2\n1\n2 nan\n4\n", "line 5: expected a finite number"),
        ("ktensor\n1\n2\n1\n1\nmatrix\n2\n2 1\n1\n2\n", "holds a model, not a tensor"),
        ("ktensor\n1\n2\n1\n1\nmatrix\n2\n2 1\n1\n", "matrix 1 is not a whole"),
    ],
)
def test_bad_and_ambiguous_files_are_refused(text, message):
    with pytest.raises(sb.InputError, match=message):
        read(text)


def test_the_base_is_reported_and_can_be_set(caplog):
    caplog.set_level("INFO")
    assert read(SPTENSOR).labels.base == 1 and "count from 1, since one equals its mode's length" in caplog.text
    for base in 0, 1:
        assert read(SPTENSOR.replace("2 3 4", "5 5 5"), index_base=base).coords[0].tolist() == [1 - base, 2 - base]


@pytest.mark.parametrize("name", ["y.tns", "y.tns.gz", "y.txt.bz2", "y.sptensor", "y.bin", "y.npz"])
def test_a_tensor_and_its_labels_survive_conversion(name):
    sb.write(X, "x.npz")
    in_process("convert", "x.npz", name)
    assert is_same_tensor(back := sb.read(name), X) and back.labels == X.labels
    os.truncate(name, os.path.getsize(name) - (30 if name != "y.tns" else 28))
    with pytest.raises(sb.InputError, match=name):
        sb.read(name)


def test_pyttb_reads_what_is_written():
    model, array = planted((4, 3, 2), 2), np.arange(24).reshape(2, 3, 4)
    sb.save_model(model, "m.npz")
    in_process("convert", "m.npz", "m.txt")
    assert pyttb.import_data("m.txt").full().data == pytest.approx(naive.full(model), rel=1e-14)
    assert np.array_equal(naive.full(sb.load_model("m.txt")), naive.full(model))
    sb.write(X, "x.out", "sptensor")
    assert is_same_tensor(sb.as_tensor(pyttb.import_data("x.out")), X)
    for name in "a.txt", "a.npy", "a.npz":
        sb.write(array, name)
        assert np.array_equal(sb.read(name).array, array)
    assert np.array_equal(pyttb.import_data("a.txt").data, array)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x.npz x.npz", "also the input"),
        ("x.npz y.xyz", "tells no format"),
        ("x.npz y.npz.gz", "not compressed"),
        ("x.npz y.npy", "this tensor is sparse"),
        ("x.npz y --to ktensor", "a tensor cannot be written as ktensor"),
        ("x.npz other.tns", "holds other labels"),
        ("x.npz y.tns --index-base 0", "does not apply"),
        ("x.npz y.tns --value v", "needs modes"),
    ],
)
def test_conversions_that_are_refused_write_nothing(words, message):
    sb.write(X, "x.npz")
    os.mkdir("other.labels")
    Path("other.labels/mode-1.map").write_text("a\nb\n")
    with pytest.raises(sb.InputError, match=message):
        in_process("convert", *words.split())
    assert sorted(os.listdir()) == ["other.labels", "x.npz"]


@pytest.mark.parametrize("text", ["a\nb c\n", "\ufeffa \r\nb c", "a\n\nb c\n\n", "Who\na\nb c\n"])
def test_map_files_as_people_save_them(text):
    os.mkdir("names")
    Path("names/mode-1-who.map").write_text(text)
    assert read("1 1 1\n2 2 1\n", labels="names").labels.by_name() == {"who": ("a", "b c"), "mode 1": None}


def test_map_files_may_lengthen_a_mode_but_not_fall_short():
    os.mkdir("x.labels")
    Path("x.labels/mode2.map").write_text("a\nb\nc\n")
    assert read("1 1 1\n2 2 1\n").shape == (2, 3)
    with pytest.raises(sb.InputError, match="4 indices, but 3 labels"):
        read("1 4 1\n")


def test_real_map_files():
    labels = sb.read(shared_file("data/flights-3d.tns.gz")).labels
    assert labels.names == ("date", "carrier", "dest") and labels.index(1, "UA") == 11
