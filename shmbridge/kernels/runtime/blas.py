"""Limit the BLAS library's own threads, which would compete with ours."""

import functools
import threading
from typing import Any, ClassVar, Self

from threadpoolctl import ThreadpoolController

_libraries = functools.cache(ThreadpoolController)  # finding them takes milliseconds


class OneBlasThread:
    """Inside this context, BLAS runs on one thread.

    The limit often holds for the whole process, and fits in several threads may overlap. On leaving, each holder
    restores what the first of them found, and not the limit that the others have set. None can leave that to the last,
    since threadpoolctl lets only the thread that set a limit lift it. The holders that remain then call `renew`.
    """

    _lock: ClassVar = threading.Lock()
    _holders: ClassVar[list["OneBlasThread"]] = []

    def __enter__(self) -> Self:
        with self._lock:
            limit = _libraries().limit(limits=1, user_api="blas")
            self._was_lifted = False
            self._first_limit: Any = self._holders[0]._first_limit if self._holders else limit
            self._holders.append(self)
        return self

    def renew(self) -> None:
        """Set the limit again, if another holder has lifted it on leaving."""
        if self._was_lifted:
            with self._lock:
                _libraries().limit(limits=1, user_api="blas")
                self._was_lifted = False

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._first_limit.restore_original_limits()
            with _libraries().limit(limits=None):  # leaving this lets another thread set limits
                self._holders.remove(self)
            for holder in self._holders:
                holder._was_lifted = True
