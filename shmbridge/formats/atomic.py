"""Files that appear whole or not at all."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from shmbridge.errors import InputError, ShmBridgeError

PathLike = str | os.PathLike[str]

STALE_AFTER = 600  # seconds in which a draft was not written to


def draft_beside(path: Path) -> Path:
    """An unused name on the same file system. It begins like `path`, so that whatever sweeps one sweeps the other."""
    return path.with_name(f"{os.fsencode(path.name)[:200].decode(errors='ignore')}.{secrets.token_hex(4)}.tmp")


def remove_stale_drafts(path: Path) -> None:
    """A process that is killed while it writes `path` leaves one."""
    target = Path(os.path.realpath(path))
    is_draft = re.compile(rf"{re.escape(target.name)}\.[0-9a-f]{{8}}\.tmp")
    with suppress(OSError):
        for draft in map(target.with_name, filter(is_draft.fullmatch, os.listdir(target.parent))):
            if time.time() - draft.stat().st_mtime > STALE_AFTER:
                draft.unlink()


def check_writable(path: PathLike) -> Path:
    """Find out now, and not after a long fit, that `path` cannot be written. Returns it with links followed."""
    target = Path(os.path.realpath(path))
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise InputError(f"cannot write {path}: it is not a regular file")
        draft = draft_beside(target)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Write a draft, and put it in place only once it is on disk. A file that is replaced keeps its permissions."""
    target = check_writable(path)
    draft = draft_beside(target)
    try:
        with draft.open("xb") as file:
            if target.exists():
                os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise ShmBridgeError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
