"""Time the hand-off itself, against files, on synthetic tensors.

python -m benchmarks handoff [--scratch FOLDER]      (needs 2 GB of /dev/shm)
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

import shmbridge as sb

SHAPE = (12092, 9184, 28818)  # nell-2's
WHOLE = [[(0, length) for length in SHAPE]]
NNZ = 10_000_000


def simulate(coords: np.ndarray, values: np.ndarray) -> None:
    """Stands for the producer's own work: it writes sorted, distinct nonzeros wherever it is told to."""
    stride = np.prod(SHAPE) // values.size
    for start in range(0, values.size, 1 << 16):
        cells = np.arange(start, min(start + (1 << 16), values.size)) * stride
        coords[:, start : start + cells.size] = np.unravel_index(cells, SHAPE)
        values[start : start + cells.size] = cells % 1000 / 8 + 1


def simulate_privately() -> tuple[np.ndarray, np.ndarray]:
    arrays = np.empty((3, NNZ), np.int32), np.empty(NNZ)
    simulate(*arrays)
    return arrays


def scan(coords: np.ndarray, values: np.ndarray) -> float:
    """Stands for the consumer's first pass: it touches every byte."""
    return float(coords.max() + values.sum())


def by_text(folder: Path) -> None:
    coords, values = simulate_privately()
    table = pa.table([*coords, values], names=list("ijkv"))
    csv.write_csv(table, folder / "x.tns", csv.WriteOptions(include_header=False, delimiter=" "))
    x = sb.read(folder / "x.tns", index_base=0)
    scan(x.coords, x.values)


def by_npy(folder: Path) -> None:
    paths = folder / "coords.npy", folder / "values.npy"
    for path, array in zip(paths, simulate_privately(), strict=True):
        np.save(path, array)
    scan(*(np.load(path, mmap_mode="r") for path in paths))


def attach_and_scan(shared: sb.Publication) -> None:
    with sb.attach(shared.meta) as x:
        scan(x.parts[0].coords, x.parts[0].values)


def by_publish(_: Path) -> None:
    with sb.publish(sb.SparseTensor(*simulate_privately(), SHAPE)) as shared:
        attach_and_scan(shared)


def refill(shared: sb.Publication) -> None:
    simulate(shared.parts[0].coords, shared.parts[0].values)
    shared.ask()
    attach_and_scan(shared)


def by_allocate(_: Path) -> None:
    with sb.allocate(SHAPE, WHOLE, [NNZ]) as shared:
        refill(shared)


def seconds(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def compare_routes(scratch: Path | None, repeats: int) -> dict[str, float]:
    with sb.allocate(SHAPE, WHOLE, [NNZ]) as standing:
        refill(standing)
        routes = {
            "No hand-off: produce and scan": lambda _: scan(*simulate_privately()),
            "Text file": by_text,
            "`.npy` files, memory-mapped": by_npy,
            "`publish`": by_publish,
            "`allocate`, filled in place": by_allocate,
            "Filled in place, later rounds": lambda _: refill(standing),
        }
        times = {name: [] for name in routes}
        for _ in range(repeats):
            for name, route in routes.items():
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    times[name].append(seconds(route, Path(folder)))
    return {name: statistics.median(spent) for name, spent in times.items()}


def attach_seconds(nnz: int) -> float:
    with sb.allocate(SHAPE, WHOLE, [nnz]) as shared:
        simulate(shared.parts[0].coords, shared.parts[0].values)
        shared.ask()
        return statistics.median(seconds(lambda: sb.attach(shared.meta).close()) for _ in range(200))


def round_trip_seconds() -> float:
    """From `ask` to the model, with another process that replies at once."""
    with sb.allocate(SHAPE, WHOLE, [NNZ]) as shared:
        consumer = subprocess.Popen([sys.executable, __file__, "--echo", shared.meta])
        shared.wait()
        times = [seconds(lambda: (shared.ask(), shared.wait())) for _ in range(200)]
    consumer.wait()
    return statistics.median(times)


def echo(meta: str) -> None:
    with sb.attach(meta) as x:
        model = sb.Model([1], [np.ones((length, 1)) for length in x.shape])
        x.reply(model)
        while x.next_round():
            x.reply(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scratch", type=Path, help="where the files go; by default the temporary folder")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--echo", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.echo:
        echo(args.echo)
        return
    routes = compare_routes(args.scratch, args.repeats)
    print(f"| Route, {NNZ:,} nonzeros | Seconds |\n|---|---|")
    print("\n".join(f"| {name} | {spent:.2f} |" for name, spent in routes.items()))
    for nnz in 1_000_000, 77_000_000:
        print(f"attach and close, {nnz:,} nonzeros: {attach_seconds(nnz) * 1000:.2f} ms")
    text, trip = routes["Text file"] - routes["No hand-off: produce and scan"], round_trip_seconds()
    print(f"empty round trip: {trip * 1000:.2f} ms, 1/{text / trip:,.0f} of writing and reading the text file")


if __name__ == "__main__":
    main()
