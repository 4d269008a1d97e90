import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import BIN, FLIGHTS, ROOT, SHMBRIDGE, arrived, is_same_tensor, mpiexec, random_model

import shmbridge as sb


def test_the_headline_command(processes, flights):
    fit = "--rank", "16", "--method", "gcp", "--loss", "poisson", "--max-iters", "5"
    run = processes.run(BIN / "shmbridge", "run", FLIGHTS, *fit, "-n", "2", "-o", "model.npz", "--json")
    report = json.loads(run.stdout)
    with np.load("model.npz") as file:
        model = sb.Model(file["weights"], [file[f"factor_{mode}"] for mode in range(3)])
    assert report["loss"] == pytest.approx(naive.poisson_loss(flights, model), rel=1e-10) and report["loss"] < -172_475
    expected = {"shape": [365, 16, 105], "nnz": 79707, "procs": 2, "method": "gcp", "seed": 0, "iterations": 5}
    assert report.items() >= (expected | {"stop_reason": "max_iters", "loss_is_exact": True}).items()
    assert list(report["seconds"]) == ["read", "partition", "publish", "attach", "prepare", "solve"]
    assert min(report["seconds"].values()) > 0 and report["history"][-1]["seconds"] == report["seconds"]["solve"]
    assert "epoch 3: loss" in run.stderr and "\x1b" not in run.stderr and os.listdir() == ["model.npz"]


def test_run_from_a_guess_without_any_mpi(processes, flights):
    no_mpi, guess = {"MPI4PY_LIBMPI": "/absent/libmpi.so"}, random_model(flights.shape, 16)
    np.savez("guess.npz", **guess.arrays())
    run = processes.run(*SHMBRIDGE, "run", FLIGHTS, "--init", "guess.npz", "--max-iters", "3", "--json", env=no_mpi)
    assert json.loads(run.stdout)["fit"] == pytest.approx(sb.decompose(flights, init=guess, max_iters=3).fit)
    assert "pip install mpich" in processes.run(*SHMBRIDGE, "run", FLIGHTS, "-n", "2", status=None, env=no_mpi).stderr


def test_info(processes, flights):
    expected = {"kind": "sparse", "shape": [365, 16, 105], "nnz": 79707, "sum": 336776, "norm": flights.norm}
    assert json.loads(processes.run(*SHMBRIDGE, "info", FLIGHTS, "--json").stdout) == expected | {"index_base": 1}
    assert "365 x 16 x 105" in processes.run(*SHMBRIDGE, "info", FLIGHTS).stdout


def test_publish_serves_consumers_in_turn_until_interrupted(processes, flights):
    publish = "publish", FLIGHTS, "--meta", "x.meta", "--parts", "3", "--rank", "16", "--max-iters", "2"
    producer = processes.start(*mpiexec(2), *SHMBRIDGE, *publish)
    first = processes.run(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta", "--json")
    assert "found 2" in processes.run(*SHMBRIDGE, "consume", "x.meta", "--loss", "bernoulli-odds", status=2).stderr
    processes.run(*SHMBRIDGE, "consume", "x.meta", "--max-iters", "3", "-o", "m.npz")
    assert json.loads(first.stdout)["fit"] == pytest.approx(sb.decompose(flights, max_iters=2).fit)
    assert sb.load_model("m.npz").fit == pytest.approx(sb.decompose(flights, max_iters=3).fit)
    producer.signal(signal.SIGINT).finish()
    assert os.listdir() == ["m.npz"]


def test_procs_that_read_shares_agree_on_base_shape_and_duplicates(processes):
    lines = "".join(f"{i % 700 + 1} {i // 700 + 1} 1{' ' * 20}\n" for i in range(300_000))  # three blocks
    Path("x.tns").write_text("1 1 5\n" + lines + "0 900 2\n1 1 7\n")
    producer = processes.start(*mpiexec(2), *SHMBRIDGE, "publish", "x.tns", "--meta", "x.meta").says("holding")
    with sb.attach("x.meta") as x:
        assert is_same_tensor(arrived(x), sb.read("x.tns")) and x.nnz == 300_001
    producer.signal(signal.SIGINT).finish()


def test_procs_refuse_to_share_a_pipe(processes):
    os.mkfifo("pipe")
    run = processes.run(*mpiexec(2), *SHMBRIDGE, "publish", "pipe", "--meta", "x.meta", status=2)
    assert "only a regular file" in run.stderr


def test_a_server_survives_a_bad_round_and_starts_warm(processes, flights):
    server = processes.start(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta", "--serve", "--warm-start", "--json")
    with sb.publish(flights, 2, "x.meta", method="als", rank=16, max_iters=2) as shared:
        shared.wait()
        shared.ask(loss="gamma")
        with pytest.raises(sb.InputError, match="gamma"):
            shared.wait()
        with pytest.raises(sb.InputError, match="gamma"):  # asking again reaches the same server
            shared.wait()
        shared.ask(method="als", max_iters=3)
        assert shared.wait().fit == pytest.approx(sb.decompose(flights, method="als", max_iters=5).fit, abs=1e-8)
        shared.ask(rank=3)
        assert shared.wait().rank == 3
        shared.load(sb.SparseTensor([[0, 1, 2]] * 2, [1, 2, 3], labels=[["a", "b", "c"], None]))
        shared.ask(rank=2, max_iters=3, tol=0)
        first = naive.full(shared.wait())
        shared.load(sb.SparseTensor([[0, 1]] * 2, [1, 2], (2, 3), [["c", "b"], None]))
        shared.ask(method="gcp", max_iters=0)
        assert naive.full(shared.wait()) == pytest.approx(first[[2, 1]])
    assert [json.loads(line)["iterations"] for line in server.finish(0).stdout.splitlines()] == [2, 3, 3, 3, 0]


@pytest.mark.parametrize("first", ["producer", "consumer"])
def test_the_stand_alone_programs_in_either_order(processes, flights, first):
    commands = {
        "producer": [sys.executable, ROOT / "producers/python/producer.py", FLIGHTS, "x.meta", "-o", "m.npz"],
        "consumer": [*mpiexec(2), sys.executable, ROOT / "consumers/python/consumer.py", "x.meta"],
    }
    early = processes.start(*commands.pop(first))
    if first == "producer":
        early.says("waiting for a consumer")
    processes.run(*commands.popitem()[1])
    early.finish(0)
    assert sb.load_model("m.npz").fit == pytest.approx(sb.decompose(flights).fit, abs=1e-8)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("1 1 1 nan\n", "run x.tns -n 2", "x.tns: line 1: expected a finite value"),
        ("", "info x.tns", "empty"),
        ("1 1 1 1\n2 2 2 -1\n", "run x.tns -n 2 --loss poisson", "poisson loss needs every value to be at least 0"),
        ("3000000000 1 1 1\n", "run x.tns -n 2 --rank 1000", "GiB of memory"),
        ("1 1 1\n", "run absent.tns", "No such file"),
        ("1 1 1\n", "run x.tns --rnak 3", "No such option"),
        ("1 1 1\n", "run x.tns --rank many", "--rank"),
        ("1 1 1\n", "run x.tns --sampler stratified", "does not apply to the method als"),
        ("1 1 1\n", "run x.tns -n 0", "procs"),
        ("1 1 1\n", "run x.tns -o x.tns", "is also the input"),
        ("1 1 1\n", "run x.tns -o absent/m.npz", "cannot write"),
        ("1 1 1\n", "run x.tns --init x.tns", "x.tns: expected a model"),
        ("1 1 1\n", "publish x.tns --meta x.tns", "is not shmbridge metadata"),
        ("1 1 1\n", "consume x.tns", "is not shmbridge metadata"),
        ("1 1 1\n", "consume x.meta --warm-start", "only with --serve"),
        ("1 1 1\n", "info \x1b[2J", "\\x1b[2J"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(processes, text, arguments, message):
    Path("x.tns").write_text(text)
    run = processes.run(*SHMBRIDGE, *arguments.split(), status=2)
    last = run.stderr.splitlines()[-1]
    assert last.startswith("shmbridge: ") and message in last and run.stderr.count(last) == 1
    assert "Traceback" not in run.stderr and "\x1b" not in run.stderr and not run.stdout
    assert os.listdir() == ["x.tns"] and Path("x.tns").read_text() == text


def test_a_terminal_gets_a_live_display_that_keeps_names_as_text():
    Path("[bold]x.tns").write_text("1 1 1 2\n1 1 1 3\n2 2 2 1\n")
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    command = [*SHMBRIDGE, "run", "[bold]x.tns", "--rank", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as run:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
        assert json.loads(run.stdout.read())["nnz"] == 2
    os.close(ours)
    assert all(
        text in shown for text in (b"reading [bold]x.tns", b"duplicates were summed", b"iteration", b"\x1b[?25h")
    )
