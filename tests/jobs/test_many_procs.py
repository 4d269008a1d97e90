"""Real MPI consumers. One launch serves all of a test's rounds."""

import json
import math
import os

import naive
import numpy as np
import pytest
from helpers import (
    FLIGHTS,
    SHMBRIDGE,
    TWO_BOXES,
    from_dense,
    mpiexec,
    program,
    random_model,
    random_tensor,
    served,
    two_box_tensor,
)

import shmbridge as sb
from shmbridge.solvers.methods.gcp.method import SAMPLERS
from shmbridge.tensor.losses import loss_named

FIVE = {"method": "als", "rank": 16, "seed": 3, "max_iters": 5, "tol": 0, "diagnostics": False}


@pytest.mark.parametrize("procs", [1, 2, 3, 7])
def test_any_number_of_procs_and_parts_give_the_same_fits(processes, flights, procs):
    alone, small = sb.decompose(flights, **FIVE), two_box_tensor()
    with served(processes, procs) as fit:
        for layout in {"parts": procs}, {"parts": 1}, {"parts": 12}, {"parts": 5, "partition": "uniform"}:
            model = fit(flights, layout, **FIVE)
            assert model.fit == pytest.approx(alone.fit, abs=1e-8)
            np.testing.assert_allclose(naive.full(model), naive.full(alone), atol=1e-8)
            held = list(map(sum, model.report["held"]))
            assert sum(held) == flights.nnz and max(held) <= 1.3 * flights.nnz / procs
        assert model.fit == pytest.approx(naive.fit(flights, model), abs=1e-10) and model.report["copies_agree"]
        assert sum(model.report["threads"]) <= max(len(os.sched_getaffinity(0)), procs)

        model = fit(flights, {"parts": procs}, **FIVE | {"method": "apr"})
        assert model.loss == pytest.approx(sb.decompose(flights, **FIVE | {"method": "apr"}).loss, rel=1e-10)
        assert model.loss == pytest.approx(naive.poisson_loss(flights, model), rel=1e-10)

        guess = random_model(small.shape, 3)
        model = fit(small, {"boxes": TWO_BOXES}, init=guess, method="als", max_iters=5, tol=0)
        assert model.report["corners"] == [[small[0, 0, 0], small[-1, -1, -1]]] * procs
        assert model.fit == pytest.approx(
            sb.decompose(small, init=guess, method="als", max_iters=5, tol=0).fit, abs=1e-8
        )
        model = fit(small, {"boxes": TWO_BOXES}, init=guess, loss="poisson", max_iters=0)
        assert model.loss == pytest.approx(naive.poisson_loss(small, guess))
        first, again = (fit(small, {"boxes": TWO_BOXES}, rank=3, max_iters=2, epoch_iters=20) for _ in range(2))
        assert first.loss == pytest.approx(naive.poisson_loss(small, first)) and first.loss < model.loss
        assert all(map(np.array_equal, first.factors, again.factors))
        model = fit(small, {"boxes": TWO_BOXES}, init=guess, loss="huber:0.5", max_iters=0)
        assert model.loss == pytest.approx(naive.loss(small, guess, loss_named("huber:0.5").value), rel=0.01)

        lonely = sb.SparseTensor([[1], [0], [2]], [5], (3, 1, 4))  # more procs than nonzeros
        model = fit(lonely, {"parts": procs}, method="als", rank=1, max_iters=5, diagnostics=True)
        assert model.weights == pytest.approx([5]) and model.diagnostics.explained == pytest.approx(1)
        assert fit(lonely, {"parts": procs}, method="apr").weights == pytest.approx([5])
        model = fit(lonely, {"parts": procs}, loss="poisson", max_iters=1, epoch_iters=5)
        assert model.loss == pytest.approx(naive.poisson_loss(lonely, model))
        with pytest.raises(sb.InputError, match="found -1"):  # which only one proc sees
            fit(sb.SparseTensor([[0, 3]] * 3, [1, -1]), {"parts": 2})


@pytest.mark.parametrize("procs", [1, 3])
def test_the_sampled_gradients_mean_converges_to_the_exact_one(processes, procs):
    guess, nearly_full = random_model((8, 6, 7), 3), np.ones((8, 6, 7))
    nearly_full[::3, ::3, ::2] = 0
    cases = [(two_box_tensor(), {"boxes": TWO_BOXES}), (two_box_tensor(), {"parts": 1})]
    with served(processes, procs, "mean_gradient") as mean_gradient:
        for x, layout in [*cases, (from_dense(nearly_full), {"parts": 4})]:
            for sampler in SAMPLERS:
                errors = []
                for steps in 4, 1024:
                    settings = {"loss": "poisson", "sampler": sampler, "samples": 600, "epoch_iters": steps}
                    mean = mean_gradient(x, layout, rank=3, init=guess, **settings)
                    # The solver spreads each component's size evenly over the modes.
                    peaks = np.array([factor.max(axis=0) for factor in guess.factors])
                    start = [
                        f / peak * peaks.prod(axis=0) ** (1 / 3) for f, peak in zip(guess.factors, peaks, strict=True)
                    ]
                    exact = np.vstack(naive.gradient(x, start, loss_named("poisson").derivative))
                    errors.append(np.linalg.norm(np.vstack(mean.factors) - exact) / np.linalg.norm(exact))
                assert errors[1] < 0.02 and errors[1] < errors[0] / 6  # 16 in expectation


def test_exchanging_only_the_touched_rows_changes_nothing(processes):
    with sb.publish(random_tensor((900, 700, 800), 3000), 3, "x.meta") as shared:
        processes.run(*mpiexec(3), *program("lazy_and_plain", "x.meta"))
        report = shared.wait().report
    assert report["difference"] < 1e-7 and 0 < report["rows_sent"][0] < report["rows_sent"][1] / 4


def test_decompose_launches_procs_for_a_users_own_loss():
    x, scale = two_box_tensor(), 3.0
    loss = sb.Loss(lambda x, m: scale * math.pow(m - x, 2), lambda x, m: 2 * scale * (m - x))
    model = sb.decompose(x, 3, procs=2, loss=loss, max_iters=2, epoch_iters=100, output="model.npz")
    assert model.report["procs"] == 2 and sb.load_model("model.npz").report == model.report
    assert model.loss == pytest.approx(naive.loss(x, model, loss.value), rel=0.05)


@pytest.mark.parametrize(("writers", "parts", "procs"), [(3, 4, 2), (3, 2, 1)])
def test_several_writers_on_one_node(processes, flights, writers, parts, procs):
    producer = processes.start(*mpiexec(writers), *program("many_writers", FLIGHTS, "x.meta", parts))
    processes.run(*mpiexec(procs), *SHMBRIDGE, "consume", "x.meta")
    held = [writer["nnz"] for writer in json.loads(producer.finish(0).stdout)]
    assert sum(held) == flights.nnz and max(held) < 0.51 * flights.nnz
    expected = sb.decompose(flights, 16, max_iters=5, tol=0).fit
    for writer in range(writers):
        assert naive.fit(flights, sb.load_model(f"model-{writer}.npz")) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("sorted_by", [(0, 1, 2), None])
def test_a_consumers_private_memory_stays_small(processes, sorted_by):
    count, shape, space = 20_000_000, (500, 400, 400), os.statvfs("/dev/shm")
    if space.f_bavail * space.f_frsize < 2**30:
        pytest.skip("/dev/shm is too small")
    with sb.allocate(shape, [[(0, length) for length in shape]], [count], "x.meta", sorted_by=sorted_by) as shared:
        cells = 4 * np.arange(count, dtype=np.int32) + np.random.default_rng(0).integers(4, size=count, dtype=np.int32)
        shared.parts[0].coords[:], shared.parts[0].values[:] = np.unravel_index(cells, shape), 1
        shared.ask()
        memory = json.loads(processes.run(*program("private_memory", "x.meta")).stdout)
        assert shared.wait().report["nnz"] == count
    print(memory)
    assert memory["private"] < memory["parts"] / 2 and memory["shared"] > 0.45 * memory["parts"]


def test_labels_missing_cells_and_sweeps_cross_the_bridge(processes):
    counts = two_box_tensor()
    x = sb.SparseTensor(counts.coords, counts.values, counts.shape, {"a": list("stuvwxyz"), "b": None, "c": None})
    marked = sb.Missing(np.random.default_rng(0).integers(6, size=(3, 30)), [x.labels.box(a=("u", "x"), c=3)])
    few = {"rank": 3, "max_iters": 4, "tol": 0}
    with served(processes, 3) as fit:
        for layout in {"boxes": TWO_BOXES}, {"parts": 1}:
            for settings in (
                {"method": "als", "missing": marked, "ridge": 0.1, "nonneg": False},
                {"method": "apr", "missing": "unlisted"},
                {"method": "als", "missing": "none", "nonneg": True},
                {"method": "apr", "missing": marked, "rank": [2, 3]},
            ):
                model, alone = fit(x, layout, **few | settings), sb.decompose(x, **few | settings)
                np.testing.assert_allclose(naive.full(model), naive.full(alone), atol=1e-8)
                assert model.labels == x.labels and model.report["names"] == [["a", "b", "c"]] * 3
            scores = [[entry["held_out"] for entry in each.report["sweep"]["ranks"]] for each in (model, alone)]
            assert scores[0] == pytest.approx(scores[1])

        model = fit(x, {"parts": 3}, method="gcp", loss="poisson", epoch_iters=100, **few)  # the marks carry over
        seen = naive.observed_cells(x.shape, marked)
        data, rates = naive.dense(x)[seen], naive.full(model)[seen]
        assert model.loss == pytest.approx((rates - data * np.log(rates + 1e-10)).sum())
