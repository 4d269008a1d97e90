"""Model files of which each proc writes or reads its own stripes. They are the same files as one process makes."""

import json
import os
import zlib
from contextlib import ExitStack, suppress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import ShmBridgeError
from shmbridge.formats.arrays import archive, members
from shmbridge.formats.arrays.members import Checked, Member, members_for_all, read_spans
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.model_file import as_guess, save_model
from shmbridge.formats.text.blocks import blaming
from shmbridge.parallel.stripes import Striped, gathered, stripe_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Labels, Model

SMALL = 1 << 20  # bytes of factors that are not worth every proc's opening the file


def save_together(model: Fitted, path: PathLike, team: Team) -> None:
    """As `save_model`. If only proc 0 can reach the folder, it gathers the model."""
    is_large = isinstance(model, Striped) and team.size > 1 and 8 * model.rank * sum(model.shape) > SMALL
    if not (is_large and _wrote(cast(Striped, model), path, team)):
        whole = gathered(model)
        team.on_first(lambda: save_model(whole, path))


def _wrote(model: Striped, path: PathLike, team: Team) -> bool:
    stripes = model.by_name()
    with suppress(_UnreachableError), ExitStack() as held:
        with team.together():
            file = None if team.proc else held.enter_context(replacing(path))
        draft = team.broadcast(file.name if file else "")
        if team.any(not os.access(draft, os.W_OK)):
            raise _UnreachableError
        planned = members.planned(draft, {name: (length, model.rank) for name, (length, _) in stripes.items()})
        pieces, writes = [], []
        for member, (length, stripe) in zip(planned, stripes.values(), strict=True):
            data, start = np.ascontiguousarray(stripe), 8 * model.rank * stripe_of(length, team)[0]
            pieces.append(Checked(start, data.nbytes, zlib.crc32(data.data)))
            writes.append((member.array.offset + start, data))
        failure = team.write_at(draft, writes)
        with team.together():
            if failure:
                raise ShmBridgeError(f"cannot write {path}: {failure}")
        by_member = zip(*team.gather(pieces), strict=True)
        with team.together(), held:
            if file:
                others = archive.beside(stripes, model.labels) | {
                    "report": model.report_json(),
                    "weights": model.weights,
                }
                members.complete(file, dict(zip(planned, by_member, strict=True)), others)
        return True
    return False


class _UnreachableError(Exception):
    pass


def guess_in_stripes(source: Any, team: Team) -> Striped | None:
    """Of proc 0's `source`, which is as for `as_guess`. One that is in stripes already must be so on every proc."""
    if isinstance(source, Striped):
        return source
    is_file = team.size > 1 and isinstance(source, str | os.PathLike)
    found = members_for_all(source if is_file else None, team)
    if head := team.on_first(lambda: _head(source, found)) if found else None:
        return _read_stripes(source, found, *head, team)
    with team.together():
        model = None if team.proc else as_guess(source)
    return Striped.of(model, team)


def _head(path: PathLike, found: dict[str, Member]) -> tuple[NDArray[Any], tuple[int, ...]] | None:
    """The weights and the shape, if it is a plain CP model's file."""
    with blaming(path), archive.opened(path) as arrays:
        names = [f"factor_{mode}" for mode in range(sum(name.startswith("factor_") for name in arrays))]
        if not names or "stream_state" in arrays or not {"weights", *names} <= set(found):
            return None
        weights, factors = arrays["weights"], [found[name].array for name in names]
    is_plain = weights.size and all(
        each.order == "C" and each.shape[1:] == weights.shape == (weights.size,) for each in factors
    )
    return (weights, tuple(each.shape[0] for each in factors)) if is_plain else None


def _read_stripes(
    path: PathLike, found: dict[str, Member], weights: NDArray[Any], shape: tuple[int, ...], team: Team
) -> Striped:
    rank, stripes = weights.size, []
    for mode, length in enumerate(shape):
        start, stop = stripe_of(length, team)
        stripes.append(read_spans(found[f"factor_{mode}"], [(start * rank, stop * rank)], team).reshape(-1, rank))
    with blaming(path):
        model = Striped(team, shape, weights, stripes)
    with team.together():
        if not team.proc:
            with blaming(path), archive.opened(path) as arrays:
                model.labels, model.report = (
                    archive.labels_in(arrays, shape),
                    json.loads(str(arrays.get("report", "{}"))),
                )
    return model


def aligned_together(guess: Striped | None, labels: Labels | None) -> Striped | None:
    """With its rows in the order of proc 0's `labels`. Only if that moves any does proc 0 hold it whole."""
    if not guess:
        return None
    team, ours = guess.team, guess.labels
    if team.broadcast(
        not labels or ours == labels or (ours.shape == labels.shape and (ours.are_plain or labels.are_plain))
    ):
        return guess
    whole: Model | None = guess.gathered()
    with team.together():
        whole = None if team.proc else as_guess(whole, labels)
    return Striped.of(whole, team)
