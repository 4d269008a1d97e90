"""The fast paths of the last pass give what the general ones do."""

import naive
import numpy as np
import pytest
from helpers import from_dense, planted

import shmbridge as sb
from shmbridge.kernels.runtime import threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.judge.diagnostics import account, core_consistency, squares
from shmbridge.solvers.judge.intervals import outliers
from shmbridge.tensor.losses import GAUSSIAN

SHAPE = 13, 9, 11
HOLES = sb.Missing(np.random.default_rng(0).integers(9, size=(3, 40)), [[(2, 8), (3, 5), (0, 7)]])


@pytest.fixture(autouse=True)
def in_many_pieces(monkeypatch):
    monkeypatch.setattr(threads, "MIN_TASK_WORK", 1)
    monkeypatch.setattr("shmbridge.tensor.part.CHUNK_LENGTH", 100)
    monkeypatch.setattr("shmbridge.solvers.core.cells.batching.TILE_CELLS", 100)
    monkeypatch.setattr("shmbridge.solvers.judge.diagnostics.owned_rows.CACHED_ENTRIES", 16)


def noisy(model):
    """Return the model's values with noise, some zeros, and one outlier."""
    random = np.random.default_rng(0)
    data = naive.full(model)
    data = (data + data.std() * random.normal(size=data.shape) / 10) * (random.random(data.shape) < 0.8)
    data[(1,) * data.ndim] = 100 * data.max()
    return data


def figures_of(x, model, **settings):
    fitted = sb.decompose(x, model.rank, method="gcp", init=model, max_iters=0, threads=3, **settings)
    names = "noise", "typical_noise", "explained", "component_explained"
    slices = [each["residuals"] for each in fitted.report["slices"]]
    return np.hstack([*(fitted.report[name] for name in names), *slices, *fitted.slice_noise])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("store", "missing"),
    [(np.asarray, None), (np.asarray, HOLES), (from_dense, None), (from_dense, HOLES), (from_dense, "unlisted")],
)
def test_least_squares_has_the_figures_of_the_general_pass(store, missing, is_weighted, monkeypatch):
    model = planted(SHAPE, 3)
    x = store(noisy(model))
    settings = {"missing": missing}
    if is_weighted:
        weights = np.random.default_rng(1).uniform(0.5, 2, SHAPE)
        settings["cell_weights"] = weights if store is np.asarray else from_dense(weights * (noisy(model) != 0))
    fast = figures_of(x, model, **settings)
    monkeypatch.setattr(squares, "takes", lambda cells: False)
    monkeypatch.setattr(account, "MOST_ROUNDING", 0)  # so that the suspects are not subtracted either
    np.testing.assert_allclose(fast, figures_of(x, model, **settings), rtol=1e-7, atol=2e-6)


@pytest.mark.parametrize(("shape", "rank"), [(SHAPE, 3), ((6, 5, 7, 4), 3), ((80, 75, 73), 72)])
def test_the_kernel_finds_the_core_consistency_of_the_dense_tensor(shape, rank, monkeypatch):
    monkeypatch.setattr(core_consistency, "WORK_WORTH_COMPILING", 0)
    monkeypatch.setattr(core_consistency, "CACHED_ENTRIES", 1)
    monkeypatch.setattr(core_consistency, "LEAST_MATRICES", 2)
    monkeypatch.setattr("shmbridge.tensor.part.CHUNK_LENGTH", 10_000)
    monkeypatch.setattr("shmbridge.solvers.core.cells.batching.TILE_CELLS", 100_000)
    model = planted(shape, rank)
    data = noisy(model)
    sparse = sb.diagnose(model, from_dense(data))
    dense = sb.diagnose(model, data)
    assert sparse.core_consistency == pytest.approx(dense.core_consistency)
    assert sparse.component_explained == pytest.approx(dense.component_explained)


@pytest.mark.parametrize("sorted_by", [(2, 0, 1), None])
def test_the_order_of_the_entries_does_not_change_the_core(sorted_by, monkeypatch, tmp_path):
    monkeypatch.setattr(core_consistency, "WORK_WORTH_COMPILING", 0)
    data = noisy(planted(SHAPE, 3))
    x = from_dense(data)
    order = np.lexsort(x.coords[[1, 0, 2]]) if sorted_by else np.random.default_rng(0).permutation(x.nnz)
    meta = tmp_path / "x.meta"
    box = [(1, length + 1) for length in SHAPE]
    with sb.allocate(SHAPE, [box], nnz=[x.nnz], meta=meta, base=1, sorted_by=sorted_by) as shared:
        shared.parts[0].coords[:] = x.coords[:, order] + 1
        shared.parts[0].values[:] = x.values[order]
        shared.ask(rank=3, max_iters=3)
        with sb.attach(meta) as attached:
            model = sb.decompose(attached)
            attached.reply(model)
    assert model.diagnostics.core_consistency == pytest.approx(sb.diagnose(model, data).core_consistency)


@pytest.mark.parametrize("levels", [3, 40, 10**9])
def test_the_shortlist_keeps_the_cells_above_the_threshold_whatever_the_ties(levels):
    tensor = DistributedTensor.alone(sb.DenseTensor(np.ones((10, 100))))
    sizes = np.random.default_rng(0).integers(levels, size=1000).astype(float)
    lists = [outliers.Shortlist(tensor), outliers.Shortlist(tensor)]
    for number, cells in enumerate(np.split(np.arange(1000), [3, 200, 230, 260, 700, 730])):
        lists[number % 2].enter(sizes[cells], lambda positions, cells=cells: np.array(divmod(cells[positions], 100)))
    lists[0].take_over(lists[1])
    suspects, threshold = lists[0].suspects()
    assert threshold == np.sort(sizes)[-51]
    assert sorted(suspects.coords.T @ [100, 1]) == np.flatnonzero(sizes > threshold).tolist()


@pytest.mark.parametrize("store", [sb.DenseTensor, from_dense])
def test_an_accountant_may_take_over_the_work_of_one_with_another_model(store):
    tensor, _ = as_observed(DistributedTensor.alone(store(noisy(planted(SHAPE, 3)))), HOLES, GAUSSIAN)
    first, second = (Striped.of(planted(SHAPE, rank), tensor.team) for rank in (9, 2))
    earlier = account.Accountant(tensor, first, GAUSSIAN, threads.Threads(1))
    earlier.account()
    alone, after = (
        account.Accountant(tensor, second, GAUSSIAN, threads.Threads(1), like=like).account()
        for like in (None, earlier)
    )
    assert after.excess == pytest.approx(alone.excess)
    assert after.gains == pytest.approx(alone.gains)
