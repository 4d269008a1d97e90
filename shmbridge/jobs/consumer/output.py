"""This module saves a fit's output file and its checkpoints. It says when those are due, and where they may go."""

import logging
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError, ShmBridgeError, as_keyword
from shmbridge.formats.atomic import PathLike, check_writable, remove_stale_drafts
from shmbridge.formats.models.model_file import load_model
from shmbridge.parallel.striped_files import aligned_together, load_guess, save_together
from shmbridge.parallel.stripes import Striped
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Labels, Matrix

log = logging.getLogger(__name__)

# The seconds between checkpoints double from the first of these to the second. A stop then loses at most about half
# of the work, and never more than a few minutes.
FIRST_INTERVAL = 5.0
LONGEST_INTERVAL = 180.0
SECONDS_TO_ANSWER_SIGNAL = 0.5  # Open MPI follows SIGTERM with SIGKILL after one second.
WORK_PER_SAVE = 20  # seconds of solving for each second of saving, so that checkpoints cost about 5%

_ROUND = re.compile(r"\{round(?::(?P<width>0\d)d?)?\}")

FileIdentity = tuple[int, int, int]  # a file's inode, size and time of last change


def named_for_round(output: PathLike, round_number: int) -> Path:
    """Return `output` with the number in place of ``{round}``, or padded with zeros in place of ``{round:04}``."""
    name = _ROUND.sub(lambda match: format(round_number, match["width"] or ""), os.fspath(output))
    if "{round" in name:
        raise InputError(f"expected {{round}}, or a width after a zero as in {{round:04}}; found the output {output}")
    return Path(name)


def producers_file(name: object, round_number: int) -> Path:
    """Return the file in which a producer wants its model, given the `name` in its request.

    A request is only data, so it must not make the consumer replace any file but a model.
    """
    if not (isinstance(name, str) and name.endswith(".npz") and "\0" not in name):
        raise InputError(f"the producer's save must name an .npz file, found {name!r:.200}")
    path = check_writable(named_for_round(name, round_number))
    if path.exists():
        try:
            load_model(path)
        except InputError:
            raise InputError(f"the producer's save would replace {name}, which holds no model") from None
    return path


class Output(NamedTuple):
    """An Output is a file that is to get a fit's model, and its checkpoints before that."""

    path: Path
    every: float | None  # seconds between checkpoints, if the user chose them

    @classmethod
    def checked(cls, output: PathLike | None, every: float | None, round_number: int = 1) -> "Output | None":
        """Return the output for this round, or None if there is none. Refuse a file that cannot be written."""
        if every is not None and (output is None or not every > 0):
            raise InputError("`checkpoint_every` needs seconds above 0, and an `output` file")
        if output is None:
            return None
        return cls(check_writable(named_for_round(output, round_number)), every)


class _Saved(NamedTuple):
    """A _Saved is a file as this fit left it. Its identity shows whether anyone has replaced it since."""

    path: Path
    identity: FileIdentity


class Checkpoints:
    """Checkpoints are the models that one fit saves to one output on its way. Saving is collective.

    A checkpoint replaces only an earlier one of this fit, or the guess that the fit resumed from. If the output holds
    any other model, checkpoints go to a file beside it, such as ``model.checkpoint.npz``.
    """

    def __init__(self, output: Output, guess: Fitted | None, labels: Labels | None, team: Team) -> None:
        self._output = output
        self._guess = guess
        self._labels = labels
        self._team = team
        self._began = time.monotonic()
        self._saved_at = self._began
        self._seconds_to_save = 0.0  # as the last checkpoint took
        self._latest: _Saved | None = None  # on proc 0
        self._made_beside: Path | None = None  # a file beside the output that this fit created, on proc 0
        if team.proc == 0:
            remove_stale_drafts(output.path)
            remove_stale_drafts(_beside(output.path, 1))

    def is_due(self, seconds_between_pauses: float) -> bool:
        """Return whether it is time for a checkpoint.

        A fit whose pauses are too far apart to answer a signal in time saves ahead of one, as often as it can afford.
        """
        since_saved = time.monotonic() - self._saved_at
        if since_saved >= (self._output.every or LONGEST_INTERVAL):
            return True
        doubling_interval = max(self._saved_at - self._began, FIRST_INTERVAL)
        has_doubled = not self._output.every and since_saved >= doubling_interval
        is_slow_to_stop = seconds_between_pauses + self._seconds_to_save > SECONDS_TO_ANSWER_SIGNAL
        is_affordable = since_saved >= WORK_PER_SAVE * self._seconds_to_save
        return (has_doubled or is_slow_to_stop) and is_affordable

    def save(self, model: Fitted, began: float) -> None:
        """Save `model` as a checkpoint. A failure gives a warning, and does not end the fit.

        `began` is when the procs started to collect the model, which counts towards the cost of saving.
        """
        try:
            path = self._free_path()
            is_new = not path.exists()
            save_together(model, path, self._team)
            self._team.on_first(lambda: self._note_saved(path, is_new))
        except (ShmBridgeError, OSError) as error:
            if self._team.proc == 0:
                log.warning("a checkpoint was not saved: %s", error)
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - began

    def finish(self, model: Fitted) -> None:
        """Save `model` as the output itself, and remove any checkpoint that this fit made beside it.

        If the fit goes on, as a stream may, its later checkpoints replace the output.
        """
        save_together(model, self._output.path, self._team)
        with self._team.together():
            if self._made_beside and self._is_latest(self._made_beside):
                self._made_beside.unlink()
            if self._team.proc == 0:
                self._latest = _Saved(self._output.path, _identity(self._output.path))

    def tell_how_to_resume(self) -> None:
        if self._latest:
            how = as_keyword("init", str(self._latest.path))
            log.warning("the fit was stopped; resume from the checkpoint with %s", how)

    def _free_path(self) -> Path:
        """Return the output if a checkpoint may replace it, or else the first such file beside it."""
        path = self._output.path
        number = 0
        while not self._may_replace(path):
            number += 1
            path = _beside(self._output.path, number)
        return path

    def _note_saved(self, path: Path, is_new: bool) -> None:
        """Remember the checkpoint at `path`, and warn when checkpoints first go to a file beside the output."""
        if path != self._output.path:
            if not (self._latest and self._latest.path == path):
                log.warning("%s holds another model, so checkpoints go to %s", self._output.path, path)
            if is_new:
                self._made_beside = path
        self._latest = _Saved(path, _identity(path))

    def _may_replace(self, path: Path) -> bool:
        return self._team.on_first(lambda: not path.exists() or self._is_latest(path)) or self._holds_the_guess(path)

    def _is_latest(self, path: Path) -> bool:
        return path.exists() and self._latest == _Saved(path, _identity(path))

    def _holds_the_guess(self, path: Path) -> bool:
        """Return whether the file has the arrays of the guess, which may have come as an object or from a producer."""
        team = self._team
        if not (self._guess and team.on_first(path.is_file)):
            return False
        try:
            held = aligned_together(load_guess(path, team), self._labels, team)
        except InputError:
            return False
        if held is None:
            return False
        ours = _own_arrays(self._guess, team)
        theirs = _own_arrays(held, team)
        is_same_here = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
        return not team.any(not is_same_here)


def _own_arrays(guess: Fitted, team: Team) -> list[Matrix]:
    """Return what this proc holds of the arrays from which a fit starts."""
    if isinstance(guess, Striped):
        return [guess.weights, *guess.stripes]
    return list(guess.factors) if team.proc == 0 else []


def _beside(output: Path, number: int) -> Path:
    """Return a name for checkpoints: ``m.checkpoint.npz`` for the number 1, then ``m.checkpoint-2.npz``, and so on."""
    mark = "checkpoint" if number == 1 else f"checkpoint-{number}"
    return output.with_name(f"{output.stem}.{mark}{output.suffix}")


def _identity(path: Path) -> FileIdentity:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
