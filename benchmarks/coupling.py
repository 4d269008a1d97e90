"""How much a simulation is slowed by handing its steps to a reader on another core: by push, by SST, or by files.

python -m benchmarks coupling [--sizes 64 128] [--every 50] [--runs 5]
"""

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import adios2
import numpy as np

HERE = Path(__file__).resolve().parent
ROUTES = "no analysis", "push", "ADIOS2 SST", "a file per step"
Deliver = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_double))


def sst(mode: str) -> adios2.Stream:
    io = adios2.Adios().declare_io("steps")
    io.set_engine("SST")
    io.set_parameters({"QueueLimit": "4", "QueueFullPolicy": "Block", "NetworkInterface": "lo"})
    return adios2.Stream(io, "steps", mode)


def read(route: str, steps: int) -> None:
    """These readers only add each step up, where the consumer of a push also fits the model."""
    if route == "ADIOS2 SST":
        with sst("r") as stream:
            for _ in stream.steps():
                stream.read("field").sum()
        return
    for path in (Path(f"{step}.npy") for step in range(steps)):
        while not path.exists():
            time.sleep(0.001)
        np.load(path, "r").sum()
        path.unlink()


def simulate(library: ctypes.CDLL, route: str, n: int, steps: int, every: int, core: int) -> tuple[float, ...]:
    """The seconds of the run and of the median hand-off, and the share of the run that all hand-offs take."""
    readers = {"push": ["-m", "shmbridge", "consume", "x.meta"]} | {
        r: [__file__, "--read", r, "--steps", steps] for r in ROUTES[2:]
    }
    seconds, numbers = np.zeros(steps), iter(range(steps))

    def deliver(start: object) -> None:
        inside = np.ctypeslib.as_array(start, (2, *[n + 2] * 3))[:, 1:-1, 1:-1, 1:-1].copy()
        if route == "ADIOS2 SST":
            stream.begin_step()
            stream.write("field", inside, inside.shape, [0] * 4, inside.shape)
            stream.end_step()
        else:
            np.save("draft.npy", inside)
            os.rename("draft.npy", f"{next(numbers)}.npy")

    with ExitStack() as stack:
        if route in readers:
            command = map(str, ["taskset", "-c", core, sys.executable, *readers[route]])
            stack.enter_context(subprocess.Popen(list(command), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
        stream = stack.enter_context(sst("w")) if route == "ADIOS2 SST" else None
        how = b"x.meta" if route == "push" else None, Deliver(deliver) if route in ROUTES[2:] else None
        spent = library.simulate(n, steps, every, *how, ctypes.c_void_p(seconds.ctypes.data))
    return spent, np.median(seconds), seconds[1:].sum() / spent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[64, 128], help="cells along each edge")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--every", type=int, default=50, help="time steps between two hand-offs")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--read", choices=ROUTES[2:], help="be that reader")
    args = parser.parse_args()
    if args.read:
        return read(args.read, args.steps)
    from mpi4py import MPI  # noqa: F401 (starts MPI for the simulation)

    own, other, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [own])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        flags = "-O3", "-shared", "-fPIC", f"-I{HERE.parent}/shmbridge/include"
        subprocess.run(["mpicc", *flags, HERE / "coupling.c", "-o", "coupling.so"], check=True)
        library = ctypes.CDLL("./coupling.so")
        library.simulate.restype = ctypes.c_double
        for n in args.sizes:
            found = defaultdict(list)
            for route in ROUTES * args.runs:
                found[route].append(simulate(library, route, n, args.steps, args.every, other))
            for route, (spent, hand_offs, shares) in zip(found, map(np.transpose, found.values()), strict=True):
                ratio, each = np.median(spent / np.transpose(found[ROUTES[0]])[0]), 1e6 * np.median(hand_offs)
                print(
                    f"{n}^3, {route}: {np.median(spent):.2f} s, ratio {ratio:.2f}; "
                    f"{each:,.1f} us each, {np.median(shares):.1%} in all",
                    flush=True,
                )
    return None


if __name__ == "__main__":
    main()
