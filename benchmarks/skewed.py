"""Race a rank-16 ALS iteration against ALTO's, on synthetic tensors with long, skewed modes beside short ones.

python benchmarks/skewed.py SCRATCH_FOLDER --alto CPD64 CPD128   (needs the bench extra)
"""

import argparse
from functools import partial
from pathlib import Path

import peers
from compare import CORE_COUNTS, OURS, on_cores, race
from peers import Timing, per_iteration
from synthetic import LONG_AND_SHORT, tensor_file

import shmbridge as sb

RANK, ITERATIONS = 16, 10


def through_the_bridge(x: sb.SparseTensor) -> Timing:
    model = sb.decompose(x, RANK, method="als", tol=0, max_iters=ITERATIONS, procs=1)
    return Timing(per_iteration([entry["seconds"] for entry in model.history]), model.fit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scratch", type=Path, help="where the synthetic tensors are kept")
    parser.add_argument("--alto", type=Path, nargs=2, metavar=("CPD64", "CPD128"), required=True)
    parser.add_argument("--tensors", nargs="+", default=LONG_AND_SHORT, choices=LONG_AND_SHORT, metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(f"| Tensor | Cores | ALTO, ms | {OURS}, ms | Speed-up | ALTO's fit | Our fit |\n{'|---' * 7}|")
    for name in args.tensors:
        text = tensor_file(args.scratch, name)
        x = sb.read(text)
        for cores in CORE_COUNTS:
            alto = partial(peers.alto, args.alto, text, x.shape, RANK, ITERATIONS, cores)
            with on_cores(cores):
                theirs, ours = race({"ALTO": alto, OURS: partial(through_the_bridge, x)}, args.rounds).values()
            times = f"{1000 * theirs.seconds:.1f} | {1000 * ours.seconds:.1f} | {theirs.seconds / ours.seconds:.2f}"
            print(f"| {name} | {cores} | {times} | {theirs.quality:.3f} | {ours.quality:.3f} |", flush=True)


if __name__ == "__main__":
    main()
