"""Listing this node's runs, and removing what dead processes left."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from shmbridge.bridge import segment
from shmbridge.bridge.control import USERS, Control
from shmbridge.bridge.layout import State
from shmbridge.bridge.names import Home
from shmbridge.errors import ShmBridgeError


@dataclass
class RunStatus:
    run: str
    bytes: int = 0
    age_seconds: float = 0.0
    state: str = "UNKNOWN"
    round: int = 0
    alive: bool = False  # its producer lives
    in_use: bool = False  # its producer or a consumer holds it


def list_runs() -> list[RunStatus]:
    runs: dict[str, RunStatus] = {}
    for home, members in sorted(_by_home().items(), reverse=True):  # the lowest writer has the last word
        status = runs.setdefault(home.run, RunStatus(home.run))
        status.bytes += sum(member.st_size for member in members.values())
        created = min(member.st_mtime for member in members.values())
        with suppress(ShmBridgeError):  # being created, stopped, corrupt or of another version
            if control := Control.inspect(home):
                with control:
                    status.alive |= control.owner_alive
                    status.in_use |= control.held_by_another(USERS)
                    record = control.read(brief=True)
                    status.state, status.round, created = State(record.state).name, record.round, record.created
        status.age_seconds = max(status.age_seconds, time.time() - created)
    return sorted(runs.values(), key=lambda status: -status.age_seconds)


def sweep() -> dict[str, int]:
    """Remove every segment that nobody holds. Returns the bytes freed, by run."""
    freed: dict[str, int] = defaultdict(int)
    for home, members in _by_home().items():
        with suppress(ShmBridgeError):  # not ours to open
            control = Control.inspect(home)
            if control is None:  # it is created first and removed last, so what was listed before is orphaned
                members.pop(home.control, None)
                freed[home.run] += _remove(members)
                continue
            with control:
                if control.try_lock(USERS) and control.is_at(segment.SHM_DIR / home.control):
                    freed[home.run] += remove_members(home) + os.fstat(control.fd).st_size
                    segment.unlink(home.control)
    return dict(freed)


def remove_members(home: Home, prefix: str = "") -> int:
    """Remove a writer's segments, but for its control."""
    members = segment.own_segments(home.name(prefix))
    members.pop(home.control, None)
    return _remove(members)


def _remove(members: dict[str, os.stat_result]) -> int:
    for name in members:
        segment.unlink(name)
    return sum(status.st_size for status in members.values())


def _by_home() -> dict[Home, dict[str, os.stat_result]]:
    homes: dict[Home, dict[str, os.stat_result]] = defaultdict(dict)
    for name, status in segment.own_segments().items():
        homes[Home.of(name)][name] = status
    return homes
