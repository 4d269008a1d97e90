"""Fits that run side by side give the models that they give in turn, and can be saved and stopped meanwhile."""

import threading

import naive
import numpy as np
import pytest
from helpers import planted

import shmbridge as sb
from shmbridge.solvers.judge.search import fit, runner

SHAPE = 20, 16, 12
DATA = naive.full(planted(SHAPE, 3, draw="sparse")) + np.random.default_rng(0).random(SHAPE) / 10


@pytest.fixture
def fitting_threads(monkeypatch):
    """Let every fit run beside others, in the shortest turns. Return the threads that have begun one."""
    monkeypatch.setattr(runner, "LEAST_WORK", 0)
    monkeypatch.setattr(runner, "TURN_SECONDS", 0)
    threads = set()
    solver_for = fit.solver_for
    monkeypatch.setattr(fit, "solver_for", lambda task: (threads.add(threading.get_ident()), solver_for(task))[1])
    return threads


@pytest.mark.parametrize(
    "settings",
    [
        {"rank": 3, "starts": 5},
        {"rank": [2, 3, 4], "max_iters": 30},
        {"rank": [2, 3], "loss": "poisson", "max_iters": 30},
        {"rank": 2, "starts": 3, "loss": "huber:1", "missing": sb.Box([(0, 4)] * 3), "max_iters": 10},
        {"rank": 2, "starts": 2, "method": "gcp", "max_iters": 2, "epoch_iters": 20},
    ],
)
@pytest.mark.parametrize("threads", [2, 7])
def test_the_models_are_those_of_one_thread(fitting_threads, settings, threads):
    model = sb.decompose(DATA, threads=threads, **settings)
    assert len(fitting_threads) > 1
    alone = sb.decompose(DATA, threads=1, **settings)
    np.testing.assert_allclose(model[...], alone[...], atol=1e-7)
    assert [start["seed"] for start in model.report["starts"]] == [start["seed"] for start in alone.report["starts"]]


def test_a_checkpoint_can_be_taken_at_every_pause(fitting_threads):
    model = sb.decompose(DATA, [2, 3], threads=2, max_iters=8, output="model.npz", checkpoint_every=1e-9)
    assert sb.load_model("model.npz").fit == model.fit


def test_an_error_in_one_fit_ends_the_call(fitting_threads, monkeypatch):
    solver_for = fit.solver_for

    def failing(task):
        if task.options.seed == 1:
            raise sb.InputError("the second start fails")
        return solver_for(task)

    monkeypatch.setattr(fit, "solver_for", failing)
    with pytest.raises(sb.InputError, match="second start"):
        sb.decompose(DATA, 3, starts=3, threads=2)
