"""A consumer that fits by GCP twice, exchanging the touched rows and then all, and reports how the two differ."""

import sys

import numpy as np

import shmbridge as sb
from shmbridge.parallel.team import Team
from shmbridge.solvers.methods.gcp.cpu import routes

with sb.attach(sys.argv[1]) as x:
    swap_rows, sent, models = Team.swap_rows, [], []

    def counted(team, rows, *others):
        sent[-1] += len(rows) * (rows.dtype == float)
        swap_rows(team, rows, *others)

    Team.swap_rows = counted
    for routes.SAMPLES_PER_ROW in 1, 0:
        sent.append(0)
        steps = {"sampler": "stratified", "samples": 60, "epoch_iters": 50, "max_iters": 2}
        fit = sb.decompose(x, 3, method="gcp", loss="poisson", **steps)  # relative steps add up only to second order
        models.append(x.broadcast(fit))
    lazy, plain = (np.vstack(model.factors) for model in models)
    fit.report.update(difference=np.abs(lazy - plain).max(), rows_sent=sent)
    x.reply(fit)
