"""The file or the table that lists unknown cells and boxes by their labels or indices."""

import logging
import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.libraries import pa, pc
from shmbridge.formats.missing.times import ALL, TO, all_ends, ends_of, in_bins
from shmbridge.formats.tables.bins import Binning, column_and_bin
from shmbridge.formats.tables.files.layout import layout_by_names
from shmbridge.formats.tables.frames import Frame, as_arrow, as_plain_array
from shmbridge.formats.tables.keys import label_of_each_row
from shmbridge.formats.tables.mode_columns import ModeColumn, bin_labels, mode_columns, refuse_unknown_names
from shmbridge.formats.text.blocks import Block, blaming, whole
from shmbridge.formats.text.preamble import WORD, split_preamble
from shmbridge.tensor import Box, Labels, Missing

log = logging.getLogger(__name__)

_TABLE = "the table of missing cells"

FullLabels = Mapping[tuple[str, str], str]  # by a mode's name and the label's first word


class Listing(NamedTuple):
    """What a file or a table says. Its fields are labels, or else indices that count from `base`."""

    path: PathLike | None  # None for a table in memory
    numbers: Sequence[int]  # of its lines or rows
    fields: dict[str, list[str]]  # by a mode's name
    base: int | None = None

    def full_labels(self, labels: Labels) -> dict[tuple[str, str], str]:
        """Return the label for each mode's name and field that gives only the label's first word."""
        found = {}
        for name, fields in self.fields.items() if self.base is None else ():
            mode = labels.mode(name)
            for text in set(fields) - {ALL}:
                label = labels.in_full(mode, text)
                if label != text:
                    found[name, text] = label
        return found

    def missing(self, labels: Labels, full_labels: FullLabels | None = None) -> Missing:
        """Return the cells that the rows name among these `labels`.

        A later round gives the `full_labels` of the first. Its rows may name what the tensor does not have, so no
        other first word finds a label.
        """
        if self.base is not None:
            labels = Labels(labels.shape, dict.fromkeys(labels.names), self.base)
        ranges = np.tile(np.array(Box.whole(labels.shape)), (len(self.numbers), 1, 1))
        with blaming(self.path or _TABLE):
            for name, fields in self.fields.items():
                mode = labels.mode(name)
                ranges[:, mode] = np.reshape(self._spans(labels, mode, fields, full_labels), (-1, 2))
        is_cell = (np.diff(ranges) == 1).all(axis=(1, 2))
        is_here = (np.diff(ranges) > 0).all(axis=(1, 2))
        if not is_here.all():
            outside = np.count_nonzero(~is_here)
            log.info("%d of the %d rows of missing cells are outside this tensor", outside, len(ranges))
        return Missing(ranges[is_cell, :, 0].T, ranges[is_here & ~is_cell])

    def _spans(
        self, labels: Labels, mode: int, fields: list[str], full_labels: FullLabels | None
    ) -> list[tuple[int, int]]:
        ends = all_ends(fields)
        respelled = {end: new for end, new in zip(ends, labels.respelled(mode, ends), strict=True) if new != end}
        spans, unknown = {}, []
        for number, field in zip(self.numbers, fields, strict=True):
            if field not in spans:
                text = TO.join(respelled.get(end, end) for end in ends_of(field)) if respelled else field
                try:
                    spans[field] = _span(labels, mode, text, full_labels)
                except InputError as error:
                    spans[field] = 0, 0
                    unknown.append(f"{'line' if self.path else 'row'} {number}: {error}")
                    if self.path:
                        break
        # A table is often some rows of the data, and those without a key or a value gave the tensor no label.
        if unknown and (self.path or len(unknown) == len(spans)):
            raise InputError(unknown[0])
        if unknown:
            log.warning("passed over missing cells at %d unknown label(s), such as in %s", len(unknown), unknown[0])
        return [spans[field] for field in fields]


def read_listing(path: PathLike, labels: Labels) -> Listing:
    with blaming(path):
        listing = _read(path, labels)
        if not listing.numbers:
            raise InputError("it lists no cells")
    return listing


def listing_of(table: Any, labels: Labels) -> Listing:
    """Return what a pandas, Polars or Arrow table lists. Its fields mean what they would in a file."""
    frame, fields = Frame(table), {}
    with blaming(_TABLE):
        columns = _columns(labels, frame.names)
        if not columns:
            raise InputError(f"expected {_a_header(labels)}")
        for mode, (place, bin) in columns.items():
            column = as_plain_array(as_arrow(frame.names[place], frame[place]))
            fields[mode] = _in_bins(column, mode, bin, labels) if bin else label_of_each_row(column, mode)
        lengths = set(map(len, fields.values()))
        if len(lengths) > 1:
            raise InputError("the columns differ in length")
    return Listing(None, range(lengths.pop()), fields)


def _in_bins(column: Any, mode: str, bin: Binning, labels: Labels) -> list[str]:
    """Return the fields for an Arrow column of times. Timestamps that are all at midnight are dates, as in labels."""
    kept = labels.timekeeping_of(mode)
    if pa.types.is_timestamp(column.type):
        are_dates = not column.type.tz and pc.all(pc.equal(column, pc.floor_temporal(column, unit="day"))).as_py()
        if not are_dates:
            return list(bin_labels(column, mode, bin, kept))
        if kept.zone and not kept.is_local:
            raise InputError(
                f"the times for {mode!r} are all midnights, which may be days in {kept.zone} or times in UTC; "
                "make them dates, or give them their zone"
            )
    return in_bins(label_of_each_row(column, mode), mode, bin, kept)


def _columns(labels: Labels, names: Sequence[str]) -> dict[str, ModeColumn]:
    """Return the modes' columns. Others are passed over, unless a mode lacks one and would be taken whole."""
    columns = mode_columns(labels, names)
    if len(columns) < len(labels):
        try:
            refuse_unknown_names(labels, names, columns)
        except InputError as error:
            raise InputError(f"{error}; other columns are passed over only if every mode has one") from None
    return columns


def _read(path: PathLike, labels: Labels) -> Listing:
    data = whole(path)
    layout = layout_by_names(data, {*labels.names, *(column_and_bin(name)[0] for name in labels.names)})
    if not mode_columns(labels, layout.names):
        return _from_indices(path, data, labels)
    columns = _columns(labels, layout.names)
    first_mode = next((labels.mode(name) for name, column in columns.items() if column.position == 0), None)
    if first_mode is not None and not any(text.startswith("#") for text in labels[first_mode] or ()):
        first_mode = None
    rows = {number: fields for number, fields in layout.rows() if not _is_comment(fields[0], labels, first_mode)}
    width = 1 + max(column.position for column in columns.values())
    for number, row in rows.items():
        if len(row) < width or any(field and not name for field, name in zip_longest(row, layout.names)):
            raise InputError(f"line {number}: expected a field for each name {layout.width_shown}, found {row}")
    fields = {}
    for mode, (place, bin) in columns.items():
        typed = [row[place] for row in rows.values()]
        fields[mode] = in_bins(typed, mode, bin, labels.timekeeping_of(mode)) if bin else typed
    return Listing(path, list(rows), fields)


def _is_comment(field: str, labels: Labels, mode: int | None) -> bool:
    """Tell by a row's first field, given the `mode` that it belongs to if some of its labels begin with # too."""
    if not field.startswith("#"):
        return False
    if mode is None:
        return True
    return not field[1:2].strip() and labels.find(mode, field) is None


def _from_indices(path: PathLike, data: bytes, labels: Labels) -> Listing:
    """Read rows of indices, counted as the input counts them. They may end with a value, as a tensor's entries do."""
    order = len(labels)
    rows: dict[int, list[str]] = {}
    block, base = Block(data, 1), None
    if order > 1:  # or its first index would pass for ParTI's number of modes
        preamble, blocks = split_preamble(iter([Block(re.sub(rb"\r\n?", b"\n", data), 1)]))
        block, base = next(blocks), preamble.base
    heading: list[str] = []
    for number, line in enumerate(block.lines(), block.first_line):
        fields = WORD.findall(line.partition("#")[0])
        if fields and not rows and all(field.isidentifier() for field in fields):  # column names, or a title
            heading = fields
        elif fields:
            if len(fields) not in (order, order + 1):
                raise InputError(f"line {number}: expected {order} indices, or {_a_header(labels)}")
            if not rows:
                _refuse_doubtful(number, line, heading, len(fields), labels)
            rows[number] = fields
    by_mode = {name: [row[mode] for row in rows.values()] for mode, name in enumerate(labels.names)}
    return Listing(path, list(rows), by_mode, labels.base if base is None else base)


def _refuse_doubtful(number: int, line: str, heading: list[str], width: int, labels: Labels) -> None:
    """The first row, if its numbers may be something other than indices."""
    if len(heading) == width - 1 >= len(labels):
        raise InputError(f"line {number}: the first column has no name, so it may be row numbers; remove it")
    if not heading and width > 1 and line.strip() == ",".join(map(str, range(width))):
        raise InputError(f"line {number}: this may be column names; remove it, or separate its indices with blanks")
    for mode, texts in enumerate(labels):
        plain = map(str, range(labels.base, labels.base + labels.shape[mode]))
        if texts and texts[0].isdigit() and texts != tuple(plain):
            raise InputError(
                f"the labels of {labels.names[mode]} are numbers too, so the file needs {_a_header(labels)}"
            )


def _a_header(labels: Labels) -> str:
    return f"a header that names some of {', '.join(labels.names)}"


def _span(labels: Labels, mode: int, text: str, full_labels: FullLabels | None) -> tuple[int, int]:
    partly = full_labels is not None
    if full_labels and not labels.is_date(mode, text):
        text = full_labels.get((labels.names[mode], text), text)
    if labels.find(mode, text) is None:
        if text == ALL:
            return 0, labels.shape[mode]
        first, dots, last = map(str.strip, text.partition(TO))
        if dots:
            start, stop = labels.span(mode, first or None, last or None, may_be_empty=partly)
            if start < stop:
                ends = labels.text(mode, start), labels.text(mode, stop - 1)
                log.info("missing %s %s: %s to %s", labels.names[mode], text, *ends, extra={"transient": True})
            return start, stop
    try:
        return labels.matching(mode, text, may_be_absent=partly)
    except InputError:
        if partly:
            return 0, 0
        raise
