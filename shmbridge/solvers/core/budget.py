"""This module decides how much memory a fit may spend on speed alone, such as on private outputs for threads."""

from functools import cached_property

from shmbridge.limits import available_memory
from shmbridge.parallel.resources import procs_on_host
from shmbridge.parallel.team import Team

LEAST_BUDGET = 128 << 20  # bytes for each proc by default: little on any machine, and ample for a small tensor
BUDGET_PER_THREAD = 32 << 20  # bytes, if that is more. Each thread of a long mode's MTTKRP needs an output of its own


class SpeedBudget:
    """A SpeedBudget is what the user has `allowed`, or by default the larger of `wanted` and `LEAST_BUDGET`.

    Either is cut to this proc's share of half of its host's available memory. Making one is collective.
    """

    def __init__(self, team: Team, allowed: int | None, wanted: int) -> None:
        self._asked = max(wanted, LEAST_BUDGET) if allowed is None else allowed
        self._sharers = procs_on_host(team)

    @cached_property
    def size(self) -> int:
        """Return the bytes. Looking up the memory takes longer than many small calls, so it waits until it must."""
        return int(min(self._asked, available_memory() / 2 / self._sharers))
