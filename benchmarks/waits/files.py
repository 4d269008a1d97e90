"""These cases read and write data. A table's peer sums its rows by cell, but neither bins times nor sorts labels."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import shmbridge as sb
from benchmarks.waits.case import START_ARROW, START_NUMPY, Case, Step, shmbridge
from benchmarks.waits.inputs import Input, Inputs


def cases(inputs: Inputs) -> Iterator[Case]:
    for given in inputs.rides, inputs.small_table, inputs.births, inputs.soldiers, inputs.large_table:
        yield Case("read CSV", "Python", given, read_csv, {"pyarrow": arrow_csv})
        yield Case("read Parquet", "Python", given, read_parquet, {"pyarrow": arrow_parquet})
        yield Case("from_table", "Python", given, from_table, {"pandas groupby": pandas_groups})
    for given in inputs.small_table, inputs.large_table:
        yield Case("weighted from_table", "Python", given, weighted_mean, {"pandas groupby": pandas_groups})
        yield Case("read .tns", "Python", given, read("tns"), {"pyarrow": arrow_text})
        yield Case("read .npz", "Python", given, read("npz"), {"numpy": numpy_archive("npz")})
        yield Case("write .tns", "Python", given, write_text, {"pyarrow and fsync": arrow_write})
        yield Case("write .npz", "Python", given, write_archive, {"numpy and fsync": numpy_write})
        yield Case("info", "command", given, info, {"start + Python": (START_ARROW, read_csv)})
        yield Case("convert", "command", given, convert, {"start + Python": (START_ARROW, read_csv, write_archive)})
    for given in inputs.small_array, inputs.large_array:
        yield Case("read .npy", "Python", given, read("npy"), {"numpy": lambda given: np.load(given.file("npy"))})
        yield Case("write .npy", "Python", given, write_array, {"numpy and fsync": numpy_write_array})
        yield Case("info", "command", given, info_of_array, {"start + Python": (START_NUMPY, read("npy"))})
        if find_spec("xarray") and find_spec("netCDF4"):
            yield Case("read NetCDF", "Python", given, read("nc"), {"xarray": xarray_read})
        if find_spec("h5py"):
            yield Case("read HDF5", "Python", given, read("h5"), {"h5py": h5py_read})


def read(suffix: str) -> Step:
    def step(given: Input) -> object:
        x = sb.read(given.file(suffix))
        return x.array if isinstance(x, sb.DenseTensor) else x  # An array may be read only when it is used.

    return step


def read_csv(given: Input) -> object:
    return sb.read(given.file("csv"), modes=given.modes, value=given.value)


def read_parquet(given: Input) -> object:
    return sb.read(given.file("parquet"), modes=given.modes, value=given.value)


def from_table(given: Input) -> object:
    return sb.from_table(given.raw, given.modes, given.value)


def weighted_mean(given: Input) -> object:
    *_, value, weights = given.raw.columns
    return sb.from_table(given.raw, given.modes, value, aggregate="mean", cell_weights=weights)


def write_text(given: Input) -> None:
    sb.write(sb.SparseTensor(given.x.coords, given.x.values, given.x.shape), given.output("tns"))


def write_archive(given: Input) -> None:
    sb.write(given.x, given.output("npz"))


def write_array(given: Input) -> None:
    sb.write(given.x, given.output("npy"))


def info(given: Input) -> None:
    shmbridge("info", given.file("csv"), *given.table_options)


def info_of_array(given: Input) -> None:
    shmbridge("info", given.file("npy"))


def convert(given: Input) -> None:
    shmbridge("convert", given.file("csv"), given.output("npz"), *given.table_options)


def _keys(given: Input) -> list[str]:
    return list(dict.fromkeys(mode.partition(":")[0] for mode in given.modes))


def _columns(given: Input) -> list[str]:
    return _keys(given) + ([given.value] if given.value else [])


def _grouped(table: pa.Table, given: Input) -> pa.Table:
    return table.group_by(_keys(given)).aggregate([(given.value, "sum") if given.value else ([], "count_all")])


def arrow_csv(given: Input) -> object:
    options = pyarrow.csv.ConvertOptions(include_columns=_columns(given))
    return _grouped(pyarrow.csv.read_csv(given.file("csv"), convert_options=options), given)


def arrow_parquet(given: Input) -> object:
    return _grouped(pyarrow.parquet.read_table(given.file("parquet"), columns=_columns(given)), given)


def pandas_groups(given: Input) -> object:
    groups = given.raw.groupby(_keys(given))
    return groups[given.value].sum() if given.value else groups.size()


def arrow_text(given: Input) -> object:
    names = pyarrow.csv.ReadOptions(autogenerate_column_names=True, skip_rows=1)
    return pyarrow.csv.read_csv(given.file("tns"), names, pyarrow.csv.ParseOptions(delimiter=" "))


def numpy_archive(suffix: str) -> Step:
    def step(given: Input) -> object:
        with np.load(given.file(suffix)) as archive:
            return dict(archive)

    return step


def xarray_read(given: Input) -> object:
    import xarray

    return xarray.load_dataarray(given.file("nc"))


def h5py_read(given: Input) -> object:
    import h5py

    with h5py.File(given.file("h5")) as file:
        return file["values"][...]


def to_disk(path: Path) -> None:
    """Wait until the file is on the disk, as shmbridge does with each that it writes."""
    with path.open("rb") as file:
        os.fsync(file.fileno())


def arrow_write(given: Input) -> None:
    columns = [*(given.x.coords + 1), given.x.values]
    table = pa.table(columns, names=[str(number) for number in range(len(columns))])
    pyarrow.csv.write_csv(table, given.output("txt"), pyarrow.csv.WriteOptions(include_header=False, delimiter=" "))
    to_disk(given.output("txt"))


def numpy_write(given: Input) -> None:
    np.savez(given.output("npz"), coords=given.x.coords, values=given.x.values)
    to_disk(given.output("npz"))


def numpy_write_array(given: Input) -> None:
    np.save(given.output("npy"), given.raw)
    to_disk(given.output("npy"))
