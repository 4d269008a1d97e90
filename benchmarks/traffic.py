"""Count the bytes that each node sends in an iteration of ALS, with and without rank groups.

mpiexec -n 32 python -m benchmarks traffic FILE.tns

Every proc is taken for a node of its own, so one machine can count for a cluster. The times mean nothing.
"""

import logging
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from mpi4py.MPI import COMM_WORLD as comm

import shmbridge as sb
from benchmarks.timing import Table
from shmbridge.jobs.decompose import decompose_attached
from shmbridge.parallel import node_memory
from shmbridge.parallel.mpi_group import MpiGroup

FIT = {"method": "als", "rank": 16, "tol": 0, "threads": 1, "diagnostics": False}


def bytes_sent(x: sb.Attachment, groups: int, iterations: int) -> tuple[int, float]:
    """Return what this proc sends during a whole fit, and the fit. All but rows goes in small collective calls."""
    sizes = []
    trade = MpiGroup.trade

    def counted_trade(team, sent, received):
        sizes.extend(array.nbytes for _, array in sent)
        trade(team, sent, received)

    with mock.patch.object(MpiGroup, "trade", counted_trade):
        model = decompose_attached(x, FIT | {"max_iters": iterations, "rank_groups": groups}, None, None, None)
    return sum(sizes), model.fit


def main(path: str) -> None:
    logging.getLogger("shmbridge").setLevel(logging.ERROR)
    table = None if comm.rank else Table("Rank groups", "MB sent by the mean node", "By the busiest", "Fit")
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(node_memory, "node_identity", lambda: comm.rank),
        sb.publish(sb.read(path, comm=comm), meta=comm.bcast(Path(folder, "x.meta")), comm=comm) as shared,
        sb.attach(shared.meta, comm=comm) as x,
    ):
        for groups in 1, 2, 4, 8:
            shorter, _ = bytes_sent(x, groups, 1)
            longer, fit = bytes_sent(x, groups, 2)
            sizes = np.array(comm.allgather(longer - shorter)) / 1e6
            if table:
                table.add(groups, float(sizes.mean()), float(sizes.max()), f"{fit:.12f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
