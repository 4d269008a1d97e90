"""A producer that pushes steps, and a consumer that takes them."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import SHMBRIDGE, from_dense, mpiexec, planted, program, relative_error, segments, wait_until
from nodes import on_two_nodes

import shmbridge as sb

STEPS = naive.full(planted((30, 12, 10), 3)) + np.random.default_rng(0).normal(size=(30, 12, 10)) / 10
HALVES = [[(0, 5), (0, 10)], [(5, 12), (0, 10)]]
SERVE = [*SHMBRIDGE, "consume", "x.meta", "--serve"]


@pytest.fixture(scope="module")
def expected():
    return sb.decompose(STEPS, 3, stream=0)[...]


def allocated(**layout):
    return sb.allocate(STEPS.shape[1:], HALVES, meta="x.meta", **layout)


def fill(shared, step):
    for part in shared.parts:
        part.values[...] = step[part.box.slices()]


def push(shared, steps, **fit):
    for step in steps:
        fill(shared, step)
        shared.push(rank=3, **fit)


@contextmanager
def consumer():
    """In a thread, which is quicker to start than a process."""

    def serve():
        with sb.attach("x.meta", timeout=60) as x:
            while True:
                x.reply(model := sb.decompose(x))
                if not x.next_round():
                    return model

    with ThreadPoolExecutor() as pool:
        yield (future := pool.submit(serve))
        future.result()


@pytest.mark.parametrize("layout", [{}, {"buffers": 2, "ghosts": 2}, {"buffers": 4, "ghosts": (1, 0), "order": "F"}])
def test_pushed_steps_give_the_model_of_the_whole(layout, expected):
    with consumer() as served, allocated(**layout) as shared:
        assert shared.latest() is None
        for number, step in enumerate(STEPS):
            for part in shared.parts:
                part.padded[...] = np.nan
            fill(shared, step)
            assert shared.push(rank=3, stream="time")
            assert np.array_equal(np.vstack([part.values for part in shared.previous]), step)
            for part in shared.previous if "ghosts" in layout else ():
                part.padded[0] = 7  # a halo exchange, while the consumer reads
            if number == 9:
                assert shared.wait().shape == (10, 12, 10)
        model = shared.wait()
        assert shared.latest() is model and model.labels.names[0] == "time"
        assert not shared.previous[0].values.flags.writeable
    np.testing.assert_allclose(model[...], expected, atol=1e-6)
    assert np.array_equal(served.result()[...], model[...])


def test_closing_lets_the_consumer_take_what_was_pushed():
    with consumer() as served, allocated(buffers=31) as shared:
        push(shared, STEPS)
    assert served.result().shape == STEPS.shape


def test_a_full_queue_times_out_and_loses_nothing(expected):
    with allocated(buffers=3) as shared:
        push(shared, STEPS[:2])
        fill(shared, STEPS[2])
        with pytest.raises(sb.WaitTimeoutError):
            shared.push(timeout=0)
        with consumer():
            shared.push()
            push(shared, STEPS[3:])
            model = shared.wait()
            shared.close()
    np.testing.assert_allclose(model[...], expected, atol=1e-6)


def test_closing_after_the_consumer_has_gone_says_what_is_lost():
    with pytest.raises(sb.PeerError, match="no model has its last 2 step"), allocated(buffers=3) as shared:
        push(shared, STEPS[:2])
        sb.attach("x.meta").close()
    assert not segments()


def test_the_only_buffer_is_pushed_again_before_anything_else():
    with allocated() as shared:
        with pytest.raises(sb.WaitTimeoutError):
            push(shared, STEPS[:1], timeout=0)
        with pytest.raises(sb.ShmBridgeError, match="push that step again"):
            shared.wait()
        with consumer():
            shared.push()
            assert shared.wait().shape[0] == 1
            shared.close()


def test_a_stream_follows_a_round():
    with consumer(), allocated(buffers=2) as shared:
        fill(shared, STEPS[0])
        shared.ask(rank=3)
        shared.wait()
        push(shared, STEPS[:4])
        assert shared.wait().shape[0] == 4


def test_skipped_steps_are_on_record_and_the_last_step_stays_readable():
    with allocated(buffers=4, when_full="skip") as shared:
        taken = []
        for step in STEPS[:6]:
            fill(shared, step)
            taken.append(shared.push(rank=2))
            fill(shared, 0 * step)
            assert np.array_equal(shared.previous[0].values, step[:5])
        with consumer():
            shared.wait()
            fill(shared, STEPS[6])
            assert shared.push() and taken == [True, True, False, False, False, False]
            model = shared.wait()
            shared.close()
    assert model.report["skipped"] == [2, 3, 4, 5] and model.labels[0] == ("0", "1", "6")


def test_sparse_steps_bring_their_own_patterns_and_labels():
    rates = naive.full(planted((20, 8, 6), 2, draw="sparse")) * 20
    counts = np.random.default_rng(0).poisson(rates) * (np.arange(8) <= 3 + np.arange(20)[:, None])[..., None]
    with consumer(), sb.Publication("x.meta", buffers=3) as shared:
        for day, step in enumerate(counts):
            shops = np.random.default_rng(day).permutation(min(day + 4, 8))
            shared.load(sb.DenseTensor(step[shops], {"shop": [f"s{n}" for n in shops], "item": None}).to_sparse(), 2)
            shared.push(f"day {day}", rank=2, loss="poisson")
            assert len(segments()) < 25
        model = shared.wait()
    assert model.labels.names == ("step", "shop", "item") and model.labels[0][-1] == "day 19"
    ordered = model[...][:, np.argsort(model.labels["shop"])]
    assert np.linalg.norm((ordered - rates)[5:]) < 0.25 * np.linalg.norm(rates[5:])


@pytest.mark.parametrize("buffers", [1, 2])
def test_a_bad_step_is_reported_once_and_left_out(buffers):
    with consumer(), allocated(buffers=buffers) as shared:
        push(shared, [*STEPS[:3], STEPS[3] * np.nan])
        with pytest.raises(sb.InputError, match="step 3 was left out: values must be finite"):
            shared.wait()
        push(shared, STEPS[4:6])
        assert shared.wait().report["skipped"] == [3]
        with pytest.raises(sb.InputError, match="only the first push can give"):
            shared.push(init=shared.latest())
        with pytest.raises(sb.InputError, match="keeps the settings of its first push"):
            shared.push(rank=4)
        with pytest.raises(sb.ShmBridgeError, match="cannot ask after a push"):
            shared.ask()


@pytest.mark.parametrize("layout", [{}, {"buffers": 2}, {"buffers": 3, "when_full": "skip"}])
def test_the_next_push_reports_a_refusal_and_keeps_its_own_step(layout):
    with consumer(), allocated(**layout) as shared:
        push(shared, STEPS[:1])
        shared.wait()
        push(shared, [STEPS[1] * np.nan])
        wait_until(lambda: shared.latest().report["skipped"], "the refusal")
        with pytest.raises(sb.InputError, match="step 1 was left out: values must be finite"):
            push(shared, STEPS[2:3])
        assert shared.push()
        model = shared.wait()
    assert model.labels[0] == ("0", "2")
    assert relative_error(STEPS[[0, 2]], model[...]) < 0.2


def test_closing_reports_a_refusal_that_nothing_else_has():
    with consumer(), allocated() as shared:
        push(shared, [STEPS[0], STEPS[1] * np.nan])
        with pytest.raises(sb.InputError, match="step 1 was left out"):
            shared.close()


@pytest.mark.parametrize(
    ("again", "count"),
    [
        (STEPS[:12], 12),
        (STEPS[:12].astype(np.float32), 12),
        (STEPS[8:20], 20),
        (np.roll(STEPS[:12], 1, axis=1), 20),  # a wave that has moved on has the same sums
        (np.concatenate([STEPS[:3], STEPS[20:29]]), 17),
    ],
    ids=["the same", "rounded", "other", "moved", "the same at first"],
)
def test_after_a_restart_only_steps_with_the_same_label_and_data_are_passed_over(again, count):
    earlier = sb.decompose(sb.DenseTensor(STEPS[:8], [range(8), None, None]), 3, stream=0)
    with consumer(), allocated(buffers=2) as shared:
        for label, step in enumerate(again):
            fill(shared, step)
            shared.push(label, init=earlier)
        model = shared.wait()
    assert model.shape[0] == count
    assert model.report["skipped"] == []


@pytest.mark.parametrize("as_file", [False, True])
def test_a_later_push_may_repeat_its_init_but_not_change_it(as_file, tmp_path):
    paths = tmp_path / "first.npz", tmp_path / "other.npz"
    for path, count in zip(paths, (4, 5), strict=True):
        sb.save_model(sb.decompose(STEPS[:count], 3, stream=0), path)
    given = str if as_file else sb.load_model
    with consumer(), allocated() as shared:
        for step in STEPS[4:6]:
            fill(shared, step)
            shared.push(init=given(paths[0]))
        with pytest.raises(sb.InputError, match="only the first push can give"):
            shared.push(init=given(paths[1]))
        assert shared.wait().shape[0] == 6


def test_rounds_fill_one_buffer_while_another_is_fitted():
    with consumer(), allocated(buffers=2, ghosts=1) as shared:
        for number, step in enumerate(STEPS[:4]):
            fill(shared, step)
            shared.ask(rank=10)
            fill(shared, np.full_like(step, np.nan))
            if number:
                np.testing.assert_allclose(shared.latest()[...], STEPS[number - 1], atol=1e-3)
        shared.reallocate((3, 3), [[(0, 3), (0, 3)]])  # the round keeps its own parts
        np.testing.assert_allclose(shared.wait()[...], STEPS[3], atol=1e-3)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"buffers": 0}, "buffers must be a whole number from 1 to 256"),
        ({"buffers": 2, "when_full": "skip"}, "at least 3 buffers"),
        ({"when_full": "drop"}, "wait or skip"),
        ({"ghosts": -1}, "ghosts must be"),
        ({"ghosts": (1, 1, 1)}, "one for each of the 2 modes"),
        ({"ghosts": 1, "nnz": [1, 1]}, "only dense parts"),
    ],
)
def test_a_bad_layout_is_refused(layout, message):
    with pytest.raises(sb.InputError, match=message):
        allocated(**layout)


def test_a_consumer_that_is_killed_or_stopped_is_replaced_without_a_gap(processes, expected):
    told = []
    with allocated(buffers=4) as shared:
        for procs, steps, ending in zip(
            [1, 1, 2], np.split(STEPS, 3), [signal.SIGTERM, signal.SIGKILL, 0], strict=True
        ):
            served = processes.start(
                *mpiexec(procs) * (procs > 1), *SERVE, "-o", "m.npz", *["--init", "m.npz"] * Path("m.npz").exists()
            )
            for step in steps:
                fill(shared, step)
                try:
                    shared.push(rank=3)
                except sb.PeerError as error:
                    told.append(str(error))
                    shared.push()
            if ending:
                wait_until(shared.latest, "a model")
                served.signal(ending).finish()
    assert ["SIGTERM" in told[0], "killed" in told[1], len(told)] == [True, True, 2]
    served.finish(0)
    np.testing.assert_allclose(sb.load_model("m.npz")[...], expected, atol=1e-6)


def test_a_producer_that_is_killed_leaves_a_checkpoint_for_the_next(processes, expected):
    np.save("steps.npy", STEPS)
    script = """if True:
        import os, sys, numpy as np, shmbridge as sb
        shared = sb.allocate((12, 10), [[(0, 12), (0, 10)]], meta="x.meta", buffers=12)
        for number in range(*map(int, sys.argv[1:])):
            shared.parts[0].values[:] = np.load("steps.npy")[number]
            shared.push(number, rank=3)
            if number in (0, 15):
                shared.wait()
        if number < 29:
            shared.parts[0].values[:5] = 1e9
            os.kill(os.getpid(), 9)
    """
    served = processes.start(*SERVE, "-o", "m.npz")
    processes.run(sys.executable, "-c", script, 0, 20, status=-9)
    assert "the producer died" in served.finish(1).stderr and sb.load_model("m.npz").shape[0] == 20
    served = processes.start(*SERVE, "-o", "m.npz", "--init", "m.npz")
    processes.run(sys.executable, "-c", script, 15, 30)  # which ends without closing
    assert "passed over 5" in served.finish(0).stderr
    np.testing.assert_allclose(sb.load_model("m.npz")[...], expected, atol=1e-6)


def test_writers_on_two_nodes_push_one_stream(processes, expected):
    np.save("steps.npy", STEPS)
    writers = " ".join(map(str, program("pushing_writers", "steps.npy")))
    on_two_nodes(processes, f"on node1,node2 -n 2 {writers} & on node2,node1 -n 3 shmbridge consume x.meta; wait")
    for proc in 0, 1:
        np.testing.assert_allclose(sb.load_model(f"got-{proc}.npz")[...], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["x.npy", "x.tns"])
def test_run_streams_a_file_over_procs(processes, name, expected):
    sb.write(from_dense(STEPS.transpose(1, 0, 2)), "x.tns")
    np.save("x.npy", STEPS.transpose(1, 0, 2))
    printed = processes.run(*SHMBRIDGE, "run", name, "-n", 2, "--stream", 1, "--rank", 3, "-o", "m.npz").stdout
    assert "30 taken, 0 skipped" in printed
    np.testing.assert_allclose(sb.load_model("m.npz")[...].transpose(1, 0, 2), expected, atol=1e-6)


def test_procs_do_not_change_a_binary_stream_or_what_it_recognises():
    x = sb.DenseTensor(1.0 * (STEPS > 1), [range(30), None, None]).to_sparse()
    alone = sb.decompose(x, 2, stream=0, loss="bernoulli-logit")
    half = sb.decompose(
        sb.DenseTensor(1.0 * (STEPS[:15] > 1), [range(15), None, None]).to_sparse(), 2, stream=0, loss="bernoulli-logit"
    )
    np.testing.assert_allclose(sb.decompose(x, stream=0, init=half, procs=2)[...], alone[...], rtol=1e-6)
