"""Every two options of a command work together, and each has its effect."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import SHMBRIDGE, in_process, random_model, two_box_tensor

import shmbridge as sb

X = two_box_tensor()
FIT = {  # an option, and what the report's settings then hold
    "--rank 2": {"rank": 2},
    "--method gcp --epoch-iters 5": {"method": "gcp", "epoch_iters": 5},
    "--loss poisson": {"loss": "poisson"},
    "--seed 3": {"seed": 3},
    "--max-iters 2": {"max_iters": 2},
    "--tol 0.5": {"tol": 0.5},
    "--threads 1": {"threads": 1},
    "--memory 1M": {"memory": 2**20},
    "--starts 2": {"starts": 2},
    "--missing hole.txt": {"missing": "marked"},
    "--nonneg": {},
    "--init guess.npz": {"rank": 2},
}
CONSUME = [*FIT, "-o m{round}.npz", "-o m.npz --checkpoint-every 1e-9", "--timeout 100", "--warm-start"]


@pytest.fixture(autouse=True)
def files():
    sb.write(X, "x.tns")
    Path("hole.txt").write_text("1 * *\n")
    sb.save_model(random_model(X.shape, 2), "guess.npz")


@pytest.fixture
def own_signals():
    """The commands set handlers, as programs do."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def check(model, options):
    for option in options:
        assert model.report["settings"].items() >= FIT.get(option, {}).items()
    assert "--nonneg" not in options or min(factor.min() for factor in model.factors) >= 0


def rounds(count, **request):
    with sb.publish(X, meta="x.meta", **request) as shared:
        yield shared.wait(100)
        for _ in range(count - 1):
            shared.ask()
            yield shared.wait(100)


@pytest.mark.parametrize("pair", list(combinations(CONSUME, 2)), ids=" ".join)
def test_a_server_with_two_options(pair, own_signals):
    with ThreadPoolExecutor() as pool:
        producer = pool.submit(list, rounds(2, rank=2, max_iters=3))
        printed = in_process("consume", "x.meta", "--serve", "--json", *" ".join(pair).split())
    models = producer.result()
    assert [json.loads(line)["iterations"] for line in printed.splitlines()] == [len(m.history) for m in models]
    for model in models:
        check(model, pair)
    if outputs := [option for option in pair if option.startswith("-o")]:
        saved = {"m.npz": models[1]} if "every" in outputs[-1] else {"m1.npz": models[0], "m2.npz": models[1]}
        assert {path.name for path in Path().glob("m*")} == saved.keys()
        assert all(np.array_equal(sb.load_model(name).weights, model.weights) for name, model in saved.items())
    if "--warm-start" in pair and "--starts 2" not in pair:
        first, second = (model.fit or -model.loss for model in models[:2])
        assert models[1].report["start"] == "given" and second > first - 1e-8  # both may be at the minimum


@pytest.mark.parametrize("pair", [*combinations(FIT, 2), *combinations(reversed(FIT), 2)], ids=" then ".join)
def test_one_option_to_publish_and_another_to_consume(pair, own_signals):
    requested, given = (option.split() for option in pair)
    with ThreadPoolExecutor() as pool:
        consumer = pool.submit(consume_with, given)
        in_process(
            "publish", "x.tns", "--meta", "x.meta", "--once", "-o", "m.npz", "--rank", 2, "--max-iters", 3, *requested
        )
    consumer.result()
    check(sb.load_model("m.npz"), pair)


def consume_with(words):
    """As `consume` does. Only the main thread can run a command."""
    values = [*words[1::2], True]
    with sb.attach("x.meta", timeout=100) as x:
        fit = {flag[2:].replace("-", "_"): value for flag, value in zip(words[::2], values, strict=False)}
        x.reply(sb.decompose(x, **{name: int(v) if str(v).isdigit() else v for name, v in fit.items()}))


def test_run_with_every_option_at_once(processes):
    words = *" ".join(FIT).split(), "-n", 2, "--partition", "uniform", "-o", "m{round:03}.npz", "--checkpoint-every", 1
    report = json.loads(processes.run(*SHMBRIDGE, "run", "x.tns", *words, "--json").stdout)
    check(model := sb.load_model("m001.npz"), FIT)
    assert model.report == report


def test_a_consumer_keeps_the_requested_loss_and_each_reply_has_its_file(processes):
    request = "--loss", "poisson", "--nonneg", "--max-iters", 2, "--rank", 2, "-o", "reply{round}.npz"
    producer = processes.start(*SHMBRIDGE, "publish", "x.tns", "--meta", "x.meta", *request)
    assert "dropped" not in processes.run(*SHMBRIDGE, "consume", "x.meta", "--method", "gcp").stderr
    assert "dropped --loss poisson" in processes.run(*SHMBRIDGE, "consume", "x.meta", "--method", "als").stderr
    producer.signal(signal.SIGINT).finish(0)
    first, second = map(sb.load_model, ["reply1.npz", "reply2.npz"])
    assert first.loss == pytest.approx(naive.poisson_loss(X, first)) and second.report["method"] == "als"
    for model in first, second:
        check(model, ["--nonneg", "--max-iters 2"])


def test_a_server_whose_last_round_failed_ends_with_that_error(processes):
    server = processes.start(*SHMBRIDGE, "consume", "x.meta", "--serve", "-o", "m.npz")
    with sb.publish(X, meta="x.meta", rank=2) as shared:
        shared.wait()
        shared.ask(loss="gamma")
        with pytest.raises(sb.InputError):
            shared.wait()
    assert "after round 2 had failed" in server.finish(2).stderr.splitlines()[-1]
    assert "put {round} in the name" in server.stderr and os.path.exists("m.npz")


@pytest.mark.parametrize("shape", [(9, 6, 7), (3, 6, 7)])
def test_a_guess_must_suit_the_tensor_once_a_consumer_overrules_the_stream(shape, own_signals):
    sb.save_model(random_model(shape, 2), "guess.npz")
    is_refused = pytest.raises(sb.InputError, match="the initial guess")
    with sb.publish(X, meta="m.yaml", rank=2, stream=0), sb.attach("m.yaml") as x, is_refused:
        sb.decompose(x, method="als", init="guess.npz")
