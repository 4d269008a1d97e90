"""A new method, family and reader are each one file and one line in a table, as docs/development.md says."""

import json
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import TOYS, mpiexec, two_box_tensor
from toys import reader

import shmbridge as sb

SHARES = [np.arange(1, length + 1) / (length * (length + 1) / 2) for length in (6, 4, 5)]
ARRAY = np.einsum("i,j,k->ijk", *(np.arange(1, len(some) + 1) for some in SHARES))


@pytest.fixture(autouse=True)
def files():
    reader.write("x.toy", ARRAY, {"day": list("abcdef"), "who": list("ghij"), "what": list("klmno")})
    sb.write(sb.DenseTensor(ARRAY).to_sparse(), "x.tns")


def assert_holds_the_shares(path):
    with np.load(path) as saved:
        assert saved["mass"] == pytest.approx([ARRAY.sum()])
        np.testing.assert_allclose(np.hstack([saved[f"shares_{mode}"] for mode in range(3)]), np.hstack(SHARES))


def test_they_run_through_the_bridge_and_the_model_is_shown(processes):
    printed = processes.run(*TOYS, "run", "x.toy", "-n", 2, "--method", "sums", "--padding", 0, "-o", "m.npz", "--json")
    report = json.loads(printed.stdout)
    assert report["fit"] == pytest.approx(1, abs=1e-6) and report["procs"] == 2 and report["settings"]["padding"] == 0
    assert_holds_the_shares("m.npz")

    shown = processes.run(*TOYS, "show", "m.npz", "--top", 1, "--plot", "m.png", "--csv", "tables", "--worst", "x.toy")
    assert "6 x 4 x 5, ranks 1, 1, 1" in shown.stdout and "day   f (0.29)" in shown.stdout
    assert Path("m.png").read_bytes().startswith(b"\x89PNG")
    table = np.loadtxt("tables/mode-2-who.csv", delimiter=",", skiprows=1, usecols=1, encoding="utf-8-sig")
    np.testing.assert_allclose(table, SHARES[1])


def test_a_consumer_overrides_a_request_with_the_new_method(processes):
    request = "--loss", "poisson", "--rank", 2, "--seed", 5
    producer = processes.start(*TOYS, "publish", "x.tns", "--meta", "x.meta", "--once", "-o", "m.npz", *request)
    consumer = processes.run(*mpiexec(2), *TOYS, "consume", "x.meta", "--method", "sums", "--padding", 0, "--json")
    producer.finish(0)
    assert_holds_the_shares("m.npz")
    assert "dropped --loss poisson, --rank 2, to fit by sums" in consumer.stderr
    assert json.loads(consumer.stdout)["seed"] == 5


@pytest.mark.parametrize("loss", ["gaussian", "poisson"])
def test_a_method_on_the_shared_workspace_fits_each_of_its_losses(processes, loss):
    x = two_box_tensor()
    sb.write(x := sb.SparseTensor(x.coords, x.values * 1e9, x.shape), "y.tns")  # large enough to be scaled
    fit = "--method", "descent", "--loss", loss, "--rank", 2, "--max-iters", 20, "--starts", 2, "--step", 0.5
    assert "after 20 iterations" in processes.run(*TOYS, "run", "y.tns", "-n", 2, *fit, "-o", "m.npz").stdout
    model = sb.load_model("m.npz")
    if loss == "gaussian":
        assert model.fit == pytest.approx(naive.fit(x, model)) and model.fit > model.history[0]["fit"]
    else:
        assert model.loss == pytest.approx(naive.poisson_loss(x, model)) and model.loss < model.history[0]["loss"]


def test_the_help_follows_from_the_record(processes):
    words = " ".join(processes.run(*TOYS, "run", "--help").stdout.split())
    assert (
        "als|apr|newton|gcp|tucker|ht|stream|descent|sums" in words
        and "--padding X sums: Add X to the sum of each slice. Default: 0.5." in words
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--method sums --padding -1", "--padding must be 0 or more"),
        ("--padding 1", "does not apply to the method als; it needs the method sums"),
        ("--method sums --loss poisson", "fits only the gaussian loss"),
        ("--method sums --missing unlisted", "does not apply to the method sums"),
        ("--method sums --device gpu", "does not do sums of sparse tensors"),
        ("--method sums -o m.npz --checkpoint-every 1", "has no checkpoints"),
    ],
)
def test_refusals_follow_from_the_record(processes, words, message):
    refused = processes.run(*TOYS, "run", "x.tns", *words.split(), status=2, env={"NUMBA_ENABLE_CUDASIM": "1"})
    assert message in refused.stderr
