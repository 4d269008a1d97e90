"""The file that lists unknown cells and boxes by their labels or indices."""

import logging
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.tables.layout import layout_by_names
from shmbridge.formats.text.blocks import Block, blaming, whole
from shmbridge.formats.text.preamble import WORD, split_preamble
from shmbridge.tensor import Box, Labels, Missing
from shmbridge.tensor.labels.labels import loosely

log = logging.getLogger(__name__)

Row = tuple[int, dict[str, str]]  # a line's number, and its fields by the modes' names
FullLabels = Mapping[tuple[str, str], str]  # by a mode's name and the label's first word


class Listing(NamedTuple):
    """What a file says. Its fields are labels, or else indices that count from `base`."""

    path: PathLike
    rows: list[Row]
    base: int | None = None

    def full_labels(self, labels: Labels) -> dict[tuple[str, str], str]:
        """Return the label for each mode's name and field that gives only the label's first word."""
        fields = {field for _, row in self.rows for field in row.items()} if self.base is None else set()
        found = {}
        for name, text in fields:
            mode = labels.mode(name)
            label = labels.in_full(mode, text)
            if label != text and text != "*":
                found[name, text] = label
        return found

    def missing(self, labels: Labels, full_labels: FullLabels | None = None) -> Missing:
        """Return the cells that the rows name among these `labels`.

        A later round gives the `full_labels` of the first. Its rows may name what the tensor does not have, so no
        other first word finds a label.
        """
        by_index = self.base is not None and Labels(labels.shape, dict.fromkeys(labels.names), self.base)
        with blaming(self.path):
            return _from_rows(self.rows, by_index or labels, full_labels)


def read_listing(path: PathLike, labels: Labels) -> Listing:
    with blaming(path):
        rows, base = _read(path, labels)
        if not rows:
            raise InputError("it lists no cells")
    return Listing(path, rows, base)


def _read(path: PathLike, labels: Labels) -> tuple[list[Row], int | None]:
    layout = layout_by_names(data := whole(path), labels.names)
    if set(map(loosely, labels.names)).isdisjoint(map(loosely, layout.names)):
        return _from_indices(data, labels)
    named = {place: name for place, name in enumerate(layout.names) if name}
    modes = {place: labels.mode(name) for place, name in named.items()}
    has_hashes = 0 in modes and any(text.startswith("#") for text in labels[modes[0]] or ())
    rows = [
        (number, fields)
        for number, fields in layout.rows()
        if not fields[0].startswith("#")
        or (has_hashes and (fields[0][1:2].strip() or labels.find(modes[0], fields[0]) is not None))
    ]
    for number, fields in rows:
        if len(fields) <= max(modes) or any(field for place, field in enumerate(fields) if place not in modes):
            raise InputError(f"line {number}: expected a field for each name {layout.example}, found {fields}")
    return [(number, {labels.names[m]: fields[place] for place, m in modes.items()}) for number, fields in rows], None


def _from_indices(data: bytes, labels: Labels) -> tuple[list[Row], int]:
    """Rows of indices, counted as the input counts them. They may end with a value, as a tensor's entries do."""
    order = len(labels)
    rows: list[Row] = []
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
            rows.append((number, dict(zip(labels.names, fields, strict=False))))
    return rows, labels.base if base is None else base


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


def _from_rows(rows: list[Row], labels: Labels, full_labels: FullLabels | None) -> Missing:
    ranges = np.tile(np.array(Box.whole(labels.shape)), (len(rows), 1, 1))
    for name in rows[0][1]:
        mode, spans = labels.mode(name), dict[str, tuple[int, int]]()
        for number, fields in rows:
            if fields[name] not in spans:
                try:
                    spans[fields[name]] = _span(labels, mode, fields[name], full_labels)
                except InputError as error:
                    raise InputError(f"line {number}: {error}") from None
        ranges[:, mode] = [spans[fields[name]] for _, fields in rows]
    is_cell, is_here = (np.diff(ranges) == 1).all(axis=(1, 2)), (np.diff(ranges) > 0).all(axis=(1, 2))
    if not is_here.all():
        log.info("%d of the %d rows of missing cells are outside this round's tensor", (~is_here).sum(), len(rows))
    return Missing(ranges[is_cell, :, 0].T, ranges[is_here & ~is_cell])


def _span(labels: Labels, mode: int, text: str, full_labels: FullLabels | None) -> tuple[int, int]:
    partly = full_labels is not None
    if full_labels and not labels.is_date(mode, text):
        text = full_labels.get((labels.names[mode], text), text)
    if labels.find(mode, text) is None:
        if text == "*":
            return 0, labels.shape[mode]
        first, dots, last = map(str.strip, text.partition(".."))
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
