"""Create, read and remove the metadata file, through which a consumer finds a producer.

The file appears whole, and stays locked while its producer lives. It replaces another producer's file only if that
producer is dead.
"""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shmbridge.bridge import segment
from shmbridge.bridge.control import run_is_alive_here
from shmbridge.bridge.locks import LockFile
from shmbridge.bridge.metadata import FIRST_LINES, MAX_METADATA_BYTES, Metadata, parse_metadata
from shmbridge.errors import InputError, ShmBridgeError
from shmbridge.formats.atomic import PathLike, check_writable, draft_beside
from shmbridge.formats.text.blocks import naming_in_errors

# These are the bytes of the metadata file that are locked.
_PRODUCER_LOCK = 0  # held by the file's producer for as long as it lives
_REPLACER_LOCK = 1  # held by whoever is about to replace or remove the file, so that only one does

_HEAD_BYTES = 512  # enough for the first lines, up to the name of the first host
_FIRST_HOST = re.compile(rb'\nhosts: \["?([^",\]]*)')
# With any of these mount options of Lustre and NFS, other hosts do not see this host's locks.
_LOCAL_LOCK_OPTIONS = {"localflock", "noflock", "nolock", "local_lock=all", "local_lock=posix"}
# A lock call gives one of these errors on a file system without locks, as some clusters have. Then only the control
# segment can tell whether a producer is alive, and only on its own node.
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL


class MetadataFile:
    """A MetadataFile is the producer's handle on the metadata file of its `run`."""

    def __init__(self, path: PathLike, run: str) -> None:
        self.path = check_writable(path)
        self._run = run
        self._installed: LockFile | None = None  # the file that was last put at the path; this keeps it locked
        # If the path is taken, fail now, and not after the tensor has been read.
        with suppress(FileNotFoundError), _open(self.path) as existing:
            _check_replaceable(self.path, existing, run)

    def write(self, metadata: Metadata) -> None:
        """Write `metadata` to a draft, lock the draft, and put it in place."""
        text = metadata.text()
        draft = draft_beside(self.path)
        if self.path.parent == segment.SHM_DIR.resolve():
            segment.require_space(len(text))
        try:
            file = LockFile(os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            os.fchmod(file.fd, 0o600)
            with open(file.fd, "wb", closefd=False) as stream:
                stream.write(text)
            os.fsync(file.fd)
            _try_lock(file, _PRODUCER_LOCK)
            while not self._try_install(draft):
                pass
            self._installed = file
        except OSError as error:
            raise ShmBridgeError(f"cannot write {self.path}: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)

    def _try_install(self, draft: Path) -> bool:
        """Put `draft` at the path. Return False if another producer changed what is there meanwhile."""
        try:
            os.link(draft, self.path)  # Unlike a rename, this cannot replace a file.
            return True
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.EPERM, errno.EOPNOTSUPP):
                raise
            if error.errno != errno.EEXIST and not self.path.exists():  # a file system without hard links
                draft.replace(self.path)
                return True
        with suppress(FileNotFoundError), _open(self.path, os.O_RDWR) as existing:
            _check_replaceable(self.path, existing, self._run)
            if not _try_lock(existing, _REPLACER_LOCK):
                raise InputError(f"{self.path} is being taken by another producer; choose another name")
            if existing.is_at(self.path):
                draft.replace(self.path)
                return True
        return False

    def remove(self) -> None:
        """Remove the file, unless another one has taken its place."""
        if self._installed:
            with self._installed as file, suppress(OSError):
                if file.is_at(self.path):
                    self.path.unlink()
            self._installed = None


class MetadataReader:
    """A MetadataReader lets a consumer poll a metadata file. It parses the text only when that has changed."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self._text: bytes | None = None  # the text that was last parsed
        self._metadata: Metadata | None = None

    def read(self) -> Metadata | None:
        """Return what the file says now, or None if it does not exist."""
        try:
            with _open(self.path) as file, open(file.fd, "rb", closefd=False) as stream:
                text = stream.read(MAX_METADATA_BYTES + 1)
        except FileNotFoundError:
            return None
        if text != self._text:
            with naming_in_errors(self.path):
                self._metadata = parse_metadata(text)
            self._text = text
        return self._metadata

    def is_held_by(self, run: str) -> bool:
        """Tell whether the file belongs to `run`, and its lock shows that the producer is alive on some node."""
        with suppress(FileNotFoundError), _open(self.path) as file:
            first_lines = os.pread(file.fd, 128, 0)
            return run.encode() in first_lines and _is_locked_by_producer(file)
        return False


def remove_if_dead(path: Path) -> None:
    """Remove the metadata file at `path` if its producer is dead. Leave any other file alone."""
    with suppress(OSError, InputError), _open(path, os.O_RDWR) as existing:
        _check_replaceable(path, existing, own_run=None)
        if _try_lock(existing, _REPLACER_LOCK) and existing.is_at(path):
            path.unlink()


def _check_replaceable(path: Path, existing: LockFile, own_run: str | None) -> None:
    """Raise InputError unless `existing` is the metadata of `own_run`, or of a producer that is surely dead."""
    head = os.pread(existing.fd, _HEAD_BYTES, 0)
    first_lines = FIRST_LINES.match(head)
    if not first_lines:
        raise InputError(f"{path} exists and is not shmbridge metadata; choose another name")
    run = first_lines[2].decode()
    if run == own_run:
        return
    if _is_locked_by_producer(existing) or run_is_alive_here(run):
        raise InputError(f"{path} belongs to a producer that is still running; choose another name")
    first_host = _FIRST_HOST.search(head)
    if not first_host:
        return
    host = first_host[1].decode(errors="replace")
    if host != os.uname().nodename and not _locks_reach_other_hosts(existing):
        raise InputError(
            f"{path} was written on {host}, and the locks of this file system cannot tell whether that producer "
            "is still running; choose another name, or remove the file if it has ended"
        )


def _locks_reach_other_hosts(file: LockFile) -> bool:
    """Tell whether the file system of `file` has locks, and is mounted so that all hosts see them."""
    if _mount_options(file) & _LOCAL_LOCK_OPTIONS:
        return False
    with _ignoring_lack_of_locks():
        file.held_by_another(_PRODUCER_LOCK)  # Any answer shows that there are locks.
        return True
    return False


def _mount_options(file: LockFile) -> set[str]:
    """Return the options of the file system that holds `file`."""
    device = os.fstat(file.fd).st_dev
    device_name = f"{os.major(device)}:{os.minor(device)}"
    options: set[str] = set()
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        _mount_id, _parent_id, mounted_device, *_, mount_options = line.split()
        if mounted_device == device_name:
            options.update(mount_options.split(","))
    return options


def _open(path: Path, mode: int = os.O_RDONLY) -> LockFile:
    """Open a regular file. Raise FileNotFoundError if there is none, and InputError for any other failure."""
    try:
        file = LockFile(os.open(path, mode | os.O_NONBLOCK))  # Opening a FIFO would block otherwise.
    except FileNotFoundError:
        raise
    except PermissionError:
        raise InputError(f"cannot open {path}: permission denied; both sides must run as the same user") from None
    except OSError as error:
        raise InputError(f"cannot open {path}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(file.fd).st_mode):
        raise InputError(f"{path} is not a regular file")
    return file


def _is_locked_by_producer(file: LockFile) -> bool:
    """Tell whether a live producer holds its lock on `file`. On a file system without locks, none does."""
    with _ignoring_lack_of_locks():
        return file.held_by_another(_PRODUCER_LOCK)
    return False


def _try_lock(file: LockFile, byte: int) -> bool:
    """Lock one byte of `file`, and return whether to go on. On a file system without locks, always go on."""
    with _ignoring_lack_of_locks():
        return file.try_lock(byte)
    return True


@contextmanager
def _ignoring_lack_of_locks() -> Iterator[None]:
    """Suppress the errors which say that the file system has no locks."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
