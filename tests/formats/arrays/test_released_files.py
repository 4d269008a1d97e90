"""What a release stored opens whole."""

import json

import naive
import numpy as np
import pytest
from helpers import ROOT, in_process

import shmbridge as sb
from shmbridge.solvers.methods.stream.state.records import decoded
from shmbridge.solvers.methods.stream.state.versions import VERSION

RELEASED = ROOT / "tests" / "released"
FILES = sorted(RELEASED.glob("*/*.npz"))
STREAMS = [path for path in FILES if path.stem.startswith("stream")]


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_file(path):
    expected = json.loads(path.with_name("expected.json").read_text())
    is_tensor = path.stem.endswith("tensor")
    content = sb.read(path) if is_tensor else sb.load_model(path)
    cells = naive.dense(content) if isinstance(content, sb.SparseTensor) else content[...]
    assert list(content.shape) == expected["shape"]
    np.testing.assert_allclose(cells.ravel(), np.array(expected["cells"][path.stem], float), rtol=1e-12)
    assert {name: texts and list(texts) for name, texts in content.labels.by_name().items()} == expected["labels"]

    sb.write(content, "again.npz")
    with np.load(path) as theirs, np.load("again.npz") as ours:
        assert set(ours) == set(theirs)
        assert ours["format_version"] == (3 if path in STREAMS else theirs["format_version"])
        for name in set(theirs) - {"format_version"}:
            np.testing.assert_array_equal(ours[name], theirs[name], name)
    if not is_tensor:
        assert "4 x 3 x 5" in in_process("show", path, "--csv", "out", "--worst", path.with_name("dense-tensor.npz"))


@pytest.mark.parametrize("path", [path for path in FILES if path.stem == "checkpoint"])
def test_a_released_checkpoint_resumes(path):
    x = sb.read(path.with_name("sparse-tensor.npz"))
    assert sb.decompose(x, init=path, max_iters=1).fit >= naive.fit(x, sb.load_model(path)) - 1e-12


def test_released_missing_cells_intervals_and_long_labels():
    folder = RELEASED / "d8acbdd"
    expected = json.loads((folder / "expected.json").read_text())
    assert sb.read(folder / "sparse-tensor.npz").missing_cells.tolist() == expected["missing_cells"]
    assert sb.read(folder / "nan-tensor.npz").nan_is_missing
    prediction = sb.load_model(folder / "cp-prior.npz").predict((1, 2, 3), interval=0.9)
    assert list(prediction) == pytest.approx(expected["cp-prior at (1, 2, 3): value and 90% bounds"])
    assert sb.read(folder / "long-label" / "tensor.npz").labels[0] == (*map(str, range(200)), "y" * 900)


@pytest.mark.parametrize("path", STREAMS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_stream_goes_on(path):
    old = sb.read(path.with_name("dense-tensor.npz"))
    days = [*old.labels["day"], *(f"2024-02-0{day}" for day in range(1, 9))]
    x = sb.DenseTensor(np.tile(old.array, (3, 1, 1)), old.labels.by_name() | {"day": days})
    model = sb.decompose(x, stream="day", init=path, output="new.npz")
    loss = model.report["settings"].get("loss")
    assert loss == sb.load_model(path).report["settings"].get("loss")
    assert model.labels == x.labels  # its own four days were known, and passed over
    assert sb.diagnose(model, x).explained > sb.decompose(x, 2, loss=loss).diagnostics.explained - 0.02
    assert np.isnan(model.scores).tolist() == [True] * 5 + [False] * 7
    assert decoded(model.stream_state)[0]["version"] == VERSION
    np.testing.assert_allclose(sb.decompose(x, stream="day", init="new.npz")[...], model[...])


@pytest.mark.parametrize("loss", ["odds", "logit"])
@pytest.mark.parametrize("days", [12, 24])
def test_a_released_binary_stream_goes_on_from_its_wide_model(loss, days):
    """The released stream had taken the first 12 days."""
    path = RELEASED / "d8acbdd" / "binary" / f"stream-{loss}.npz"
    whole = sb.read(path.with_name("tensor.npz"))

    def first(count):
        return sb.DenseTensor(naive.dense(whole)[:count], whole.labels.by_name() | {"day": range(count)}).to_sparse()

    model = sb.decompose(first(days), stream="day", init=path)
    assert model.shape[0] == days
    assert model.rank == 2
    assert sb.diagnose(model, first(days)).explained > max(sb.diagnose(path, first(12)).explained, 0)
