"""Both sides in one launch, fitting in two rank groups."""

import json
import sys

from mpi4py.MPI import COMM_WORLD as comm

import shmbridge as sb

with sb.publish(sb.read(sys.argv[1], comm=comm), meta="x.meta", comm=comm), sb.attach("x.meta", comm=comm) as x:
    models = [
        sb.decompose(x, 16, max_iters=4, tol=0, rank_groups=2, **settings)
        for settings in ({"method": "als"}, {}, {"nonneg": True})
    ]
    try:
        sb.decompose(x, rank_groups=4)
    except sb.InputError as error:
        if not comm.rank:
            print(json.dumps([*([model.fit, model.report["explained"]] for model in models), str(error)]))
    x.reply(models[0])
