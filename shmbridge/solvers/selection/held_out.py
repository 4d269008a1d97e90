"""How well a model predicts the cells that its fit did not see."""

import math

import numpy as np

from shmbridge.errors import InputError
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp import guess
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.gcp.objective import Objective
from shmbridge.solvers.gcp.sampler import Magnitudes
from shmbridge.solvers.options import GAUSSIAN, AlsOptions, Options
from shmbridge.solvers.regions import regions_of
from shmbridge.solvers.survey import survey
from shmbridge.tensor.models.cp import Model

SAMPLES = 1_000_000  # of which the fold keeps its share


def score(tensor: DistributedTensor, model: Model, options: Options, threads: Threads) -> float:
    """Of proc 0's `model` on `tensor`: the fit after ALS, and otherwise the loss."""
    team, loss = tensor.team, getattr(options, "loss", GAUSSIAN)
    regions, window = regions_of(tensor)
    factors = Factors(tensor, window, AlsOptions(options.rank), 3, SAMPLES // team.size * (len(window) + 3) * 8)
    data = survey(tensor, window, loss, threads, regions)
    scale = data.scale if options.method == "als" else 1.0  # so that squares of any size stay in range
    guess.fill_with_weights(factors, model if team.proc == 0 else None, scale=scale)
    every_row = np.ones(len(factors.stack), bool)
    owned = [factors.exchange(mode, every_row, factors.dtype).owned for mode in range(len(window))]
    estimate = regions, loss, SAMPLES // team.size, options.seed
    total = Objective(tensor, factors, Magnitudes(factors), owned, *estimate, threads, scale)()
    if not math.isfinite(total):
        raise InputError(f"the {loss.name} loss of the held-out cells is {total}; rescale the data")
    return 1 - math.sqrt(max(total, 0) / data.sum_of_squares) if options.method == "als" else total
