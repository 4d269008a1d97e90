"""From a table's rows to a labelled tensor: a mode for each key column, and the rows counted or summed."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.reader import Procs
from shmbridge.formats.tables.totals import Column, Sound, total_rows
from shmbridge.tensor import Labels, Matrix, Shape, SparseTensor
from shmbridge.tensor.boxes.box import checked_order
from shmbridge.tensor.labels.labels import MIDNIGHT, as_text, checked_texts, column_names, composed, find_name
from shmbridge.tensor.labels.order import naturally_sorted
from shmbridge.tensor.sparse import index_dtype, summed

log = logging.getLogger(__name__)


class NeedsAllRowsError(Exception):
    """Some rows may be totals of others, which no proc can tell from its share."""


def from_table(table: Any, modes: Iterable[str], value: str | None = None) -> SparseTensor:
    """Count the rows of a pandas, Polars or Arrow table by the columns `modes`, or sum their `value`.

    Rows with an empty key or value are left out, and so are totals. A cell whose rows all lack a value is missing.
    Labels are sorted naturally, or as an ordered category says.
    """
    table = table.collect() if hasattr(type(table), "collect") else table  # a lazy frame
    if not (isinstance(table, Mapping) or hasattr(table, "columns")):
        raise InputError(
            f"expected a pandas, Polars or Arrow table, or a dict of columns; found {type(table).__name__}"
        )
    names = column_names(table)
    levels = [name for name in getattr(getattr(table, "index", None), "names", ()) if name and name not in names]
    columns = {}
    for place in chosen_columns(list(map(str, names + levels)), modes, value):
        name = (names + levels)[place]
        column = table[name] if place < len(names) else table.index.get_level_values(name)
        try:
            column = column.map(str, na_action="ignore") if _is_pandas_only(column) else column
            column = column.to_arrow() if hasattr(type(column), "to_arrow") else column
            columns[str(name)] = column if isinstance(column, pa.ChunkedArray) else pa.array(column, from_pandas=True)
        except (pa.ArrowException, OverflowError) as error:
            raise InputError(f"the column {name!r} does not hold values of one type: {error}") from None
    return tabulate(columns, as_values(*columns.popitem()) if value is not None else None)


def _is_pandas_only(column: Any) -> bool:
    """Periods, intervals and durations, which Arrow would show as their inner numbers or in other words."""
    dtype = getattr(column, "dtype", None)
    name = str(getattr(getattr(dtype, "categories", None), "dtype", dtype))
    return hasattr(column, "map") and name.startswith(("period", "interval", "timedelta"))


def chosen_columns(names: Sequence[str], modes: Iterable[str], value: str | None) -> list[int]:
    """The places of the modes' columns, and last the value's."""
    wanted = modes.split(",") if isinstance(modes, str) else list(modes)
    checked_order(len(wanted))
    places = [find_name(str(name), names, "column") for name in wanted + [value] * (value is not None)]
    if len(set(places)) < len(places):
        raise InputError(f"a column can be only one mode, or the value; found {[names[place] for place in places]}")
    return places


def tabulate(
    keys: Mapping[str, Any], values: Matrix | None, others: Mapping[str, Any] | None = None, team: Procs | None = None
) -> SparseTensor:
    """`keys` are Arrow columns by name. An empty one of the `values` is NaN. Text in `others` may mark totals.

    With a `team`, each proc has some of the rows, and gets a share of the tensor.
    """
    everyones: Callable[[Any], list[Any]] = team.gather_all if team else lambda own: [own]
    encoded = {name: Column(*_encoded(name, column, team)) for name, column in keys.items()}
    lengths = {len(codes) for codes, _ in encoded.values()} | ({len(values)} if values is not None else set())
    if len(lengths) > 1:
        raise InputError("the columns differ in length")
    rows, has_keys = lengths.pop(), np.logical_and.reduce([codes >= 0 for codes, _ in encoded.values()])
    lacks_value = np.zeros(rows, bool) if values is None else np.isnan(values)
    kept = has_keys & ~lacks_value
    all_rows, all_kept = np.sum(everyones((rows, kept.sum())), axis=0).tolist()
    if team and team.any(
        any(
            column.sounds().max(initial=0) >= (Sound.SURELY if values is None else Sound.FAINTLY)
            for column in encoded.values()
        )
    ):
        raise NeedsAllRowsError
    if all_kept < all_rows:
        log.warning(
            "left out %s of %s rows, which have an empty key or value", f"{all_rows - all_kept:,}", f"{all_rows:,}"
        )
    if not all_kept:
        raise InputError("the table has no rows" + " with every key and a value" * bool(all_rows))
    unused = {name: column.dictionary_encode().combine_chunks() for name, column in (others or {}).items()}
    notes = {name: Column(np.asarray(column.indices), column.dictionary) for name, column in unused.items()}
    if (parts := kept & ~total_rows(encoded, notes, values, kept)).any():
        kept = parts
    per_mode, indices, gaps = {}, [], []
    for name, (codes, texts) in encoded.items():
        used = codes[kept]
        uses = np.bincount(used, minlength=len(texts)).astype(float)
        labels = checked_texts(texts[code] for code in np.flatnonzero(team.sum(uses) if team else uses).tolist())
        if not getattr(keys[name].type, "ordered", False):
            labels, doubt = naturally_sorted(labels)
            if doubt:
                log.warning("in the column %r, %s", name, doubt)
        per_mode[name], places = labels, {text: place for place, text in enumerate(labels)}
        index_of = np.array([places.get(text, -1) for text in texts])
        indices.append(index_of[used])
        gaps.append(index_of[codes[has_keys & lacks_value]])
    shape = tuple(map(len, per_mode.values()))
    amounts = np.ones(kept.sum()) if values is None else values[kept]
    with team.together() if team else nullcontext():
        entries = summed(np.array(indices, index_dtype(shape)), amounts, shape)
    missing = _without_a_value(np.hstack(everyones(np.array(gaps))), entries[0], shape, team)
    tensor = SparseTensor(
        *entries, shape, Labels(shape, per_mode, base=1), missing_cells=None if team and team.proc else missing
    )
    tensor.is_tally = team is not None
    return tensor


def _without_a_value(gaps: NDArray[Any], stored: NDArray[Any], shape: Shape, team: Procs | None) -> NDArray[Any] | None:
    """The cells of `gaps` that the tensor has, and in which no other row is `stored`."""
    if not (gaps := gaps[:, (gaps >= 0).all(axis=0)]).size:
        return None
    cells = summed(gaps, np.zeros(gaps.shape[1]), shape)[0]
    found = SparseTensor(stored, np.ones(stored.shape[1]), shape)[tuple(cells)]
    cells = cells[:, (team.sum(found) if team else found) == 0]
    if cells.size:
        log.warning("%s cell(s) have only rows without a value, and count as missing", f"{cells.shape[1]:,}")
    return cells


def _encoded(name: str, column: Any, team: Procs | None) -> tuple[NDArray[np.int64], list[str]]:
    """Each row's place among the labels, or -1 if it has none; and those labels."""
    is_category = pa.types.is_dictionary(column.type)
    kind = column.type.value_type if is_category else column.type
    refusal = InputError(f"the column {name!r} holds {column.type}, which cannot be labels; convert it to text")
    if pa.types.is_nested(kind) or hasattr(kind, "storage_type"):
        raise refusal
    try:
        column = pa.chunked_array(column if is_category else pc.dictionary_encode(column)).combine_chunks()
    except pa.ArrowException:
        raise refusal from None
    distinct, indices = column.dictionary, column.indices
    if team:
        theirs = team.gather(distinct)
        united = team.on_first(lambda: pc.dictionary_encode(pa.concat_arrays(theirs), null_encoding="encode"))
        first = sum(team.gather_all(len(distinct))[: team.proc])
        distinct, indices = united.dictionary, united.indices[first:].take(indices)
    is_float = pa.types.is_floating(distinct.type)
    items = distinct.to_numpy(zero_copy_only=False) + 0 if is_float else distinct.to_pylist()  # 0 for -0, too
    texts = ["" if item is None or item != item else as_text(item).strip() for item in items]
    if pa.types.is_timestamp(distinct.type) and all(text.endswith(MIDNIGHT) for text in texts if text):
        texts = [text.removesuffix(MIDNIGHT) for text in texts]
    spellings: dict[str, str] = {}
    texts = [spellings.setdefault(composed(text), text) for text in texts]
    labels = list(filter(None, spellings.values()))
    places = {text: place for place, text in enumerate(labels)}
    codes = np.array([*(places.get(text, -1) for text in texts), -1])
    return codes[np.asarray(indices.cast(pa.int64()).fill_null(-1))], labels


def as_values(name: str, column: Any, first_row: int = 0) -> Matrix:
    try:
        values: Matrix = np.asarray(column.cast(pa.float64(), safe=False))
    except pa.ArrowException as error:
        raise InputError(f"the column {name!r} must hold numbers: {error}") from None
    if (infinite := np.isinf(values)).any():
        row = first_row + infinite.argmax()
        raise InputError(f"the column {name!r} must be finite, found {values[infinite][0]} in row {row}")
    return values
