"""This module chooses the prior that suits a loss."""

from shmbridge.kernels.runtime.threads import Threads
from shmbridge.solvers.methods.any_loss.priors.gamma import GammaPosterior
from shmbridge.solvers.methods.any_loss.priors.normal import NormalPosterior
from shmbridge.solvers.methods.any_loss.priors.posterior import FitState, SampledPosterior


def posterior_for(work: FitState, samples: int, threads: Threads) -> SampledPosterior:
    """Return the Gamma prior for a positive model, whose entries must stay above zero, or else the normal one."""
    if work.options.loss.has_positive_model:
        return GammaPosterior(work, samples, threads)
    return NormalPosterior(work, samples)
