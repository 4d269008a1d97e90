"""A stand-alone consumer's loop: decompose and reply, once or for every round."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.jobs.attach import Attachment
from shmbridge.jobs.decompose import decompose
from shmbridge.solvers.options import overridden
from shmbridge.solvers.settings import checked_settings
from shmbridge.tensor.alignment import aligned
from shmbridge.tensor.model import Model

log = logging.getLogger(__name__)


def replies(x: Attachment, serve: bool, warm_start: bool, init: Model | PathLike | None, **fit: Any) -> Iterator[Model]:
    """Each model, once it has been handed back. A server fails a round with bad input, and waits for the next."""
    last: Model | None = None
    while True:
        try:
            warm = warm_start and x.team.on_first(partial(_can_start_from, last, x, fit))
            model = decompose(x, init=last if warm else init, **fit)
        except InputError as error:
            if not serve:
                raise
            log.warning("round %d failed: %s", x.round, error)
            x.fail(error)
        else:
            x.reply(model)
            yield (last := model)
        if not (serve and x.next_round()):
            return


def _can_start_from(model: Model | None, x: Attachment, fit: dict[str, Any]) -> bool:
    """The producer's own guess comes first."""
    if not isinstance(model, Model) or x.guess is not None or aligned(model, x.labels).shape != x.shape:
        return False
    settings = checked_settings(overridden(x.request, fit))
    return settings.get("method") != "ht" and settings.get("rank") in (None, model.rank)
