"""Find the factor rows for a step's indices, and grow the stream's modes where the step has new ones."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.team import Team
from shmbridge.solvers.methods.stream.fitters.fitter import Fitter
from shmbridge.solvers.methods.stream.method import StreamOptions
from shmbridge.solvers.methods.stream.state.catalogue import Catalogue, Growth
from shmbridge.solvers.methods.stream.state.state import StreamState, growth_record, modes_record
from shmbridge.solvers.methods.stream.steps.local_step import ByMode
from shmbridge.solvers.methods.stream.steps.step import Step
from shmbridge.tensor import Labels
from shmbridge.tensor.boxes.box import MAX_MODES
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names, loosely

LONG_MODE = 2**20  # a shorter mode takes too little memory to be worth a check
RESULT_COPIES = 3  # of each whole factor, while the model for the user is put together

IndexMap = Indices | None  # the stream's index for each of a step's indices in one mode, or None if they are the same


class Indexer:
    """An Indexer translates steps' indices into factor rows, on proc 0. It changes the state through `note`."""

    def __init__(self, options: StreamOptions, state: StreamState, note: Callable[..., None], fitter: Fitter) -> None:
        self._options = options
        self._state = state
        self._note = note
        self._fitter = fitter
        # Most steps come with the very labels of the step before, which need not be matched again.
        self._last_labels: Labels | None = None
        self._last_maps: list[IndexMap] = []

    def rows_for(self, step: Step, indices_by_proc: Sequence[Sequence[ByMode]]) -> list[list[ByMode]]:
        """Return the factor rows of the indices that a step uses. Both go by proc, then by part, then by mode."""
        if not self._state.catalogues:
            self._note_modes(step)
        catalogues = self._state.catalogues
        maps, new_texts = self._match(step.labels)
        mapped_by_proc = [[_mapped(indices, maps) for indices in parts] for parts in indices_by_proc]

        growths = []
        for mode, catalogue in enumerate(catalogues):
            if maps[mode] is None:
                length = max(catalogue.length, step.tensor.shape[mode])
            else:
                length = catalogue.length + len(new_texts[mode])
            used = [indices[mode] for parts in mapped_by_proc for indices in parts]
            growths.append(Growth(length, new_texts[mode], self._indices_that_need_rows(catalogue, length, used)))
        self._check_unlisted_cells(step, math.prod(growth.length for growth in growths))
        if any(new.length > old.length or new.indices.size for old, new in zip(catalogues, growths, strict=True)):
            self._note(**growth_record(growths))

        self._last_labels = step.labels
        self._last_maps = maps
        return [[list(map(Catalogue.rows, catalogues, indices)) for indices in parts] for parts in mapped_by_proc]

    def _note_modes(self, first_step: Step) -> None:
        labels = first_step.labels
        if len(first_step.tensor.shape) == MAX_MODES:
            raise InputError(f"a step has up to {MAX_MODES - 1} modes")
        modes = modes_record(labels.names, [texts is not None for texts in labels])
        self._note(base=labels.base, timekeeping=timekeeping.as_data(labels.timekeeping), **modes)

    def _match(self, labels: Labels) -> tuple[list[IndexMap], list[list[str]]]:
        """Return each mode's map from a step's indices to the stream's, and each mode's new labels."""
        catalogues = self._state.catalogues
        if labels is self._last_labels:
            return self._last_maps, [[] for _ in catalogues]
        names = [catalogue.name for catalogue in catalogues]
        is_named = labels.names != default_names(len(labels))
        if len(labels) != len(names) or (is_named and list(map(loosely, labels.names)) != list(map(loosely, names))):
            raise InputError(f"earlier steps have the modes {names!r:.200}, and this one {list(labels.names)!r:.200}")
        matches = list(map(Catalogue.match, catalogues, labels, labels.shape))
        return [index_map for index_map, _ in matches], [texts for _, texts in matches]

    def _indices_that_need_rows(self, catalogue: Catalogue, length: int, used: list[Indices]) -> Indices:
        """Return the indices that get rows when a mode grows to `length`, and a step has `used` these of them."""
        every_index_has_a_row = not self._fitter.zero_rows_fit_zeros
        if length > max(LONG_MODE, 2 * catalogue.length):
            if every_index_has_a_row:
                size = self._fitter.bytes_per_refit([length])
            else:
                size = RESULT_COPIES * 8 * length * self._options.rank
            require_memory(Team(), size, f"a factor of {length:,} rows")
        # Index 0 always gets a row, so that no factor is empty.
        unconditional = np.arange(catalogue.length, length if every_index_has_a_row else 1)
        return catalogue.unused(np.concatenate([unconditional, *used]))

    def _check_unlisted_cells(self, step: Step, cells: int) -> None:
        """Refuse a step that leaves some of so many `cells` at zero, if the loss does not accept zeros."""
        loss = self._options.loss
        unlisted = cells - step.tensor.nnz
        if unlisted > 0 and not (loss.needs_listed_cells or loss.domain.contains(np.zeros(1)).all()):
            raise InputError(
                f"the {loss.name} loss needs every cell to be {loss.domain.description}, "
                f"but {unlisted:,} cells are not listed, and so are 0"
            )


def _mapped(indices: ByMode, maps: Sequence[IndexMap]) -> ByMode:
    return [own if index_map is None else index_map[own] for own, index_map in zip(indices, maps, strict=True)]
