"""The data that a model stands for, made a piece at a time."""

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
    model: Fitted
    mean: Mean
    kept: tuple[range | int, ...]  # for each of the model's modes; one index drops its mode

    @classmethod
    def of(cls, model: Fitted, key: Any = ...) -> Self:
        """Its predictions at ``model[key]``. A single cell has one mode, of length 1."""
        kept = model.indices_in(key)
        shape = tuple(len(some) for some in kept if isinstance(some, range))
        return cls("the model", shape or (1,), np.dtype(float), "C", model, model.to_mean(), kept)

    def read(self, box: Box) -> NDArray[Any]:
        spans = iter(box.slices())
        key = tuple(_as_slice(some[next(spans)]) if isinstance(some, range) else some for some in self.kept)
        return self.mean(np.reshape(self.model[key], box.lengths))

    def as_tensor(self) -> DenseTensor:
        labels = self.model.labels
        texts = {
            name: texts and [texts[index] for index in some]
            for (name, texts), some in zip(labels.by_name().items(), self.kept, strict=True)
            if isinstance(some, range)
        }
        return DenseTensor(self, labels.with_texts(self.shape, texts) if texts and not labels.are_plain else None)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, None if indices.stop < 0 else indices.stop, indices.step)
