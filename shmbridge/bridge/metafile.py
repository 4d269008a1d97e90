"""The metadata file's life: it appears whole, is locked while its producer lives, and replaces only a dead one."""

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from shmbridge.bridge import segment
from shmbridge.bridge.control import run_is_alive_here
from shmbridge.bridge.locks import LockFile
from shmbridge.bridge.metadata import FIRST_LINES, MAX_METADATA_BYTES, Metadata, parse_metadata
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.formats.atomic import PathLike, check_writable, draft_beside
from shmbridge.formats.text.blocks import blaming

OWNER, REPLACER = range(2)  # the bytes that are locked

_FIRST_HOST = re.compile(rb'\nhosts: \["?([^",\]]*)')
_LOCAL_LOCKS = {"localflock", "noflock", "nolock", "local_lock=all", "local_lock=posix"}  # of Lustre and NFS


class MetadataFile:
    """The producer's end."""

    def __init__(self, path: PathLike, run: str) -> None:
        self.path, self._run = check_writable(path), run
        self._installed: LockFile | None = None
        with suppress(FileNotFoundError), _open(self.path) as existing:  # fail before the data is read
            _check_replaceable(self.path, existing, run)

    def write(self, metadata: Metadata) -> None:
        text, draft = metadata.text(), draft_beside(self.path)
        if self.path.parent == segment.SHM_DIR.resolve():
            segment.require_space(len(text))
        try:
            file = LockFile(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            os.fchmod(file.fd, 0o600)
            with open(file.fd, "wb", closefd=False) as stream:
                stream.write(text)
            os.fsync(file.fd)
            _if_locks_work(file.try_lock, OWNER, otherwise=True)
            while not self._install(draft):
                pass
            self._installed = file
        except OSError as error:
            raise ShmBridgeError(f"cannot write {self.path}: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)

    def _install(self, draft: Path) -> bool:
        """False if another producer changed the path meanwhile."""
        try:
            os.link(draft, self.path)  # a rename that cannot replace
            return True
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.EPERM, errno.EOPNOTSUPP):
                raise
            if error.errno != errno.EEXIST and not self.path.exists():  # a file system without hard links
                draft.replace(self.path)
                return True
        with suppress(FileNotFoundError), _open(self.path, os.O_RDWR) as existing:
            _check_replaceable(self.path, existing, self._run)
            if not _if_locks_work(existing.try_lock, REPLACER, otherwise=True):
                raise InputError(f"{self.path} is being taken by another producer; choose another name")
            if existing.is_at(self.path):
                draft.replace(self.path)
                return True
        return False

    def remove(self) -> None:
        if self._installed:
            with self._installed as file, suppress(OSError):
                if file.is_at(self.path):
                    self.path.unlink()
            self._installed = None


class MetadataReader:
    """The consumer's end. It is polled, so it parses only when the text has changed."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self._last: tuple[bytes, Metadata] | None = None

    def read(self) -> Metadata | None:
        try:
            with _open(self.path) as file, open(file.fd, "rb", closefd=False) as stream:
                text = stream.read(MAX_METADATA_BYTES + 1)
        except FileNotFoundError:
            return None
        if not self._last or self._last[0] != text:
            with blaming(self.path):
                self._last = text, parse_metadata(text)
        return self._last[1]

    def is_held_by(self, run: str) -> bool:
        """Whether that run's producer lives, on whichever node."""
        with suppress(FileNotFoundError), _open(self.path) as file:
            return run.encode() in os.pread(file.fd, 128, 0) and _is_held(file)
        return False


def remove_if_dead(path: Path) -> None:
    with suppress(OSError, InputError), _open(path, os.O_RDWR) as existing:
        _check_replaceable(path, existing, own_run=None)
        if _if_locks_work(existing.try_lock, REPLACER, otherwise=True) and existing.is_at(path):
            path.unlink()


def _check_replaceable(path: Path, existing: LockFile, own_run: str | None) -> None:
    first_lines = FIRST_LINES.match(start := os.pread(existing.fd, 512, 0))
    if not first_lines:
        raise InputError(f"{path} exists and is not shmbridge metadata; choose another name")
    run = first_lines[2].decode()
    if run != own_run and (_is_held(existing) or run_is_alive_here(run)):
        raise InputError(f"{path} belongs to a producer that is still running; choose another name")
    host = (found := _FIRST_HOST.search(start)) and found[1].decode(errors="replace")
    if run != own_run and host not in (None, os.uname().nodename) and not _locks_reach_other_hosts(existing):
        raise InputError(
            f"{path} was written on {host}, and the locks of this file system cannot tell whether that producer "
            "is still running; choose another name, or remove the file if it has ended"
        )


def _locks_reach_other_hosts(file: LockFile) -> bool:
    """Under some mount options, locks succeed, but only this node sees them."""
    device = os.fstat(file.fd).st_dev
    mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
    options = {
        option
        for words in mounts
        if words[2] == f"{os.major(device)}:{os.minor(device)}"
        for option in words[-1].split(",")
    }
    return not options & _LOCAL_LOCKS and _if_locks_work(lambda byte: file.held_by_another(byte) or True, OWNER, False)


def _open(path: Path, mode: int = os.O_RDONLY) -> LockFile:
    try:
        file = LockFile(os.open(path, mode | os.O_NONBLOCK))  # a FIFO must not hang us
    except FileNotFoundError:
        raise
    except PermissionError:
        raise InputError(f"cannot open {path}: permission denied; both sides must run as the same user") from None
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(file.fd).st_mode):
        raise InputError(f"{path} is not a regular file")
    return file


def _is_held(file: LockFile) -> bool:
    return _if_locks_work(file.held_by_another, OWNER, otherwise=False)


def _if_locks_work(call: Callable[[int], bool], byte: int, otherwise: bool) -> bool:
    """Some cluster file systems have no locks. The control segment then tells what it can, on its own node."""
    try:
        return call(byte)
    except OSError as error:
        if error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL):
            return otherwise
        raise
