"""Wait by polling, which a signal can always interrupt."""

import math
import time

from shmbridge.errors import InputError

DEFAULT_TIMEOUT = 600.0  # the seconds that a peer has to appear, unless the user gives a time-out

_WAIT_PER_NAP = 20  # A nap lasts a twentieth of the wait so far, so it lengthens the wait by at most 5%.
_SHORTEST_NAP = 1e-4  # seconds; the system hardly sleeps for less
_LONGEST_NAP = 0.02  # seconds; too short for a person to notice


class Poller:
    """A Poller times one wait, which may last for `seconds`, or for ever if that is None.

    The caller polls in a loop, and calls `nap` between two polls. Naps grow with the wait, so that a quick peer is
    answered quickly, and a long wait costs next to no processor time.
    """

    def __init__(self, seconds: float | None = None) -> None:
        if seconds is not None and not seconds >= 0:
            raise InputError(f"a time-out is 0 or more seconds, found {seconds}")
        self.seconds = math.inf if seconds is None else seconds
        self._began = time.monotonic()

    @property
    def waited(self) -> float:
        """Return the seconds since the wait began."""
        return time.monotonic() - self._began

    @property
    def timed_out(self) -> bool:
        """Tell whether the time-out has passed."""
        return self.waited >= self.seconds

    def nap(self) -> None:
        """Sleep until the next poll is due."""
        time.sleep(min(max(self.waited / _WAIT_PER_NAP, _SHORTEST_NAP), _LONGEST_NAP))
