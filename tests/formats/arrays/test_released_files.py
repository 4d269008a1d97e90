"""What a release stored opens whole."""

import json

import naive
import numpy as np
import pytest
from helpers import ROOT, in_process

import shmbridge as sb

FILES = sorted((ROOT / "tests" / "released").glob("*/*.npz"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_file(path):
    expected = json.loads(path.with_name("expected.json").read_text())
    is_tensor = path.stem.endswith("tensor")
    content = sb.read(path) if is_tensor else sb.load_model(path)
    cells = naive.dense(content) if isinstance(content, sb.SparseTensor) else content[...]
    assert list(content.shape) == expected["shape"]
    np.testing.assert_allclose(cells.ravel(), expected["cells"][path.stem], rtol=1e-12)
    assert {name: texts and list(texts) for name, texts in content.labels.by_name().items()} == expected["labels"]

    sb.write(content, "again.npz")
    with np.load(path) as theirs, np.load("again.npz") as ours:
        assert set(ours) == set(theirs) and all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    if not is_tensor:
        assert "4 x 3 x 5" in in_process("show", path, "--csv", "out", "--worst", path.with_name("dense-tensor.npz"))


@pytest.mark.parametrize("path", [path for path in FILES if path.stem == "checkpoint"])
def test_a_released_checkpoint_resumes(path):
    x = sb.read(path.with_name("sparse-tensor.npz"))
    assert sb.decompose(x, init=path, max_iters=1).fit >= naive.fit(x, sb.load_model(path)) - 1e-12
