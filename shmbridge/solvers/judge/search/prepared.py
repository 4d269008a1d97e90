"""This module turns the data into the tensor that a solver sees, and that solver's model back into one of the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from shmbridge.parallel.rank_groups import in_rank_groups
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, gathered
from shmbridge.solvers.core.factors.factors import ROW_LIST_BYTES, model_bytes
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.preparation.centring import Centring
from shmbridge.solvers.core.preparation.filling import as_dense
from shmbridge.solvers.core.preparation.scaling import divided, guess_divided, multiplied_back, scale_of
from shmbridge.solvers.core.survey import check_contents, check_indices
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.solver import Figures, Task
from shmbridge.tensor import Fitted, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.missing import all_missing
from shmbridge.tensor.models.alignment import preparation_behind
from shmbridge.tensor.models.cancelling import cancelling

# New offsets are worth another fit only if their move, relative to the largest component, exceeds both of these.
LEAST_MOVE = 1e-5
LEAST_MOVE_OVER_ERROR = 0.01  # times the model's relative error


class Prepared:
    """Prepared data are a task's tensor without its missing cells, then centred, and then scaled.

    `tensor` and `guess` are what a solver gets, and `mask` hides the missing cells. Every call is collective.
    """

    def __init__(self, task: Task[Options]) -> None:
        self._options = options = task.options
        tensor = task.tensor
        missing = options.missing
        has_missing = all_missing(missing, tensor).hides_any
        if not tensor.is_dense and (purpose := options.dense_copy_for(has_missing)):
            check_indices(tensor, task.engine.threads)
            tensor, missing = as_dense(tensor, missing, purpose)
        if options.scale is not None and not tensor.is_dense:
            _require_room_for_model(tensor, options)
        tensor, self.mask = as_observed(tensor, missing, options.loss)
        if options.center is not None or options.scale is not None:
            check_contents(tensor)  # both read the data before any solver has checked them

        self._centring: Centring | None = None
        if options.center is not None:
            smooth_modes = [mode for mode, text in (options.constraints or {}).items() if "smooth" in text]
            self._centring = Centring(tensor, int(options.center), smooth_modes)
            tensor = self._centring.centred()
        self._scale = None if options.scale is None else scale_of(tensor, int(options.scale))

        if self._centring and not self._centring.is_exact and task.cp_guess and _is_centred(task.cp_guess, options):
            # The guess was fitted together with refined offsets, so go on from those.
            self._centring.refine(tensor.team.broadcast(gathered(task.cp_guess)))
            tensor = self._centring.centred()
        self.guess = task.guess
        if task.guess and self._scale:
            self.guess = guess_divided(task.guess, self._scale, tensor.team)
        self.tensor = self._for_solver(tensor)

    def recentre(self, model: Fitted, history: Sequence[Figures]) -> bool:
        """Refine the offsets with this model of `tensor`, and return whether that has changed `tensor`.

        It changes only if missing cells leave the offsets uncertain, and if they move enough to be worth another fit.
        """
        centring = self._centring
        if not centring or centring.is_exact:
            return False
        team = self.tensor.team
        unscaled = multiplied_back(model, self._scale, team) if self._scale else model
        offsets_before = centring.offsets
        move = centring.refine(team.broadcast(cast(Model, gathered(unscaled))))
        error = 1 - history[-1]["fit"]
        if move <= team.broadcast(max(LEAST_MOVE, LEAST_MOVE_OVER_ERROR * error)):
            centring.offsets = offsets_before  # the model belongs with these
            return False
        self.tensor = self._for_solver(centring.centred())
        return True

    def restored(self, model: Fitted) -> Fitted:
        """Return a solver's model as one of the data: in their units, and with their offsets.

        Whether components cancel depends on the units, so that goes into the report here.
        """
        team = self.tensor.team
        if self._scale:
            model = multiplied_back(model, self._scale, team)
        if isinstance(model, Striped):
            columns = cancelling(model)
            if columns:
                model.report["cancelling"] = columns
        if self._centring:
            model = gathered(model)
            cast(Model, model).offsets = self._centring.offsets if team.proc == 0 else None
        return model

    def _for_solver(self, centred: DistributedTensor) -> DistributedTensor:
        """Take the steps that follow centring: scale the tensor, and share it among any rank groups."""
        options = self._options
        tensor = divided(centred, self._scale, options.dtype) if self._scale else centred
        tensor = replace(tensor, keeps_empty_rows=bool(options.constraints))
        return in_rank_groups(tensor, options.rank_groups)


def _require_room_for_model(tensor: DistributedTensor, options: Options) -> None:
    """Refuse now what the solver would refuse only after scaling has filled memory for every index. Collective."""
    ranks = options.ranks_within(tensor.shape)
    entries = sum(length * rank for length, rank in zip(tensor.shape, ranks, strict=True))
    size = model_bytes(entries, tensor.team.size) + ROW_LIST_BYTES * sum(tensor.occupied.lengths)
    require_memory(tensor.team, size, f"a model of a {format_shape(tensor.shape)} tensor")


def _is_centred(guess: Striped, options: Options) -> bool:
    """Return whether the guess is of data that were centred as these are. Collective."""
    return guess.team.broadcast(preparation_behind(guess).get("center") == options.center)
