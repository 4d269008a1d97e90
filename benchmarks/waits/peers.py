"""Fit with TensorLy and pyttb, at their defaults. They stop by rules of their own, often at a poorer fit than ours."""

import numpy as np

import shmbridge as sb
from benchmarks.waits.inputs import Input

RANKS = 5  # A sweep goes from the rank 1 to this.
STARTS = 3  # for each of those, as in ours


def tensorly_cp(given: Input) -> object:
    from tensorly.decomposition import parafac

    return parafac(given.raw, given.rank)


def tensorly_nonneg(given: Input) -> object:
    from tensorly.decomposition import non_negative_parafac_hals

    return non_negative_parafac_hals(given.raw, given.rank)


def tensorly_smooth(given: Input) -> object:
    from tensorly.decomposition import constrained_parafac

    return constrained_parafac(given.raw, given.rank, non_negative={0: True}, smoothness={1: 1.0})


def tensorly_masked(given: Input) -> object:
    from tensorly.decomposition import parafac

    return parafac(np.nan_to_num(given.with_holes), given.rank, mask=~np.isnan(given.with_holes))


def tensorly_prepared(given: Input) -> object:
    from tensorly.decomposition import parafac

    centred = given.raw - given.raw.mean(axis=0)
    return parafac(centred / centred.std(axis=(0, 2), keepdims=True), given.rank)


def tensorly_tucker(given: Input) -> object:
    from tensorly.decomposition import tucker

    return tucker(given.raw, [given.rank] * given.raw.ndim)


def tensorly_train(given: Input) -> object:
    """Fit a tensor train, which is a hierarchical Tucker model with another tree."""
    from tensorly.decomposition import tensor_train

    return tensor_train(given.raw, given.rank)


def tensorly_sweep(given: Input) -> object:
    from tensorly.decomposition import parafac

    ranks = range(1, RANKS + 1)
    return [parafac(given.raw, rank, init="random", random_state=seed) for rank in ranks for seed in range(STARTS)]


def pyttb_cp(given: Input) -> object:
    import pyttb

    return pyttb.cp_als(_for_pyttb(given), given.rank, printitn=0)


def pyttb_poisson(given: Input) -> object:
    import pyttb

    return pyttb.cp_apr(_for_pyttb(given), given.rank, printitn=0)


def pyttb_tucker(given: Input) -> object:
    import pyttb

    return pyttb.tucker_als(_for_pyttb(given), given.rank, printitn=0)


def pyttb_gamma(given: Input) -> object:
    import pyttb
    from pyttb.gcp.handles import Objectives
    from pyttb.gcp.optimizers import LBFGSB

    return pyttb.gcp_opt(_for_pyttb(given), given.rank, Objectives.GAMMA, LBFGSB(), printitn=0)


def pyttb_weighted(given: Input) -> object:
    import pyttb
    from pyttb.gcp.handles import Objectives
    from pyttb.gcp.optimizers import LBFGSB

    weights = pyttb.tensor(given.weights)
    return pyttb.gcp_opt(_for_pyttb(given), given.rank, Objectives.GAUSSIAN, LBFGSB(), mask=weights, printitn=0)


def _for_pyttb(given: Input) -> object:
    """Convert the tensor, and seed the generator from which pyttb draws its guess."""
    np.random.seed(0)
    return sb.to_pyttb(given.x)
