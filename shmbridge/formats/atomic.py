"""Write files so that they appear whole or not at all: first as a draft beside the target, which is then renamed."""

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

_STALE_SECONDS = 600  # No live writer leaves its draft untouched for this long.
_KEPT_NAME_BYTES = 200  # of the target's name in a draft's; with its suffix, that stays under the usual limit of 255


def draft_beside(path: Path) -> Path:
    """Return an unused name for a draft of `path`, in the same folder.

    The draft's name begins like the target's, so that a sweep of /dev/shm which removes the one also removes the other.
    """
    return path.with_name(f"{_draft_stem(path)}.{secrets.token_hex(4)}.tmp")


def _draft_stem(path: Path) -> str:
    return os.fsencode(path.name)[:_KEPT_NAME_BYTES].decode(errors="ignore")


def remove_stale_drafts(path: Path) -> None:
    """Remove the old drafts of `path`, which processes leave behind if they are killed while they write."""
    target = Path(os.path.realpath(path))
    draft_name = re.compile(rf"{re.escape(_draft_stem(target))}\.[0-9a-f]{{8}}\.tmp")
    with suppress(OSError):
        for name in filter(draft_name.fullmatch, os.listdir(target.parent)):
            draft = target.with_name(name)
            if time.time() - draft.stat().st_mtime > _STALE_SECONDS:
                draft.unlink()


def check_writable(path: PathLike) -> Path:
    """Raise InputError if `path` cannot be written, and otherwise return it with symbolic links followed.

    Call this early, so that the user does not find out only after a long fit.
    """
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
    """Yield a draft to write to, and rename it to `path` once it is complete and on disk.

    If a file is replaced, the new one gets its permissions. After an error, the old file stays and the draft goes.
    """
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
