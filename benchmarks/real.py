"""Load the real tensors that the benchmarks use, and run a benchmark's parts on their folder."""

import argparse
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import shmbridge as sb

FLIGHTS = "date:day,date:hour,origin,destination"
FROM_TENSORLY = {"kinetic": "load_kinetic", "covid-19": "load_covid19_serology"}


def read(folder: Path, name: str) -> sb.SparseTensor | np.ndarray:
    if name in FROM_TENSORLY:
        import tensorly.datasets

        return np.ascontiguousarray(getattr(tensorly.datasets, FROM_TENSORLY[name])().tensor, float)
    if (dense := folder / f"{name}.npy").exists():
        return np.ascontiguousarray(np.load(dense), float)
    if name == "flights-3m":
        return sb.read(folder / f"{name}.parquet", modes=FLIGHTS)
    return sb.read(folder / f"{name}.tns.gz")


def read_dense(folder: Path, name: str) -> np.ndarray:
    x = read(folder, name)
    if isinstance(x, np.ndarray):
        return x
    array = np.zeros(x.shape)
    array[tuple(x.coords)] = x.values
    return array


def run_parts(description: str, *parts: Callable[[Path], None]) -> None:
    """Be the main function of a benchmark whose parts each take the data folder."""
    run_named(description, {part.__name__: part for part in parts})


def run_named(description: str, by_name: Mapping[str, Callable[[Path], None]]) -> None:
    """Run the parts that the command line names, or else all of them."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the tensors")
    parser.add_argument("parts", nargs="*", default=by_name)
    arguments = parser.parse_args()
    logging.getLogger("shmbridge").setLevel(logging.ERROR)
    for name in arguments.parts:
        by_name[name](arguments.data)
