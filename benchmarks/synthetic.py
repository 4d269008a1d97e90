"""Make count tensors whose indices follow power laws, as those of tables of events do."""

import numpy as np

import shmbridge as sb

NELL_2 = 12092, 9184, 28818  # the shape of that FROSTT tensor

# The shape, how many events, and the exponent of the long modes' power law.
SKEWED = {
    "two long modes": ((145_000, 145_000, 40), 1_500_000, 0.7),
    "one long mode": ((100_000, 2, 140), 1_500_000, 1.0),
    "five modes": ((3, 80_000, 20, 110_000, 12), 1_000_000, 0.9),
}


def events(shape: tuple[int, ...], count: int, exponent: float, groups: int = 24) -> sb.SparseTensor:
    """Count events that each belong to one of so many `groups`, which ranks the indices of every mode in its own way.

    The k-th index is drawn in proportion to k^(-`exponent`) in a long mode, and to 1 / k in a short one.
    """
    random = np.random.default_rng(0)
    group = random.integers(groups, size=count)
    coords = np.empty((len(shape), count), np.int32)
    for indices, length in zip(coords, shape, strict=True):
        chances = np.arange(1.0, length + 1) ** -(exponent if length > 1000 else 1.0)
        places = random.choice(length, count, p=chances / chances.sum())
        indices[:] = np.array([random.permutation(length) for _ in range(groups)])[group, places]
    return sb.SparseTensor(coords, np.ones(count), shape)
