"""The real tensors that the benchmarks use."""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import compute, parquet

import shmbridge as sb

FROM_TENSORLY = {"kinetic": "load_kinetic", "covid-19": "load_covid19_serology"}


def read(folder: Path, name: str) -> sb.SparseTensor | np.ndarray:
    if name in FROM_TENSORLY:
        import tensorly.datasets

        return np.ascontiguousarray(getattr(tensorly.datasets, FROM_TENSORLY[name])().tensor, float)
    if (dense := folder / f"{name}.npy").exists():
        return np.ascontiguousarray(np.load(dense), float)
    if name != "flights-3m":
        return sb.read(folder / f"{name}.tns.gz")
    flights = parquet.read_table(folder / f"{name}.parquet")
    times = {"day": compute.day_of_year(flights["date"]), "hour": compute.hour(flights["date"])}
    events = pyarrow.table(times | {end: flights[end] for end in ("origin", "destination")})
    return sb.from_table(events, events.column_names)


def run_parts(description: str, *parts: Callable[[Path], None]) -> None:
    """The main function of a benchmark whose parts each take the data folder."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder with the tensors")
    parser.add_argument("parts", nargs="*", default=by_name)
    arguments = parser.parse_args()
    logging.getLogger("shmbridge").setLevel(logging.ERROR)
    for name in arguments.parts:
        by_name[name](arguments.data)
