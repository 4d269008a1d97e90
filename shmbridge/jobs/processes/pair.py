"""``shmbridge launch``: any producer command and any consumer command, started and ended as a pair."""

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
from shmbridge.jobs.processes.child import SAVE_SECONDS, Child, describe_status
from shmbridge.polling import Patience

SIDES = ("producer", "consumer")
MAX_JOB_BYTES = 1 << 20
GRACE_SECONDS = 5.0  # for one side to notice by itself that the other has ended

Show = Callable[[str, bool, str], None]  # side, whether it is standard error, line


class Pair(NamedTuple):
    commands: dict[str, list[str]]
    meta: Path


def read_job(path: Path) -> Pair:
    try:
        with path.open("rb") as file:
            if len(text := file.read(MAX_JOB_BYTES + 1)) > MAX_JOB_BYTES:
                raise InputError(f"a job file is at most {MAX_JOB_BYTES >> 20} MiB")
        job = plain_yaml.load_mapping(text, as_text=True)
        if set(job) - {"meta"} != set(SIDES):
            raise InputError(f"expected the keys producer, consumer and optionally meta, found {list(job)!r:.200}")
        if not isinstance(meta := job.get("meta") or f".shmbridge-{secrets.token_hex(8)}.meta", str):
            raise InputError(f"expected a file name as meta, found {meta!r:.80}")
        places = {"meta": os.path.abspath(meta), "here": str(path.absolute().parent)}
        return Pair({side: _words(side, job[side], places) for side in SIDES}, Path(places["meta"]))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _words(side: str, command: Any, places: dict[str, str]) -> list[str]:
    """Split first and substitute after, so that a path stays one word. No shell is involved."""
    words = shlex.split(command) if isinstance(command, str) else command
    if not (isinstance(words, list) and words and all(isinstance(word, str) and "\0" not in word for word in words)):
        raise InputError(f"expected the {side} as a command line or a list of words, found {command!r:.80}")
    return [re.sub(r"\{(meta|here)\}", lambda match: places[match[1]], word) for word in words]


def launch(pair: Pair, show: Show) -> None:
    """Returns if both sides succeed. Either way, no process, segment or metadata file is left."""
    folders, tools = os.get_exec_path(), os.path.dirname(sys.executable)
    path = folders if tools in folders else [tools, *folders]  # as if this environment were active
    env = os.environ | {"PATH": os.pathsep.join(path), "SHMBRIDGE_META": str(pair.meta), "PYTHONUNBUFFERED": "1"}
    children = {}
    with ExitStack() as cleanup:
        cleanup.callback(remove_if_dead, pair.meta)
        cleanup.callback(_sweep_after, {status.run for status in list_runs()})
        for side, command in pair.commands.items():
            outputs = partial(show, side, False), partial(show, side, True)
            children[side] = Child(command, env, *outputs, tether=SAVE_SECONDS)
            cleanup.callback(children[side].stop, 0, signal.SIGTERM, SAVE_SECONDS)
        _watch(children, MetadataReader(pair.meta))


def _sweep_after(earlier_runs: set[str]) -> None:
    """A killed process drops its leases a moment later, and a launcher's procs end after it."""
    patience = Patience(GRACE_SECONDS)
    while not patience.spent and any(s.in_use and not s.alive and s.run not in earlier_runs for s in list_runs()):
        patience.nap()
    sweep()


def _watch(children: dict[str, Child], file: MetadataReader) -> None:
    producer, consumer = (children[side] for side in SIDES)
    patience, published = Patience(), False
    while producer.status is None or consumer.status is None:
        if any(child.status for child in children.values()):
            break
        state = _live_state(file) if not published or consumer.status == 0 else None
        published |= state is not None
        if consumer.status == 0 and state == "READY":  # it awaits a consumer that will never come
            raise PeerError("the consumer ended while the producer still wanted a model")
        if producer.status == 0 and not published and not consumer.ends_within(GRACE_SECONDS):
            raise PeerError(f"the producer ended without publishing {file.path}")
        patience.nap()
    for side, child in children.items():
        if status := child.status:
            if published:
                all(other.ends_within(GRACE_SECONDS) for other in children.values())
            raise (InputError if status == 2 else PeerError)(f"the {side} {describe_status(status)}")


def _live_state(file: MetadataReader) -> str | None:
    """None unless a live producer has published; on another node, its state cannot be seen."""
    with suppress(ShmBridgeError):
        if metadata := file.read():
            states = (status.state for status in list_runs() if status.run == metadata.run and status.alive)
            return next(states, "UNKNOWN" if file.is_held_by(metadata.run) else None)
    return None
