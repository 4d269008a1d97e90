"""Save a model's factors as CSV files for a spreadsheet, with a row for each label."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.families import FAMILIES, family_of
from shmbridge.formats.models.model_file import as_model
from shmbridge.formats.sidecars import stem_for
from shmbridge.tensor import Fitted
from shmbridge.tensor.labels.labels import MAX_LABEL

# A spreadsheet would run a text that begins like this as a formula.
_FORMULA = re.compile(
    r"""
      (?! [-+]? [\d.]+ (e[-+]?\d+)? \Z )     # A plain number is harmless, although it may have a sign.
      \s* [-+=@\uff0b\uff0d\uff1d\uff20]     # The signs that begin a formula also count in their full-width forms.
    | [\t\r\n]
    """,
    re.IGNORECASE | re.VERBOSE,
)

# The following recognise the tables that `save_factors` wrote, by their names and by how they begin.
_FACTOR_STEM = re.compile(r"mode-(?P<number>[1-9]\d?)(?:-.*)?")
_COLUMN_WORDS = "|".join(family.column for family in FAMILIES)
_FACTOR_START = re.compile(rf'\ufeff"(?P<mode_name>(?:[^"]|"")*)","(?:{_COLUMN_WORDS}) 1"')
_OTHER_STARTS = {
    "weights": '\ufeff"component","weight"\r\n',
    "core": '\ufeff"vector of mode 1",',
    "offsets": '\ufeff"offset",',
}
# This many bytes hold such a beginning, even with the longest name of a mode in characters of four bytes.
_START_BYTES = 8 * MAX_LABEL


def save_factors(model: Fitted, folder: PathLike) -> None:
    """Save a model as CSV files in a `folder`, which is made if it does not exist.

    Each factor gets a file, such as ``mode-1-date.csv``, with a row for each label and a column for each component.
    A CP model also gets ``weights.csv`` and any ``offsets.csv``, and a Tucker model gets ``core.csv``. The files are
    UTF-8 with a byte order mark. A label that a spreadsheet would run as a formula gets an apostrophe before it.

    Tables that an earlier model left in the folder are removed. Other files stay.
    """
    model = as_model(model)
    paths = table_paths(model, folder)
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    order = len(model.labels)
    for path, table in zip(paths[order:], family_of(model).tables(model).values(), strict=True):
        _save(path, map(_without_formulas, table))
    for mode, path in enumerate(paths[:order]):
        _save(path, _factor_rows(model, mode))
    for path in list(Path(folder).glob("*.csv")):
        if path not in paths and _is_our_table(path):
            path.unlink()


def table_paths(model: Fitted, folder: PathLike) -> list[Path]:
    """Return the files that `save_factors` writes: one for each mode in turn, and then the family's own tables."""
    stems = [stem_for(name, mode) for mode, name in enumerate(model.labels.names)]
    stems += family_of(model).tables(model).keys()
    return [Path(folder, f"{stem}.csv") for stem in stems]


def _factor_rows(model: Fitted, mode: int) -> Iterator[list[object]]:
    """Yield a header, and then each row of a factor after its label."""
    factor = model.factors[mode]
    word = family_of(model).column
    titles = [f"{word} {column + 1}" for column in range(factor.shape[1])]
    yield [_without_formula(model.labels.names[mode]), *titles]
    for index, row in enumerate(factor):
        yield [_without_formula(model.labels.text(mode, index)), *row.tolist()]


def _is_our_table(path: Path) -> bool:
    """Tell whether `save_factors` wrote a file. Its name and its header must agree, so that a user's copy stays."""
    factor_stem = _FACTOR_STEM.fullmatch(path.stem)
    if not factor_stem:
        return path.stem in _OTHER_STARTS and _start_of(path).startswith(_OTHER_STARTS[path.stem])
    header = _FACTOR_START.match(_start_of(path))
    if not header:
        return False
    mode = int(factor_stem["number"]) - 1
    name = header["mode_name"].replace('""', '"')
    possible_names = name, name.removeprefix("'")  # the apostrophe may be that of `_without_formula`
    try:
        return any(path.stem == stem_for(possible, mode) for possible in possible_names)
    except InputError:
        return False


def _start_of(path: Path) -> str:
    """Return the text at the start of a file, or nothing if it is not a plain file that can be read."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return file.read(_START_BYTES).decode(errors="replace")
    except OSError:
        return ""


def _without_formulas(row: Iterable[object]) -> list[object]:
    return [_without_formula(cell) if isinstance(cell, str) else cell for cell in row]


def _without_formula(text: str) -> str:
    """Return the text with an apostrophe before it, if a spreadsheet would otherwise run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _save(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as file:
        stream = io.TextIOWrapper(file, "utf-8-sig", newline="")  # the byte order mark tells Excel that this is UTF-8
        csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        stream.detach()  # this flushes the text, and leaves the file for `replacing` to close
