"""One kernel variant's files in Numba's cache. Numba runs what it finds there unchecked, so they get a checksum."""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

LONGEST_WAIT = 20.0  # seconds, for another proc to compile a kernel


class CacheEntry:
    def __init__(self, folder: Path, digest: str, meanwhile: Callable[[], None]) -> None:
        """`digest` is in the name of each of its files. `meanwhile` is called while another proc compiles it."""
        self._folder, self._digest, self._meanwhile = folder, digest, meanwhile
        self._checksum, self._lock = folder / f"{digest}.sum", folder / f"{digest}.lock"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, the entry is sound or absent. Of the procs that miss it, one compiles it and the others load it."""
        with ExitStack() as held:
            was_sound = self._await_turn(held)
            if not was_sound:
                for path in self._files():
                    path.unlink(missing_ok=True)
            yield
            if not was_sound:
                with suppress(OSError):  # then it is compiled again next time
                    self._checksum.write_bytes(self._contents_digest())

    def _await_turn(self, held: ExitStack) -> bool:
        """Whether the entry is sound. The lock only saves work, so a stopped holder is not waited for."""
        deadline = time.monotonic() + LONGEST_WAIT
        with suppress(OSError):  # a file system without locks
            while not self._is_sound():
                try:
                    with ExitStack() as attempt:
                        fcntl.flock(attempt.enter_context(self._lock.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                        held.push(attempt.pop_all())
                    held.callback(self._lock.unlink, missing_ok=True)
                    return self._is_sound()
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        return False
                    self._meanwhile()
            return True
        return False

    def _is_sound(self) -> bool:
        with suppress(OSError):
            return self._checksum.read_bytes() == self._contents_digest()
        return False

    def _files(self) -> list[Path]:
        names = (name for name in os.listdir(self._folder) if self._digest in name and name.endswith((".nbi", ".nbc")))
        return [self._folder / name for name in sorted(names)]

    def _contents_digest(self) -> bytes:
        """Of the index and the code. If procs raced and one is absent, nothing matches this."""
        contents = [path.read_bytes() for path in self._files()]
        if len(contents) < 2:
            raise FileNotFoundError(self._digest)
        return hashlib.sha256(b"".join(contents)).hexdigest().encode()
