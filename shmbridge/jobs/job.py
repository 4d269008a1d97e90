"""This module turns a request into a job. Every way to a model comes through here, and one process is a team of one.

It takes three steps, each as early as it can be taken:

1. `Request.checked` checks each setting alone, and loads the guess.
2. `resolve` chooses the method and its options. It needs only the tensor's shape and labels. Before a file is read it
   can run without those, to find all mistakes that do not depend on the data.
3. `Job.completed` adds what only the cells can tell, on the procs that hold them.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.missing.setting import as_setting, including_nan
from shmbridge.jobs.consumer.output import Output
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.striped_files import aligned_together, load_guess
from shmbridge.parallel.stripes import distributed
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.missing.unlisted import refuse_doubtful_zeros
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.guesses import can_start_from, settings_kept, settings_of_guess
from shmbridge.solvers.request.overrides import overridden, warn_of_dropped
from shmbridge.solvers.request.refusals import check_suits
from shmbridge.solvers.request.requests import (
    checked_settings,
    model_grows,
    modes_by_number,
    options_for,
    second_choice,
)
from shmbridge.tensor import Fitted, Labels, Shape, Stored, Tensor
from shmbridge.tensor.dense import has_nan
from shmbridge.tensor.missing import OwnMissing, Unlisted, all_missing

log = logging.getLogger(__name__)


class Request(NamedTuple):
    """A Request is what a caller asks of a team of procs."""

    team: Team
    settings: Settings  # each one checked alone
    guess: Fitted | None  # distributed over the team
    output: Output | None

    @classmethod
    def checked(
        cls, team: Team, settings: Settings, init: Fitted | PathLike | None, output: Output | None
    ) -> "Request":
        """Check each of the `settings`, and load proc 0's `init` as the guess. Collective."""
        with team.together():
            values = checked_settings(settings)
        return cls(team, values, load_guess(init, team), output)


class Outline(NamedTuple):
    """An Outline is what is known of a tensor without its cells. The defaults are those of a file not yet read."""

    shape: Shape | None = None
    labels: Labels | None = None  # on proc 0
    nan_is_missing: bool = False
    seconds: Mapping[str, float] = {}  # spent on getting the tensor, by phase

    # What a producer has sent with the tensor.
    settings: Mapping[str, Any] = {}  # not yet checked
    guess: Fitted | None = None  # on proc 0
    is_pushed: bool = False  # whether the data come as the steps of a stream


class Job(NamedTuple):
    """A Job is a request that has been resolved: the method, all of its options, and where the model is to go."""

    options: Options
    output: Output | None = None
    seconds: Mapping[str, float] = {}  # spent before the fit, by phase
    guess: Fitted | None = None  # distributed over the team
    labels: Labels | None = None  # on proc 0
    nan_is_missing: bool = False  # whether the tensor marks its own missing cells with NaN
    stored: Stored | None = None  # if set, the parts are empty, and the consumers read this file
    keeps_partial_model: bool = False  # whether the model so far is kept for the caller after Ctrl-C
    second_choice: Options | None = None  # of another method, in case the first turns out to be worse on the tensor

    def check_suits(self, tensor: Tensor | DistributedTensor) -> None:
        """Refuse a kind of tensor, a device, a guess or checkpoints that the method's record rules out."""
        has_checkpoints = bool(self.output and self.output.every)
        check_suits(self.options, tensor, self.guess, has_checkpoints)

    def completed(self, tensor: DistributedTensor) -> "Job":
        """Return the job with the tensor's own NaN and unlisted cells in its setting `missing`. Collective.

        This refuses a tensor that does not suit the job, and takes the second choice if that would do better.
        """
        options = self.options
        missing = options.missing
        if self.nan_is_missing:
            missing = with_own_nan(missing, (block.values for block in tensor.blocks), tensor.team)
        self._with_missing(missing).check_suits(tensor)
        refuse_doubtful_zeros(tensor, missing, options.loss, options.method.takes_missing)
        is_only_listed = bool(all_missing(missing, tensor).unlisted)
        if is_only_listed:  # The report must say so, even if only the tensor did.
            missing = OwnMissing(unlisted=Unlisted.UNKNOWN).combined_with(missing)
        zeros = 0 if is_only_listed or options.loss.needs_listed_cells else tensor.unstored_count
        if self.second_choice and options.is_outdone_on(tensor.shape, tensor.nnz, zeros):
            options = self.second_choice
        return self._replace(options=options)._with_missing(missing)

    def _with_missing(self, missing: Any) -> "Job":
        return self._replace(options=replace(self.options, missing=missing))


def resolve(request: Request, outline: Outline) -> Job:
    """Return the job that `request` asks for on a tensor with this `outline`. Collective.

    A setting comes from the first of these that gives it: the request, the guess's rank and family, the producer, the
    fit that made the guess, and the method's defaults. The setting `missing` counts on proc 0 only.
    """
    team = request.team
    with team.together():
        grows = model_grows(overridden(outline.settings, request.settings))  # then the guess need not match the tensor
    guess = aligned_together(request.guess, None if grows else outline.labels, team)
    if guess is None:
        guess = distributed(_producers_guess(outline, request.settings), team)

    chosen = dict(request.settings)
    if guess:
        chosen |= team.on_first(lambda: settings_of_guess(guess, None if grows else outline.shape, chosen))
    with team.together():
        values = overridden(outline.settings, chosen)
    if guess:
        values |= team.on_first(lambda: settings_kept(guess, values))
    by_index = team.on_first(lambda: _by_index(values, outline.labels))
    with team.together():
        options = options_for(values | by_index)
        second = second_choice(values | by_index)

    if guess and (shape := outline.shape) and grows and not options.method.grows:  # the guess chose another method
        team.on_first(lambda: guess.check_shape(shape, "the initial guess"))
    if outline.is_pushed and not options.method.reads_steps:
        raise InputError(f"the producer pushes steps, which the method {options.method.name} cannot take")
    _check_procs_agree(options, team)
    if team.proc == 0:
        warn_of_dropped(outline.settings, values)
    return Job(
        options, request.output, outline.seconds, guess, outline.labels, outline.nan_is_missing, second_choice=second
    )


def with_own_nan(missing: Any, arrays: Iterable[NDArray[Any]], team: Team) -> Any:
    """Return the setting `missing` with the cells that hold NaN added, if any proc's `arrays` have some. Collective."""
    return including_nan(missing) if team.any(any(map(has_nan, arrays))) else missing


def _producers_guess(outline: Outline, settings: Settings) -> Fitted | None:
    """Return the producer's guess, unless the consumer's `settings` ask for a rank or a method that rules it out."""
    if outline.guess is None or can_start_from(outline.guess, settings):
        return outline.guess
    log.warning("dropped the producer's guess, which does not suit the rank or the method now asked for")
    return None


def _by_index(values: Settings, labels: Labels | None) -> dict[str, Any]:
    """Return the settings that name modes or cells, with numbers in place of names and labels."""
    if labels is None:
        return {}
    return modes_by_number(values, labels) | {"missing": as_setting(values.get("missing"), labels)}


def _check_procs_agree(options: Options, team: Team) -> None:
    compared = options.plain() | {"threads": None, "ranks": options.ranks}  # Each proc may have its own threads.
    if len(set(team.gather_all(str(compared)))) > 1:
        raise InputError("every proc must call decompose with the same settings")
