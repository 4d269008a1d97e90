"""This module decides how much memory a fit may spend on speed alone, such as on private outputs for threads."""

from shmbridge.parallel.resources import spare_memory
from shmbridge.parallel.team import Team

LEAST_BUDGET = 128 << 20  # bytes for each proc by default: little on any machine, and ample for a small tensor
BUDGET_PER_THREAD = 32 << 20  # bytes, if that is more. Each thread of a long mode's MTTKRP needs an output of its own


def speed_budget(team: Team, allowed: int | None, wanted: int, available: float | None = None) -> int:
    """Return the bytes that this proc may spend on speed. Collective.

    The budget is what the user has `allowed`, or by default the larger of `wanted` and `LEAST_BUDGET`. Either is cut
    to this proc's share of the spare memory, which is looked up unless the caller knows what is `available`.
    """
    budget = max(wanted, LEAST_BUDGET) if allowed is None else allowed
    return int(min(budget, spare_memory(team, available)))
