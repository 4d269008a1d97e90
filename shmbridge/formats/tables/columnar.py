"""Tables that Arrow reads by column: Parquet, a folder of it, and Feather."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.libraries import OnDemand, pa, parquet
from shmbridge.formats.opening import first_bytes, split_name
from shmbridge.formats.reader import FileReader, InputFile, Procs, own_span
from shmbridge.formats.tables.keys import Asked, places_of
from shmbridge.formats.tables.table import as_values
from shmbridge.formats.tables.tally import BATCH_ROWS, Tally
from shmbridge.formats.tables.totals import NeedsAllRowsError
from shmbridge.formats.text.blocks import blaming, whole
from shmbridge.tensor import SparseTensor

dataset = OnDemand("pyarrow.dataset")

MAGIC = b"PAR1"
_TAKES = "modes", "timezone"
_SUFFIXES = ".parquet", ".parq", ".pq"


def _tally(file: InputFile, schema: Any, batches: Callable[[list[str]], Iterable[Any]], first_row: int = 0) -> Tally:
    """`batches` gives those of the named columns."""
    source, names = file.source, schema.names
    keys, value = Asked.of(source.modes, source.value, source.timezone).keys(names)
    wanted = [names[place] for place in places_of(keys, value)]
    if odd := [name for name in wanted if b"ARROW:extension:name" in (schema.field(name).metadata or {})]:
        raise InputError(f"the column {odd[0]!r} has a type that only its writer knows; convert it to text")
    tally, waiting, rows = Tally(keys, value is not None), list[Any](), 0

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
    except pa.ArrowException as error:
        raise InputError(str(error)) from None


def _tally_groups(file: InputFile, stream: Any, metadata: Any, groups: range, first_row: int = 0) -> Tally:
    """Text stays in the dictionaries that the file has it in."""
    schema = metadata.schema.to_arrow_schema()
    texts = [field.name for field in schema if pa.types.is_string(field.type) or pa.types.is_large_string(field.type)]
    opened = parquet.ParquetFile(stream, metadata=metadata, read_dictionary=texts)

    def batches(columns: list[str]) -> Iterator[Any]:
        for group in groups:  # all at once, it would keep what it has read
            yield from opened.iter_batches(BATCH_ROWS // 2, [group], columns)

    return _tally(file, opened.schema_arrow, batches, first_row)


def _is_parquet(file: InputFile) -> bool:
    """In x.parquet.gz, either all of it is compressed or only its pages are."""
    _, suffix, compression = split_name(file.path)
    return file.start.startswith(MAGIC) or bool(compression and suffix in _SUFFIXES)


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
    with suppress(NeedsAllRowsError), blaming(file.path):
        return tally.tensor(team)
    return None


def _tally_files(file: InputFile, team: Procs | None = None) -> Tally:
    """A Feather file, or this proc's share of a folder's files. Folders such as year=2013 give a column."""
    path = os.path.abspath(file.path)
    files, kind = (_parquet_files(path), "parquet") if os.path.isdir(path) else ([path], "feather")
    with _arrows_errors():
        folders = [name for file in files for name in os.path.relpath(file, path).split("/")[:-1] if "=" in name]
        as_typed = pa.schema({name.partition("=")[0]: pa.string() for name in folders})  # so that 007 is not 7
        hive = dataset.partitioning(as_typed, flavor="hive")
        found = dataset.dataset(files, format=kind, partitioning=hive, partition_base_dir=path)
        pieces = list(found.get_fragments())
        schema = pa.unify_schemas([found.schema, *(p.physical_schema for p in pieces)], promote_options="permissive")
        own = pieces[slice(*own_span(len(pieces), team))] if team else pieces

        def batches(columns: list[str]) -> Iterator[Any]:
            for piece in own:
                yield from piece.to_batches(schema, columns, batch_readahead=2)

        return _tally(file, schema, batches)


def _read_own_files(file: InputFile, team: Procs) -> SparseTensor | None:
    with team.together(), blaming(file.path):
        tally = _tally_files(file, team)
    return _share_of(file, tally, team)


def _parquet_files(folder: str) -> list[str]:
    """By their content, and without those that writers hide or use for their own notes."""
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "_")))
        paths = (os.path.join(place, name) for name in sorted(names) if not name.startswith((".", "_")))
        found += [path for path in paths if path.endswith(_SUFFIXES) or first_bytes(path).startswith(MAGIC)]
    return found


def _read_files(file: InputFile) -> SparseTensor:
    return _tally_files(file).tensor()


PARQUET = FileReader(_is_parquet, _read_parquet, read_slices=_read_row_groups, takes=_TAKES)
FEATHER = FileReader(lambda file: file.start.startswith(b"ARROW1"), _read_files, takes=_TAKES)
FOLDER = FileReader(
    lambda file: bool(_parquet_files(os.fspath(file.path))), _read_files, read_slices=_read_own_files, takes=_TAKES
)
