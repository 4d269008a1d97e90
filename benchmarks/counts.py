"""Count what a few cores cannot time: each proc's traffic, bytes read and peak memory, from a file to a saved model.

tests/slurm-cluster srun --mpi=pmix -N 4 -n 64 python benchmarks/counts.py FILE.tns MODEL.npz [RANK_GROUPS]
"""

import logging
import os
import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from mpi4py.MPI import COMM_WORLD as comm

import shmbridge as sb
import shmbridge.solvers.core.engines
from shmbridge.jobs.decompose import decompose_attached
from shmbridge.parallel.mpi_group import MpiGroup

FIT = {"method": "als", "rank": 16, "tol": 0, "threads": 1, "diagnostics": False}
FEW, MORE = 1, 3  # iterations

counts = Counter()


def figure(path: str, name: str) -> int:
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self", path).read_text())[1])


def count_traffic() -> None:
    """Rows go in messages between two procs. All else in an iteration is a small collective call."""
    trade = MpiGroup.trade

    def counted_trade(team, sent, received):
        size = sum(array.nbytes for _, array in sent)
        counts.update(
            {"bytes sent": size, "of them to other nodes": size * (team.whole is team), "messages": len(sent)}
        )
        trade(team, sent, received)

    def counting(call):
        return lambda *arguments: (counts.update(["collective calls"]), call(*arguments))[1]

    MpiGroup.trade = counted_trade
    for name in "any", "barrier", "broadcast", "gather_all", "sum":
        setattr(MpiGroup, name, counting(getattr(MpiGroup, name)))


def main(path: str, output: str, groups: str = "1") -> None:
    logging.getLogger("shmbridge").setLevel(logging.ERROR)
    count_traffic()
    if not comm.rank:
        Path(f"{output}.tns").write_text("1 1 1 1\n")
    comm.barrier()
    sb.read(f"{output}.tns", comm=comm)  # loads the libraries
    before, at_rest = figure("io", "rchar"), figure("status", "VmRSS")
    share = sb.read(path, comm=comm)
    own, totals = {"bytes read": figure("io", "rchar") - before}, []
    with sb.publish(share, meta=f"{output}.meta", comm=comm) as shared, sb.attach(shared.meta, comm=comm) as x:
        del share
        for iterations in FEW, FEW, MORE:  # the first also sets the node up
            counts.clear()
            model = decompose_attached(
                x, FIT | {"max_iters": iterations, "rank_groups": int(groups)}, None, output, None
            )
            totals.append(counts.copy())
        x.reply(model)
        fit = shared.wait().fit
    own |= {name: (totals[2][name] - totals[1][name]) / (MORE - FEW) for name in totals[2]}
    own |= {"peak bytes": 1024 * figure("status", "VmHWM"), "of them new": 1024 * (figure("status", "VmHWM") - at_rest)}
    if everyones := comm.gather(own):
        for name in own:
            each = [theirs[name] for theirs in everyones]
            print(f"{name}: mean {np.mean(each):,.0f}, most {max(each) / (np.mean(each) or 1):.2f} times that")
        print(f"read {sum(theirs['bytes read'] for theirs in everyones) / os.path.getsize(path):.3f} times the file")
        print(f"{comm.size} procs: fit {fit:.14f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
