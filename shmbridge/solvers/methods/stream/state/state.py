"""Hold all that a stream remembers, and define the records that change it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.solvers.core.cells.cell_list import CellList
from shmbridge.solvers.methods.stream.scoring import RECENT_STEPS, Measures, rescaled
from shmbridge.solvers.methods.stream.state.catalogue import Catalogue, Growth
from shmbridge.solvers.methods.stream.state.records import Record, decoded
from shmbridge.solvers.methods.stream.state.step_rows import StepRows
from shmbridge.solvers.methods.stream.state.summary import KeptSteps, Refit, Summary
from shmbridge.solvers.methods.stream.state.versions import VERSION, migrated
from shmbridge.solvers.methods.stream.steps.step import Totals
from shmbridge.tensor import Matrix

# The keys of records are a file format, and cannot change. These two tables give the attribute for each plain key.
# A record's value replaces an attribute of the first table, and is appended to one of the second.
_REPLACED = {
    "settings": "settings",
    "base": "base",
    "timekeeping": "timekeeping",
    "scale": "scale",
    "step_name": "step_name",
    "run": "run",
    "pushes": "pushes",
    "is_repeating": "is_repeating",
    "weight": "fitted_magnitude",
    "loss": "loss",
    "entries": "entries",
    "is_dense": "is_dense",
    "density": "density",
}
_APPENDED = {
    "labels": "labels",
    "marks": "checksums",
    "fingerprints": "fingerprints",
    "are_single": "are_float32",
    "scores": "scores",
    "skipped": "skipped",
}
_KEYS_OF_A_WAITING_STEP = "coords", "values", "weights", "row", "magnitudes"
_KEYS_OF_KEPT_STEPS = "kept_rows", "kept_weights", "kept_credibilities"


class StreamState:
    """A StreamState is all that a stream remembers.

    It changes only through `apply`, so that a saved series of records always gives the same state again.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}  # those that cannot change once the stream has begun
        self.scale = 0.0  # multiplies all data, to keep their squares in range. It is 0 until a step has a nonzero

        # The modes.
        self.catalogues: list[Catalogue] = []  # of all but the steps'
        self.step_name: str | None = None
        self.base = 0
        self.timekeeping: dict[str, Any] = {}  # of the labels, as plain data

        # The source of the steps.
        self.run = ""  # identifies the producer or the file
        self.pushes = 0  # how many of its steps have been dealt with
        self.is_repeating = False  # while it gives steps that an earlier source gave too

        # Facts about all steps that were taken.
        self.entries = 0
        self.is_dense = False
        self.density: float | None = None  # the mean share of nonzeros in a step, if it has to choose the fitter
        self.totals = Totals()
        self.skipped: list[int] = []  # the numbers of the steps that were left out

        # One item for each step that was taken. `steps.identity` explains those that recognise a repeated step.
        self.labels: list[str | None] = []
        self.scores: list[float | None] = []
        self.checksums: list[float] = []
        self.fingerprints: list[float | None] = []
        self.are_float32: list[bool | None] = []

        # The model of the steps that have been fitted.
        self.summary = Summary.empty(0)
        self.rows = StepRows()
        self.loss = 0.0
        self.fitted_magnitude = 0.0  # Σ |x| over those steps, less what has been forgotten

        # The small steps that wait until they are worth a refit.
        self.waiting: list[Record] = []
        self.waiting_entries = 0
        self.waiting_magnitude = 0.0

        # What a new step is scored against.
        self.measures = np.zeros((0, len(Measures._fields)))  # of the recent steps that were projected
        self.recent_rows = np.zeros((0, 0))  # of the recent steps, waiting or fitted. The other attributes imply them

    @classmethod
    def of(cls, data: bytes) -> "StreamState":
        """Return the state that was saved as `data`, in any version."""
        state = cls()
        try:
            for record in migrated(decoded(data)):
                state.apply(record)
            if state.waiting:
                state._check_waiting_cells()
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(f"the state of the stream is not valid: {error}") from None
        return state

    def _check_waiting_cells(self) -> None:
        """Refuse cells that have no factor rows, since the kernels check no index."""
        cells, _ = self.waiting_steps()
        shape = [len(self.waiting), *self.row_counts]
        if not ((cells.coords >= 0) & (cells.coords < shape)).all():
            raise ValueError("a cell is out of range")

    @property
    def row_counts(self) -> list[int]:
        """Return the number of factor rows in each mode but the steps'."""
        return [catalogue.row_count for catalogue in self.catalogues]

    @property
    def step_count(self) -> int:
        """Return the number of steps so far, including those that were skipped."""
        return len(self.labels) + len(self.skipped)

    def waiting_steps(self) -> tuple[CellList, Matrix]:
        """Return the cells of the waiting steps, which are numbered from 0, and those steps' projected rows."""
        steps = [CellList(step["coords"], step["values"], step.get("weights")) for step in self.waiting]
        cells = CellList.joined(steps)
        cells.coords[:, 0] = np.repeat(np.arange(len(steps)), [step.values.size for step in steps])
        return cells, np.vstack([step["row"] for step in self.waiting])

    def apply(self, record: Record) -> None:
        """Make every change that `record` holds. The functions at the end of this module build the larger ones."""
        for key, attribute in _REPLACED.items():
            if key in record:
                setattr(self, attribute, record[key])
        if "rescale" in record:
            self._rescale(record["rescale"])
        if "names" in record:
            self.catalogues = list(map(Catalogue, record["names"], record["have_labels"]))
            self.summary = Summary.empty(len(self.catalogues))
        for mode, (length, texts) in enumerate(record.get("growth", ())):
            self.catalogues[mode].grow(Growth(length, texts, record[f"used_{mode}"]))
        if "turn" in record:
            self._apply_refit(record)
        if "coords" in record:
            self._add_waiting_step(record)
        if "measures" in record:
            self.measures = np.vstack([self.measures, record["measures"]])[-RECENT_STEPS:]
        if "totals" in record:
            self.totals = Totals(*record["totals"])
        for key, attribute in _APPENDED.items():
            if key in record:
                getattr(self, attribute).extend(record[key])

    def _apply_refit(self, record: Record) -> None:
        """Take over the model of a refit, which always covers every step that was waiting."""
        factors = [record[f"factor_{mode}"] for mode in range(len(self.catalogues))]
        kept = KeptSteps(*(record[key] for key in _KEYS_OF_KEPT_STEPS)) if "kept_rows" in record else None
        self.summary = Summary(factors, record["gram"], record["masses"], kept)
        self.rows.add(record["turn"], record["rows"])
        self.recent_rows = self.rows.latest(RECENT_STEPS)
        self.waiting = []
        self.waiting_entries = 0
        self.waiting_magnitude = 0.0

    def _add_waiting_step(self, record: Record) -> None:
        self.waiting.append({key: record[key] for key in _KEYS_OF_A_WAITING_STEP if key in record})
        self.waiting_entries += record["values"].size
        self.waiting_magnitude += record["magnitudes"]
        self.recent_rows = np.vstack([self.recent_rows, record["row"]])[-RECENT_STEPS:]

    def _rescale(self, scale: float) -> None:
        """Convert all that depends on the data's units to a new `scale`. Only least squares scales its data."""
        ratio = scale / self.scale
        width = self.summary.width
        self.scale = scale
        self.totals = self.totals.scaled(ratio)
        self.summary = self.summary.weighted(ratio * ratio)
        self.rows.add(ratio * np.eye(width), np.zeros((0, width)))
        self.loss *= ratio * ratio
        self.fitted_magnitude *= ratio
        self.waiting = [
            step | {key: ratio * step[key] for key in ("values", "row", "magnitudes")} for step in self.waiting
        ]
        self.waiting_magnitude *= ratio
        self.measures = rescaled(self.measures, ratio)
        self.recent_rows = ratio * self.recent_rows

    def records(self) -> list[Record]:
        """Return the fewest records that give this state: one for each waiting step, after one for all else."""
        catalogues = self.catalogues
        rows = self.rows.whole()
        first: Record = {"version": VERSION}
        first |= {key: getattr(self, attribute) for key, attribute in _REPLACED.items()}
        first |= {"totals": self.totals, "measures": self.measures}
        first |= {key: getattr(self, attribute) for key, attribute in _APPENDED.items()}
        first |= modes_record([each.name for each in catalogues], [each.texts is not None for each in catalogues])
        first |= growth_record([Growth(each.length, each.texts or [], each.used) for each in catalogues])
        first |= refit_record(Refit(self.summary, rows, np.zeros((0, rows.shape[1])), 0.0))
        return [first, *self.waiting]


def modes_record(names: Sequence[str], have_labels: Sequence[bool]) -> Record:
    """Return the record that gives a stream its modes, all of length 0."""
    return {"names": names, "have_labels": have_labels}


def growth_record(growths: Sequence[Growth]) -> Record:
    """Return the record that grows each mode by its own item of `growths`."""
    indices = {f"used_{mode}": growth.indices for mode, growth in enumerate(growths)}
    return {"growth": [(growth.length, growth.texts) for growth in growths]} | indices


def refit_record(refit: Refit) -> Record:
    """Return the record that replaces the summary, and adds the rows of the steps that were fitted."""
    summary = refit.summary
    record: Record = {f"factor_{mode}": factor for mode, factor in enumerate(summary.factors)}
    record |= {"gram": summary.step_gram, "masses": summary.masses}
    if summary.kept:
        record |= dict(zip(_KEYS_OF_KEPT_STEPS, summary.kept, strict=True))
    return record | {"turn": refit.change_of_basis, "rows": refit.rows}


def waiting_step_record(cells: CellList, row: Matrix, magnitude: float) -> Record:
    """Return the record that keeps one step's `cells` and its projected `row` for a later refit."""
    record: Record = {"coords": cells.coords, "values": cells.values, "row": row, "magnitudes": magnitude}
    if cells.is_weighted:
        record["weights"] = cells.weights
    return record
