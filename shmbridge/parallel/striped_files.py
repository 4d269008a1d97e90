"""Write and read model files with each proc handling its own stripes. The files are the same as one process makes."""

import json
import math
import os
import zlib
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import ShmBridgeError
from shmbridge.formats.arrays import archive, members
from shmbridge.formats.arrays.members import Member, PieceChecksum, members_for_all, read_spans
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.model_file import as_guess, save_model
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.parallel.stripes import Striped, distributed, gathered, stripe_of
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Labels, Shape

_ENTRY_BYTES = 8  # a model's arrays are float64
_SMALL_MODEL_BYTES = 1 << 20  # factors of up to this size are not worth every proc's opening the file


class _UnreachableError(Exception):
    """Some proc cannot reach the file that proc 0 has begun."""


class _Outline(NamedTuple):
    """An _Outline is what every proc must know of a CP model before it reads its stripes."""

    weights: NDArray[Any]
    shape: Shape


def save_together(model: Fitted, path: PathLike, team: Team) -> None:
    """Save a model as `save_model` does, but collectively.

    Each proc writes its own stripes of a large striped model. Any other model is gathered and saved by proc 0, and so
    is one whose folder not all procs can reach.
    """
    if isinstance(model, Striped) and team.size > 1 and _is_large(model):
        try:
            _write_in_stripes(model, path, team)
            return
        except _UnreachableError:
            pass
    whole = gathered(model)
    team.on_first(lambda: save_model(whole, path))


def _is_large(model: Striped) -> bool:
    return _ENTRY_BYTES * model.rank * sum(model.shape) > _SMALL_MODEL_BYTES


def _write_in_stripes(model: Striped, path: PathLike, team: Team) -> None:
    """Let proc 0 begin a draft of the file, all procs write their stripes into it, and proc 0 complete it.

    Any error discards the draft. `_UnreachableError` is raised on all procs or on none.
    """
    arrays = model.by_name()
    with ExitStack() as open_draft:
        with team.together():
            file = open_draft.enter_context(replacing(path)) if team.proc == 0 else None
        draft_path = team.broadcast(file.name if file else "")
        if team.any(not os.access(draft_path, os.W_OK)):
            raise _UnreachableError

        planned = members.planned(draft_path, model.whole_shapes())
        checksums = []
        writes = []
        for member, (length, stripe) in zip(planned, arrays.values(), strict=True):
            data = np.ascontiguousarray(stripe)
            first_row, _ = stripe_of(length, team)
            first_byte = _ENTRY_BYTES * math.prod(stripe.shape[1:]) * first_row
            checksums.append(PieceChecksum(first_byte, data.nbytes, zlib.crc32(data.data)))
            writes.append((member.array.offset + first_byte, data))
        failure = team.write_at(draft_path, writes)
        with team.together():
            if failure:
                raise ShmBridgeError(f"cannot write {path}: {failure}")

        checksums_by_member = zip(*team.gather(checksums), strict=True)
        # Closing the draft puts it in the file's place. That can fail too, so it happens inside `together`.
        with team.together(), open_draft:
            if file:
                small_arrays = archive.companion_members([*arrays, *model.small_arrays()], model.labels)
                small_arrays |= {"report": model.report_json(), **model.small_arrays()}
                members.complete(file, dict(zip(planned, checksums_by_member, strict=True)), small_arrays)


def load_guess(source: Any, team: Team) -> Fitted | None:
    """Return the guess that proc 0's `source` gives, `distributed` over `team`. It is anything that `as_guess` takes.

    If it is the file of a plain CP model that all procs can read, each reads its own stripes. A source that is in
    stripes already must be given on every proc. This is collective.
    """
    if isinstance(source, Striped):
        return source
    may_read_in_stripes = team.size > 1 and isinstance(source, str | os.PathLike)
    found = members_for_all(source if may_read_in_stripes else None, team)
    if found:
        outline = team.on_first(lambda: _outline_if_plain(source, found))
        if outline:
            return _read_stripes(source, found, outline, team)
    with team.together():
        model = as_guess(source) if team.proc == 0 else None
    return distributed(model, team)


def _outline_if_plain(path: PathLike, found: dict[str, Member]) -> _Outline | None:
    """Return the outline of the model in a file, if it is a CP model whose factors can be read in stripes.

    `found` has the arrays of the file that are stored as raw bytes.
    """
    with naming_in_errors(path), archive.opened(path) as arrays:
        order = sum(name.startswith("factor_") for name in arrays)
        names = [f"factor_{mode}" for mode in range(order)]
        if not names or "stream_state" in arrays or not {"weights", *names} <= set(found):
            return None
        weights = arrays["weights"]
    if weights.ndim != 1 or not weights.size:
        return None
    factors = [found[name].array for name in names]
    if not all(factor.order == "C" and factor.shape[1:] == weights.shape for factor in factors):
        return None
    return _Outline(weights, tuple(factor.shape[0] for factor in factors))


def _read_stripes(path: PathLike, found: dict[str, Member], outline: _Outline, team: Team) -> Striped:
    """Read each proc's stripes of the factors, and on proc 0 also the labels and the report."""
    rank = outline.weights.size
    stripes = []
    for mode, length in enumerate(outline.shape):
        start, stop = stripe_of(length, team)
        entries = read_spans(found[f"factor_{mode}"], [(start * rank, stop * rank)], team)
        stripes.append(entries.reshape(-1, rank))
    with naming_in_errors(path):
        model = Striped(team, outline.shape, outline.weights, stripes)
    with team.together():
        if team.proc == 0:
            with naming_in_errors(path), archive.opened(path) as arrays:
                model.labels = archive.labels_in(arrays, outline.shape)
                model.report = json.loads(str(arrays.get("report", "{}")))
    return model


def aligned_together(guess: Fitted | None, labels: Labels | None, team: Team) -> Fitted | None:
    """Return a distributed `guess` with its rows in the order of proc 0's `labels`. Collective.

    A guess in stripes is gathered on proc 0 only if some of its rows may have to move.
    """
    if not guess:
        return None
    if not team.broadcast(team.proc == 0 and _may_move_rows(guess.labels, labels)):
        return guess
    whole = gathered(guess)
    with team.together():
        aligned = as_guess(whole, labels) if team.proc == 0 else None
    return distributed(aligned, team)


def _may_move_rows(old: Labels, new: Labels | None) -> bool:
    if not new or old == new:
        return False
    goes_by_position = old.shape == new.shape and (old.are_plain or new.are_plain)
    return not goes_by_position
