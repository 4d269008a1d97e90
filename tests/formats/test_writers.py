import os
from pathlib import Path

import naive
import numpy as np
import pytest
import pyttb
from helpers import in_process, is_same_tensor, planted

import shmbridge as sb

LABELS = {"day/" + "夜" * 60: ["é", ""], "mode 1": None, "dest": ["007", "NA", "=1+1", "x y"]}
X = sb.SparseTensor([[0, 1], [0, 1], [1, 0]], [0.1, -1 / 3e200], (2, 3, 4), LABELS)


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
        ("x.npz y.tns --value v", "needs `modes`"),
    ],
)
def test_conversions_that_are_refused_write_nothing(words, message):
    sb.write(X, "x.npz")
    os.mkdir("other.labels")
    Path("other.labels/mode-1.map").write_text("a\nb\n")
    with pytest.raises(sb.InputError, match=message):
        in_process("convert", *words.split())
    assert sorted(os.listdir()) == ["other.labels", "x.npz"]
