"""Present a model's predictions as a dense tensor, which is computed a piece at a time as it is read."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shmbridge.tensor.boxes.box import Box
from shmbridge.tensor.dense import DenseTensor, Stored
from shmbridge.tensor.losses import Mean
from shmbridge.tensor.models.fitted import Fitted


@dataclass(frozen=True)
class Rebuilt(Stored):
    """A Rebuilt is an array of a model's predictions. It is read like an array in a file, so it need not fit memory."""

    model: Fitted
    to_mean: Mean
    kept: tuple[range | int, ...]  # The indices of each of the model's modes. A single index drops its mode.

    @classmethod
    def of(cls, model: Fitted, key: Any = ...) -> Self:
        """Return the predictions at the cells of ``model[key]``. A single cell gives one mode, of length 1."""
        kept = model.indices_in(key)
        shape = tuple(len(indices) for indices in kept if isinstance(indices, range))
        return cls(
            path="the model",  # messages use this name
            shape=shape or (1,),
            dtype=np.dtype(float),
            order="C",
            model=model,
            to_mean=model.to_mean(),
            kept=kept,
        )

    def read(self, box: Box) -> NDArray[Any]:
        box_slices = iter(box.slices())  # the box has only the modes that were not dropped
        key: list[slice | int] = []
        for indices in self.kept:
            if isinstance(indices, range):
                key.append(_as_slice(indices[next(box_slices)]))
            else:
                key.append(indices)
        return self.to_mean(np.reshape(self.model[tuple(key)], box.lengths))

    def as_tensor(self) -> DenseTensor:
        """Return a tensor of these predictions, with the model's labels for the indices that are kept."""
        labels = self.model.labels
        kept_texts = {}
        for (name, texts), indices in zip(labels.by_name().items(), self.kept, strict=True):
            if isinstance(indices, range):
                kept_texts[name] = [texts[index] for index in indices] if texts else None
        if labels.are_plain or not kept_texts:
            return DenseTensor(self, None)
        return DenseTensor(self, labels.with_texts(self.shape, kept_texts))


def _as_slice(indices: range) -> slice:
    # A range that runs down to 0 has a negative stop, which a slice would count from the end.
    return slice(indices.start, None if indices.stop < 0 else indices.stop, indices.step)
