"""Keep each variant of a kernel in Numba's cache, under its digest.

Numba runs what it finds in its cache unchecked, so each entry gets a checksum here. A lock lets one proc compile a
variant while the others wait.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import numba
from numba.core import caching

LONGEST_WAIT = 20.0  # seconds, for another proc to compile a kernel


class _ByNameAlone:
    """A variant's name holds its digest, so the rest of its source file and its line there do not matter."""

    def get_source_stamp(self) -> None:
        return None

    def get_disambiguator(self) -> str:
        return "kernel"


class _InChosenFolder(_ByNameAlone, caching.UserProvidedCacheLocator):
    """All installations of the package share one folder under NUMBA_CACHE_DIR."""

    def get_cache_path(self) -> str:
        return os.path.join(numba.config.CACHE_DIR, "shmbridge")


class _BesideSource(_ByNameAlone, caching.InTreeCacheLocator):
    pass


class _InHomeFolder(_ByNameAlone, caching.UserWideCacheLocator):
    pass


class _Storage(caching.CompileResultCacheImpl):
    _locator_classes: ClassVar = [_InChosenFolder, _BesideSource, _InHomeFolder]  # the first that is writable is used


class CacheEntry(caching.FunctionCache):
    """A cache entry holds one variant's index and machine code, which Numba writes, and their checksum."""

    _impl_class = _Storage

    def __init__(self, variant: Any, digest: str, meanwhile: Callable[[], None]) -> None:
        """`meanwhile` is called repeatedly while another proc compiles the variant."""
        super().__init__(variant)
        folder = Path(self.cache_path)
        stem = self._impl.filename_base
        self._files = folder / f"{stem}.nbi", folder / f"{stem}.1.nbc"
        self._checksum = folder / f"{digest}.sum"
        self._lock = folder / f"{digest}.lock"
        self._meanwhile = meanwhile

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the entry either sound or absent. Of the procs that miss it, one compiles it and the others load it."""
        with ExitStack() as held:
            was_sound = self._await_turn(held)
            if not was_sound:
                for path in self._files:
                    path.unlink(missing_ok=True)
            yield
            if not was_sound:
                with suppress(OSError):  # then it is compiled again next time
                    self._checksum.write_bytes(self._contents_digest())

    def _await_turn(self, held: ExitStack) -> bool:
        """Wait until the entry is sound or its lock is in `held`, and return whether the entry is sound.

        The lock only saves work, so a holder that has stopped is not waited for beyond `LONGEST_WAIT`.
        """
        deadline = time.monotonic() + LONGEST_WAIT
        with suppress(OSError):  # a file system without locks
            while not self._is_sound():
                if self._try_to_lock(held):
                    return self._is_sound()
                if time.monotonic() > deadline:
                    return False
                self._meanwhile()
            return True
        return False

    def _try_to_lock(self, held: ExitStack) -> bool:
        """Take the lock until `held` closes, and return whether it was free."""
        with ExitStack() as attempt:
            file = attempt.enter_context(self._lock.open("w"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            held.push(attempt.pop_all())
        held.callback(self._lock.unlink, missing_ok=True)
        return True

    def _is_sound(self) -> bool:
        with suppress(OSError):
            return self._checksum.read_bytes() == self._contents_digest()
        return False

    def _contents_digest(self) -> bytes:
        """Return the checksum of the index and the code. Raise OSError if either is absent, as after a race."""
        contents = b"".join(path.read_bytes() for path in self._files)
        return hashlib.sha256(contents).hexdigest().encode()
