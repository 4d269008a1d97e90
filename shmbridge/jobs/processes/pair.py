"""Start any producer command and any consumer command, and end them as a pair. This is ``shmbridge launch``."""

import os
import re
import secrets
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shmbridge.bridge import plain_yaml
from shmbridge.bridge.metafile import MetadataReader, remove_if_dead
from shmbridge.bridge.sweep import list_runs, sweep
from shmbridge.errors import InputError, PeerError, ShmBridgeError
from shmbridge.jobs.processes.child import Child, describe_status
from shmbridge.jobs.processes.own_programs import SAVE_SECONDS
from shmbridge.polling import Poller

SIDES = ("producer", "consumer")  # in the order in which they are started
MAX_JOB_BYTES = 1 << 20  # far more than two commands take, so a larger file is not a job file
GRACE_SECONDS = 5.0  # for one side to notice by itself that the other has ended

_BAD_INPUT_STATUS = 2  # the exit status of a shmbridge command whose input was not valid
_PLACEHOLDER = re.compile(r"\{(meta|here)\}")

Show = Callable[[str, bool, str], None]  # takes the side, whether the line is from standard error, and the line


class Pair(NamedTuple):
    """A Pair is what a job file asks for."""

    commands: dict[str, list[str]]  # the words of each side's command
    meta: Path  # the metadata file through which the two sides meet


def read_job(path: Path) -> Pair:
    """Read a job file, which is YAML with the keys producer, consumer and optionally meta."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_JOB_BYTES + 1)
        if len(text) > MAX_JOB_BYTES:
            raise InputError(f"a job file is at most {MAX_JOB_BYTES >> 20} MiB")
        job = plain_yaml.load_mapping(text, as_text=True)
        if set(job) - {"meta"} != set(SIDES):
            raise InputError(f"expected the keys producer, consumer and optionally meta, found {list(job)!r:.200}")
        meta = job.get("meta") or f".shmbridge-{secrets.token_hex(8)}.meta"
        if not isinstance(meta, str):
            raise InputError(f"expected a file name as meta, found {meta!r:.80}")
        paths = {"meta": os.path.abspath(meta), "here": str(path.absolute().parent)}
        commands = {side: _command_words(side, job[side], paths) for side in SIDES}
        return Pair(commands, Path(paths["meta"]))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:  # which includes the InputErrors above
        raise InputError(f"{path}: {error}") from None


def _command_words(side: str, command: Any, paths: dict[str, str]) -> list[str]:
    """Return the words of one side's command, with `paths` in place of ``{meta}`` and ``{here}``.

    The command is split first, so that a path with spaces stays one word. No shell is involved.
    """
    words = shlex.split(command) if isinstance(command, str) else command
    if not (isinstance(words, list) and words and all(map(_is_word, words))):
        raise InputError(f"expected the {side} as a command line or a list of words, found {command!r:.80}")
    return [_PLACEHOLDER.sub(lambda match: paths[match[1]], word) for word in words]


def _is_word(word: object) -> bool:
    return isinstance(word, str) and "\0" not in word


def launch(pair: Pair, show: Show) -> None:
    """Run both sides to their end, and pass each line of their output to `show`. Raise unless both succeed.

    Either way, no process, segment or metadata file is left.
    """
    env = _environment(pair.meta)
    children = {}
    with ExitStack() as cleanup:  # Its callbacks run in reverse, so the children are stopped first.
        cleanup.callback(remove_if_dead, pair.meta)
        earlier_runs = {status.run for status in list_runs()}
        cleanup.callback(_sweep_once_released, earlier_runs)
        for side, command in pair.commands.items():
            on_stdout = partial(show, side, False)
            on_stderr = partial(show, side, True)
            children[side] = Child(command, env, on_stdout, on_stderr, orphan_seconds=SAVE_SECONDS)
            cleanup.callback(children[side].stop, signal.SIGTERM, wait_before=0, wait_after=SAVE_SECONDS)
        _await_both(children, MetadataReader(pair.meta))


def _environment(meta: Path) -> dict[str, str]:
    """Return the environment for both sides. They find the commands of this Python environment, as if it was active."""
    folders = os.get_exec_path()
    own_folder = os.path.dirname(sys.executable)
    if own_folder not in folders:
        folders = [own_folder, *folders]
    return os.environ | {"PATH": os.pathsep.join(folders), "SHMBRIDGE_META": str(meta), "PYTHONUNBUFFERED": "1"}


def _sweep_once_released(earlier_runs: set[str]) -> None:
    """Remove the segments of dead runs. First wait a little for the dead runs of this launch to fall out of use.

    A killed process drops its leases a moment later, and a launcher's procs end after the launcher does.
    """

    def is_any_still_used() -> bool:
        return any(status.in_use and not status.alive and status.run not in earlier_runs for status in list_runs())

    poller = Poller(GRACE_SECONDS)
    while not poller.timed_out and is_any_still_used():
        poller.nap()
    sweep()


def _await_both(children: dict[str, Child], file: MetadataReader) -> None:
    """Wait for both sides to end. Raise if one fails, or ends and leaves the other waiting for ever."""
    producer = children["producer"]
    consumer = children["consumer"]
    poller = Poller()
    has_published = False
    while producer.status is None or consumer.status is None:
        if producer.status or consumer.status:  # A status other than None and 0 is a failure.
            break
        needs_state = not has_published or consumer.status == 0
        state = _producers_state(file) if needs_state else None
        if state is not None:
            has_published = True
        if consumer.status == 0 and state == "READY":  # The producer awaits a consumer that will never come.
            raise PeerError("the consumer ended while the producer still wanted a model")
        if producer.status == 0 and not has_published and not consumer.ends_within(GRACE_SECONDS):
            raise PeerError(f"the producer ended without publishing {file.path}")
        poller.nap()

    for side, child in children.items():
        if status := child.status:
            if has_published:  # The other side will learn of the failure over the bridge, and can say more about it.
                _let_end(children)
            error_type = InputError if status == _BAD_INPUT_STATUS else PeerError
            raise error_type(f"the {side} {describe_status(status)}")


def _let_end(children: dict[str, Child]) -> None:
    """Give the children a little time to end by themselves."""
    for child in children.values():
        if not child.ends_within(GRACE_SECONDS):
            return


def _producers_state(file: MetadataReader) -> str | None:
    """Return the name of the state of the live producer that has published `file`, or None if there is none.

    The state of a producer on another node cannot be seen, and is given as "UNKNOWN".
    """
    with suppress(ShmBridgeError):
        if metadata := file.read():
            runs = list_runs()
            is_held = file.is_held_by(metadata.run)
            for status in runs:
                if status.run == metadata.run and status.alive:
                    return status.state
            return "UNKNOWN" if is_held else None
    return None
