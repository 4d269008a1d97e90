"""A consumer that replies with the mean of many sampled gradients at the producer's guess, in place of factors."""

import sys

import numpy as np
from helpers import solver_of

import shmbridge as sb

with sb.attach(sys.argv[1]) as x:
    while True:
        with solver_of(x.distributed, x.guess, **x.request, threads=1) as gcp:
            factors, steps = gcp.work.factors, x.request["epoch_iters"]
        gcp.work.magnitudes.refresh()
        for step in range(steps):
            gcp.epochs.sampler.draw(step, slice(1))
            gcp.epochs.gradient.add(0)
        gcp.work.exchange.sum_at_owners(gcp.epochs.gradient.sums)
        total = gcp.epochs.gradient.sums.sum(axis=0)
        means = [np.zeros((length, factors.rank)) for length in x.shape]
        for mode, (start, stop) in enumerate(factors.window):
            means[mode][start:stop] = total[factors.span(mode), : factors.rank] / steps
        x.reply(sb.Model(np.ones(factors.rank), [x.team.sum(mean) for mean in means]))
        if not x.next_round():
            break
