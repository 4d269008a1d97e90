"""This module has what Tucker and hierarchical Tucker models share."""

import math

from shmbridge.tensor.models.fitted import Fitted


class Compressed(Fitted):
    """A Compressed is a model that stands in for its data, in fewer numbers and at a known error."""

    @property
    def error(self) -> float | None:
        """Return the relative error |X - M| / |X| of the model M for its data X, or None if the report has none."""
        return self.report.get("error")

    @property
    def numbers(self) -> int:
        """Return how many numbers the model's arrays hold."""
        return sum(array.size for array in self.arrays().values())

    @property
    def compression(self) -> float:
        """Return how many numbers the data have for each number in the model.

        Dense data have one for each observed cell. Sparse data have a value and its indices for each nonzero.
        """
        report = self.report if self.is_ours else {}
        if report.get("kind") == "sparse":
            numbers_in_data = report["nnz"] * (len(self.shape) + 1)
        else:
            numbers_in_data = report.get("observed", math.prod(self.shape))
        return float(numbers_in_data) / self.numbers
