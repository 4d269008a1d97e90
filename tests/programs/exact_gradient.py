"""A consumer that replies with the exact gradient at the producer's guess, in place of factors."""

import sys

import numpy as np
from helpers import solver_of

import shmbridge as sb

with sb.attach(sys.argv[1]) as x:
    while True:
        guess = x.team.broadcast(x.guess)
        with solver_of(x.distributed, **x.request) as solver:
            work, wholes = solver.work, [np.zeros_like(factor) for factor in guess.factors]
            owned = list(map(np.add, work.factors.window.starts, work.owned))
            *_, value, gradient = work.visit([factor[rows] for factor, rows in zip(guess.factors, owned, strict=True)])
        for whole, rows, slopes in zip(wholes, owned, gradient, strict=True):
            whole[rows] = slopes
        x.reply(sb.Model(np.ones(guess.rank), map(x.team.sum, wholes), report={"value": value}))
        if not x.next_round():
            break
