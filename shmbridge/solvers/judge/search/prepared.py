"""The tensor as a solver sees it, and the way back from its model to one of the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from shmbridge.parallel.rank_groups import in_rank_groups
from shmbridge.parallel.resources import require_memory
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped, gathered
from shmbridge.solvers.core.factors.factors import ROW_LIST_BYTES, model_bytes
from shmbridge.solvers.core.missing.masked import as_observed
from shmbridge.solvers.core.preparation.centring import Centring, as_dense
from shmbridge.solvers.core.preparation.scaling import divided, guess_divided, multiplied_back, scale_of
from shmbridge.solvers.core.survey import check_contents
from shmbridge.solvers.core.task.method import Figures, Task
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Fitted, Model
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.alignment import preparation_behind
from shmbridge.tensor.models.cancelling import cancelling

STILL = 1e-5  # a move of the offsets, over the largest component, that is not worth another fit
SHARE_OF_ERROR = 0.01  # nor is one that is this small beside what the model leaves


class Prepared:
    """Without its missing cells, centred and scaled. Every call is collective."""

    def __init__(self, task: Task[Options]) -> None:
        tensor, missing, self._options = task.tensor, task.options.missing, (options := task.options)
        if options.center is not None:
            tensor, missing = as_dense(tensor, missing)
        if options.scale is not None and not tensor.is_dense:
            _require_room_for_model(tensor, options)
        tensor, self.mask = as_observed(tensor, missing, options.loss)
        if options.center is not None or options.scale is not None:
            check_contents(tensor)
        smooth = [mode for mode, text in (options.constraints or {}).items() if "smooth" in text]
        self._centring = None if options.center is None else Centring(tensor, int(options.center), smooth)
        tensor = self._centring.centred() if self._centring else tensor
        self._scale = None if options.scale is None else scale_of(tensor, int(options.scale))
        if self._centring and not self._centring.is_exact and task.cp_guess and _is_centred(task.cp_guess, options):
            self._centring.refine(tensor.team.broadcast(gathered(task.cp_guess)))  # it was fitted with such offsets
            tensor = self._centring.centred()
        self.guess = guess_divided(task.guess, self._scale, tensor.team) if task.guess and self._scale else task.guess
        self.tensor = self._finished(tensor)

    def has_moved(self, model: Fitted, history: Sequence[Figures]) -> bool:
        """Whether `tensor` is now another, since this model of it has shown better offsets."""
        if not self._centring or self._centring.is_exact:
            return False
        team, before = self.tensor.team, self._centring.offsets
        whole = cast(Model, gathered(multiplied_back(model, self._scale, team) if self._scale else model))
        if self._centring.refine(team.broadcast(whole)) <= team.broadcast(
            max(STILL, SHARE_OF_ERROR * (1 - history[-1]["fit"]))
        ):
            self._centring.offsets = before
            return False
        self.tensor = self._finished(self._centring.centred())
        return True

    def restored(self, model: Fitted) -> Fitted:
        """In the data's units, with what its report has yet to say of those."""
        if self._scale:
            model = multiplied_back(model, self._scale, self.tensor.team)
        if isinstance(model, Striped) and (columns := cancelling(model)):
            model.report["cancelling"] = columns
        if self._centring:
            model = gathered(model)
            cast(Model, model).offsets = None if self.tensor.team.proc else self._centring.offsets
        return model

    def _finished(self, tensor: DistributedTensor) -> DistributedTensor:
        options = self._options
        tensor = divided(tensor, self._scale, options.dtype) if self._scale else tensor
        return in_rank_groups(replace(tensor, keeps_empty_rows=bool(options.constraints)), options.rank_groups)


def _require_room_for_model(tensor: DistributedTensor, options: Options) -> None:
    """Refuse now what the solver would refuse only after scaling has filled memory for every index. Collective."""
    entries = sum(length * rank for length, rank in zip(tensor.shape, options.ranks_within(tensor.shape), strict=True))
    size = model_bytes(entries, tensor.team.size) + ROW_LIST_BYTES * sum(tensor.occupied.lengths)
    require_memory(tensor.team, size, f"a model of a {format_shape(tensor.shape)} tensor")


def _is_centred(guess: Striped, options: Options) -> bool:
    """Return whether the guess is of data that were centred as these are. Collective."""
    return guess.team.broadcast(preparation_behind(guess).get("center") == options.center)
