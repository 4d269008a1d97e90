"""A consumer that reports the most that each method's arrays took at once, as a share of this proc's parts."""

import sys
import tracemalloc

import numpy as np

import shmbridge as sb

with sb.attach(sys.argv[1]) as x:
    shares = []
    for fit in {"max_iters": 2}, {"method": "ht"}:
        sb.decompose(np.ones((2, 2, 2)), 2, **fit)  # loads the libraries
        tracemalloc.start()
        model = sb.decompose(x, 2, **fit)
        shares += x.team.gather_all(tracemalloc.get_traced_memory()[1] / sum(part.values.nbytes for part in x.parts))
        tracemalloc.stop()
    model.report["private_shares"] = shares
    x.reply(model)
