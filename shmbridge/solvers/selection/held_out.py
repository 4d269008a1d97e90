"""How well a model predicts the cells that its fit did not see."""

import math

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.cp.starts import guess
from shmbridge.solvers.gcp.objective import EntryLoss, Objective
from shmbridge.solvers.gcp.sampler import Magnitudes
from shmbridge.solvers.options import Options
from shmbridge.solvers.regions import regions_of
from shmbridge.solvers.survey import survey
from shmbridge.tensor import Model

SAMPLES = 1_000_000  # of which the fold keeps its share


def score(tensor: DistributedTensor, model: Model, options: Options, threads: Threads) -> float:
    """The method's figure for proc 0's `model` on `tensor`."""
    loss, is_fit, (regions, window) = options.loss, options.figure == "fit", regions_of(tensor)
    factors = Factors(tensor, window, model.rank)
    data = survey(tensor, window, loss, threads, regions)
    scale = data.scale if is_fit else 1.0  # so that squares of any size stay in range
    guess.fill_with_weights(factors, None if tensor.team.proc else model, scale=scale)
    every_row = np.ones(len(factors.stack), bool)
    owned = [factors.exchange(mode, every_row, factors.dtype).owned for mode in range(len(window))]
    entries = EntryLoss(tensor, factors, loss, threads, scale)
    total = Objective(tensor, Magnitudes(factors), owned, entries, regions, loss, SAMPLES, options.seed, threads)()
    if not math.isfinite(total):
        raise InputError(f"the {loss.name} loss of the held-out cells is {total}; rescale the data")
    return 1 - math.sqrt(max(total, 0) / data.sum_of_squares) if is_fit else total
