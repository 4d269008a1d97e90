"""A producer of several procs, each with every n-th entry of a file. It saves the model that each proc gets."""

import json
import os
import sys

from mpi4py import MPI

import shmbridge as sb

comm = MPI.COMM_WORLD
path, meta, parts = sys.argv[1:]
whole = sb.read(path)
share = sb.SparseTensor(whole.coords[:, comm.rank :: comm.size], whole.values[comm.rank :: comm.size])
with sb.publish(share, int(parts), meta, comm=comm, rank=16, max_iters=5, tol=0) as shared:
    comm.Barrier()
    local = sorted(name for name in os.listdir("/dev/shm") if shared.writer_id.run in name and "-part-" in name)
    report = comm.gather({"host": os.uname().nodename, "nnz": sum(p.nnz for p in shared.parts), "segments": local})
    sb.save_model(shared.wait(), f"model-{comm.rank}.npz")
if comm.rank == 0:
    print(json.dumps(report))
