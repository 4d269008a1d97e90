"""A stand-alone consumer's loop: decompose and reply, once or for every round."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.missing.setting import CarriedMissing, is_file
from shmbridge.formats.models.families import family_of
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import named_for_round
from shmbridge.jobs.decompose import decompose_attached
from shmbridge.parallel.striped_files import aligned_together, load_guess
from shmbridge.solvers.core.task.options import AUTO
from shmbridge.solvers.core.task.settings import Settings
from shmbridge.solvers.request.guesses import can_start_from
from shmbridge.solvers.request.overrides import overridden
from shmbridge.tensor import Fitted, Missing

log = logging.getLogger(__name__)


def replies(
    x: Attachment,
    fit: Settings,
    *,
    serve: bool,
    warm_start: bool,
    init: Fitted | None,
    output: PathLike | None,
    checkpoint_every: float | None,
) -> Iterator[Fitted]:
    """Each model, once it has been handed back. The settings in `fit` are checked.

    A server fails a round with bad input and waits for the next. If there is none, it ends with that error.
    """
    last: Fitted | None = None
    answered = 0
    file = _MissingFile(fit["missing"]) if is_file(fit.get("missing")) else None
    while True:
        failure = None
        if answered == 1 and output and named_for_round(output, 1) == named_for_round(output, 2):
            log.warning("each round replaces %s; to keep them all, put {round} in the name", output)
        try:
            settings = {**fit, "missing": x.team.on_first(partial(file.at, x))} if file else fit
            guess = _warm_guess(last, x, fit) if warm_start else None
            last = decompose_attached(x, {"rank": None, **settings}, guess or init, output, checkpoint_every)
        except InputError as error:
            if not serve:
                raise
            log.warning("round %d failed: %s", x.round, error)
            x.fail(error)
            failure = InputError(f"the producer closed after round {x.round} had failed: {error}")
        else:
            x.reply(last, is_saved=True)
            answered += 1
            yield last
        if not (serve and x.next_round()):
            if failure:
                raise failure
            return


class _MissingFile:
    """Proc 0's. As a producer's file does, it follows the labels from round to round."""

    def __init__(self, path: PathLike) -> None:
        self._path = path
        self._carried: CarriedMissing | None = None

    def at(self, x: Attachment) -> Any:
        if self._carried:
            self._carried.read_again(x.labels)
        else:
            self._carried = CarriedMissing(self._path, x.labels)
        return self._carried.at(x.labels) or Missing()  # None would let the request's own count


def _warm_guess(last: Fitted | None, x: Attachment, fit: Settings) -> Fitted | None:
    """The last model, if it suits this round. The producer's own guess comes first."""
    team = x.team

    def suits() -> bool:
        if last is None or x.guess or not family_of(last).can_be_guess:
            return False
        return can_start_from(last, {"method": AUTO} | overridden(x.request, fit))

    if not team.on_first(suits):
        return None
    guess = aligned_together(load_guess(last, team), None if team.proc else x.labels, team)
    return guess if guess and team.on_first(lambda: guess.shape == x.shape) else None
