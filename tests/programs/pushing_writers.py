"""Each proc pushes its own slab, with ghosts, of the steps in a file."""

import sys

import numpy as np
from mpi4py import MPI

import shmbridge as sb

comm, steps = MPI.COMM_WORLD, np.load(sys.argv[1])
box = sb.Box.whole(steps.shape[1:]).slab(comm.rank, comm.rank + 1, comm.size)
with sb.allocate(steps.shape[1:], [box], meta="x.meta", ghosts=1, buffers=2, comm=comm) as shared:
    for step in steps:
        shared.parts[0].padded[...] = np.nan
        shared.parts[0].values[...] = step[box.slices()]
        shared.push(rank=3)
    sb.save_model(shared.wait(), f"got-{comm.rank}.npz")
