"""Attach to a published tensor on every MPI proc, decompose it as the producer asked, and reply.

mpiexec -n 2 python consumers/python/consumer.py flights.meta
"""

import argparse
import sys

from mpi4py import MPI

import shmbridge as sb


def main(comm: MPI.Intracomm) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("meta", help="the producer's metadata file")
    parser.add_argument("--rank", type=int, help="overrides the producer's request")
    parser.add_argument("--timeout", type=float, help="seconds to wait for the producer")
    args = parser.parse_args()

    with sb.attach(args.meta, comm=comm, timeout=args.timeout) as x:
        # The parts are numpy views of the producer's memory, so any code of your own can read them here.
        held = comm.gather(sum(part.values.size for part in x.parts))
        model = sb.decompose(x, rank=args.rank)
        x.reply(model)
    if comm.rank == 0:
        print(f"nonzeros on each proc: {held}")
        print(model, f"with fit {model.fit:.6f}" if model.loss is None else f"with loss {model.loss:.6g}")


if __name__ == "__main__":
    try:
        main(MPI.COMM_WORLD)
    except sb.ShmBridgeError as error:  # raised on every proc
        sys.exit(f"consumer: {error}" if MPI.COMM_WORLD.rank == 0 else 1)
