"""The Chapel examples, on one locale and, where the compiler was built for it, on three."""

import os

import numpy as np
import pytest
from helpers import SHMBRIDGE, answer_dense_example, arrived, is_same_tensor, mpiexec, printed_fits

import shmbridge as sb


@pytest.fixture(params=[1, 3])
def locales(request, chapel):
    if request.param > 1 and not (chapel / "chapel-frostt_real").exists():
        pytest.skip("this Chapel runs on one locale only")
    return request.param


def test_a_frostt_file_reaches_the_mpi_consumer(processes, chapel, locales, flights, flights_fit):
    command = chapel / "chapel-frostt", "-nl", locales, "--meta=x.meta", f"--path={chapel}/flights-3d.tns"
    producer = processes.start(*command)
    processes.run(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta")
    assert printed_fits(producer.finish(0)) == [pytest.approx(flights_fit, abs=1e-8)]
    producer = processes.start(*command)
    with sb.attach("x.meta", timeout=30) as x:
        assert is_same_tensor(arrived(x), flights) and len(x.parts) == locales
        assert max(part.nnz for part in x.parts) < 1.02 * x.nnz / locales
        x.fail(RuntimeError("boom"))
    assert "RuntimeError: boom" in producer.finish().stderr and producer.status and os.listdir() == []


def test_parts_filled_in_place(processes, chapel, locales, examples_guess):
    i, offset, k = np.indices((2, 3, 5)).reshape(3, -1)  # of three locales, one is empty
    expected = sb.SparseTensor([i, i + offset, k], (i + 1) + (i + offset + 1) * (k + 1))
    producer = processes.start(chapel / "chapel-fill", "-nl", locales, "--meta=x.meta", "--n=2", "--rank=1")
    with sb.attach("x.meta", timeout=30) as x:
        assert is_same_tensor(arrived(x), expected)
        x.reply(sb.decompose(x))
    fit = sb.decompose(expected, init=examples_guess(expected.shape, 1), max_iters=20, tol=0).fit
    assert printed_fits(producer.finish(0)) == [pytest.approx(fit, abs=1e-8)]


def test_a_sparse_array_is_published_read_and_updated(processes, chapel, locales):
    i, j = np.indices((30, 30)).reshape(2, -1) + 1
    values, fits = i + 0.5 * j, []
    producer = processes.start(chapel / "chapel-sparse", "-nl", locales, "--meta=x.meta", "--rounds=2")
    with sb.attach("x.meta", timeout=30) as x:
        for more in True, False:
            assert is_same_tensor(arrived(x), sb.SparseTensor([i - 1, j - 1, i * j % 30], values.copy()))
            x.reply(model := sb.decompose(x))
            fits.append(model.fit)
            values[-1] *= 2
            assert x.next_round() == more
    assert printed_fits(producer.finish(0)) == pytest.approx(fits, abs=1e-8)
    assert "stored 45.0, not stored 0.0" in producer.stdout and "stored 90.0" in producer.stdout


def test_a_dense_array_gets_every_kind_of_model(processes, chapel, locales):
    producer = processes.start(chapel / "chapel-dense", "-nl", locales, "--meta=x.meta")
    ranks = answer_dense_example(producer).ranks
    assert f"ranks {ranks[0,]} and {ranks[0, 1]}, cell 0.030303" in producer.stdout
    assert "core (4, 2, 3), factor (12, 2)" in producer.stdout


@pytest.mark.parametrize("buffers", [1, 3])
def test_a_stream_with_ghosts(processes, chapel, locales, buffers):
    producer = processes.start(chapel / "chapel-stream", "-nl", locales, "--meta=x.meta", f"--buffers={buffers}")
    processes.run(*SHMBRIDGE, "consume", "x.meta")
    assert f"20 steps, last cell {144 * 0.9**19:.4f}" in producer.finish(0).stdout
    steps = np.einsum("t,i,j->tij", 0.9 ** np.arange(20), *[np.arange(1, 13)] * 2)
    np.testing.assert_allclose(sb.load_model("decay.npz")[...], steps, rtol=1e-5)


def test_the_next_push_throws_for_a_refused_step(processes, chapel, locales):
    producer = processes.start(chapel / "chapel-stream", "-nl", locales, "--meta=x.meta", "--buffers=1", "--decay=inf")
    processes.run(*SHMBRIDGE, "consume", "x.meta")
    assert "step 1 was left out: values must be finite" in producer.finish().stderr
    assert producer.status != 0
    assert sb.load_model("decay.npz").report["skipped"] == [1]
