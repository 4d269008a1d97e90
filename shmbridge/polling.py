"""Waiting by polling, which signals can always interrupt."""

import math
import time

from shmbridge.errors import InputError

DEFAULT_TIMEOUT = 600.0  # seconds that a peer has to appear


class Patience:
    """Naps grow with the wait: a quick peer is answered quickly, and a long wait costs no processor time."""

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and not seconds >= 0:
            raise InputError(f"a time-out is 0 or more seconds, found {seconds}")
        self.seconds = math.inf if seconds is None else seconds
        self._began = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    @property
    def spent(self) -> bool:
        return self.waited >= self.seconds

    def nap(self) -> None:
        time.sleep(min(max(self.waited / 20, 1e-4), 0.02))
