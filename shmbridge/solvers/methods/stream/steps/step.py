"""Define a step as it arrives, and the sums that a stream keeps of its values."""

from typing import NamedTuple

from shmbridge.parallel.shares import DistributedTensor
from shmbridge.tensor import Labels


class Step(NamedTuple):
    """A Step is one slice of the stream's tensor, without the mode that counts the steps."""

    tensor: DistributedTensor
    labels: Labels  # of its modes. Only proc 0 needs them
    label: str | None = None  # of the step itself, such as a date


class Totals(NamedTuple):
    """Totals are sums over the scaled values x of one or more steps. Saved streams rely on the order of the fields."""

    cells: float = 0.0  # how many there are
    squares: float = 0.0  # Σ x²
    magnitude: float = 0.0  # Σ |x|
    sum: float = 0.0  # Σ x
    x_log_x: float = 0.0  # Σ x log x under Poisson's loss, and otherwise 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    def scaled(self, ratio: float) -> "Totals":
        """Return the totals of the values times a positive `ratio`, under least squares."""
        return Totals(self.cells, ratio * ratio * self.squares, ratio * self.magnitude, ratio * self.sum)
