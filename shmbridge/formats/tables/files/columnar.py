"""Tables that Arrow reads by column: Parquet, a folder of it, and Feather."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, parquet
from shmbridge.formats.opening import split_name
from shmbridge.formats.reader import FileReader, InputFile, Procs, own_span
from shmbridge.formats.tables.asked import Asked, places_of
from shmbridge.formats.tables.files.folders import MAGIC, SUFFIXES, holds_parquet, parquet_files
from shmbridge.formats.tables.table import as_values
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.formats.tables.totals import NeedsAllRowsError
from shmbridge.formats.text.blocks import blaming, whole
from shmbridge.on_demand import OnDemand
from shmbridge.tensor import SparseTensor
from shmbridge.tensor.labels.labels import printable

dataset = OnDemand("pyarrow.dataset")

_ENCRYPTED = b"PARE"  # which Arrow refuses, and says why
_TAKES = "modes", "timezone"
# In nanoseconds, which are the default, an INT96 time wraps around outside the years 1677 to 2262.
_READING = {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}


def _tally(file: InputFile, schema: Any, batches: Callable[[list[str]], Iterable[Any]], first_row: int = 0) -> Tally:
    """`batches` gives those of the named columns."""
    source, names = file.source, schema.names
    asked = Asked.of(source)
    keys, value = asked.keys(names)
    wanted = [names[place] for place in places_of(keys, value)]
    if odd := [name for name in wanted if b"ARROW:extension:name" in (schema.field(name).metadata or {})]:
        raise InputError(f"the column {odd[0]!r} has a type that only its writer knows; convert it to text")
    tally, waiting, rows = Tally(keys, asked), list[Any](), 0

    def add() -> None:
        table = pa.Table.from_batches(waiting) if waiting else schema.empty_table()
        values = None if value is None else as_values(names[value], table[names[value]], first_row)
        tally.add([table[names[key.place]] for key in keys], values)

    for batch in batches(wanted):
        if rows >= BATCH_ROWS:
            add()
            first_row, waiting, rows = first_row + rows, [], 0
        waiting.append(batch)
        rows += len(batch)
    add()
    return tally


@contextmanager
def _arrows_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"some of its text is not UTF-8: {error.object!r:.60}") from None
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the system's, and not a sign of damage
            raise
        raise InputError(printable(" ".join(str(error).split()))) from None


def _tally_groups(file: InputFile, stream: Any, metadata: Any, groups: range, first_row: int = 0) -> Tally:
    """Tally these row groups. Text stays in the dictionaries that the file has it in, which is faster."""

    def tally(dictionaries: list[str]) -> Tally:
        opened = parquet.ParquetFile(stream, metadata=metadata, read_dictionary=dictionaries, **_READING)

        def batches(columns: list[str]) -> Iterator[Any]:
            for group in groups:  # all at once, it would keep what it has read
                yield from opened.iter_batches(BATCH_ROWS // 2, [group], columns)

        return _tally(file, opened.schema_arrow, batches, first_row)

    schema = metadata.schema.to_arrow_schema()
    # Arrow makes no dictionary of delta-encoded text. We cannot ask for the encodings first, since pyarrow aborts
    # the process at a column that is encrypted.
    with suppress(OSError):
        return tally([field.name for field in schema if field.type in (pa.string(), pa.large_string())])
    return tally([])


def _is_parquet(file: InputFile) -> bool:
    """In x.parquet.gz, either all of it is compressed or only its pages are."""
    _, suffix, compression = split_name(file.path)
    return file.start.startswith(MAGIC) or (
        suffix in SUFFIXES and bool(compression or file.start.startswith(_ENCRYPTED))
    )


def _read_parquet(file: InputFile) -> SparseTensor:
    with _arrows_errors(), open(file.path, "rb") as plain:
        stream = plain if file.start.startswith(MAGIC) else pa.BufferReader(whole(file.path))
        metadata = parquet.read_metadata(stream)
        return _tally_groups(file, stream, metadata, range(metadata.num_row_groups)).tensor()


def _read_row_groups(file: InputFile, team: Procs) -> SparseTensor | None:
    """Those whose middles are in this proc's share of the rows."""
    if not file.start.startswith(MAGIC):
        return None

    def footer() -> Any:
        with blaming(file.path), _arrows_errors(), open(file.path, "rb") as stream:
            return parquet.read_metadata(stream)

    metadata = team.on_first(footer)
    firsts = np.cumsum([0, *(metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))])
    groups = range(*np.searchsorted((firsts[:-1] + firsts[1:]) // 2, own_span(firsts[-1], team)))
    with team.together(), blaming(file.path), _arrows_errors(), open(file.path, "rb") as stream:
        tally = _tally_groups(file, stream, metadata, groups, firsts[groups.start])
    return _share_of(file, tally, team)


def _share_of(file: InputFile, tally: Tally, team: Procs) -> SparseTensor | None:
    with suppress(NeedsAllRowsError), blaming(file.path), _arrows_errors():
        return tally.tensor(team)
    return None


def _tally_folder(file: InputFile, team: Procs | None = None) -> Tally:
    """Tally this proc's share of the files. A subfolder such as year=2013 gives a column, unless the files have it."""
    folder = os.path.abspath(file.path)
    paths = parquet_files(folder)
    kind = dataset.ParquetFileFormat(**_READING)
    schemas = []
    for path in paths:
        with blaming(os.path.relpath(path, folder)), _arrows_errors(), pa.OSFile(path) as stream:
            schemas.append(kind.inspect(stream))
    subfolders = {name for path in paths for name in os.path.relpath(path, folder).split("/")[:-1]}
    keys = {unquote(name.partition("=")[0]) for name in subfolders if "=" in name}
    keys -= set.intersection(*({field.name for field in schema if field.type != pa.null()} for schema in schemas))
    partitions = pa.schema(dict.fromkeys(sorted(keys), pa.string()))  # so that 007 is not 7
    schema = pa.unify_schemas([*schemas, partitions], promote_options="permissive")
    own = paths[slice(*own_span(len(paths), team))] if team else paths
    hive = dataset.partitioning(partitions, flavor="hive")
    found = dataset.dataset(own, schema, kind, partitioning=hive, partition_base_dir=folder)

    def batches(columns: list[str]) -> Iterator[Any]:
        for piece in found.get_fragments():
            with blaming(os.path.relpath(piece.path, folder)), _arrows_errors():
                yield from piece.to_batches(schema, columns, batch_readahead=2)

    return _tally(file, schema, batches)


def _read_own_files(file: InputFile, team: Procs) -> SparseTensor | None:
    with team.together(), blaming(file.path), _arrows_errors():
        tally = _tally_folder(file, team)
    return _share_of(file, tally, team)


def _read_folder(file: InputFile) -> SparseTensor:
    with _arrows_errors():
        return _tally_folder(file).tensor()


def _read_feather(file: InputFile) -> SparseTensor:
    with _arrows_errors():
        found = dataset.dataset(os.path.abspath(file.path), format="feather")
        return _tally(file, found.schema, lambda columns: found.to_batches(columns, batch_readahead=2)).tensor()


PARQUET = FileReader(_is_parquet, _read_parquet, read_slices=_read_row_groups, takes=_TAKES)
FEATHER = FileReader(lambda file: file.start.startswith(b"ARROW1"), _read_feather, takes=_TAKES)
FOLDER = FileReader(
    lambda file: holds_parquet(os.fspath(file.path)), _read_folder, read_slices=_read_own_files, takes=_TAKES
)
