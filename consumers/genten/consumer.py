"""Run GenTen's CP-ALS on the producer's own arrays, and reply with its model. Needs ``pip install pygenten``.

python consumers/genten/consumer.py META

GenTen shares only one part of 64-bit indices, stored as nnz x modes, with float64 values. Other layouts are refused,
since it would copy them.
"""

import argparse
import os
import sys

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # more BLAS threads slow GenTen's sparse solvers down

import numpy as np
import pygenten

import shmbridge as sb

SETTINGS = {"rank": "rank", "max_iters": "maxiters", "tol": "tol", "seed": "seed"}  # ours, and GenTen's


def wrap(x: sb.Attachment) -> pygenten.Sptensor:
    """GenTen counts from 0, so a tensor with base 1 becomes one with an empty first slice in every mode."""
    if x.is_dense:
        raise sb.InputError("this consumer takes only sparse tensors")
    if x.has_weights:
        raise sb.InputError("this consumer takes no cell weights; shmbridge consume does")
    (part, *others), wanted = x.parts, "one part of 64-bit, nnz x modes indices from 0 or 1, with float64 values"
    indices = part.coords.T
    layout = indices.itemsize == 8 and indices.flags.c_contiguous and part.values.dtype == np.float64
    if others or part.nnz != x.nnz or not layout or x.base not in (0, 1):
        raise sb.InputError(f"GenTen can share only {wanted}")
    tensor = pygenten.Sptensor(tuple(n + x.base for n in x.shape), indices.view(np.uint64), part.values, copy=False)
    if not (np.shares_memory(tensor.subs, indices) and np.shares_memory(tensor.vals, part.values)):
        raise sb.ShmBridgeError("this GenTen copied the arrays")
    return tensor


def options_for(x: sb.Attachment) -> dict:
    """GenTen would ignore a setting that it does not know."""
    request = {"rank": 16, "max_iters": 100, "tol": 1e-5} | x.request
    for name, value in request.items():
        if name not in (*SETTINGS, "threads") and (name, value) not in (("method", "als"), ("loss", "gaussian")):
            raise sb.InputError(f"this consumer runs GenTen's plain ALS, not {name}: {value}")
    options = {theirs: request[ours] for ours, theirs in SETTINGS.items() if ours in request}
    options["tol"] = float(options["tol"])
    if x.guess:
        if x.request.get("rank", x.guess.rank) != x.guess.rank:
            raise sb.InputError("the guess does not have the rank that was asked for")
        factors = [np.vstack([np.zeros((x.base, x.guess.rank)), factor]) for factor in x.guess.factors]
        options |= {"rank": x.guess.rank, "init": pygenten.Ktensor(x.guess.weights.copy(), factors)}
    return options


def solve(x: sb.Attachment) -> sb.Model:
    """Returns copies, because GenTen aborts at exit if any of its objects is still referenced."""
    model, _, history = pygenten.cp_als(wrap(x), printitn=0, **options_for(x))
    factors = [np.array(factor[x.base :]) for factor in model.factor_matrices]
    return sb.Model(np.array(model.weights), factors, report={"method": "als", "fit": history[history.size() - 1].fit})


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("meta", help="the producer's metadata file")
    try:
        with sb.attach(parser.parse_args().meta) as x:
            x.check()  # GenTen trusts its input
            x.reply(model := solve(x))
    except (sb.ShmBridgeError, RuntimeError) as error:  # caught, so that no traceback keeps GenTen's objects alive
        return f"consumer: {error}"
    print(model, f"with fit {model.fit:.12f}")
    return None


if __name__ == "__main__":
    sys.exit(main())
