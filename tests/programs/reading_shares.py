"""Reads each file on all procs, and saves what they got, or their error, with the bytes that each read."""

import json
import pickle
import re
import sys
from pathlib import Path

from mpi4py.MPI import COMM_WORLD as comm

import shmbridge as sb


def bytes_read():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


results = {}
for name, settings in json.loads(sys.argv[1]).items():
    for _ in "imports", "counted":
        before = bytes_read()
        try:
            share = sb.read(name, comm=comm, **settings)
        except sb.InputError as error:
            share = str(error)
    results[name] = comm.gather((share, bytes_read() - before))
if comm.rank == 0:
    Path("shares.pickle").write_bytes(pickle.dumps(results))
