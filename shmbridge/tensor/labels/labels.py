"""Hold the names of modes and the labels of their indices, and find the indices that a user's labels mean."""

import json
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.tensor.boxes.box import Box, Shape, format_shape
from shmbridge.tensor.labels import numerals
from shmbridge.tensor.labels.order import Order, Texts
from shmbridge.tensor.labels.timekeeping import ByMode, Timekeeping, as_data, from_data

log = logging.getLogger(__name__)

MAX_LABEL = 1024  # characters in one label, as the protocol states
MIDNIGHT = " 00:00:00"  # a day with this ending is the same label as the bare day

_REPEATED = -1  # stands for the index of a text that occurs more than once

# For each mode its labels or None, either in order or under the names of the modes.
PerMode = Mapping[str, Iterable[Any] | None] | Iterable[Iterable[Any] | None]


class Labels:
    """A Labels holds the `names` of a tensor's modes, and for each mode a text for every index.

    ``labels[mode]``, by number or name, is the tuple of those texts, or None for a mode without labels. Such a mode
    shows its indices, counted from `base` as its file counted them. For each mode whose times were put in bins,
    `timekeeping` says under the mode's name how they were read.
    """

    def __init__(
        self, shape: Shape, per_mode: PerMode | None = None, base: int = 0, timekeeping: ByMode | None = None
    ) -> None:
        self.shape = shape
        self.base = base
        self.timekeeping = timekeeping or {}
        self.names: Texts
        if isinstance(per_mode, Mapping):
            lists = list(per_mode.values())
            self.names = checked_texts(per_mode)
        else:
            lists = [None] * len(shape) if per_mode is None else list(per_mode)
            self.names = default_names(len(lists))
        self._texts = tuple(None if texts is None else checked_texts(texts) for texts in lists)
        if len(lists) != len(shape):
            raise InputError(f"there are labels for {len(lists)} modes, but the shape is {format_shape(shape)}")
        for name, texts, length in zip(self.names, self._texts, shape, strict=True):
            if texts is not None and len(texts) != length:
                raise InputError(f"{name} has {length:,} indices, but {len(texts):,} labels")
        # These are filled for a mode when it is first searched.
        self._label_tables: dict[int, dict[str, int]] = {}
        self._first_word_tables: dict[int, dict[str, int]] = {}
        self._orders: dict[int, Order] = {}

    @classmethod
    def of(cls, shape: Shape, given: "Labels | PerMode | None", base: int = 0) -> "Labels":
        """Return the `given` labels, in whichever form, as those of a tensor with this `shape`.

        They may have been made for another shape, since procs that publish together may each know only their share's.
        """
        if not isinstance(given, Labels):
            return cls(shape, given, base)
        return given if given.shape == shape else given.with_texts(shape, given.by_name())

    @classmethod
    def from_json(cls, shape: Shape, text: bytes) -> Self:
        """Return the labels from which `json` made `text`, or refuse the text."""
        try:
            content = json.loads(text)
            per_mode = dict(content["modes"])
            return cls(shape, per_mode, int(content["base"]), from_data(content.get("timekeeping", {})))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(f"the labels are not valid: {error}") from None

    def json(self) -> bytes:
        """Return everything but the shape as JSON, which is how files and segments store labels."""
        content = {"base": self.base, "modes": list(self.by_name().items())}
        if self.timekeeping:
            content["timekeeping"] = as_data(self.timekeeping)
        return json.dumps(content).encode()

    def with_texts(self, shape: Shape, per_mode: PerMode) -> "Labels":
        """Return other labels with the same base and timekeeping."""
        return Labels(shape, per_mode, self.base, self.timekeeping)

    def timekeeping_of(self, mode: str) -> Timekeeping:
        """Return how the times of the mode with this name were read, or the defaults if nothing is recorded."""
        return self.timekeeping.get(mode, Timekeeping())

    def by_name(self) -> dict[str, Texts | None]:
        """Return the labels of each mode under its name."""
        return dict(zip(self.names, self._texts, strict=True))

    def __getitem__(self, mode: int | str) -> Texts | None:
        return self._texts[self._number(mode)]

    def __iter__(self) -> Iterator[Texts | None]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and self.names == other.names and self._texts == other._texts

    def __repr__(self) -> str:
        return f"<Labels of {', '.join(self.names)}>"

    @property
    def are_plain(self) -> bool:
        """Return whether no mode has a name of its own or any labels. The base may still be other than 0."""
        return self.names == default_names(len(self)) and not any(self._texts)

    def mode(self, name: str) -> int:
        """Return the number of the mode with this name."""
        return find_name(name, self.names, "mode")

    def mode_meant(self, mode: int | str) -> int:
        """Return the number of a mode that a user gave by its name, or by its number from 0.

        The number may be text, as on a command line, unless a mode has that very text as its name.
        """
        if isinstance(mode, str) and (mode in self.names or not mode.isdecimal()):
            return self.mode(mode)
        if not (isinstance(mode, str | int | np.integer) and 0 <= int(mode) < len(self)):
            raise InputError(f"a mode is a name, or a number from 0 to {len(self) - 1}; found {mode!r:.80}")
        return int(mode)

    def _number(self, mode: int | str) -> int:
        return self.mode(mode) if isinstance(mode, str) else mode

    def text(self, mode: int | str, index: int) -> str:
        """Return the label of an index. In a mode without labels, that is the index counted from the base."""
        texts = self[mode]
        return texts[index] if texts else str(index + self.base)

    def index(self, mode: int | str, label: Any) -> int:
        """Return the index of the label, or of the only one whose first word it is. Anything else is an error.

        So ``UA`` finds ``UA United Air Lines``. Where a miss is no error, use `find`: ``Guinea`` is not
        ``Guinea Bissau``.
        """
        mode = self._number(mode)
        text = as_text(label)
        (respelled,) = self.respelled(mode, [text])
        return self._required_index(mode, respelled, as_given=text)

    def _required_index(self, mode: int, text: str, as_given: str) -> int:
        """Return the index of the label that `text` is, or is short for. An error shows the text `as_given`."""
        index = self.find(mode, self.in_full(mode, text))
        if index is None:
            first = self.text(mode, 0)
            last = self.text(mode, self.shape[mode] - 1)
            raise InputError(
                f"{self.names[mode]} has no single label {as_given!r:.80}; "
                f"its labels run from {first!r:.40} to {last!r:.40}"
            )
        return index

    def indices(self, mode: int, labels: Any) -> NDArray[np.int64]:
        """Return the indices of exactly these labels, in their shape. One that is not there gets the mode's length.

        A label that occurs twice in the mode is refused. In a mode without labels, so is anything but one of its
        indices.
        """
        array = _as_label_array(labels)
        shape = array.shape
        of_cells: Any = slice(None)
        if array.dtype.kind in "iu":  # which numpy tells apart far sooner than their texts are made
            _, firsts, of_cells = np.unique(array.ravel(), return_index=True, return_inverse=True)
            order = np.argsort(firsts)  # An error is about the first that is wrong.
            array = array.ravel()[firsts[order]]
            of_cells = np.argsort(order)[of_cells]
        # Each distinct text is numbered when it first appears, and then looked up only once.
        numbers: dict[str, int] = defaultdict(lambda: len(numbers))
        given_texts = map(as_text, array.flat)
        numbered = np.fromiter(map(numbers.__getitem__, given_texts), np.int64, array.size)
        indices = np.array(self._indices_of(mode, list(numbers)), np.int64)
        return np.asarray(indices[numbered][of_cells]).reshape(shape)

    def _indices_of(self, mode: int, texts: list[str]) -> list[int]:
        """Do as `indices` does, for a list of distinct texts."""
        table = self._label_table(mode)
        as_written = [table.get(text, _REPEATED) for text in texts]
        if _REPEATED not in as_written:  # Each is a label, and occurs once.
            return as_written
        texts = self.respelled(mode, texts)
        absent: dict[str, None] = {}  # a set that keeps its order
        if self._texts[mode]:
            absent = dict.fromkeys(text for text in texts if not self._has(mode, text))
            self._warn_of_first_words(mode, absent)
        return [self.shape[mode] if text in absent else self._required_index(mode, text, text) for text in texts]

    def respelled(self, mode: int, texts: list[str]) -> list[str]:
        """Return the texts, with dates in ISO's form if they are not written like the mode's labels."""
        if all(self._has(mode, text) for text in texts):
            return texts
        example = self.timekeeping_of(self.names[mode]).example
        try:
            isos = self.order(mode).respelled(texts, example)
        except InputError as error:
            raise InputError(f"for {self.names[mode]}, {error}") from None
        return [isos.get(text, text) for text in texts]

    def find(self, mode: int | str, text: str) -> int | None:
        """Return the index of exactly this label, or None if it is absent or occurs more than once."""
        mode = self._number(mode)
        if self._texts[mode]:
            return self._look_up(self._label_table(mode), mode, text)
        number = numerals.plain(text)
        if number is None or not number.is_integer():
            return None
        index = int(number) - self.base
        return index if 0 <= index < self.shape[mode] else None

    def in_full(self, mode: int, text: str) -> str:
        """Return the only label whose first word is `text`. A label, and any other text, stays as it is."""
        if self._has(mode, text):
            return text
        index = self._look_up(self._first_word_table(mode), mode, text)
        return text if index is None else self.text(mode, index)

    def _has(self, mode: int, text: str) -> bool:
        """Return whether the text is a label of the mode, once or more often."""
        table = self._label_table(mode)
        return text in table or self.key(mode, text) in table

    def _look_up(self, table: dict[str, int], mode: int, text: str) -> int | None:
        """Return the index that `table` has for the text, or failing that for its `key`, unless it has several."""
        index = table[text] if text in table else table.get(self.key(mode, text))
        return None if index == _REPEATED else index

    def _label_table(self, mode: int) -> dict[str, int]:
        """Return the index of each label, both under its text and under its `key`."""
        if mode not in self._label_tables:
            texts = self._texts[mode] or ()
            keys = (self.key(mode, text) for text in texts)
            self._label_tables[mode] = _index_table(keys) | _index_table(texts)
        return self._label_tables[mode]

    def _first_word_table(self, mode: int) -> dict[str, int]:
        """Return the index of each label under its first word."""
        if mode not in self._first_word_tables:
            texts = self._texts[mode] or ()
            self._first_word_tables[mode] = _index_table(text.partition(" ")[0] for text in texts)
        return self._first_word_tables[mode]

    def _warn_of_first_words(self, mode: int, absent: Iterable[str]) -> None:
        """Warn of the first of the `absent` texts that may have been meant as short for a label."""
        for text in absent:
            label = self.in_full(mode, text)
            if label != text:
                name = printable(self.names[mode])
                log.warning("%s has no label %.80r; if %.80r is meant, give it in full", name, text, label)
                return

    def span(self, mode: int | str, first: Any, last: Any, may_be_empty: bool = False) -> tuple[int, int]:
        """Return the half-open range of indices from the `first` label to the `last`, both included.

        None leaves an end open. Among sorted labels, an end need only look like a label or like the start of one:
        ``2013-09`` is all of September.
        """
        mode = self._number(mode)
        if doubt := self.order(mode).doubt:
            raise InputError(f"{self.names[mode]} has no ranges: {doubt}")
        ends = self.respelled(mode, [as_text(end) for end in (first, last) if end is not None])
        start, stop = 0, self.shape[mode]
        if first is not None:
            start, _ = self._span_of(mode, ends[0])
        if last is not None:
            _, stop = self._span_of(mode, ends[-1])
        if start >= stop and not may_be_empty:
            raise InputError(f"{self.names[mode]} has no labels from {first!r:.80} to {last!r:.80}")
        return start, stop

    def matching(self, mode: int, label: Any, may_be_absent: bool = False) -> tuple[int, int]:
        """Return the half-open range of indices of one label, or of the dates and times within the date that it names.

        A label that `may_be_absent` must match exactly, and otherwise gets an empty range.
        """
        (text,) = self.respelled(mode, [as_text(label)])
        if self.is_date(mode, text):
            start, stop = self._span_of(mode, text)
            if start < stop:
                return start, stop
        index = self.find(mode, text) if may_be_absent else self.index(mode, text)
        return (0, 0) if index is None else (index, index + 1)

    def _span_of(self, mode: int, text: str) -> tuple[int, int]:
        """Return the half-open range of indices that a text stands for, or refuse it.

        A date stands for all the times within it, even if it is a label too. Any other label stands for itself. A text
        that is no label stands for the sorted labels that begin with it.
        """
        index = self.find(mode, self.in_full(mode, text))
        if index is None or self.is_date(mode, text):
            span = self.order(mode).span(text)
            if span is not None:
                start, stop = span
                if index is None or start <= index < stop:
                    return span
                return index, index + 1
        index = self.index(mode, text)
        return index, index + 1

    def is_date(self, mode: int, text: str) -> bool:
        """Return whether the text is a date or a time, either in ISO's form or written like the mode's labels."""
        return self.order(mode).is_date(text)

    def order(self, mode: int) -> Order:
        """Return what is known of the order of the mode's labels."""
        if mode not in self._orders:
            self._orders[mode] = Order(self._texts[mode] or ())
        return self._orders[mode]

    def key(self, mode: int, text: str) -> str:
        """Return a text that is the same for every way to write one label of the mode."""
        in_iso = self.order(mode).in_iso(text)
        return composed(in_iso).strip().removesuffix(MIDNIGHT)

    def box(self, by_name: Mapping[str, Any] | None = None, /, **more: Any) -> Box:
        """Return the box of the cells that have one label, or lie in a ``(first, last)`` range, in each named mode.

        The modes are named by keywords, or by the keys of a dict. The box spans all others.
        """
        box = Box.whole(self.shape)
        for name, wanted in {**(by_name or {}), **more}.items():
            mode = self.mode(name)
            is_range = isinstance(wanted, tuple) and len(wanted) == 2
            start, stop = self.span(mode, *wanted) if is_range else self.matching(mode, wanted)
            box = box.with_range(mode, start, stop)
        return box

    def is_ordered(self, mode: int) -> bool:
        """Return whether neighbouring indices of the mode are related, as times are. Plain indices are taken to be."""
        return not self._texts[mode] or self.order(mode).is_a_scale


def unpadded(given: Any) -> NDArray[Any]:
    """Return `given` as an array. A list of texts becomes objects, or numpy would pad them all to the longest."""
    is_list_of_texts = isinstance(given, list | tuple) and len(given) > 0 and type(given[0]) is str
    return np.asarray(given, object if is_list_of_texts else None)


def _as_label_array(labels: Any) -> NDArray[Any]:
    """Return labels as an array. A data frame's column of times becomes objects, or numpy would drop its time zone."""
    is_column = hasattr(labels, "to_list") or hasattr(labels, "to_pylist")
    if is_column and np.asarray(labels).dtype.kind in "mM":
        times = labels.to_list() if hasattr(labels, "to_list") else labels.to_pylist()
        return np.array(times, object)
    return unpadded(labels)


def default_names(order: int) -> Texts:
    """Return the names of so many modes that have none of their own."""
    return tuple(f"mode {mode}" for mode in range(order))


def find_name(wanted: str, names: Iterable[str], what: str) -> int:
    """Return the position of `wanted` among `names`, or refuse it. The message calls each of them a `what`.

    Letter case and the blanks around a name count only where they tell two names apart.
    """
    names = list(names)
    found = [position for position, name in enumerate(names) if name == wanted]
    if not found:
        found = [position for position, name in enumerate(names) if loosely(name) == loosely(wanted)]
    if len(found) != 1:
        problem = f"{len(found)} {what}s are" if found else f"no {what} is"
        raise InputError(f"{problem} called {wanted!r:.80}; the {what}s are {', '.join(map(repr, names)):.400}")
    return found[0]


def printable(text: str) -> str:
    """Return a user's text with its unprintable characters escaped, so that no control sequence reaches a terminal."""
    return "".join(char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text)


def loosely(name: str) -> str:
    """Return a form of the name for comparisons that ignore letter case and the blanks around it."""
    return name.strip().casefold()


def without_midnights(texts: list[str]) -> list[str]:
    """Return times as bare days if all are at midnight, and otherwise as they are. Empty texts do not count."""
    are_days = all(text.endswith(MIDNIGHT) for text in texts if text)
    return [text.removesuffix(MIDNIGHT) for text in texts] if are_days else texts


def as_text(value: Any) -> str:
    """Return a value as a table would show it. So 5.0 is ``5``, since pandas makes floats of integers beside a gap."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    return str(value)


def composed(text: str) -> str:
    """Return Unicode's composed form of the text, in which é is one character, and never an e with an accent."""
    return unicodedata.normalize("NFC", text)


def _index_table(texts: Iterable[str]) -> dict[str, int]:
    """Return the index of each text, or `_REPEATED` for one that occurs more than once."""
    table: dict[str, int] = {}
    for index, text in enumerate(texts):
        table[text] = _REPEATED if text in table else index
    return table


def checked_texts(values: Iterable[Any]) -> Texts:
    """Return the labels of one mode as texts. Refuse any that is too long or holds a NUL."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"a mode's labels are a list with one per index, or None; found {values!r:.80}")
    texts = tuple(values)
    if set(map(type, texts)) != {str}:
        texts = tuple(map(as_text, texts))
    if max(map(len, texts), default=0) > MAX_LABEL or "\0" in "".join(texts):
        wrong = next(text for text in texts if len(text) > MAX_LABEL or "\0" in text)
        raise InputError(f"a label has at most {MAX_LABEL:,} characters and no NUL, found {wrong!r:.80}")
    return texts
