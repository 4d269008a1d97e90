"""Read a file or a table that lists missing cells and boxes, by their labels or by their indices."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrow import pa, pc
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.missing.times import RANGE_DOTS, WHOLE_MODE, all_ends, ends_of, fields_in_bins
from shmbridge.formats.tables.bins import Binning, column_and_bin
from shmbridge.formats.tables.files.layout import UnparsedBatch, layout_by_names
from shmbridge.formats.tables.frames import Frame, as_arrow, as_plain_array
from shmbridge.formats.tables.keys import label_of_each_row
from shmbridge.formats.tables.mode_columns import ModeColumn, bin_labels, mode_columns, refuse_unknown_names
from shmbridge.formats.text.blocks import TextBlock, naming_in_errors, read_bytes
from shmbridge.formats.text.preamble import WORD, split_preamble
from shmbridge.tensor import Box, Labels, Missing

log = logging.getLogger(__name__)

_TABLE_NAME = "the table of missing cells"  # This stands in messages where a file's path would.

Span = tuple[int, int]  # A half-open range of the indices of one mode.
_NO_INDICES: Span = (0, 0)

# A field may give only a label's first word, such as UA for "UA United Air Lines". This maps a mode's name and such
# a word to the whole label.
FullLabels = Mapping[tuple[str, str], str]


class Listing(NamedTuple):
    """A Listing holds the rows of such a file or table as text. Each row names a cell or a box.

    A field is a label or an index, a range of them, or ``*``. A mode without a column is taken whole.
    """

    path: PathLike | None  # This is None for a table in memory.
    row_numbers: Sequence[int]  # The number of each line or row, for messages.
    fields: dict[str, list[str]]  # The field of each row, by the name of its mode.
    base: int | None = None  # If this is set, the fields are indices that count from it.

    @property
    def has_labels(self) -> bool:
        """Whether the fields are labels, and not indices."""
        return self.base is None

    def full_labels(self, labels: Labels) -> FullLabels:
        """Return the whole label for each field that gives only its first word."""
        if not self.has_labels:
            return {}
        found = {}
        for name, fields in self.fields.items():
            mode = labels.mode(name)
            for text in set(fields) - {WHOLE_MODE}:
                label = labels.in_full(mode, text)
                if label != text:
                    found[name, text] = label
        return found

    def missing(self, labels: Labels, full_labels: FullLabels | None = None) -> Missing:
        """Return the cells and boxes that the rows name among these `labels`.

        For a later round, give the `full_labels` of the first round. A row may then name labels that the tensor does
        not have, and is skipped. So no other field is taken as a first word, since it could find the wrong label.
        """
        if self.base is not None:
            labels = Labels(labels.shape, dict.fromkeys(labels.names), self.base)  # the modes keep only their names
        # spans[row, mode] is a (start, stop) pair.
        spans = np.tile(np.array(Box.whole(labels.shape)), (len(self.row_numbers), 1, 1))
        with naming_in_errors(self.path or _TABLE_NAME):
            for name, fields in self.fields.items():
                mode = labels.mode(name)
                spans[:, mode] = np.reshape(self._spans(labels, mode, fields, full_labels), (-1, 2))
        starts = spans[:, :, 0]
        lengths = spans[:, :, 1] - starts
        is_cell = (lengths == 1).all(axis=1)
        is_inside = (lengths > 0).all(axis=1)
        if not is_inside.all():
            outside = np.count_nonzero(~is_inside)
            log.info("%d of the %d rows of missing cells are outside this tensor", outside, len(spans))
        return Missing(starts[is_cell].T, spans[is_inside & ~is_cell])

    def _spans(self, labels: Labels, mode: int, fields: list[str], full_labels: FullLabels | None) -> list[Span]:
        """Return the indices that each field of one mode names.

        A file may not name an unknown label. A table may, unless all its labels are unknown: it is often some rows
        of the data, and those without a key or a value gave the tensor no label.
        """
        ends = all_ends(fields)
        respelled = {end: new for end, new in zip(ends, labels.respelled(mode, ends), strict=True) if new != end}
        spans: dict[str, Span] = {}
        errors = []
        for number, field in zip(self.row_numbers, fields, strict=True):
            if field in spans:
                continue
            text = RANGE_DOTS.join(respelled.get(end, end) for end in ends_of(field)) if respelled else field
            try:
                spans[field] = _span(labels, mode, text, full_labels)
            except InputError as error:
                if self.path:
                    raise InputError(f"line {number}: {error}") from None
                spans[field] = _NO_INDICES
                errors.append(f"row {number}: {error}")
        if errors and len(errors) == len(spans):
            raise InputError(errors[0])
        if errors:
            log.warning("passed over missing cells at %d unknown label(s), such as in %s", len(errors), errors[0])
        return [spans[field] for field in fields]


def _span(labels: Labels, mode: int, text: str, full_labels: FullLabels | None) -> Span:
    """Return the indices that one field names. In a later round, which has `full_labels`, there may be none."""
    is_later_round = full_labels is not None
    if full_labels and not labels.is_date(mode, text):
        text = full_labels.get((labels.names[mode], text), text)
    if labels.find(mode, text) is None:  # a label that looks like * or a range is still that label
        if text == WHOLE_MODE:
            return 0, labels.shape[mode]
        first, dots, last = map(str.strip, text.partition(RANGE_DOTS))
        if dots:
            start, stop = labels.span(mode, first or None, last or None, may_be_empty=is_later_round)
            if start < stop:
                ends = labels.text(mode, start), labels.text(mode, stop - 1)
                log.info("missing %s %s: %s to %s", labels.names[mode], text, *ends, extra={"transient": True})
            return start, stop
    try:
        return labels.matching(mode, text, may_be_absent=is_later_round)
    except InputError:
        if is_later_round:
            return _NO_INDICES
        raise


def read_listing(path: PathLike, labels: Labels) -> Listing:
    """Return what a file lists. It has labels if its header names some of the modes, and otherwise indices."""
    with naming_in_errors(path):
        data = read_bytes(path)
        time_columns = [column_and_bin(name)[0] for name in labels.names]
        layout = layout_by_names(data, {*labels.names, *time_columns})
        if mode_columns(labels, layout.names):
            listing = _from_labels(path, layout, labels)
        else:
            listing = _from_indices(path, data, labels)
        if not listing.row_numbers:
            raise InputError("it lists no cells")
    return listing


def listing_of(table: Any, labels: Labels) -> Listing:
    """Return what a pandas, Polars or Arrow table lists. Its fields mean what they would in a file."""
    frame = Frame(table)
    fields = {}
    with naming_in_errors(_TABLE_NAME):
        columns = _checked_mode_columns(labels, frame.names)
        if not columns:
            raise InputError(f"expected {_expected_header(labels)}")
        for mode, (position, binning) in columns.items():
            column = as_plain_array(as_arrow(frame.names[position], frame[position]))
            if binning:
                fields[mode] = _column_in_bins(column, mode, binning, labels)
            else:
                fields[mode] = label_of_each_row(column, mode)
        lengths = set(map(len, fields.values()))
        if len(lengths) > 1:
            raise InputError("the columns differ in length")
    return Listing(None, range(lengths.pop()), fields)


def _column_in_bins(column: Any, mode: str, binning: Binning, labels: Labels) -> list[str]:
    """Return the fields for an Arrow column of times. Timestamps that are all at midnight are dates, as in labels."""
    timekeeping = labels.timekeeping_of(mode)
    if pa.types.is_timestamp(column.type):
        if column.type.tz or not _are_all_midnights(column):
            return list(bin_labels(column, mode, binning, timekeeping))
        if timekeeping.zone and not timekeeping.is_local:
            raise InputError(
                f"the times for {mode!r} are all midnights, which may be days in {timekeeping.zone} or times in UTC; "
                "make them dates, or give them their zone"
            )
    return fields_in_bins(label_of_each_row(column, mode), mode, binning, timekeeping)


def _are_all_midnights(timestamps: Any) -> bool:
    midnights = pc.floor_temporal(timestamps, unit="day")
    return bool(pc.all(pc.equal(timestamps, midnights)).as_py())


def _checked_mode_columns(labels: Labels, names: Sequence[str]) -> dict[str, ModeColumn]:
    """Return the column of each mode that has one.

    Other columns are allowed only if every mode has one. Otherwise a misspelt name would make its mode be taken whole.
    """
    columns = mode_columns(labels, names)
    if len(columns) < len(labels):
        try:
            refuse_unknown_names(labels, names, columns)
        except InputError as error:
            raise InputError(f"{error}; other columns are passed over only if every mode has one") from None
    return columns


def _from_labels(path: PathLike, layout: UnparsedBatch, labels: Labels) -> Listing:
    """Read the rows of labels below a header that names some of the modes."""
    columns = _checked_mode_columns(labels, layout.names)
    hash_mode = _first_mode_with_hashes(labels, columns)
    rows = {line: row for line, row in layout.rows() if not _is_comment(row[0], labels, hash_mode)}
    min_width = 1 + max(column.position for column in columns.values())
    for line, row in rows.items():
        has_field_without_name = any(field and not name for field, name in zip_longest(row, layout.names))
        if len(row) < min_width or has_field_without_name:
            raise InputError(f"line {line}: expected a field for each name {layout.width_shown}, found {row}")
    fields = {}
    for mode, (position, binning) in columns.items():
        texts = [row[position] for row in rows.values()]
        fields[mode] = fields_in_bins(texts, mode, binning, labels.timekeeping_of(mode)) if binning else texts
    return Listing(path, list(rows), fields)


def _first_mode_with_hashes(labels: Labels, columns: Mapping[str, ModeColumn]) -> int | None:
    """Return the mode of the first column if some of its labels begin with #, as comments do, and otherwise None."""
    for name, column in columns.items():
        if column.position == 0:
            mode = labels.mode(name)
            has_hashes = any(label.startswith("#") for label in labels[mode] or ())
            return mode if has_hashes else None
    return None


def _is_comment(first_field: str, labels: Labels, hash_mode: int | None) -> bool:
    """Tell whether a row is a comment. If labels of `hash_mode` begin with # too, a comment needs a blank after it."""
    if not first_field.startswith("#"):
        return False
    if hash_mode is None:
        return True
    has_blank_after_hash = not first_field[1:2].strip()
    return has_blank_after_hash and labels.find(hash_mode, first_field) is None


def _from_indices(path: PathLike, data: bytes, labels: Labels) -> Listing:
    """Read rows of indices, which may end with a value as a tensor's entries do.

    They count from the base that the file's preamble declares, and otherwise from that of the tensor.
    """
    order = len(labels)
    block = TextBlock(data, 1)
    base = labels.base
    if order > 1:  # a lone first index would pass for ParTI's number of modes
        with_plain_line_ends = TextBlock(re.sub(rb"\r\n?", b"\n", data), 1)
        preamble, blocks = split_preamble(iter([with_plain_line_ends]))
        block = next(blocks)
        if preamble.base is not None:
            base = preamble.base
    rows: dict[int, list[str]] = {}
    heading: list[str] = []
    for number, line in enumerate(block.lines(), block.first_line):
        fields = WORD.findall(line.partition("#")[0])
        if not fields:
            continue
        if not rows and all(field.isidentifier() for field in fields):  # column names, or a title
            heading = fields
            continue
        if len(fields) not in (order, order + 1):
            raise InputError(f"line {number}: expected {order} indices, or {_expected_header(labels)}")
        if not rows:
            _refuse_ambiguous_numbers(number, line, heading, len(fields), labels)
        rows[number] = fields
    by_mode = {name: [row[mode] for row in rows.values()] for mode, name in enumerate(labels.names)}
    return Listing(path, list(rows), by_mode, base)


def _refuse_ambiguous_numbers(number: int, line: str, heading: list[str], width: int, labels: Labels) -> None:
    """Refuse the first row, which has `width` fields, if it may hold row numbers, column names or labels."""
    if len(heading) == width - 1 and len(heading) >= len(labels):
        raise InputError(f"line {number}: the first column has no name, so it may be row numbers; remove it")
    if not heading and width > 1 and line.strip() == ",".join(map(str, range(width))):
        raise InputError(f"line {number}: this may be column names; remove it, or separate its indices with blanks")
    for mode, texts in enumerate(labels):
        if texts and texts[0].isdigit():
            indices = range(labels.base, labels.base + labels.shape[mode])
            if texts != tuple(map(str, indices)):
                raise InputError(
                    f"the labels of {labels.names[mode]} are numbers too, so the file needs {_expected_header(labels)}"
                )


def _expected_header(labels: Labels) -> str:
    return f"a header that names some of {', '.join(labels.names)}"
