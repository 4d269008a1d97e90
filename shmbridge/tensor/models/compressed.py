"""What the Tucker forms have in common: they stand in for their data, at a known error."""

import math

from shmbridge.tensor.models.fitted import Fitted


class Compressed(Fitted):
    @property
    def error(self) -> float | None:
        """Relative to the tensor's norm."""
        return self.report.get("error")

    @property
    def numbers(self) -> int:
        return sum(array.size for array in self.arrays().values())

    @property
    def compression(self) -> float:
        """The data's numbers for each of the model's: its cells, or if it was sparse, its indices and values."""
        is_sparse = self.is_ours and self.report.get("kind") == "sparse"
        return float(self.report["nnz"] * (len(self.shape) + 1) if is_sparse else math.prod(self.shape)) / self.numbers
