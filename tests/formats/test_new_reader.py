"""A reader is its own file and a place in the table."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import TOYS, mpiexec, random_model
from toys import reader as toy_reader

import shmbridge as sb
from shmbridge.formats import readers
from shmbridge.formats.reader import Source
from shmbridge.jobs.read import read_tensor
from shmbridge.tensor import dense

ARRAY = np.einsum("ir,jr,kr->ijk", *(np.random.default_rng(n).integers(-9, 10, (n, 2)) for n in (12, 5, 4)))
LABELS = {"day": [f"d{n}" for n in range(12)], "who": list("abcde"), "what": list("wxyz")}
FIT = "--method", "als", "--rank", 2, "--tol", "1e-14", "--max-iters", 300


@pytest.fixture(autouse=True)
def toy(no_leaks, monkeypatch):
    monkeypatch.setattr(readers, "READERS", list(readers.READERS))
    monkeypatch.setattr(dense, "PIECE_CELLS", 20)
    toy_reader.write("x.toy", ARRAY, LABELS)


def cells_read_by_each_process():
    cells = Counter()
    for pid, box in map(json.loads, Path("x.toy.reads").read_text().splitlines()):
        cells[pid] += sb.Box(box).cells
    return sorted(cells.values())


def check(model):
    assert model[...] == pytest.approx(ARRAY, abs=1e-3) and model.labels == sb.Labels(ARRAY.shape, LABELS)


def test_read_gives_all_of_it():
    x = sb.read("x.toy")
    Path("x.toy").unlink()
    assert np.array_equal(x.array, ARRAY) and x.labels["who"] == tuple("abcde") and x.stored is None


def test_run_has_each_proc_read_only_its_slab(processes):
    processes.run(*TOYS, "run", "x.toy", "-n", 2, *FIT, "-o", "m.npz")
    check(sb.load_model("m.npz"))
    looked_at, *slabs = cells_read_by_each_process()
    assert looked_at <= 20 and slabs == [ARRAY.size // 2] * 2


def test_two_procs_publish_uneven_numbers_of_parts(processes):
    words = "publish", "x.toy", "--meta", "x.meta", "--parts", 3, "--once", *FIT, "-o", "m.npz"
    producer = processes.start(*mpiexec(2), *TOYS, *words)
    with sb.attach("x.meta") as x:
        assert np.array_equal(x[tuple(np.indices(x.shape))], ARRAY)
        x.reply(sb.decompose(x))
    producer.finish(0)
    check(sb.load_model("m.npz"))
    assert max(cells_read_by_each_process()) < ARRAY.size


def test_a_slab_that_one_proc_cannot_read_fails_the_run(processes):
    Path("x.toy").write_text(Path("x.toy").read_text()[:-9])
    run = processes.run(*TOYS, "run", "x.toy", "-n", 2, *FIT, status=2)
    assert f"cannot read {Path('x.toy').absolute()}: Expecting" in run.stderr


def test_only_a_nonzero_ends_the_search_for_one():
    array = np.zeros_like(ARRAY)
    toy_reader.write("x.toy", array, LABELS)
    with pytest.raises(sb.InputError, match="all zeros"):
        read_tensor(Source("x.toy", in_place=True))
    array[-1, -1, -1] = 1
    toy_reader.write("x.toy", array, LABELS)
    assert read_tensor(Source("x.toy", in_place=True)).stored


def test_load_model_uses_the_same_table():
    with pytest.raises(sb.InputError, match="expected a model"):
        sb.load_model("x.toy")
    model = random_model(ARRAY.shape, 2)
    readers.READERS[0] = toy_reader.TOY._replace(read=lambda file: model, holds_models=True)
    assert sb.load_model("x.toy") is model


def test_the_table_loads_no_heavy_library_for_a_binary_file(processes):
    sb.save_model(random_model((2, 3), 1), "m.npz")
    np.save("x.npy", ARRAY)
    code = "import sys, shmbridge as sb; sb.load_model('m.npz'); sb.read('x.npy'); print(*sys.modules)"
    assert not {"pyarrow", "numba", "mpi4py"} & set(processes.run(sys.executable, "-c", code).stdout.split())
