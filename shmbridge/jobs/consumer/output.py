"""A fit's output file, and its checkpoints: when they are due, and where they may go."""

import logging
import os
import re
import time
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError, ShmBridgeError, spelled
from shmbridge.formats.atomic import PathLike, check_writable, remove_stale_drafts
from shmbridge.formats.models.model_file import load_model
from shmbridge.parallel.striped_files import aligned_together, load_guess, save_together
from shmbridge.parallel.stripes import Striped
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Labels, Matrix

log = logging.getLogger(__name__)

FIRST_INTERVAL, LONGEST_INTERVAL = 5.0, 180.0  # seconds between checkpoints, which double from one to the other
PROMPT = 0.5  # seconds in which a signal must be answered: Open MPI follows SIGTERM with SIGKILL after one
WORK_PER_SAVE = 20  # so that checkpoints take a twentieth of the time

_ROUND = re.compile(r"\{round(?::(0\d)d?)?\}")


def named_for_round(output: PathLike, round_number: int) -> Path:
    """With the number in the place of ``{round}``, or padded with zeros in that of ``{round:04}``."""
    if "{round" in (name := _ROUND.sub(lambda place: format(round_number, place[1] or ""), os.fspath(output))):
        raise InputError(f"expected {{round}}, or a width after a zero as in {{round:04}}; found the output {output}")
    return Path(name)


def producers_file(name: object, round_number: int) -> Path:
    """Where a producer wants its model saved. A request is data, so it can replace nothing but a model."""
    if not (isinstance(name, str) and name.endswith(".npz") and "\0" not in name):
        raise InputError(f"the producer's save must name an .npz file, found {name!r:.200}")
    if (path := check_writable(named_for_round(name, round_number))).exists():
        try:
            load_model(path)
        except InputError:
            raise InputError(f"the producer's save would replace {name}, which holds no model") from None
    return path


class Output(NamedTuple):
    path: Path
    every: float | None  # seconds between checkpoints, if the user chose them

    @classmethod
    def checked(cls, output: PathLike | None, every: float | None, round_number: int = 1) -> "Output | None":
        if every is not None and (output is None or not every > 0):
            raise InputError("`checkpoint_every` needs seconds above 0, and an `output` file")
        if output is None:
            return None
        return cls(check_writable(named_for_round(output, round_number)), every)


class Checkpoints:
    """One replaces only an earlier one of this fit, or the model that the fit resumed from. Saving is collective."""

    def __init__(self, output: Output, guess: Fitted | None, labels: Labels | None, team: Team) -> None:
        self._output, self._guess, self._labels, self._team = output, guess, labels, team
        self._began = self._saved_at = time.monotonic()
        self._cost = 0.0  # seconds that the last one took
        self._latest: tuple[Path, tuple[int, ...]] | None = None  # with the file's identity, on proc 0
        self._made_beside: Path | None = None
        for path in () if team.proc else (output.path, _beside(output.path, 1)):
            remove_stale_drafts(path)

    def is_due(self, seconds_between_pauses: float) -> bool:
        """A fit that could not answer a signal in time saves ahead of it, as often as it can afford."""
        since = time.monotonic() - self._saved_at
        if since >= (self._output.every or LONGEST_INTERVAL):
            return True
        has_doubled = not self._output.every and since >= max(self._saved_at - self._began, FIRST_INTERVAL)
        return (has_doubled or seconds_between_pauses + self._cost > PROMPT) and since >= WORK_PER_SAVE * self._cost

    def save(self, model: Fitted, began: float) -> None:
        """`began` is when the procs started to gather the model. A failure does not end the fit."""
        output = self._output.path
        try:
            path = next(filter(self._may_replace, chain([output], (_beside(output, number) for number in count(1)))))
            is_new = not path.exists()
            save_together(model, path, self._team)
            self._team.on_first(lambda: self._note(path, is_new))
        except (ShmBridgeError, OSError) as error:
            if self._team.proc == 0:
                log.warning("a checkpoint was not saved: %s", error)
        self._saved_at = time.monotonic()
        self._cost = self._saved_at - began

    def _note(self, path: Path, is_new: bool) -> None:
        output = self._output.path
        if path != output and not (self._latest and self._latest[0] == path):
            log.warning("%s holds another model, so checkpoints go to %s", output, path)
        self._latest = path, _identity(path)
        self._made_beside = path if is_new and path != output else self._made_beside

    def finish(self, model: Fitted) -> None:
        """Save `model` as the output itself. If the fit goes on, as a stream may, its checkpoints replace that."""
        save_together(model, self._output.path, self._team)
        with self._team.together():
            if self._made_beside and self._is_latest(self._made_beside):
                self._made_beside.unlink()
            if self._team.proc == 0:
                self._latest = self._output.path, _identity(self._output.path)

    def tell_how_to_resume(self) -> None:
        if self._latest:
            how = spelled("init", str(self._latest[0]))
            log.warning("the fit was stopped; resume from the checkpoint with %s", how)

    def _may_replace(self, path: Path) -> bool:
        return self._team.on_first(lambda: not path.exists() or self._is_latest(path)) or self._holds_the_guess(path)

    def _is_latest(self, path: Path) -> bool:
        return path.exists() and self._latest == (path, _identity(path))

    def _holds_the_guess(self, path: Path) -> bool:
        """By content, since a guess also comes as an object, or from the producer."""
        guess, team = self._guess, self._team
        with suppress(InputError):
            if (
                guess
                and team.on_first(path.is_file)
                and (held := aligned_together(load_guess(path, team), self._labels, team))
            ):
                ours, theirs = (_own_arrays(model, team) for model in (guess, held))
                return not team.any(len(ours) != len(theirs) or not all(map(np.array_equal, ours, theirs)))
        return False


def _own_arrays(guess: Fitted, team: Team) -> list[Matrix]:
    """Return what this proc holds of the arrays from which a fit starts."""
    if isinstance(guess, Striped):
        return [guess.weights, *guess.stripes]
    return list(guess.factors) if team.proc == 0 else []


def _beside(output: Path, number: int) -> Path:
    return output.with_name(f"{output.stem}.checkpoint{f'-{number}' * (number > 1)}{output.suffix}")


def _identity(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
