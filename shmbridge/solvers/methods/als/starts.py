"""This module holds the starts of least squares: a caller's guess or a random one, and that of a wide model."""

import math
from functools import partial

import numpy as np

from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.solvers.core.factors import guess
from shmbridge.solvers.core.factors.balance import column_lengths, in_first_mode
from shmbridge.solvers.core.penalties.stated import Stated
from shmbridge.solvers.core.survey import Survey
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.core.workspace import Workspace
from shmbridge.solvers.methods.als.method import AlsOptions
from shmbridge.solvers.methods.als.peaks import peak_cells
from shmbridge.solvers.methods.recipes.recipe import Beginning, as_filled
from shmbridge.tensor import Matrix
from shmbridge.tensor.passes import by_chunks

LEAST_SIZE = 1e-6  # of the data's norm: what a guess's component of size zero is given
LEAST_CENTRED = 1e-20  # of the sum of squares: what a baseline is taken to leave
LEAST_BASELINE = 1e-6  # of the other components' size. The mean of centred data is only rounding


def plain(task: Task[AlsOptions], work: Workspace) -> Beginning:
    """Fill in the caller's guess or a random one, as the published method does."""
    return Beginning(_fill(task, work, _first_solve_reads_sizes(task)))


def with_sizes(task: Task[AlsOptions], work: Workspace) -> Beginning:
    """Fill in the caller's guess or a random one, with the components' sizes in mode 0."""
    _fill(task, work, has_sizes=True)
    return as_filled(work)


def wide(task: Task[AlsOptions], work: Workspace) -> Beginning:
    """Fill in one constant component, to take up any baseline at once, beside random ones.

    In a sparse tensor, half begin instead as single large cells. Random columns would spread over all of a long mode,
    and miss the heavy fibers that make up much of its norm.
    """
    factors = work.factors
    rank = factors.rank
    guess.fill_random(factors, task.options.seed, _lowest_entry(work.data, task.options.nonneg))
    peaks = np.empty((0, len(work.modes)), int)
    if task.tensor.unstored_count:
        peaks = peak_cells(task.tensor, rank // 2, task.engine.threads)
    with factors.editing() as stretches:
        for mode, (start, _), rows in stretches:
            entries = factors.stack[rows, :rank]
            by_chunks(partial(_set_constant_and_peaks, entries, peaks[:, mode] - start), entries.shape)
    if _first_solve_reads_sizes(task):
        factors.rescale(in_first_mode(_wide_scales(task, work), len(work.modes)))
    work.refresh()
    return as_filled(work)


def _set_constant_and_peaks(entries: Rows, peak_rows: Indices, chunk: slice) -> None:
    """Set the first column to 1 in a `chunk` of a factor's `entries`, and let each of the last mark one peak's row."""
    entries[chunk, 0] = 1
    entries[chunk, entries.shape[1] - peak_rows.size :] = np.arange(chunk.start, chunk.stop)[:, None] == peak_rows


def _first_solve_reads_sizes(task: Task[AlsOptions]) -> bool:
    """A plain first solve overwrites mode 0 without reading it, so the components' sizes do not matter to it."""
    options = task.options
    return bool(options.nonneg or any(Stated.among(vars(options))) or task.tensor.is_uneven)


def _fill(task: Task[AlsOptions], work: Workspace, has_sizes: bool) -> Matrix:
    """Fill in a guess with columns of unit length, but for any sizes in mode 0, and return its Gram matrices."""
    factors = work.factors
    options = task.options
    with factors.on_host():
        if task.cp_guess:
            grams, weights = guess.fill_with_unit_peaks(factors, task.cp_guess, options.nonneg)
            weights = weights * work.data.scale
        else:
            lowest = _lowest_entry(work.data, options.nonneg)
            guess.fill_random(factors, options.seed, lowest)
            grams = guess.random_grams(factors, options.seed, lowest)
        lengths = np.array([column_lengths(gram) for gram in grams])
        if not task.has_guess:
            weights = _typical_size(task, work) / lengths.prod(axis=0)
        if has_sizes:
            sizes = weights * lengths.prod(axis=0)
            lengths[0] /= np.where(
                sizes != 0, sizes, LEAST_SIZE * math.sqrt(work.data.sum_of_squares / task.tensor.mean_weight)
            )
        factors.rescale(1 / lengths)
        grams /= lengths[:, None] * lengths[..., None]
    work.refresh()
    return grams


def _wide_scales(task: Task[AlsOptions], work: Workspace) -> Matrix:
    """Return scales that give the constant component the data's mean, and the others the size of what it leaves."""
    data = work.data
    lengths = np.sqrt(np.einsum("krr->kr", work.moments(work.rows())))
    mean = data.sum / task.tensor.total_weight
    centred_share = max(1 - mean * data.sum / data.sum_of_squares, LEAST_CENTRED)
    scales = math.sqrt(centred_share) * _typical_size(task, work) / np.where(lengths > 0, lengths, 1).prod(axis=0)
    reachable_mean = mean if task.options.nonneg else abs(mean)
    if reachable_mean > LEAST_BASELINE * scales[0]:
        if task.options.constraints and mean < 0:
            scales = -scales  # or a bound would drive all the random components to zero at once
        scales[0] = mean
    return np.asarray(scales)


def _lowest_entry(data: Survey, nonneg: bool) -> float:
    """Return where random entries begin. Positive columns are nearly parallel, which traps data of both signs."""
    has_both_signs = abs(data.sum) < data.sum_of_magnitudes / 2
    return -0.5 if has_both_signs and not nonneg else 0.0


def _typical_size(task: Task[AlsOptions], work: Workspace) -> float:
    """Return the norm of each component of a random guess."""
    return math.sqrt(work.data.sum_of_squares / task.tensor.observed_share) / work.factors.rank
