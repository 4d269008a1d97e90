"""A toy penalty: one class, which a test enters into the table of constraints."""

import numpy as np

from shmbridge.solvers.core.penalties.constraints import Constraint


class Negative(Constraint):
    """Negative charges the squares of a column's negative entries, which is a soft bound at zero."""

    default_strength = 10.0

    def measure(self, columns):
        return np.square(np.minimum(columns, 0)).sum(axis=0)

    def best(self, column, strength, rest):
        weights = column.weights + strength * (column.target < 0)
        return rest.best(column._replace(target=column.target * column.weights / weights, weights=weights))
