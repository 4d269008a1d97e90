"""The experiment of Geronimo Anderson and Dunlavy (CHIUW 2023), on synthetic tensors of the sizes that they used.

python benchmarks/paper.py SCRATCH_FOLDER      (needs 12 GiB of memory, and 2 GiB in the scratch folder)
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from synthetic import SIZES, tensor_file

import shmbridge as sb
from shmbridge.jobs.consumer.supervisor import supervise
from shmbridge.jobs.job import Job
from shmbridge.jobs.processes.command import consumer_command
from shmbridge.parallel.resources import usable_cores
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.world import world_comm
from shmbridge.solvers.request.requests import checked_settings, options_for
from shmbridge.tensor.part import read_only

FIT = {"rank": 16, "method": "gcp", "loss": "poisson", "max_iters": 5, "tol": 0, "threads": 1}
MAX_SAMPLES = 5000
COLUMNS = ("Set-up, bridge", "Set-up, private", "Attach", "Solve, bridge", "Solve, private")


def in_private_memory(tensor: DistributedTensor) -> DistributedTensor:
    def copied(part):
        return replace(part, coords=read_only(part.coords.copy()), values=read_only(part.values.copy()))

    return replace(tensor, shares=[replace(share, part=copied(share.part)) for share in tensor.shares])


def one_run(path: Path, private_first: bool) -> None:
    """On every proc. Both routes start from the same reading and partition, and end with the same model."""
    comm, began = world_comm(), time.perf_counter()
    tensor = sb.read(path, comm=comm)
    reading = time.perf_counter() - began
    with sb.publish(tensor, comm=comm) as shared, sb.attach(shared.meta, comm=comm) as x:
        del tensor
        began = time.perf_counter()
        routes = {"bridge": x.distributed, "private": in_private_memory(x.distributed)}
        copying, common = time.perf_counter() - began, reading + shared.seconds["partition"]
        job = Job(options_for(checked_settings(FIT | {"samples": min(3 * x.nnz // 1000, MAX_SAMPLES)})))
        models = {name: supervise(routes[name], job) for name in sorted(routes, reverse=private_first)}
        if models["bridge"].loss != models["private"].loss:
            sys.exit("the two routes reached different losses")
        solves = [models[name].report["seconds"]["solve"] for name in routes]
        if x.team.proc == 0:
            print(json.dumps([common + shared.seconds["publish"], common + copying, x.seconds["attach"], *solves]))
        x.reply(models["bridge"])


def launched(path: Path, procs: int, private_first: bool) -> list[float]:
    words, env = consumer_command(procs)
    command = [*words[: words.index(sys.executable) + 1], __file__, path, "--one-run", str(int(private_first))]
    if procs > usable_cores():
        env["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path, help="where the synthetic tensors are kept")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--one-run", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one_run is not None:
        one_run(args.scratch, bool(args.one_run))
        return
    print(f"| Synthetic tensor | Procs | {' | '.join(COLUMNS)} |\n|{'---|' * (2 + len(COLUMNS))}")
    for name in SIZES:
        path = tensor_file(args.scratch, name)
        for procs in 1, 2, 4:
            runs = [launched(path, procs, run % 2 == 1) for run in range(args.repeats)]
            cells = (
                f"{statistics.mean(times):.3g} ± {statistics.stdev(times):.2g}" for times in zip(*runs, strict=True)
            )
            print(f"| {name} | {procs} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
