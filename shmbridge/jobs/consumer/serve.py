"""A stand-alone consumer's loop: decompose and reply, once or for every round."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.missing.setting import CarriedMissing, is_file
from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.output import named_for_round
from shmbridge.jobs.decompose import decompose
from shmbridge.solvers.overrides import overridden
from shmbridge.solvers.requests import can_start_from
from shmbridge.solvers.settings import Settings
from shmbridge.tensor import Fitted, Missing, Model
from shmbridge.tensor.models.alignment import aligned

log = logging.getLogger(__name__)


def replies(
    x: Attachment,
    fit: Settings,
    *,
    serve: bool,
    warm_start: bool,
    init: Model | None,
    output: PathLike | None,
    checkpoint_every: float | None,
) -> Iterator[Fitted]:
    """Each model, once it has been handed back. The settings in `fit` are checked.

    A server fails a round with bad input and waits for the next. If there is none, it ends with that error.
    """
    last: Any = None
    answered = 0
    file = _MissingFile(fit["missing"]) if is_file(fit.get("missing")) else None
    while True:
        failure = None
        if answered == 1 and output and named_for_round(output, 1) == named_for_round(output, 2):
            log.warning("each round replaces %s; to keep them all, put {round} in the name", output)
        try:
            settings = {**fit, "missing": x.team.on_first(partial(file.at, x))} if file else fit
            warm = warm_start and x.team.on_first(partial(_can_start_from, last, x, fit))
            guess = last if warm else init
            last = decompose(x, init=guess, output=output, checkpoint_every=checkpoint_every, **settings)
        except InputError as error:
            if not serve:
                raise
            log.warning("round %d failed: %s", x.round, error)
            x.fail(error)
            failure = InputError(f"the producer closed after round {x.round} had failed: {error}")
        else:
            x.reply(last)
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


def _can_start_from(model: Any, x: Attachment, fit: Settings) -> bool:
    """The producer's own guess comes first."""
    if not isinstance(model, Model) or x.guess is not None or aligned(model, x.labels).shape != x.shape:
        return False
    return can_start_from(model, overridden(x.request, fit))
