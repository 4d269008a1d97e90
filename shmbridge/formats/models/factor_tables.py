"""A model's factors as CSV files for a spreadsheet, with a row for each label."""

import csv
import io
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.families import FAMILIES, family_of
from shmbridge.formats.models.model_file import as_model
from shmbridge.formats.sidecars import stem_for
from shmbridge.tensor import Fitted
from shmbridge.tensor.labels.labels import MAX_LABEL

_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?\Z)\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r\n]", re.IGNORECASE)
_TABLE_NAME = re.compile(r"mode-([1-9]\d?)(?:-.*)?|weights|core|offsets")
_FACTOR_START = re.compile(rf'\ufeff"((?:[^"]|"")*)","(?:{"|".join(family.column for family in FAMILIES)}) 1"')
_OTHER_STARTS = {
    "weights": '\ufeff"component","weight"\r\n',
    "core": '\ufeff"vector of mode 1",',
    "offsets": '\ufeff"offset",',
}


def save_factors(model: Fitted, folder: PathLike) -> None:
    """Write ``mode-1-NAME.csv`` and so on, with a factor each, and the family's own, such as ``weights.csv``.

    Those that an earlier model left in the folder are removed.
    """
    model = as_model(model)
    tables = table_paths(model, folder)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    labels, family = model.labels, family_of(model)
    for path, table in zip(tables[len(labels) :], family.tables(model).values(), strict=True):
        _save(path, ([_inert(cell) if isinstance(cell, str) else cell for cell in row] for row in table))
    for mode, factor in enumerate(model.factors):
        names = [_inert(labels.names[mode]), *(f"{family.column} {column + 1}" for column in range(factor.shape[1]))]
        rows = ([_inert(labels.text(mode, index)), *row.tolist()] for index, row in enumerate(factor))
        _save(tables[mode], chain([names], rows))
    for earlier in set(filter(_is_our_table, Path(folder).glob("*.csv"))).difference(tables):
        earlier.unlink()


def table_paths(model: Fitted, folder: PathLike) -> list[Path]:
    stems = [stem_for(name, mode) for mode, name in enumerate(model.labels.names)]
    return [Path(folder, f"{stem}.csv") for stem in [*stems, *family_of(model).tables(model)]]


def _is_our_table(path: Path) -> bool:
    """By its name and its first line together, so that a user's copy or own file stays."""
    with suppress(OSError, InputError):
        if (place := _TABLE_NAME.fullmatch(path.stem)) and path.is_file():
            with path.open("rb") as file:
                start = file.read(8 * MAX_LABEL).decode(errors="replace")
            if not place[1]:
                return start.startswith(_OTHER_STARTS[path.stem])
            if match := _FACTOR_START.match(start):
                name = match[1].replace('""', '"')
                return path.stem in (stem_for(text, int(place[1]) - 1) for text in (name, name.removeprefix("'")))
    return False


def _inert(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _save(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as file:
        stream = io.TextIOWrapper(file, "utf-8-sig", newline="")  # the mark tells Excel that this is UTF-8
        csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        stream.detach()
