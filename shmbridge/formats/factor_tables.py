"""A model's factors as CSV files for a spreadsheet, with a row for each label."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.label_files import file_stem
from shmbridge.tensor.model import Model

_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?\Z)\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r\n]", re.IGNORECASE)


def save_factors(model: Model, folder: PathLike) -> None:
    """Write ``weights.csv``, and ``mode-1-NAME.csv`` and so on with a column for each component."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    labels, components = model.labels, range(1, model.rank + 1)
    _save(Path(folder, "weights.csv"), ["component", "weight"], zip(components, model.weights.tolist(), strict=True))
    for mode, factor in enumerate(model.factors):
        names = [_inert(labels.names[mode]), *(f"component {number}" for number in components)]
        rows = ([_inert(labels.text(mode, index)), *row.tolist()] for index, row in enumerate(factor))
        _save(Path(folder, f"{file_stem(labels, mode)}.csv"), names, rows)


def _inert(text: str) -> str:
    """An apostrophe keeps a spreadsheet from running it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _save(path: Path, names: list[str], rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as file:
        stream = io.TextIOWrapper(file, "utf-8-sig", newline="")  # the mark tells Excel that this is UTF-8
        writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(names)
        writer.writerows(rows)
        stream.detach()
