"""A consumer that reports how much private memory its fits took at their peak."""

import json
import re
import sys
import threading
from pathlib import Path

import shmbridge as sb


def rollup(field):
    return int(re.search(rf"^{field}:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)[1]) * 1024


def fit_both_ways(x):
    sb.decompose(x, 16, loss="poisson", max_iters=1, epoch_iters=2)
    return sb.decompose(x, 16, max_iters=1)


def watch():
    while not done.wait(0.005):
        seen.append(rollup("Anonymous"))


fit_both_ways(sb.SparseTensor([[0, 1]] * 3, [1, 2]))  # the compiler is part of the interpreter's cost
interpreter, seen, done = rollup("Anonymous"), [], threading.Event()
threading.Thread(target=watch, daemon=True).start()
with sb.attach(sys.argv[1]) as x:
    model = fit_both_ways(x)
    done.set()
    parts = sum(part.coords.nbytes + part.values.nbytes for part in x.parts)
    print(json.dumps({"private": max(seen) - interpreter, "parts": parts, "shared": rollup("Pss_Shmem")}))
    x.reply(model)
