import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import random_model

import shmbridge as sb


def test_a_model_survives_the_file_and_opens_in_numpy():
    model = sb.Model([2, 1], random_model((3, 4), 2).factors, report={"fit": 0.5, "settings": {"rank": 2}})
    sb.save_model(model, "model")
    with np.load("model") as members:
        assert set(members) == {"format_version", "report", "weights", "factor_0", "factor_1"}
        assert members["format_version"] == 1
    loaded = sb.load_model("model")
    assert loaded.report == model.report
    assert all(np.array_equal(loaded.arrays()[name], array) for name, array in model.arrays().items())


def test_labels_survive_the_file_as_plain_arrays():
    labels = {"who": ["007", "NA", "é"], "where": None}
    sb.save_model(sb.Model([2, 1], random_model((3, 4), 2).factors, labels=labels), "model.npz")
    with np.load("model.npz") as members:
        assert members["labels_0"].tolist() == labels["who"] and members["mode_names"].tolist() == ["who", "where"]
    assert sb.load_model("model.npz").labels == sb.Labels((3, 4), labels)


def test_weights_and_factors_are_enough():
    np.savez_compressed("guess.npz", weights=[1], factor_0=[[1], [2]], factor_1=np.ones((3, 1), np.float32))
    assert sb.load_model("guess.npz").shape == (2, 3)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"format_version": 5}, "it has format 5"),
        ({"weights": [1], "factor_0": [[1], [2]], "noise_0": [1]}, "a number for each index"),
        ({"weights": [1], "factor_0": [[1], [2]], "noise_0": [1, -1]}, "not negative"),
        ({"weights": [1], "factor_0": [[1], [2]], "gaps": [[0, 1]]}, "gaps are boxes x 1 x 2 integers"),
        ({"weights": [1]}, "needs the arrays"),
        ({"weights": [1], "factor_0": np.ones((2, 2))}, "one column per weight"),
        ({"weights": [1], "factor_0": [[np.nan]]}, "finite"),
        ({"weights": np.array([object()]), "factor_0": [[1]]}, "pickle"),
    ],
)
def test_bad_models_are_refused(members, message):
    np.savez("bad.npz", **members)
    with pytest.raises(sb.InputError, match=message):
        sb.load_model("bad.npz")


def test_a_file_cut_short_is_refused():
    sb.save_model(random_model((30, 40), 2), "model.npz")
    os.truncate("model.npz", 900)
    with pytest.raises(sb.InputError, match=r"model\.npz: File is not a zip"):
        sb.load_model("model.npz")


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def fail_halfway(file, **_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("model.npz").write_text("old")
    monkeypatch.setattr(np, "savez", fail_halfway)
    with pytest.raises(sb.ShmBridgeError, match="No space"):
        sb.save_model(random_model((2, 2), 1), "model.npz")
    assert os.listdir() == ["model.npz"] and Path("model.npz").read_text() == "old"


def test_links_and_permissions_are_kept_and_special_files_refused():
    Path("private.npz").touch(mode=0o600)
    os.symlink("private.npz", "link.npz")
    sb.save_model(random_model((2, 2), 1), "link.npz")
    assert os.path.islink("link.npz") and os.stat("private.npz").st_mode & 0o777 == 0o600
    os.mkfifo("pipe")
    with pytest.raises(sb.InputError, match="not a regular file"):
        sb.save_model(random_model((2, 2), 1), "pipe")


@pytest.mark.parametrize("write", [sb.save_model, lambda m, path: sb.write(sb.DenseTensor(m[...], m.labels), path)])
def test_one_long_label_does_not_pad_the_others(write):
    texts = ["é" * 1000, "", " a\n", "\udce9", *map(str, range(99_996))]
    model = sb.Model([1], [np.ones((100_000, 1)), [[1]]], labels={"who": texts, "where": ["here"]})
    write(model, "m.npz")
    assert os.path.getsize("m.npz") < 1.5e6
    assert (sb.load_model if write is sb.save_model else sb.read)("m.npz").labels == model.labels
    with np.load("m.npz") as members:
        assert members["format_version"] == 2 and members["labels_1"].tolist() == ["here"]
    tracemalloc.start()
    assert model.predict((texts, "here")).sum() == 100_000 and tracemalloc.get_traced_memory()[1] < 100e6
    tracemalloc.stop()


def test_a_stream_is_saved_as_the_version_that_brought_the_layout_of_its_state():
    sb.save_model(sb.decompose(np.random.default_rng(0).random((6, 5, 4)), 2, stream=0), "stream.npz")
    with np.load("stream.npz") as members:
        assert members["format_version"] == 3
