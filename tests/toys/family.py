"""A toy family of models: a total, shared out by each mode independently of the others."""

import math
from functools import reduce

import numpy as np

from shmbridge.formats.models.families import FAMILIES
from shmbridge.formats.models.family import Family
from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.models.fitted import Fitted, finite_array, numbered


class MarginsModel(Fitted):
    def __init__(self, mass, shares, report=None):
        self.mass, self.shares = finite_array(mass, "mass"), [finite_array(some, "shares") for some in shares]
        self.report, self.labels = dict(report or {}), Labels(self.shape)

    @classmethod
    def from_arrays(cls, arrays, report=None):
        return cls(arrays["mass"], numbered(arrays, "shares"), report)

    def arrays(self):
        return {"mass": self.mass} | {f"shares_{mode}": some for mode, some in enumerate(self.shares)}

    @property
    def factors(self):
        return tuple(some[:, None] for some in self.shares)

    def _values_from_rows(self, rows):
        return self.mass * math.prod(rows)[:, 0]

    def _values_on_grid(self, rows):
        return self.mass * reduce(np.kron, rows)


class Margins(Family):
    name = "margins"
    model_type = MarginsModel
    code = 100
    marker_array = "mass"


FAMILIES.append(Margins())
