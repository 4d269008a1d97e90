import json
import signal

import naive
import numpy as np
import pytest
from helpers import SHMBRIDGE, from_dense, mpiexec, planted_tucker, program, relative_error, served
from hypothesis import given
from hypothesis import strategies as st

import shmbridge as sb

FEW = {"method": "als", "rank": 3, "max_iters": 4, "tol": 0, "missing": "none"}
ARRAY = np.abs(planted_tucker((9, 14, 7, 5), 3)) + 0.1
GRID = [[a, b, (0, 7), d] for a in [(0, 2), (2, 9)] for b in [(0, 9), (9, 14)] for d in [(0, 4), (4, 5)]]


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(1, 5), st.sampled_from("CF"))
def test_procs_that_share_a_part_get_contiguous_views_of_every_cell_once(lengths, procs, order):
    part = sb.DensePart(np.zeros(lengths, order=order), sb.Box((3, 3 + n) for n in lengths))
    for proc in range(procs):
        for piece in part.pieces(part.nnz * proc // procs, part.nnz * (proc + 1) // procs, procs):
            assert piece.values.flags.forc and piece.values.shape == piece.box.lengths
            piece.values[...] += 1
    assert (part.values == 1).all()


def test_any_parts_and_orders_give_three_procs_the_same_models(processes):
    procs = 3
    tall = planted_tucker((4, 200, 3), 2) + np.random.default_rng(0).normal(size=(4, 200, 3)) / 100
    holed = np.where(np.random.default_rng(0).random(ARRAY.shape) < 0.1, np.nan, ARRAY)
    with served(processes, procs) as fit:
        for order, layouts in ("C", [{"parts": 20}, {"parts": 1}]), ("F", [{"parts": 1}, {"boxes": GRID}]):
            for layout in layouts:
                for x, settings in (ARRAY, FEW), (ARRAY, FEW | {"method": "apr"}), (holed, FEW | {"missing": "nan"}):
                    model = fit(x.copy(order), layout, **settings)
                    assert relative_error(naive.full(sb.decompose(x, **settings)), naive.full(model)) < 1e-8
                for x in [ARRAY] if "boxes" in layout else [ARRAY, tall, ARRAY[:, 0, 0, 0]]:
                    for settings in {"tol": 1e-10}, {"rank": 2}:
                        model = fit(x.copy(order), layout, method="ht", missing="none", **settings)
                        error = relative_error(x, model[...])
                        assert model.error == pytest.approx(error, abs=1e-12) and error <= settings.get("tol", 1)
                    assert error == pytest.approx(sb.decompose(x, 2, method="ht").error, rel=0.05, abs=1e-12)
        assert fit(np.full((1, 1, 1), 3.0), {"parts": 1}, method="ht")[0, 0, 0] == pytest.approx(3)
        lopsided = np.where(np.arange(ARRAY.size).reshape(ARRAY.shape) < 4, np.nan, ARRAY)  # one proc has every NaN
        settings = FEW | {"missing": "nan"}
        assert fit(lopsided, {"parts": 3}, **settings).fit == pytest.approx(sb.decompose(lopsided, **settings).fit)
        model = fit(
            ARRAY, {"parts": procs}, method="gcp", missing="none", loss="poisson", rank=3, epoch_iters=50, max_iters=2
        )
        assert model.loss == pytest.approx(naive.poisson_loss(ARRAY, model))
        assert model.report["corners"] == [[ARRAY.flat[0], ARRAY.flat[-1]]] * procs


def test_parts_filled_in_place_may_leave_zeros_between_them():
    boxes, whole = [[(1, 4), (1, 6)], [(5, 8), (3, 7)]], np.zeros((7, 6), np.float32)
    with sb.allocate(whole.shape, boxes, meta="x.meta", order="F", base=1, value_type=np.float32) as shared:
        for part in shared.parts:
            part.values[...] = whole[part.box.slices([1, 1])] = np.random.default_rng(0).random(part.box.lengths)
        for settings in {"method": "als", "rank": 2, "max_iters": 3}, {"method": "ht", "tol": 1e-9}:
            shared.ask(**settings)
            with sb.attach("x.meta") as x:
                assert not x.parts[0].values.flags.writeable and np.array_equal(
                    x[tuple(np.indices(whole.shape))], whole
                )
                x.reply(sb.decompose(x))
            if isinstance(model := shared.wait(), sb.Model):
                assert model.fit == pytest.approx(sb.decompose(from_dense(whole), **settings).fit)
        assert relative_error(whole, model[...]) < 1e-9


@pytest.mark.parametrize(
    ("name", "stored", "procs"),
    [
        ("x.npy", ARRAY.astype(">u2"), 3),
        ("a:b.npy", np.asfortranarray(ARRAY[:1, :2, :2], "f4"), 2),
        ("x.npy", ARRAY, 1),
    ],
)
def test_run_has_each_proc_read_its_slab(processes, name, stored, procs):
    np.save(name, stored)
    run = processes.run(
        *SHMBRIDGE, "run", name, "--method", "ht", "--tol", "1e-9", "-n", procs, "-o", "m.npz", "--json"
    )
    report = json.loads(run.stdout)
    assert relative_error(stored.astype(float), sb.load_model("m.npz")[...]) <= 1e-9 and report["seconds"]["read"] > 0


def test_publish_reads_slabs_under_mpi(processes):
    np.save("x.npy", np.asfortranarray(ARRAY[:2, :3, :2, 0]))
    producer = processes.start(*mpiexec(2), *SHMBRIDGE, "publish", "x.npy", "--meta", "x.meta", "--parts", "5")
    with sb.attach("x.meta") as x:
        assert np.array_equal(x[tuple(np.indices(x.shape))], ARRAY[:2, :3, :2, 0])
    producer.signal(signal.SIGINT).finish()


def test_the_consume_command_serves_rounds_of_either_kind(processes):
    server = processes.start(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta", "--serve", "--warm-start")
    with sb.publish(ARRAY, 2, "x.meta", rank=2, starts=2, max_iters=2) as shared:
        shared.wait()
        shared.ask(method="ht", tol=1e-3)
        assert shared.wait().error <= 1e-3
        shared.ask(method="als", rank=2, max_iters=2)
        assert shared.wait().rank == 2
    assert "compression" in server.finish(0).stdout


def test_a_consumer_keeps_little_beside_its_parts(processes):
    shape = 10, 295, 4096
    with sb.allocate(shape, [sb.Box.whole(shape).slab(k, k + 1, 2) for k in range(2)], meta="x.meta") as shared:
        for part in shared.parts:
            part.values[...] = np.random.default_rng(0).random(part.box.lengths)
        shared.ask()
        consumer = processes.start(*mpiexec(2), *program("dense_memory", "x.meta"))
        shares = shared.wait().report["private_shares"]
    assert max(shares) < 0.5 and consumer.finish(0)


def test_bad_dense_files_and_boxes_are_refused():
    np.save("x.npy", ARRAY)
    with open("x.npy", "r+b") as file:
        file.truncate(500)
    with pytest.raises(sb.InputError, match="cut short"):
        sb.read("x.npy")
    with pytest.raises(sb.InputError, match="must cover it"):
        sb.publish(ARRAY, boxes=GRID[1:])
    with pytest.raises(sb.InputError, match="needed for sparse parts, and only for those"):
        sb.allocate((2, 2), [[(0, 2), (0, 2)]], [4], order="C")


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_the_diagnostics_count_the_zeros_between_parts(loss):
    whole, hidden = np.zeros((7, 6, 4)), np.random.default_rng(1).random((7, 6, 4)) < 0.1
    with sb.allocate(whole.shape, [[(0, 3), (0, 5), (0, 4)], [(4, 7), (2, 6), (0, 4)]], meta="x.meta") as shared:
        for part in shared.parts:
            part.values[...] = whole[part.box.slices()] = np.random.default_rng(0).poisson(5, part.box.lengths)
        shared.ask(rank=2, loss=loss, max_iters=5, missing=hidden)
        with sb.attach("x.meta") as x:
            x.reply(sb.decompose(x))
        model = shared.wait()
    expected = sb.diagnose(model, whole, missing=hidden)
    assert model.diagnostics.explained == pytest.approx(expected.explained)
    assert model.diagnostics.core_consistency == pytest.approx(expected.core_consistency)
