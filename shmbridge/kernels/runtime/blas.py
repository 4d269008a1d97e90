"""The BLAS library's own threads, which would compete with ours. Their number is often one for the whole process."""

import functools
import threading
from typing import Any, ClassVar, Self

from threadpoolctl import ThreadpoolController

_libraries = functools.cache(ThreadpoolController)  # finding them takes milliseconds


class OneBlasThread:
    """Of holders that overlap, each goes back to what the first one found, and not to the others' limit.

    None can leave that to the last, since threadpoolctl lets only the thread that set a limit lift it.
    """

    _lock: ClassVar = threading.Lock()
    _holders: ClassVar[list["OneBlasThread"]] = []

    def __enter__(self) -> Self:
        with self._lock:
            limit, self._was_lifted = _libraries().limit(limits=1, user_api="blas"), False
            self._first: Any = self._holders[0]._first if self._holders else limit
            self._holders.append(self)
        return self

    def renew(self) -> None:
        """After another holder has left."""
        if self._was_lifted:
            with self._lock:
                _libraries().limit(limits=1, user_api="blas")
                self._was_lifted = False

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._first.restore_original_limits()
            with _libraries().limit(limits=None):  # leaving this lets another thread set limits
                self._holders.remove(self)
            for holder in self._holders:
                holder._was_lifted = True
