"""Pick the largest entries of a factor's column, which tell people what the column stands for."""

from typing import TypedDict

import numpy as np

from shmbridge.tensor import Fitted, Matrix

# An entry is left out if the largest is this many times its size or more. Beside that one it would only be noise.
_NEGLIGIBLE_RATIO = 100


class Entry(TypedDict):
    """An Entry is a value in a factor's column with the label of its row, as `show` writes it in JSON."""

    label: str
    value: float


def largest_indices(column: Matrix, count: int) -> list[int]:
    """Return the indices of up to `count` entries that are largest in size, largest first, without negligible ones."""
    sizes = np.abs(column)
    negligible = sizes.max(initial=0) / _NEGLIGIBLE_RATIO
    candidates = np.argsort(-sizes, kind="stable")[:count].tolist()
    return [index for index in candidates if sizes[index] > negligible]


def largest_entries(model: Fitted, mode: int, column: int, count: int) -> list[Entry]:
    """Return the entries at the `largest_indices` of one column of one factor."""
    values = model.factors[mode][:, column]
    return [
        Entry(label=model.labels.text(mode, index), value=float(values[index]))
        for index in largest_indices(values, count)
    ]


def entries_in_words(entries: list[Entry]) -> str:
    """Return entries as text, such as "UA (0.71), DL (0.52)"."""
    return ", ".join(f"{entry['label']} ({entry['value']:.2g})" for entry in entries)
