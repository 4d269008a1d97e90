"""Some losses have so much structure that they need no compiling, no sample of the zeros and no particular units."""

from abc import ABC, abstractmethod

from shmbridge.tensor.losses.mean import Values


class ClosedForm(ABC):
    """A ClosedForm has numpy formulas for a loss f(x, m) that is homogeneous, of the `degree` p = 1 or 2:

    - f(0, m) = mᵖ, so that the sum over a tensor's zeros factorises by mode;
    - f(x, m) is least at m = x;
    - multiplying x and m by s multiplies f(x, m) - f(x, x) by sᵖ, so that the data may be rescaled.

    In the formulas, `epsilon` stands for the ε that a loss may add to m.
    """

    degree: int

    @abstractmethod
    def value(self, x: Values, m: Values, epsilon: float) -> Values:
        """Return f(x, m)."""

    @abstractmethod
    def slope(self, x: Values, m: Values, epsilon: float) -> Values:
        """Return ∂f/∂m."""

    @abstractmethod
    def curvature(self, x: Values, m: Values, epsilon: float) -> Values:
        """Return ∂²f/∂m², which must not be negative."""

    def least(self, x: Values, epsilon: float) -> Values:
        """Return the least of f(x, m) over all m."""
        return self.value(x, x, epsilon)

    def unscaled(self, total: float, data_sum: float, scale: float) -> float:
        """Return Σ f(x, m), given the `total` Σ f(sx, sm), the `data_sum` Σ sx and the `scale` s.

        This default is for a loss whose least value is homogeneous too.
        """
        for _ in range(self.degree):  # sᵖ itself may overflow
            total /= scale
        return total
