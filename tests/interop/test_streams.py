"""Buffers, ghosts and pushed steps from C and Fortran."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import BIN, ROOT, SHMBRIDGE, mpi_compiler, mpiexec, needs, random_model, segments, wait_until
from nodes import with_mount

import shmbridge as sb
from shmbridge.bridge.sweep import sweep

STEPS = np.einsum("t,i,j->tij", np.arange(1, 9), np.arange(1, 5), np.arange(2, 5)).astype(float)
INCLUDE = ROOT / "shmbridge/include"


def serve():
    with sb.attach("x.meta", timeout=60) as x:
        run = x._metadata.run
        x.reply(sb.decompose(x))
        while x.next_round():
            x.reply(sb.decompose(x))
    # A producer's procs close one by one, and the next consumer must not attach to the last of them.
    wait_until(lambda: not any(run in name for name in segments()), "all of the producer's procs to close")


@pytest.mark.parametrize("buffers", [1, 2, 5])
def test_c_pushes_steps_with_ghosts(processes, pusher, buffers):
    producer = processes.start(pusher, "dense", buffers)
    serve()
    model = sb.load_model("saved.npz")
    assert producer.finish(0).stdout == "8 rows\n" and model.labels.names == ("step", 'row "a"\n', "column")
    assert model.labels[0] == tuple(f"t{n}" for n in range(8))
    np.testing.assert_allclose(model[...], STEPS, rtol=1e-4)


@pytest.mark.parametrize("buffers", [1, 3])
def test_each_sparse_step_has_its_own_count(processes, pusher, buffers):
    producer = processes.start(pusher, "sparse", buffers)
    serve()
    rows = sb.load_model("saved.npz")[...]
    assert producer.finish(0).stdout == "8 rows\n" and abs(rows[5]).max() < 1e-6
    np.testing.assert_allclose(rows[[1, 7]], STEPS[[1, 7]], rtol=0.01)


def test_c_skips_and_never_waits(processes, pusher):
    producer = processes.start(pusher, "skip", 4).says("skipped 6")
    serve()
    assert "2 rows" in producer.finish(0).stdout and sb.load_model("saved.npz").report["skipped"] == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("buffers", [1, 2])
def test_c_hears_of_each_bad_step_from_a_later_push(processes, pusher, buffers):
    producer = processes.start(pusher, "bad", buffers)
    serve()
    first, second, last_push, result = producer.finish(0).stdout.splitlines()
    assert first.startswith("1 step 2 was left out: values must be finite")
    assert second.startswith("1 step 5 was left out")
    assert (last_push, result) == ("pushed all", "6 rows")
    assert sb.load_model("saved.npz").report["skipped"] == [2, 5]


@pytest.mark.parametrize("mode", ["idle", "endless"])
@pytest.mark.parametrize("victim", ["consumer", "producer"])
def test_a_producers_save_gets_a_checkpoint_when_either_side_ends(processes, pusher, mode, victim):
    producer = processes.start(pusher, mode, 1)
    consumer = processes.start(*SHMBRIDGE, "consume", "x.meta")
    if mode == "idle":
        producer.says("idle")
    else:
        consumer.says("iteration")
    if victim == "consumer":
        consumer.signal(signal.SIGTERM)
    else:
        producer.signal(signal.SIGKILL)
    assert "resume from the checkpoint" in consumer.finish().stderr
    producer.end()
    sweep()
    model = sb.load_model("saved.npz")
    assert model.stop_reason == "interrupted"
    np.testing.assert_allclose(model[...], STEPS[:4] if mode == "idle" else STEPS[0], rtol=1e-4)


@pytest.mark.parametrize("output", ["other.npz", "saved.npz"])
def test_an_output_and_a_producers_save_both_get_the_checkpoint(processes, pusher, output):
    producer = processes.start(pusher, "idle", 1)
    consumer = processes.start(*SHMBRIDGE, "consume", "x.meta", "-o", output)
    producer.says("idle").signal(signal.SIGKILL)
    consumer.finish(1)
    sweep()
    assert {path.name for path in Path().glob("*.npz")} == {output, "saved.npz"}
    assert sb.load_model(output).shape == sb.load_model("saved.npz").shape == (4, 4, 3)


def test_closing_in_c_says_that_steps_are_lost(processes, pusher):
    assert "no model has its last 2 step(s)" in processes.run(pusher, "alone", 3, status=2).stdout


@pytest.mark.parametrize("buffers", [1, 2])
def test_c_goes_on_with_the_next_consumer(processes, pusher, driver, buffers):
    producer = processes.start(pusher, "dense", buffers)
    assert "takes no pushed steps" in processes.run(driver, "dump", "x.meta", status=1).stdout
    producer.says("takes no pushed steps")
    with sb.attach("x.meta"):
        pass
    producer.says("left without a reply")
    serve()
    assert len(producer.finish(0).stdout.splitlines()) == 3
    np.testing.assert_allclose(sb.load_model("saved.npz")[...], STEPS, rtol=1e-4)


def test_c_rounds_use_the_buffers_and_have_their_models_saved(processes, pusher):
    producer = processes.start(pusher, "rounds", 2)
    serve()
    weights = list(map(float, producer.finish(0).stdout.splitlines()[:7]))
    assert weights == pytest.approx(np.linalg.norm(STEPS[:7], axis=(1, 2)), abs=1e-3)
    assert sb.load_model("round-8.npz").labels.names[1] == "column"
    np.testing.assert_allclose(sb.load_model("round-8.npz")[...], STEPS[7])


def test_a_producers_save_replaces_nothing_but_a_model(processes, pusher):
    Path("saved.npz").write_text("mine")
    producer = processes.start(pusher, "dense", 2)
    with pytest.raises(sb.InputError, match="holds no model"):
        serve()
    producer.says("holds no model")
    assert Path("saved.npz").read_text() == "mine"
    sb.save_model(random_model((2, 2), 1), "saved.npz")
    serve()
    assert producer.finish(0) and sb.load_model("saved.npz").shape == STEPS.shape


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_c_consumer_reads_inside_the_ghosts(processes, driver, order):
    with sb.allocate(
        STEPS.shape, [sb.Box.whole(STEPS.shape)], meta="x.meta", ghosts=(1, 0, 2), order=order, buffers=2
    ) as shared:
        for _ in range(2):
            shared.parts[0].padded[...] = np.nan
            shared.parts[0].values[...] = STEPS
            shared.ask(init=random_model(STEPS.shape, 1))
            *coords, values, found = np.loadtxt(processes.run(driver, "dump", "x.meta").stdout.splitlines()).T
            assert np.array_equal(STEPS[tuple(np.array(coords, int))], values) and found.all() and found.size == 96


def gray_scott(n, steps):
    """In numpy."""
    u, v = state = np.stack([np.ones((n, n, n)), np.zeros((n, n, n))])
    block = tuple(slice(n // 2 - half, n // 2 + half + 1) for half in (3, 4, 5))
    u[block], v[block] = 0.25, 0.33
    for _ in range(steps):
        yield state.copy()
        for _ in range(20):
            du, dv = sum(np.roll(state, shift, axis) for shift in (-1, 1) for axis in (1, 2, 3)) / 6 - state
            state += [0.2 * du - u * v * v + 0.02 * (1 - u), 0.1 * dv + u * v * v - 0.068 * v]


def assert_is_the_simulation(rebuilt):
    truth = np.array(list(gray_scott(16, 10)))
    best = sb.decompose(truth, 8, nonneg=True, method="als", max_iters=100, tol=0).fit
    assert 1 - np.linalg.norm(rebuilt - truth) / np.linalg.norm(truth) > best - 0.02


@pytest.mark.usefixtures("mpi_keeps_memory")
def test_the_simulation_streams_from_three_procs(processes, tree):
    producer = processes.start(*mpiexec(3), tree / "build/gray-scott", "x.meta", 16, 10)
    serve()
    assert "10 steps" in producer.finish(0).stdout and os.listdir() == ["gray-scott.npz"]
    assert_is_the_simulation(sb.load_model("gray-scott.npz")[...])


def test_cmake_finds_the_package_and_builds_the_fortran_twin(processes, monkeypatch):
    needs("cmake", "gfortran")
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    subprocess.run(["cmake", "-S", ROOT / "examples/gray-scott", "-B", "build"], check=True)
    subprocess.run(["cmake", "--build", "build"], check=True)
    producer = processes.start("build/gray-scott-fortran", "x.meta", 16, 10)
    serve()
    model = sb.load_model("gray-scott.npz")
    assert float(producer.finish(0).stdout.split()[-1]) == pytest.approx(model.weights[0], rel=1e-5)
    assert_is_the_simulation(np.moveaxis(model[...], 4, 1))


@pytest.mark.parametrize("flags", [[], ["-fdefault-integer-8", "-fdefault-real-8"]], ids=["plain", "wide"])
def test_fortran_procs_push_sparse_steps_and_ask_rounds(processes, flags):
    needs("gfortran")
    Path("mpi.c").write_text("""#include <mpi.h>
        int start(int *proc) {
          MPI_Init(0, 0), MPI_Comm_rank(MPI_COMM_WORLD, proc);
          return MPI_Comm_c2f(MPI_COMM_WORLD);
        }
    """)
    strict = "-Wall", "-Werror", "-c"
    subprocess.run([mpi_compiler("mpicc"), *strict, "-DSHMB_MPI", INCLUDE / "shmbridge_fortran.c", "mpi.c"], check=True)
    sources = INCLUDE / "shmbridge.f90", ROOT / "tests/interop/writers.f90"
    subprocess.run(["gfortran", "-std=f2018", "-fcheck=all", *flags, *strict, *sources], check=True)
    subprocess.run([mpi_compiler("mpicc"), *Path().glob("*.o"), "-lgfortran", "-lm", "-o", "writers"], check=True)
    producer = processes.start(*mpiexec(2), "./writers")
    serve()
    for word in "streamed", "refused", "asked":
        producer.says(word)
        serve()
    producer.says("rebuilt")
    values = np.array([[1, 9, 25], [4, 16, 36], [8, 16, 32], [11, 23, 43]])
    weights = np.where([False, True, True], values, 1)
    processes.run(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta")
    expected = sb.decompose(values, 1, cell_weights=weights, tol=1e-12)
    np.testing.assert_allclose(sb.load_model("weighted.npz")[...], expected[...], rtol=1e-4)
    lines = set(producer.finish(0).stdout.splitlines())
    assert lines == {
        "1 expected 1 to 256 buffers with SHMB_WAIT, or 3 to 256 with SHMB_SKIP",
        "1 lower, upper, ghosts and names need one entry for each mode",
        "1 comm must be an integer; under mpi_f08, pass comm%MPI_VAL",
        "1 two modes have the same name",
        "1 every proc's box is empty; set the field's starts and stops",
        "2 the stream ends with no consumer, and no model has its last 1 step(s)",
        "streamed 96.0",
        "1 step 0 was left out",
        "refused one, and took 1",
        "asked 12.0",
        "1 every proc must give cell weights, or none",
        "1 a stream takes no cell weights",
        "rebuilt 1 4 8 11 9 16 16 23 25 36 32 43",
    }
    np.testing.assert_allclose(sb.load_model("saved.npz")[...], STEPS, rtol=1e-4)


@pytest.mark.parametrize(("option", "said"), [("localflock", "written on another node"), ("flock", "no consumer")])
def test_c_keeps_another_nodes_metadata_where_locks_are_local(processes, pusher, as_root, option, said):
    Path("x.meta").write_text(f'shmbridge: 1\nrun: "{"0" * 32}"\nwriters: 1\nhosts: ["elsewhere"]\n')
    assert said in processes.start(*with_mount(option), pusher, "alone", 3).finish().stdout


@pytest.mark.usefixtures("mpi_keeps_memory")
def test_one_launch_starts_the_simulation_and_its_consumer(processes, tree):
    simulation = tree / "build/gray-scott", "x.meta", 16, 10
    run = processes.run(*mpiexec(2), *simulation, ":", "-n", 1, *SHMBRIDGE, "consume", "x.meta")
    assert "10 steps" in run.stdout and sb.load_model("gray-scott.npz").shape[0] == 10
