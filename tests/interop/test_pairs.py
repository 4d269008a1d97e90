"""Every producer against every consumer that takes its layout, on real data."""

import os
import sys
from pathlib import Path

import naive
import numpy as np
import pytest
import yaml
from helpers import (
    ROOT,
    SHMBRIDGE,
    answer_dense_example,
    arrived,
    from_dense,
    is_same_tensor,
    mpiexec,
    printed_fits,
    two_box_tensor,
)
from nodes import on_two_nodes

import shmbridge as sb

pytestmark = pytest.mark.usefixtures("mpi_keeps_memory")

GENTEN = [sys.executable, ROOT / "consumers/genten/consumer.py", "x.meta"]
PAIRS = sorted(p.name for p in (ROOT / "examples").glob("*.yaml") if not p.stem.startswith(("gray-scott", "c-dense")))
PYTHON_PAIRS = [job for job in PAIRS if job.startswith("python")]


@pytest.mark.parametrize("job", [job for job in PAIRS if job not in PYTHON_PAIRS])
def test_each_job_file(processes, tree, flights_fit, job, request):
    if job.startswith("chapel"):
        request.getfixturevalue("chapel")
    run = processes.run(*SHMBRIDGE, "launch", tree / "examples" / job)
    assert printed_fits(run) == [pytest.approx(flights_fit, abs=1e-8)]
    assert os.listdir() == []


@pytest.mark.parametrize("job", PYTHON_PAIRS)
def test_each_job_file_with_the_python_producer(processes, tree, flights, flights_fit, job):
    """It sends no guess, so each consumer reaches a model of its own. That is saved, and held against the data."""
    commands = yaml.safe_load((tree / "examples" / job).read_text())
    commands["producer"] += " -o model.npz"
    (saving := tree / "examples" / f"saving-{job}").write_text(yaml.safe_dump(commands))
    processes.run(*SHMBRIDGE, "launch", saving)
    model = sb.load_model("model.npz")
    fit = naive.fit(flights, model)
    assert model.rank == 16 and fit == pytest.approx(model.fit, abs=1e-8)
    assert fit > flights_fit - 0.01 and os.listdir() == ["model.npz"]


@pytest.mark.parametrize(
    ("writers", "layout"),
    [
        (1, "--index i32 --value f32 --storage modes-by-nnz --base -2 --parts 3"),
        (1, "--index u32 --value f64 --storage nnz-by-modes --base 3000000000"),
        (3, "--index u64 --value f32 --storage modes-by-nnz --base 1 --parts 2"),
    ],
)
def test_c_producers_in_other_layouts(processes, tree, flights, flights_fit, writers, layout):
    program = [tree / "build/c-producer"] if writers == 1 else [*mpiexec(writers), tree / "build/c-mpi-producer"]
    command = *program, tree / "build/flights-3d.tns", "x.meta", *layout.split()
    producer = processes.start(*command, env={"ASAN_OPTIONS": f"detect_leaks={int(writers == 1)}"})
    with sb.attach("x.meta") as x:
        assert is_same_tensor(arrived(x), flights)
        assert max(part.nnz for part in x.parts) < 1.05 * x.nnz / len(x.parts)
        x.reply(sb.decompose(x))
    fits = printed_fits(producer.finish(0))
    producer = processes.start(*command)
    processes.run(*mpiexec(2), tree / "build/cpp-consumer", "x.meta")
    assert fits + printed_fits(producer.finish(0)) == pytest.approx([flights_fit] * 2, abs=1e-8)


def test_the_cpp_consumer_serves_python(processes, tree, flights, flights_fit, examples_guess):
    server = processes.start(*mpiexec(3), tree / "build/cpp-consumer", "x.meta", "--serve")
    with sb.publish(flights, 2, "x.meta", init=examples_guess(flights.shape), max_iters=20, tol=0) as shared:
        model = shared.wait()
        assert [model.fit, naive.fit(flights, model)] == pytest.approx([flights_fit] * 2, abs=1e-8)
        shared.load(ones := from_dense(np.full((3, 3, 3), 1e200)))
        shared.ask(rank=2)  # singular, and too large to square
        np.testing.assert_allclose(naive.full(shared.wait()), naive.dense(ones), rtol=1e-6)
    server.finish(0)


def test_genten_shares_pythons_arrays(processes, flights, flights_fit, examples_guess):
    request = {"init": examples_guess(flights.shape), "max_iters": 20, "tol": 0}
    with sb.publish(flights, meta="x.meta", index_type=np.uint64, interleaved=True, **request) as shared:
        processes.run(*GENTEN)
        assert naive.fit(flights, shared.wait()) == pytest.approx(flights_fit, abs=1e-8)
        shared.parts[0].coords[0, 5] = 400
        shared.ask()
        assert "inside the box" in processes.run(*GENTEN, status=1).stderr
        shared.load(flights)
        shared.ask()
        assert "GenTen can share only" in processes.run(*GENTEN, status=1).stderr


def test_genten_takes_a_base_of_one(processes, tree, flights_fit):
    producer = processes.start(tree / "build/c-producer", tree / "build/flights-3d.tns", "x.meta", "--base", "1")
    processes.run(*GENTEN)
    assert printed_fits(producer.finish(0)) == [pytest.approx(flights_fit, abs=1e-8)]


def test_other_consumers_refuse_what_they_cannot_do(processes, tree):
    with sb.publish(two_box_tensor(), meta="x.meta", index_type=np.int64, interleaved=True, loss="poisson") as shared:
        for consumer in [*mpiexec(2), tree / "build/cpp-consumer", "x.meta"], GENTEN:
            shared.ask()
            assert processes.run(*consumer, status=None).status
            with pytest.raises(sb.InputError, match="plain ALS, not loss: poisson"):
                shared.wait()


def test_other_consumers_refuse_cell_weights(processes, tree):
    x = two_box_tensor()
    with sb.publish(x, meta="x.meta", cell_weights=x, index_type=np.int64, interleaved=True) as shared:
        for consumer in [*mpiexec(2), tree / "build/cpp-consumer", "x.meta"], GENTEN:
            shared.ask()
            assert processes.run(*consumer, status=None).status
            with pytest.raises(sb.InputError, match="takes no cell weights"):
                shared.wait()


def test_c_and_cpp_across_two_nodes(processes, tree, flights_fit):
    producer = f"on node1:2,node2:1 -n 3 {tree}/build/c-mpi-producer {tree}/build/flights-3d.tns x.meta"
    consumers = f"{tree}/build/cpp-consumer", "shmbridge consume"
    script = "".join(f"{producer} & on node2:2,node1:1 -n 3 {consumer} x.meta; wait\n" for consumer in consumers)
    script += (
        f"{producer} 2>failure & on node1:1,node2:1 -n 2 python $programs/faulty_consumer.py x.meta raise solving; wait"
    )
    assert printed_fits(on_two_nodes(processes, script)) == pytest.approx([flights_fit] * 2, abs=1e-8)
    assert "consumer proc 1 failed: RuntimeError: boom" in Path("failure").read_text()


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("\ufeff# note\r\n2\t0  1.0e+00 3\r\n\r\n0 1 0 4 # more\r\n", 0, "fit"),
        ("1 1 1 2\n1 1 nan\n", 2, "line 2: expected plain text"),
        ("1 1.5 1 2\n", 2, "line 1"),
        ("2 2 2 1\n1 1 1 2\n1 1 1 3\n", 2, "twice"),
    ],
)
def test_the_c_producers_reader(processes, tree, text, status, message):
    Path("x.tns").write_text(text)
    producer = processes.start(tree / "build/c-producer", "x.tns", "x.meta", "--rank", "2")
    if "line" not in message:
        processes.run(tree / "build/cpp-consumer", "x.meta", status=status)
    assert message in producer.finish(status).stdout + producer.stderr
    assert status or printed_fits(producer) == [pytest.approx(1, abs=1e-6)]


@pytest.mark.parametrize("order", ["", "fortran"])
def test_a_dense_c_producer_gets_every_kind_of_model(processes, tree, order):
    answer_dense_example(processes.start(tree / "build/c-dense-producer", "x.meta", *order.split()))


def test_the_cpp_consumer_refuses_dense_parts(processes, tree):
    with sb.publish(np.ones((3, 2)), 2, "x.meta") as shared:
        assert processes.run(tree / "build/cpp-consumer", "x.meta", status=None).status
        with pytest.raises(sb.InputError, match="only sparse"):
            shared.wait()
