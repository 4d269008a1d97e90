import sys
import weakref
from types import SimpleNamespace

import naive
import numpy as np
import pytest
from helpers import (
    SHMBRIDGE,
    TWO_BOXES,
    from_dense,
    planted,
    planted_tucker,
    random_model,
    random_tensor,
    relative_error,
    served,
    solver_of,
    two_box_tensor,
)

import shmbridge as sb
from shmbridge.kernels.gpu import entries, sparse, stochastic
from shmbridge.kernels.gpu.device import Gpu, open_gpu, variant
from shmbridge.solvers.core.loss import inlined
from shmbridge.solvers.methods.gcp.method import SAMPLERS
from shmbridge.solvers.methods.tucker import ht
from shmbridge.tensor.losses import loss_named

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # in a simulated thread, one races with the others

FEW = {"rank": 3, "max_iters": 2, "tol": 0}
X = random_tensor((5, 4, 3), 30, values=lambda count: 1.0 + np.arange(count) % 3)


@pytest.mark.parametrize(("shape", "columns"), [((7,), 1), ((5, 4, 3), 3), ((3, 2, 4, 2), 9)])
@pytest.mark.parametrize("chip_bytes", [0, sparse.CHIP_BYTES])
def test_mttkrp_matches_the_naive_twin(shape, columns, chip_bytes, monkeypatch):
    monkeypatch.setattr(sparse, "CHIP_BYTES", chip_bytes)
    gpu, x, factors = open_gpu(), random_tensor(shape, 40), planted(shape, columns).factors
    firsts = np.cumsum([0, *shape[:-1]])
    arrays = [gpu.upload(array) for array in (np.vstack(factors), x.coords + firsts[:, None], x.values)]
    for mode, length in enumerate(shape):
        out = gpu.xp.zeros((length, columns))
        sparse.bind_mttkrp(gpu, out, *arrays, mode, int(firsts[mode]))()
        np.testing.assert_allclose(gpu.download(out), naive.mttkrp(x.coords, x.values, factors, mode), atol=1e-12)


@pytest.mark.parametrize(
    ("fit", "tolerance", "sorted_copies", "streamed_chunks"),
    [
        ({}, 1e-8, [1], 0),
        ({"dtype": "float32"}, 1e-4, [1], 0),
        ({"memory": 200, "ridge": 0.5}, 1e-8, [], 2),
        ({"loss": "poisson"}, 1e-8, [1], 0),
        ({"loss": "poisson", "memory": 0, "dtype": "float32"}, 1e-4, [], 3),
    ],
)
def test_als_and_apr_agree_with_the_cpu(fit, tolerance, sorted_copies, streamed_chunks, monkeypatch):
    monkeypatch.setattr(entries, "CHUNK", 10)
    monkeypatch.setattr(sparse, "CHIP_BYTES", 96 if "dtype" not in fit else 48)
    ours = sb.decompose(X, device="gpu", **FEW | fit)
    theirs = sb.decompose(X, method=ours.report["method"], **FEW | fit)
    assert relative_error(naive.full(theirs), naive.full(ours)) < tolerance
    with solver_of(X, device="gpu", **FEW | fit) as solver:
        held = solver.work.mttkrp.entries  # mode 0 is in order, and mode 2 is summed on chip
    assert list(held.copies) == sorted_copies and len(held.streamed) == streamed_chunks
    assert (ours.fit or ours.loss) == pytest.approx(theirs.fit or theirs.loss, rel=tolerance)
    assert ours.report["device"] == open_gpu().name


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance"), [("f8", "float64", 1e-8), ("f4", "float64", 1e-8), ("f4", "float32", 1e-4)]
)
def test_dense_als_agrees_with_the_cpu(order, kind, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(Gpu, "tile_cells", 50)
    array = np.random.default_rng(0).random((6, 5, 4, 7)).astype(kind, order)
    ours, theirs = (
        sb.decompose(array, method="als", device=device, dtype=dtype, **FEW).fit for device in ("gpu", "cpu")
    )
    assert ours == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(8, 8, 8), (7, 6, 7, 6), (3, 60, 3)])
def test_hierarchical_tucker(shape, order, monkeypatch):
    monkeypatch.setattr(Gpu, "tile_cells", 100)
    exact = planted_tucker(shape, 3).copy(order)
    noisy = exact + np.random.default_rng(0).normal(size=shape) * exact.std() / 100
    for array, fit, bound in [
        (exact, {"rank": 3}, 1e-12),
        (exact.astype("f4"), {"rank": 3, "dtype": "float32"}, 3.1e-4),
        (noisy, {"tol": 0.02}, 0.02),
        (planted_tucker(shape, 3, decay=1e-4), {"tol": 1e-11}, 1e-11),
        (noisy, {"rank": 2}, 1.05 * sb.decompose(noisy, 2, method="ht").error),
    ]:
        model = sb.decompose(array, method="ht", device="gpu", **fit)
        error = relative_error(array, model[...])
        assert error <= bound and model.error == pytest.approx(error, abs=1e-12 if array.itemsize == 8 else 1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_each_cell_gets_the_weight_that_makes_the_gradient_unbiased(sampler):
    x, guess = from_dense(np.array([[2.0, 0, 0], [0, 1, 0]])), random_model((2, 3), 3)
    with solver_of(x, guess, method="gcp", device="gpu", sampler=sampler, samples=600) as gcp:
        drawn, download = gcp.epochs.sampler, open_gpu().download
        drawn.refresh(gcp.epochs.state[0])
        gcp.epochs.add_gradient()
    cells, data, weights = map(download, (drawn.rows, drawn.data, drawn.weights))
    cells, totals = cells - [[0], [2]], np.zeros((2, 3))
    np.add.at(totals, tuple(cells), weights)
    assert totals == pytest.approx(1 + (naive.dense(x) > 0) * (sampler == "semi-stratified"), abs=0.25)

    factors = np.split(gcp.work.factors.stack[:, :3], [2])
    model = naive.predict(factors, cells)
    slopes = weights * 2 * (model - data - model * (np.arange(data.size) < drawn.corrected))
    expected = np.vstack([naive.mttkrp(cells, slopes, factors, mode) for mode in range(2)])
    np.testing.assert_allclose(download(gcp.epochs.gradient)[0, :, :3], expected, atol=1e-10)


def test_adam_matches_the_naive_twin():
    gpu, random = open_gpu(), np.random.default_rng(0)
    start, slopes = random.random((3, 2)), random.normal(size=(5, 3, 2))
    stack, moments, bounds = map(gpu.upload, (start, np.zeros((2, 3, 2)), np.array([[0.0, 0], [0.7, 0.7]])))
    for step, slope in enumerate(slopes, start=1):
        gradient = gpu.upload(slope)
        gpu.bind(stochastic.adam, 2, stack, gradient, moments, bounds, (0.0, 1e150, 1e-100))(
            stochastic.step_size(0.1, step)
        )
    np.testing.assert_allclose(gpu.download(stack), naive.adam(start, slopes, 0.1, 0, 0.7))
    assert not gpu.download(gradient).any()


def test_gcp_descends_without_waiting_for_the_device_within_an_epoch(monkeypatch):
    kind, downloads = type(open_gpu()), []
    download = kind.download
    monkeypatch.setattr(kind, "download", lambda gpu, array: downloads.append(1) or download(gpu, array))
    fit = {"loss": "poisson", "init": random_model(X.shape, 3), "samples": 8, "rate": 0.05, "device": "gpu"}
    counts = []
    for steps in 1, 6:
        model = sb.decompose(X, epoch_iters=steps, max_iters=1, **fit)
        counts.append(len(downloads) - sum(counts))
    assert counts[0] == counts[1] and model.loss == pytest.approx(naive.poisson_loss(X, model))
    assert model.loss < naive.poisson_loss(X, fit["init"]) - 1


@pytest.mark.parametrize("x", [X, np.random.default_rng(0).random((5, 4, 3))], ids=["sparse", "dense"])
def test_starts_share_one_upload(x, monkeypatch):
    kind, uploaded = type(open_gpu()), []
    upload, values = kind.upload, sb.as_tensor(x).values
    monkeypatch.setattr(kind, "upload", lambda gpu, array: uploaded.append(array) or upload(gpu, array))
    assert sb.decompose(x, device="gpu", starts=2, **FEW).fit == pytest.approx(
        sb.decompose(x, method="als", starts=2, **FEW).fit
    )
    assert sum(np.shares_memory(array, values) for array in uploaded) == 1


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_exact_gradient_agrees_with_the_cpu(loss):
    found = []
    for device in "gpu", "cpu":
        with solver_of(X, rank=3, method="als" if loss == "gaussian" else "apr", device=device) as solver:
            *_, value, gradient = solver.work.visit([2 * rows for rows in solver.work.rows()])
        found.append(np.append(np.vstack(gradient), value))
    np.testing.assert_allclose(*found, rtol=1e-9)


def test_a_block_reserves_on_chip_what_its_mode_needs():
    gpu = open_gpu()
    for length in 1, 50, 129, 1000, sparse.CHIP_BYTES // 32:
        needed, reserved = 4 * length, sparse.chip_values(gpu, np.empty((length, 4)))
        assert needed <= reserved <= min(max(2 * needed, 128), sparse.CHIP_BYTES // 8)


def test_only_short_leaves_are_solved_in_a_batch(monkeypatch):
    batches, by_gram = [], ht.by_gram
    monkeypatch.setattr(ht, "by_gram", lambda batch: batches.append([each.size for each in batch]) or by_gram(batch))
    sb.decompose(planted_tucker((33, 33, 6, 6), 2), 2, method="ht", device="gpu")
    assert [batch for batch in batches if len(batch) > 1] == [[6, 6]]


@pytest.mark.parametrize("x", [X, np.ones((5, 4, 3))], ids=["sparse", "dense"])
def test_a_fit_gives_its_memory_back(x, monkeypatch):
    if "cupy" in sys.modules:
        sb.decompose(x, device="gpu", **FEW)
        assert not sys.modules["cupy"].get_default_memory_pool().total_bytes()
        return
    kind, uploads, alive = type(open_gpu()), [], []
    upload = kind.upload

    def noting(gpu, array):
        uploads.append(weakref.ref(copy := upload(gpu, array)))
        return copy

    pool = SimpleNamespace(free_all_blocks=lambda: alive.append(sum(ref() is not None for ref in uploads)))
    cupy = SimpleNamespace(get_default_memory_pool=lambda: pool, get_default_pinned_memory_pool=lambda: pool)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(kind, "upload", noting)
    sb.decompose(x, device="gpu", **FEW)
    assert uploads and alive == [0, 0]


def test_a_loss_is_compiled_once():
    first, second = (inlined(loss_named("huber:1"), "value") for _ in range(2))
    assert variant(sparse.weigh, (("FUNCTION", first),)) is variant(sparse.weigh, (("FUNCTION", second),))


def test_what_does_not_fit_on_the_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(type(open_gpu()), "free_bytes", lambda _: 100)
    for x, fit, purpose in (X, {}, "the factors"), (np.ones((5, 5)), {"method": "ht"}, "its dense parts"):
        with pytest.raises(sb.InputError, match=f"GiB for {purpose}"):
            sb.decompose(x, device="gpu", **fit)


def test_too_many_samples_are_refused_before_they_are_made():
    with pytest.raises(sb.InputError, match="GiB"):
        sb.decompose(X, 2, method="gcp", samples=2**31 - 1, device="gpu")


def test_two_procs_exchange_rows_through_the_host(processes):
    x, array = two_box_tensor(), planted_tucker((6, 6, 6), 2)
    with served(processes, 2) as fit:
        for tensor, settings in (x, {"method": "als"}), (x, {"method": "apr"}), (array, {"method": "als"}):
            model = fit(tensor, {"parts": 2}, device="gpu", **FEW | settings)
            assert relative_error(naive.full(sb.decompose(tensor, **FEW | settings)), naive.full(model)) < 1e-8
        assert relative_error(array, fit(array, {"parts": 4}, method="ht", tol=1e-9)[...]) < 1e-9
        model = fit(
            x, {"boxes": TWO_BOXES}, method="gcp", loss="poisson", rank=3, samples=8, epoch_iters=2, max_iters=1
        )
        assert model.loss == pytest.approx(naive.poisson_loss(x, model)) and model.report["device"] != "cpu"


@pytest.mark.parametrize(
    ("x", "fit", "message"),
    [
        (X, {"missing": "unlisted"}, "does not do missing cells"),
        (X, {"rank": [1, 2]}, "rank sweeps"),
        (X, {"nonneg": True}, "als with `nonneg`"),
        (np.ones((2, 2)), {"loss": "poisson"}, "apr of dense tensors"),
        (X, {"method": "gcp", "memory": 0}, "do not fit on the GPU"),
    ],
)
def test_what_a_gpu_does_not_do_is_refused(x, fit, message):
    with pytest.raises(sb.InputError, match=message):
        sb.decompose(x, device="gpu", **fit)


@pytest.mark.parametrize("words", ["run absent.tns", "consume absent.meta"])
def test_without_a_gpu_it_fails_before_anything_is_read(processes, words):
    hidden = {"NUMBA_ENABLE_CUDASIM": "0", "CUDA_VISIBLE_DEVICES": ""}
    run = processes.run(*SHMBRIDGE, *words.split(), "--device", "gpu", status=2, env=hidden)
    assert run.stderr.startswith("shmbridge: --device gpu ") and run.stderr.count("\n") == 1
