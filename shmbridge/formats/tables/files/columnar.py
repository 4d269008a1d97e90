"""Read the tables that Arrow stores by column: a Parquet file, a folder of such files, and Feather."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrow import pa, parquet
from shmbridge.formats.opening import split_name
from shmbridge.formats.reader import FileReader, InputFile, Procs, own_span
from shmbridge.formats.tables.files.folders import PARQUET_MAGIC, PARQUET_SUFFIXES, holds_parquet, parquet_files
from shmbridge.formats.tables.numeric_columns import numbers_in
from shmbridge.formats.tables.query import Query
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.formats.tables.totals import NeedsAllRowsError
from shmbridge.formats.text.blocks import naming_in_errors, read_bytes
from shmbridge.on_demand import OnDemand
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import printable

dataset = OnDemand("pyarrow.dataset")

_FEATHER_MAGIC = b"ARROW1"
_ENCRYPTED_MAGIC = b"PARE"  # Such a Parquet file is recognised only so that Arrow can say why it is refused.
# In nanoseconds, which are the default, an INT96 time wraps around outside the years 1677 to 2262.
_PARQUET_OPTIONS = {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
# The batches that Arrow reads ahead. Its default is many more, and all of them take memory.
_READ_AHEAD = 2

ReadBatches = Callable[[list[str]], Iterable[Any]]  # This gives Arrow's record batches of the named columns.


def _tally(file: InputFile, schema: Any, read_batches: ReadBatches, first_row: int = 0) -> Tally:
    """Tally the rows of a table with this schema. Messages count the rows from `first_row`."""
    names = schema.names
    query = Query.of(file.source)
    columns = query.find_columns(names)
    wanted = [names[position] for position in columns.positions]
    extension_columns = [name for name in wanted if b"ARROW:extension:name" in (schema.field(name).metadata or {})]
    if extension_columns:
        name = extension_columns[0]
        raise InputError(f"the column {name!r} has a type that only its writer knows; convert it to text")
    tally = Tally(columns.keys, query)

    def add(batches: list[Any], first_row: int) -> None:
        table = pa.Table.from_batches(batches) if batches else schema.empty_table()
        batch = {position: table[names[position]] for position in columns.positions}
        values, weights = numbers_in(batch, columns, names, first_row)
        tally.add([batch[key.position] for key in columns.keys], values, weights)

    # Arrow's batches may be small, so they wait until they have `BATCH_ROWS` together.
    waiting: list[Any] = []
    waiting_rows = 0
    for batch in read_batches(wanted):
        if waiting_rows >= BATCH_ROWS:
            add(waiting, first_row)
            first_row += waiting_rows
            waiting = []
            waiting_rows = 0
        waiting.append(batch)
        waiting_rows += len(batch)
    add(waiting, first_row)
    return tally


@contextmanager
def _translating_arrow_errors() -> Iterator[None]:
    """Turn what Arrow raises about a damaged file into an InputError of one printable line."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"some of its text is not UTF-8: {error.object!r:.60}") from None
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # it comes from the system, and is no sign of damage
            raise
        raise InputError(printable(" ".join(str(error).split()))) from None


def _own_share(file: InputFile, tally: Tally, team: Procs) -> SparseTensor | None:
    """Return this proc's share of the tensor, or None if one proc has to read all rows to tell which are totals."""
    with suppress(NeedsAllRowsError), naming_in_errors(file.path), _translating_arrow_errors():
        return tally.tensor(team)
    return None


def _is_parquet(file: InputFile) -> bool:
    """Recognise Parquet by its first bytes, or by its name if the file is encrypted or compressed as a whole."""
    if file.start.startswith(PARQUET_MAGIC):
        return True
    _, suffix, compression = split_name(file.path)
    return suffix in PARQUET_SUFFIXES and bool(compression or file.start.startswith(_ENCRYPTED_MAGIC))


def _read_parquet(file: InputFile) -> SparseTensor:
    with _translating_arrow_errors(), open(file.path, "rb") as raw:
        # In x.parquet.gz, either the whole file is compressed or only its pages are.
        stream = raw if file.start.startswith(PARQUET_MAGIC) else pa.BufferReader(read_bytes(file.path))
        metadata = parquet.read_metadata(stream)
        return _tally_row_groups(file, stream, metadata, range(metadata.num_row_groups)).tensor()


def _read_own_row_groups(file: InputFile, team: Procs) -> SparseTensor | None:
    """Read the row groups whose middles lie in this proc's share of the rows. Return None if procs cannot share it."""
    if not file.start.startswith(PARQUET_MAGIC):
        return None

    def read_metadata() -> Any:
        with naming_in_errors(file.path), _translating_arrow_errors(), open(file.path, "rb") as stream:
            return parquet.read_metadata(stream)

    metadata = team.on_first(read_metadata)
    sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    edges = np.cumsum([0, *sizes])
    middles = (edges[:-1] + edges[1:]) // 2
    first, stop = np.searchsorted(middles, own_span(edges[-1], team))
    with team.together(), naming_in_errors(file.path), _translating_arrow_errors(), open(file.path, "rb") as stream:
        tally = _tally_row_groups(file, stream, metadata, range(first, stop), first_row=edges[first])
    return _own_share(file, tally, team)


def _tally_row_groups(file: InputFile, stream: Any, metadata: Any, groups: range, first_row: int = 0) -> Tally:
    """Tally these row groups of a Parquet file. Text stays in the file's dictionary encoding, which is faster."""

    def tally(dictionary_columns: list[str]) -> Tally:
        opened = parquet.ParquetFile(stream, metadata=metadata, read_dictionary=dictionary_columns, **_PARQUET_OPTIONS)

        def read_batches(columns: list[str]) -> Iterator[Any]:
            for group in groups:  # given all groups at once, Arrow would keep what it has read
                yield from opened.iter_batches(BATCH_ROWS // 2, [group], columns)

        return _tally(file, opened.schema_arrow, read_batches, first_row)

    schema = metadata.schema.to_arrow_schema()
    # Arrow makes no dictionary of delta-encoded text. We cannot ask for the encodings first, since pyarrow aborts
    # the process at a column that is encrypted.
    with suppress(OSError):
        return tally([field.name for field in schema if field.type in (pa.string(), pa.large_string())])
    return tally([])


def _is_folder(file: InputFile) -> bool:
    return holds_parquet(os.fspath(file.path))


def _read_folder(file: InputFile) -> SparseTensor:
    with _translating_arrow_errors():
        return _tally_folder(file).tensor()


def _read_own_files(file: InputFile, team: Procs) -> SparseTensor | None:
    """Read this proc's share of a folder's files. Return None if procs cannot share the table."""
    with team.together(), naming_in_errors(file.path), _translating_arrow_errors():
        tally = _tally_folder(file, team)
    return _own_share(file, tally, team)


def _tally_folder(file: InputFile, team: Procs | None = None) -> Tally:
    """Tally the Parquet files under a folder, or this proc's share of them."""
    folder = os.path.abspath(file.path)
    paths = parquet_files(folder)
    file_format = dataset.ParquetFileFormat(**_PARQUET_OPTIONS)
    schemas = []
    for path in paths:
        with naming_in_errors(os.path.relpath(path, folder)), _translating_arrow_errors(), pa.OSFile(path) as stream:
            schemas.append(file_format.inspect(stream))
    partition_schema = _partition_schema(folder, paths, schemas)
    schema = pa.unify_schemas([*schemas, partition_schema], promote_options="permissive")
    if team:
        start, stop = own_span(len(paths), team)
        paths = paths[start:stop]
    partitioning = dataset.partitioning(partition_schema, flavor="hive")
    table = dataset.dataset(paths, schema, file_format, partitioning=partitioning, partition_base_dir=folder)

    def read_batches(columns: list[str]) -> Iterator[Any]:
        for fragment in table.get_fragments():
            with naming_in_errors(os.path.relpath(fragment.path, folder)), _translating_arrow_errors():
                yield from fragment.to_batches(schema, columns, batch_readahead=_READ_AHEAD)

    return _tally(file, schema, read_batches)


def _partition_schema(folder: str, paths: list[str], schemas: list[Any]) -> Any:
    """Return the schema of the columns that subfolders such as year=2013 give, apart from those that all files have."""
    names = set()
    for path in paths:
        *subfolders, _ = os.path.relpath(path, folder).split("/")
        names |= {unquote(subfolder.partition("=")[0]) for subfolder in subfolders if "=" in subfolder}
    columns_by_file = [{field.name for field in schema if field.type != pa.null()} for schema in schemas]
    names -= set.intersection(*columns_by_file)
    return pa.schema(dict.fromkeys(sorted(names), pa.string()))  # as text, so that 007 is not 7


def _is_feather(file: InputFile) -> bool:
    return file.start.startswith(_FEATHER_MAGIC)


def _read_feather(file: InputFile) -> SparseTensor:
    with _translating_arrow_errors():
        table = dataset.dataset(os.path.abspath(file.path), format="feather")
        tally = _tally(file, table.schema, lambda columns: table.to_batches(columns, batch_readahead=_READ_AHEAD))
        return tally.tensor()


_OPTIONS_TAKEN = "modes", "timezone"
PARQUET = FileReader(_is_parquet, _read_parquet, read_slices=_read_own_row_groups, takes=_OPTIONS_TAKEN)
FEATHER = FileReader(_is_feather, _read_feather, takes=_OPTIONS_TAKEN)
FOLDER = FileReader(_is_folder, _read_folder, read_slices=_read_own_files, takes=_OPTIONS_TAKEN)
