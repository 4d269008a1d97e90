"""Small arrays of low rank, with the flaws that real data have."""

import numpy as np

from shmbridge.tensor.losses import BINARY, NONNEGATIVE, REAL

SHAPES = [(9, 6, 7), (12, 9), (6, 5, 4, 5), (10, 2, 8)]


def a_slice(random, shape):
    """Return the index of one random slice."""
    mode = random.integers(len(shape))
    return (slice(None),) * mode + (random.integers(shape[mode]),)


def a_cell(random, shape):
    return tuple(random.integers(shape))


def add_baseline(random, array):
    array += random.choice([300, 1e4, 1e7])


def add_constant_slice(random, array):
    array[a_slice(random, array.shape)] = 0.1


def add_empty_slice(random, array):
    array[a_slice(random, array.shape)] = 0


def add_zeros(random, array):
    array[random.random(array.shape) < 0.4] = 0


def add_outlier(random, array):
    array[a_cell(random, array.shape)] = 1e3 * np.abs(array).max()


def add_large_slice(random, array):
    array[a_slice(random, array.shape)] *= 1e3


def change_units(random, array):
    array *= random.choice([1e-9, 1e9])


FLAWS = [add_baseline, add_constant_slice, add_empty_slice, add_zeros, add_outlier, add_large_slice, change_units]


def awkward_array(random, shape, domain):
    """Return an array of rank 3 with noise, whose values lie in the `domain` of a loss, and the names of its flaws."""
    has_both_signs = domain is REAL and random.random() < 0.3
    array = np.ones(3)
    for length in shape:
        factor = random.normal(size=(length, 3)) if has_both_signs else random.gamma(2, 0.5, (length, 3))
        array = array[..., None, :] * factor
    array = array.sum(axis=-1)
    array = array + 0.1 * random.normal(size=shape) if domain is REAL else random.poisson(array).astype(float)
    flaws = [flaw for flaw in FLAWS if random.random() < 0.2]
    for flaw in flaws:
        flaw(random, array)
    if domain is BINARY:
        array = (array > np.median(array)).astype(float)
    elif domain not in (REAL, NONNEGATIVE):
        array += 1
    return array, [flaw.__name__ for flaw in flaws]


def holes_in(random, shape):
    """Return which cells are missing: one, many, a box, a whole slice, or a slice but for one cell."""
    holes = random.random(shape) < random.choice([0, 0, 0.1, 0.4])
    holes[a_cell(random, shape)] = True
    if random.random() < 0.3:
        holes[tuple(slice(random.integers(1, length)) for length in shape)] = True
    if random.random() < 0.5:
        index = a_slice(random, shape)
        holes[index] = True
        holes[index][a_cell(random, holes[index].shape)] = random.random() < 0.7
    return holes
