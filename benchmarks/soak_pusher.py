"""The producer of soak.py's streams. It outlasts its consumers, and leaves a mark in a file for each push."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

import shmbridge as sb
from shmbridge.jobs.processes.own_programs import die_with_launcher

RANK, _random = 3, np.random.default_rng(0)
STEPS = np.einsum("ir,jr,kr->ijk", *(_random.normal(size=(n, RANK)) for n in (400, 12, 10)))
STEPS += _random.normal(size=STEPS.shape) / 10


def insisting(call: Callable[[], object]) -> object:
    while True:
        with suppress(sb.PeerError):
            return call()


def main() -> None:
    die_with_launcher()  # or MPICH would wait in MPI_Init for ever
    from mpi4py.MPI import COMM_WORLD as comm

    box = sb.Box.whole(STEPS.shape[1:]).slab(comm.rank, comm.rank + 1, comm.size)
    with sb.allocate(STEPS.shape[1:], [box], meta="x.meta", ghosts=1, buffers=3, comm=comm) as shared:
        for step in STEPS:
            shared.parts[0].values[...] = step[box.slices()]
            insisting(lambda: shared.push(rank=RANK))
            if comm.rank == 0:
                with Path("pushed").open("a") as marks:
                    marks.write("x")
                if shared.latest():
                    Path("attached").touch()
        model = insisting(shared.wait)
        if comm.rank == 0:
            sb.save_model(model, "got.npz")


if __name__ == "__main__":
    main()
