"""A consumer that reports the most that each method's arrays took at once, as a share of this proc's parts."""

import sys
import tracemalloc

import numpy as np

import shmbridge as sb
from shmbridge.parallel import regrouping

regrouping.PIECE_CELLS = 1 << 16  # as small beside these parts as it is beside real ones

with sb.attach(sys.argv[1]) as x:
    shares = []
    for fit in {"max_iters": 2}, {"method": "ht"}, {"method": "tucker", "max_iters": 2}:
        sb.decompose(np.ones((2, 2, 2)), 2, **fit)  # loads the libraries
        tracemalloc.start()
        model = sb.decompose(x, 2, **fit)
        shares += x.team.gather_all(tracemalloc.get_traced_memory()[1] / sum(part.values.nbytes for part in x.parts))
        tracemalloc.stop()
    model.report["private_shares"] = shares
    x.reply(model)
