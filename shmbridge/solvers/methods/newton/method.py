"""This module declares the method newton and its settings."""

import math
from dataclasses import dataclass

from shmbridge.solvers.core.task.options import MOST_CELLS_TO_DIVIDE, ConstrainedOptions
from shmbridge.solvers.core.task.record import Method
from shmbridge.tensor import Shape

MOST_ZEROS = 10**10  # A pass over so many takes about a minute on one core, and a fit takes hundreds.

# Beyond any of these limits, sampling is so much faster that a fit which names no method goes to gcp.
FEW_ZEROS = 1 << 21  # So many are always worth a visit, and more only if there are few for each stored entry.
ZEROS_PER_ENTRY = 30
HIGHEST_RANK = 64  # A cell's work grows with the square of the rank.
MOST_HESSIAN_ENTRIES = 1 << 25  # of all rows together


def are_many(zeros: int, entries: int) -> bool:
    """Say whether so many `zeros` are better sampled than visited, beside so many stored `entries`."""
    return zeros > min(max(FEW_ZEROS, ZEROS_PER_ENTRY * entries), MOST_ZEROS)


@dataclass(frozen=True)
class NewtonOptions(ConstrainedOptions):
    """NewtonOptions are the settings of CP under any loss, by Newton steps for each row."""

    def is_outdone_on(self, shape: Shape, entries: int, zeros: int) -> bool:
        is_large = self.rank > HIGHEST_RANK or sum(shape) * self.rank**2 > MOST_HESSIAN_ENTRIES
        # Ratings have many rows of few cells. Under the normal prior, whole steps let weak components fade there.
        is_only_listed = entries + zeros < math.prod(shape)
        loses_components = is_only_listed and self.prior == "learned" and not self.loss.has_positive_model
        return are_many(zeros, entries) or is_large or loses_components

    def bounds_by_mode(self, order: int) -> list[tuple[float, float]]:
        """Return the lowest and the highest value that an entry may take, for each of `order` modes."""
        return [self.loss.bounds_if(nonneg) for nonneg in self.bounds(order)]


NEWTON = Method(
    "newton",
    "CP with any loss, to a minimum",
    NewtonOptions,
    "shmbridge.solvers.methods.newton.solver:Newton",
    squares_as="loss",
    losses=None,
    missing_in=("sparse", "dense"),
    takes_weights=True,
    takes_guess=True,
    most_cells=MOST_CELLS_TO_DIVIDE,
)
