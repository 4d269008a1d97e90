"""What a tensor's modes and indices are called."""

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
from shmbridge.tensor.labels import dates, numerals
from shmbridge.tensor.labels.order import Order, Texts
from shmbridge.tensor.labels.timekeeping import ByMode, Timekeeping, as_data, from_data

log = logging.getLogger(__name__)

MAX_LABEL = 1024  # characters
MIDNIGHT = " 00:00:00"

PerMode = Mapping[str, Iterable[Any] | None] | Iterable[Iterable[Any] | None]


class Labels:
    """``labels[mode]``, by number or name, is a tuple with one text per index, or None for a mode without labels.

    Such a mode shows its indices, counted from `base` as its file counted them. `timekeeping` says, by the
    name of a mode in bins, how its times were read.
    """

    def __init__(
        self, shape: Shape, per_mode: PerMode | None = None, base: int = 0, timekeeping: ByMode | None = None
    ) -> None:
        self.shape = shape
        self.base = base
        self.timekeeping = timekeeping or {}
        given = [None] * len(shape) if per_mode is None else per_mode
        lists = list(given.values() if isinstance(given, Mapping) else given)
        self.names: Texts = checked_texts(given) if isinstance(given, Mapping) else default_names(len(lists))
        self._texts = tuple(None if texts is None else checked_texts(texts) for texts in lists)
        self._places: dict[int, dict[str, int]] = {}
        self._first_words: dict[int, dict[str, int]] = {}
        self._orders: dict[int, Order] = {}
        if len(lists) != len(shape):
            raise InputError(f"there are labels for {len(lists)} modes, but the shape is {format_shape(shape)}")
        for name, texts, length in zip(self.names, self._texts, shape, strict=True):
            if texts is not None and len(texts) != length:
                raise InputError(f"{name} has {length:,} indices, but {len(texts):,} labels")

    @classmethod
    def of(cls, shape: Shape, given: "Labels | PerMode | None", base: int = 0) -> "Labels":
        """Procs that publish together may each know only their own share's shape."""
        if not isinstance(given, Labels):
            return cls(shape, given, base)
        return given if given.shape == shape else given.with_texts(shape, given.by_name())

    @classmethod
    def from_json(cls, shape: Shape, text: bytes) -> Self:
        try:
            content = json.loads(text)
            return cls(shape, dict(content["modes"]), int(content["base"]), from_data(content.get("timekeeping", {})))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(f"the labels are not valid: {error}") from None

    def json(self) -> bytes:
        content = {"base": self.base, "modes": list(self.by_name().items())}
        if self.timekeeping:
            content["timekeeping"] = as_data(self.timekeeping)
        return json.dumps(content).encode()

    def with_texts(self, shape: Shape, per_mode: PerMode) -> "Labels":
        """Return other labels with the same base and timekeeping."""
        return Labels(shape, per_mode, self.base, self.timekeeping)

    def timekeeping_of(self, mode: str) -> Timekeeping:
        return self.timekeeping.get(mode, Timekeeping())

    def by_name(self) -> dict[str, Texts | None]:
        return dict(zip(self.names, self._texts, strict=True))

    def __getitem__(self, mode: int | str) -> Texts | None:
        return self._texts[self._number(mode)]

    def __iter__(self) -> Iterator[Texts | None]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels) and (self.names, self._texts) == (other.names, other._texts)

    def __repr__(self) -> str:
        return f"<Labels of {', '.join(self.names)}>"

    @property
    def are_plain(self) -> bool:
        """Whether they say nothing but, perhaps, the base."""
        return self.names == default_names(len(self)) and not any(self._texts)

    def mode(self, name: str) -> int:
        return find_name(name, self.names, "mode")

    def mode_meant(self, mode: int | str) -> int:
        """By its name, or by its number from 0, which a command line gives as text."""
        if isinstance(mode, str) and not (mode.isdecimal() and mode not in self.names):
            return self.mode(mode)
        if not (isinstance(mode, str | int | np.integer) and 0 <= int(mode) < len(self)):
            raise InputError(f"a mode is a name, or a number from 0 to {len(self) - 1}; found {mode!r:.80}")
        return int(mode)

    def _number(self, mode: int | str) -> int:
        return self.mode(mode) if isinstance(mode, str) else mode

    def text(self, mode: int | str, index: int) -> str:
        texts = self[mode]
        return texts[index] if texts else str(index + self.base)

    def index(self, mode: int | str, label: Any) -> int:
        """Return the index of the label, or of the only one whose first word it is. Anything else is an error.

        So ``UA`` finds ``UA United Air Lines``. Where a miss is no error, use `find`: ``Guinea`` is not
        ``Guinea Bissau``.
        """
        mode, text = self._number(mode), as_text(label)
        return self._index(mode, self.respelled(mode, [text])[0], text)

    def _index(self, mode: int, respelled: str, text: str) -> int:
        index = self.find(mode, self.in_full(mode, respelled))
        if index is None:
            shown = f"{self.text(mode, 0)!r:.40} to {self.text(mode, self.shape[mode] - 1)!r:.40}"
            raise InputError(f"{self.names[mode]} has no single label {text!r:.80}; its labels run from {shown}")
        return index

    def indices(self, mode: int, labels: Any) -> NDArray[np.int64]:
        """Return the indices of exactly these labels. One that is not there gets the mode's length.

        A label that occurs twice is refused. So is any stranger to a mode without labels, where it is an index out of
        range.
        """
        is_column = hasattr(labels, "to_list") or hasattr(labels, "to_pylist")  # numpy would drop a time zone
        array = _objects(labels) if is_column and np.asarray(labels).dtype.kind in "mM" else unpadded(labels)
        codes: dict[str, int] = defaultdict(lambda: len(codes))
        places = np.fromiter(map(codes.__getitem__, map(as_text, array.flat)), np.int64, array.size)
        texts = self.respelled(mode, list(codes))
        unseen = dict.fromkeys(text for text in texts if self._texts[mode] and not self._has(mode, text))
        self._warn_of_first_words(mode, unseen)
        found = np.array(
            [self.shape[mode] if text in unseen else self._index(mode, text, text) for text in texts], np.int64
        )
        return found[places].reshape(array.shape)

    def respelled(self, mode: int, texts: list[str]) -> list[str]:
        """Return the texts, with dates in ISO's form if they are not written like the labels."""
        if all(self._has(mode, text) for text in texts):
            return texts
        try:
            isos = self.order(mode).respelled(texts, self.timekeeping_of(self.names[mode]).example)
        except InputError as error:
            raise InputError(f"for {self.names[mode]}, {error}") from None
        return [isos.get(text, text) for text in texts]

    def find(self, mode: int | str, text: str) -> int | None:
        """Return the index of exactly this label, or None if it does not occur once."""
        mode = self._number(mode)
        if not self._texts[mode]:
            number = numerals.plain(text)
            index = int(number) - self.base if number is not None and number.is_integer() else -1
            return index if 0 <= index < self.shape[mode] else None
        places = self._places_in(mode)
        index = places[text] if text in places else places.get(self.key(mode, text), -1)
        return index if index >= 0 else None

    def in_full(self, mode: int, text: str) -> str:
        """Return the only label whose first word is `text`. A label, and any other text, stays as it is."""
        if self._has(mode, text):
            return text
        if mode not in self._first_words:
            self._first_words[mode] = _sole_places(label.partition(" ")[0] for label in self._texts[mode] or ())
        places = self._first_words[mode]
        index = places[text] if text in places else places.get(self.key(mode, text), -1)
        return self.text(mode, index) if index >= 0 else text

    def _has(self, mode: int, text: str) -> bool:
        places = self._places_in(mode)
        return text in places or self.key(mode, text) in places

    def _places_in(self, mode: int) -> dict[str, int]:
        if mode not in self._places:
            texts = self._texts[mode] or ()
            self._places[mode] = _sole_places(self.key(mode, label) for label in texts) | _sole_places(texts)
        return self._places[mode]

    def _warn_of_first_words(self, mode: int, unseen: Iterable[str]) -> None:
        """Name one of the `unseen` texts that may have been meant as short for a label."""
        for text in unseen:
            label = self.in_full(mode, text)
            if label != text:
                name = printable(self.names[mode])
                log.warning("%s has no label %.80r; if %.80r is meant, give it in full", name, text, label)
                return

    def span(self, mode: int | str, first: Any, last: Any, may_be_empty: bool = False) -> tuple[int, int]:
        """Return the half-open indices from one label to another; None leaves an end open.

        Among sorted labels, an end need only look like one or like the start of one: ``2013-09`` is all September.
        """
        mode = self._number(mode)
        if doubt := self.order(mode).doubt:
            raise InputError(f"{self.names[mode]} has no ranges: {doubt}")
        ends = self.respelled(mode, [as_text(end) for end in (first, last) if end is not None])
        start = 0 if first is None else self._place(mode, ends[0])[0]
        stop = self.shape[mode] if last is None else self._place(mode, ends[-1])[1]
        if start >= stop and not may_be_empty:
            raise InputError(f"{self.names[mode]} has no labels from {first!r:.80} to {last!r:.80}")
        return start, stop

    def matching(self, mode: int, label: Any, may_be_absent: bool = False) -> tuple[int, int]:
        """Return the half-open indices of one label, or of the dates and times within the one that it names.

        A label that `may_be_absent` must match exactly, and otherwise has no indices.
        """
        text = self.respelled(mode, [as_text(label)])[0]
        if self.is_date(mode, text):
            start, stop = self._place(mode, text)
            if start < stop:
                return start, stop
        index = self.find(mode, text) if may_be_absent else self.index(mode, text)
        return (0, 0) if index is None else (index, index + 1)

    def _place(self, mode: int, text: str) -> tuple[int, int]:
        """A date stands for the times within it, even if it is a label too."""
        index = self.find(mode, self.in_full(mode, text))
        if (index is None or self.is_date(mode, text)) and (span := self.order(mode).span(text)):
            return span if index is None or span[0] <= index < span[1] else (index, index + 1)
        return (index := self.index(mode, text)), index + 1

    def is_date(self, mode: int, text: str) -> bool:
        return bool(dates.ISO.match(self.order(mode).in_iso(text)))

    def order(self, mode: int) -> Order:
        if mode not in self._orders:
            self._orders[mode] = Order(self._texts[mode] or ())
        return self._orders[mode]

    def key(self, mode: int, text: str) -> str:
        """The same for every way to write one label."""
        return composed(self.order(mode).in_iso(text)).strip().removesuffix(MIDNIGHT)

    def box(self, by_name: Mapping[str, Any] | None = None, /, **more: Any) -> Box:
        """The cells with a label, or within a ``(first, last)`` pair of labels, in each named mode."""
        box = Box.whole(self.shape)
        for name, wanted in {**(by_name or {}), **more}.items():
            mode = self.mode(name)
            is_pair = isinstance(wanted, tuple) and len(wanted) == 2
            box = box.narrowed(mode, *(self.span(mode, *wanted) if is_pair else self.matching(mode, wanted)))
        return box

    def is_ordered(self, mode: int) -> bool:
        """Whether neighbours are related, as plain indices are."""
        return not self._texts[mode] or self.order(mode).is_a_scale


def unpadded(given: Any) -> NDArray[Any]:
    """As an array, in which a list of texts is not padded to its longest."""
    return np.asarray(given, object if isinstance(given, list | tuple) and given and type(given[0]) is str else None)


def _objects(column: Any) -> NDArray[Any]:
    return np.array(column.to_list() if hasattr(column, "to_list") else column.to_pylist(), object)


def default_names(order: int) -> Texts:
    return tuple(f"mode {mode}" for mode in range(order))


def find_name(wanted: str, names: Iterable[str], what: str) -> int:
    """Letter case and the blanks around a name count only where they tell two apart."""
    names = list(names)
    exact = [place for place, name in enumerate(names) if name == wanted]
    found = exact or [place for place, name in enumerate(names) if loosely(name) == loosely(wanted)]
    if len(found) != 1:
        problem = f"{len(found)} {what}s are" if found else f"no {what} is"
        raise InputError(f"{problem} called {wanted!r:.80}; the {what}s are {', '.join(map(repr, names)):.400}")
    return found[0]


def printable(text: str) -> str:
    """Users' text stays text: no escape sequence reaches a terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def loosely(name: str) -> str:
    return name.strip().casefold()


def without_midnights(texts: list[str]) -> list[str]:
    """Times that are all at midnight are dates. An empty text is no time."""
    are_dates = all(text.endswith(MIDNIGHT) for text in texts if text)
    return [text.removesuffix(MIDNIGHT) for text in texts] if are_dates else texts


def as_text(value: Any) -> str:
    """As a table would show it: 5.0, which pandas makes of 5 beside a gap, is ``5``."""
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def composed(text: str) -> str:
    """One spelling for texts that look alike: é is also written as e and an accent."""
    return unicodedata.normalize("NFC", text)


def _sole_places(texts: Iterable[str]) -> dict[str, int]:
    """With -1 for a text that occurs twice."""
    places: dict[str, int] = {}
    for place, text in enumerate(texts):
        places[text] = -1 if text in places else place
    return places


def checked_texts(values: Iterable[Any]) -> Texts:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"a mode's labels are a list with one per index, or None; found {values!r:.80}")
    texts = tuple(value if type(value) is str else as_text(value) for value in values)
    for text in texts:
        if len(text) > MAX_LABEL or "\0" in text:
            raise InputError(f"a label has at most {MAX_LABEL:,} characters and no NUL, found {text!r:.80}")
    return texts
