"""List the runs on this node, and remove the segments that dead processes have left."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from shmbridge.bridge import segment
from shmbridge.bridge.control import USERS, Control
from shmbridge.bridge.layout import State
from shmbridge.bridge.names import WriterId
from shmbridge.errors import ShmBridgeError


@dataclass
class RunStatus:
    """A RunStatus sums up one run's segments on this node."""

    run: str
    bytes: int = 0
    age_seconds: float = 0.0
    state: str = "UNKNOWN"
    round: int = 0
    alive: bool = False  # whether the run's producer lives
    in_use: bool = False  # whether the producer or a consumer holds a lease on the run


def list_runs() -> list[RunStatus]:
    """Return the status of each of this user's runs on this node, the oldest first."""
    runs: dict[str, RunStatus] = {}
    # Go from the highest writer to the lowest, so that the lowest one's state and round are those that remain.
    for writer_id, members in sorted(_segments_by_writer_id().items(), reverse=True):
        status = runs.setdefault(writer_id.run, RunStatus(writer_id.run))
        status.bytes += sum(member.st_size for member in members.values())
        created = min(member.st_mtime for member in members.values())
        # The record cannot be read if it is being created, is corrupt or of another version, or stays locked.
        with suppress(ShmBridgeError):
            if control := Control.inspect(writer_id):
                with control:
                    status.alive |= control.owner_alive
                    status.in_use |= control.held_by_another(USERS)
                    record = control.read(brief=True)
                    status.state = State(record.state).name
                    status.round = record.round
                    created = record.created
        status.age_seconds = max(status.age_seconds, time.time() - created)
    return sorted(runs.values(), key=lambda status: -status.age_seconds)


def sweep() -> dict[str, int]:
    """Remove the segments of every writer on which nobody holds a lease. Return the bytes that were freed, by run."""
    freed: dict[str, int] = defaultdict(int)
    for writer_id, members in _segments_by_writer_id().items():
        with suppress(ShmBridgeError):  # Skip a writer whose control segment this user may not open.
            control = Control.inspect(writer_id)
            if control is None:
                # A control segment is created first and removed last, so the segments that were listed are orphans.
                members.pop(writer_id.control, None)
                freed[writer_id.run] += _remove(members)
                continue
            with control:
                if control.try_lock(USERS) and control.is_at(segment.SHM_DIR / writer_id.control):
                    freed[writer_id.run] += remove_members(writer_id) + os.fstat(control.fd).st_size
                    segment.unlink(writer_id.control)
    return dict(freed)


def remove_members(writer_id: WriterId, prefix: str = "") -> int:
    """Remove the writer's segments whose member names begin with `prefix`, and return the bytes that were freed.

    The control segment always stays.
    """
    members = segment.own_segments(writer_id.name(prefix))
    members.pop(writer_id.control, None)
    return _remove(members)


def _remove(members: dict[str, os.stat_result]) -> int:
    """Remove these segments, and return their total size in bytes."""
    for name in members:
        segment.unlink(name)
    return sum(status.st_size for status in members.values())


def _segments_by_writer_id() -> dict[WriterId, dict[str, os.stat_result]]:
    """Return the status of each of this user's segments, by writer and then by name."""
    writer_ids: dict[WriterId, dict[str, os.stat_result]] = defaultdict(dict)
    for name, status in segment.own_segments().items():
        writer_ids[WriterId.of(name)][name] = status
    return writer_ids
