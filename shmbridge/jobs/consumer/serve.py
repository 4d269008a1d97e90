"""This module is the loop of the command `consume`: decompose and reply, once or for every round."""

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
    """Answer one round, or with `serve` every round, and yield each model once it has been handed back. Collective.

    `fit` has the consumer's own settings, checked. With `warm_start`, a round starts from the model of the one before.
    A server fails a round that has bad input, and waits for the next. If none comes, it raises that error.
    """
    last: Fitted | None = None
    answered = 0
    missing_file = _MissingFile(fit["missing"]) if is_file(fit.get("missing")) else None
    while True:
        failure = None
        if answered == 1 and output and named_for_round(output, 1) == named_for_round(output, 2):
            log.warning("each round replaces %s; to keep them all, put {round} in the name", output)
        try:
            settings = dict(fit)
            if missing_file:
                settings["missing"] = x.team.on_first(partial(missing_file.cells_in, x))
            guess = _warm_guess(last, x, fit) if warm_start else None
            last = decompose_attached(x, settings, guess or init, output, checkpoint_every)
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
    """A _MissingFile is the consumer's own list of missing cells, which only proc 0 reads.

    Its cells follow their labels from round to round, as those of a producer's list do.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = path
        self._carried: CarriedMissing | None = None

    def cells_in(self, x: Attachment) -> Any:
        """Return the setting `missing` for the current round's tensor."""
        if self._carried:
            self._carried.read_again(x.labels)
        else:
            self._carried = CarriedMissing(self._path, x.labels)
        return self._carried.at(x.labels) or Missing()  # None would let the producer's setting hold.


def _warm_guess(last: Fitted | None, x: Attachment, fit: Settings) -> Fitted | None:
    """Return the `last` model as a guess, if it suits this round and the producer has given no guess. Collective."""
    team = x.team

    def suits() -> bool:
        if last is None or x.guess or not family_of(last).can_be_guess:
            return False
        return can_start_from(last, {"method": AUTO} | overridden(x.request, fit))

    if not team.on_first(suits):
        return None
    labels = x.labels if team.proc == 0 else None
    guess = aligned_together(load_guess(last, team), labels, team)
    if guess and team.on_first(lambda: guess.shape == x.shape):
        return guess
    return None
