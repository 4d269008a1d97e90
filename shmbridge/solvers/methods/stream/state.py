"""All that a stream remembers. It changes only by records, so that replaying them gives the same state."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.solvers.methods.stream.catalogue import Catalogue
from shmbridge.solvers.methods.stream.folding import Folded, Summary
from shmbridge.solvers.methods.stream.pieces import Listed
from shmbridge.solvers.methods.stream.records import Record, decoded
from shmbridge.solvers.methods.stream.scoring import RECENT, Measures, rescaled
from shmbridge.solvers.methods.stream.step import Totals
from shmbridge.solvers.methods.stream.step_rows import StepRows
from shmbridge.solvers.methods.stream.versions import VERSION, migrated
from shmbridge.tensor import Matrix

_FACTS = (
    "settings",
    "base",
    "timekeeping",
    "scale",
    "step_name",
    "run",
    "pushes",
    "is_repeating",
    "weight",
    "loss",
    "entries",
    "is_dense",
)
_BY_STEP = "labels", "marks", "fingerprints", "are_single", "scores", "skipped"


class State:
    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}  # that shape it
        self.base, self.scale = 0, 0.0  # the scale is 0 until a step is not all zeros
        self.timekeeping: dict[str, Any] = {}  # of the labels, as data
        self.step_name: str | None = None
        self.run, self.pushes = "", 0  # the producer, and how many of its steps are dealt with
        self.is_repeating = False  # while its steps are those that an earlier producer gave too
        self.entries, self.is_dense = 0, False
        self.weight, self.loss = 0.0, 0.0  # of the steps that were folded: their magnitudes as remembered
        self.totals = Totals()
        self.catalogues: list[Catalogue] = []
        self.summary, self.rows = Summary.empty(0), StepRows()
        self.labels: list[str | None] = []  # of the steps that were taken, as are the next four
        self.marks: list[float] = []
        self.fingerprints: list[float | None] = []
        self.are_single: list[bool | None] = []  # whether float32 holds all of their values
        self.scores: list[float | None] = []
        self.skipped: list[int] = []
        self.measures = np.zeros((0, len(Measures._fields)))  # of the recent steps that met a model
        self.recent_rows = np.zeros((0, 0))  # of the recent steps, waiting or not. They follow from the rest
        self.waiting: list[Record] = []  # small steps, until there are enough to fold
        self.waiting_entries, self.waiting_weight = 0, 0.0

    @classmethod
    def of(cls, data: bytes) -> "State":
        state = cls()
        try:
            for record in migrated(decoded(data)):
                state.apply(record)
            coords = state.window()[0].coords if state.waiting else np.zeros((0, len(state.lengths) + 1))
            if not ((coords >= 0) & (coords < [len(state.waiting), *state.lengths])).all():  # kernels check nothing
                raise ValueError("a cell is out of range")
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"the state of the stream is not valid: {error}") from None
        return state

    @property
    def lengths(self) -> list[int]:
        return [catalogue.row_count for catalogue in self.catalogues]

    @property
    def count(self) -> int:
        """Of the steps, skipped ones included."""
        return len(self.labels) + len(self.skipped)

    def window(self) -> tuple[Listed, Matrix]:
        """The steps that wait, and their rows."""
        steps = [Listed(step["coords"], step["values"], step.get("weights")) for step in self.waiting]
        cells = Listed.joined(steps)
        cells.coords[:, 0] = np.repeat(np.arange(len(steps)), [step.values.size for step in steps])
        return cells, np.vstack([step["row"] for step in self.waiting])

    def apply(self, record: Record) -> None:
        vars(self).update((name, record[name]) for name in _FACTS if name in record)
        if "rescale" in record:
            self._rescale(record["rescale"])
        if "names" in record:
            self.catalogues = list(map(Catalogue, record["names"], record["have_labels"]))
            self.summary = Summary.empty(len(self.catalogues))
        for mode, (length, texts) in enumerate(record.get("growth", ())):
            self.catalogues[mode].grow(length, texts, record[f"used_{mode}"])
        if "turn" in record:
            factors = [record[f"factor_{mode}"] for mode in range(len(self.catalogues))]
            self.summary = Summary(factors, record["gram"], record["masses"])
            self.rows.add(record["turn"], record["rows"])
            self.waiting, self.waiting_entries, self.waiting_weight = [], 0, 0.0
            self.recent_rows = self.rows.latest(RECENT)
        if "coords" in record:
            self.waiting.append(
                {name: record[name] for name in ("coords", "values", "weights", "row", "magnitudes") if name in record}
            )
            self.waiting_entries += record["values"].size
            self.waiting_weight += record["magnitudes"]
            self.recent_rows = np.vstack([self.recent_rows, record["row"]])[-RECENT:]
        if "measures" in record:
            self.measures = np.vstack([self.measures, record["measures"]])[-RECENT:]
        self.totals = Totals(*record.get("totals", self.totals))
        for name in _BY_STEP:
            vars(self)[name] += record.get(name, ())

    def _rescale(self, scale: float) -> None:
        """Of least squares."""
        by, self.scale, width = scale / self.scale, scale, len(self.summary.gram)
        self.summary = self.summary.faded(by * by)
        self.measures = rescaled(self.measures, by)
        self.recent_rows = by * self.recent_rows
        self.rows.add(by * np.eye(width), np.zeros((0, width)))
        self.weight, self.waiting_weight, self.loss = by * self.weight, by * self.waiting_weight, by * by * self.loss
        self.totals = Totals(*np.multiply(self.totals, [1, by * by, by, by, 0]).tolist())
        self.waiting = [
            step | {name: by * step[name] for name in ("values", "row", "magnitudes")} for step in self.waiting
        ]

    def records(self) -> list[Record]:
        """The fewest that give this state."""
        whole: Record = {"version": VERSION}
        whole |= {name: vars(self)[name] for name in (*_FACTS, "totals", "measures", *_BY_STEP)}
        whole |= modes_record((c.name, c.texts is not None) for c in self.catalogues)
        whole |= growth_record((c.length, c.texts or [], c.used) for c in self.catalogues)
        rows = self.rows.whole()
        return [whole | fold_record(Folded(self.summary, rows, np.zeros((0, rows.shape[1])), 0.0)), *self.waiting]


def modes_record(modes: Iterable[tuple[str, bool]]) -> Record:
    names, have_labels = zip(*listed, strict=True) if (listed := list(modes)) else ((), ())
    return {"names": names, "have_labels": have_labels}


def growth_record(modes: Iterable[tuple[int, list[str], Any]]) -> Record:
    """From each mode's length, its new labels, and the indices that get rows."""
    listed = list(modes)
    return {"growth": [each[:2] for each in listed]} | {f"used_{mode}": each[2] for mode, each in enumerate(listed)}


def fold_record(folded: Folded) -> Record:
    summary = folded.summary
    factors = {f"factor_{mode}": factor for mode, factor in enumerate(summary.factors)}
    return factors | {"gram": summary.gram, "masses": summary.masses, "turn": folded.turn, "rows": folded.rows}
