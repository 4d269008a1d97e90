"""Tucker models beside pyttb's and TensorLy's, and on one, two and three procs.

python benchmarks/tucker.py DATA_FOLDER [dense] [sparse] [procs]
"""

import io
import multiprocessing
import resource
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pyttb
import real
import tensorly.contrib.sparse.decomposition
from dense import race, seconds
from tensorly.decomposition import tucker

import shmbridge as sb

DENSE = {"indian-pines": [30, 30, 10], "navy-winds": [20, 2, 20, 30]}
SPARSE, RANK = ("flights-5d", "retail-promotions", "gcide-trigrams"), 8
ITERATIONS, PATIENCE, MOST_BYTES = 3, 150, 12 << 30  # for each peer on a sparse tensor

ours = partial(sb.decompose, method="tucker")


def by_pyttb(x, ranks, **settings):
    np.random.seed(0)
    with redirect_stdout(io.StringIO()):
        return pyttb.tucker_als(x, ranks, printitn=0, **settings)


def dense(data: Path) -> None:
    """Whole fits, each with its own rule for stopping. Then ours again, cut short once it passes each peer's error."""
    for name, ranks in DENSE.items():
        array = real.read(data, name)
        theirs, history = sb.to_pyttb(array), ours(array, ranks, tol=0, max_iters=50).history
        peers = {f"pyttb, {how}": partial(by_pyttb, theirs, ranks, init=how) for how in ("random", "nvecs")}
        peers |= {
            f"TensorLy, {how}": partial(tucker, array, ranks, init=how, random_state=0) for how in ("random", "svd")
        }
        models = {who: sb.as_model(fit()[0] if "pyttb" in who else fit()) for who, fit in peers.items()}
        errors = {who: np.linalg.norm(model[...] - array) / np.linalg.norm(array) for who, model in models.items()}
        enough = {who: 1 + sum(1 - entry["fit"] > error for entry in history) for who, error in errors.items()}
        fits = {count: partial(ours, array, ranks, tol=0, max_iters=count) for count in enough.values()}
        fits |= peers | {"default": partial(ours, array, ranks)}
        times = race({who: partial(seconds, fit) for who, fit in fits.items()})
        print(f"{name}, shmbridge: {times['default']:.3f} s, error {ours(array, ranks).error:.8f}")
        for who, count in enough.items():
            print(
                f"{name}, {who}: {times[who]:.3f} s, error {errors[who]:.8f}; {count} of our iterations pass that "
                f"in {times[count]:.3f} s, {times[who] / times[count]:.1f} times sooner"
            )


def peer_on_sparse(who: str, x: sb.SparseTensor, ranks: list[int]) -> tuple[float, float]:
    """Seconds for each iteration, and the error after them."""
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    settings = {"init": "random", "random_state": 0, "n_iter_max": ITERATIONS, "tol": 0, "return_errors": True}
    given = sb.to_pyttb(x) if who == "pyttb" else sb.to_pydata(x).todense() if "dense" in who else sb.to_pydata(x)
    began = time.perf_counter()
    if who == "pyttb":
        error = 1 - by_pyttb(given, ranks, maxiters=ITERATIONS, stoptol=0)[2]["fit"]
    else:
        error = (tucker if "dense" in who else tensorly.contrib.sparse.decomposition.tucker)(given, ranks, **settings)[
            1
        ][-1]
    return (time.perf_counter() - began) / ITERATIONS, float(error)


def sparse(data: Path) -> None:
    for name in SPARSE:
        x = real.read(data, name)
        ranks, model = [min(RANK, length) for length in x.shape], ours(x, RANK)
        history = ours(x, RANK, tol=0, max_iters=12).history
        each = np.median(np.diff([entry["seconds"] for entry in history]))
        print(
            f"{name}, shmbridge: {each:.4f} s, error {1 - history[ITERATIONS - 1]['fit']:.6f}; "
            f"finished at {model.error:.6f} after {len(model.history)} iterations"
        )
        for who in "pyttb", "TensorLy", "TensorLy on a dense copy":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                try:
                    spent, error = pool.apply_async(peer_on_sparse, (who, x, ranks)).get(PATIENCE)
                    print(
                        f"{name}, {who}: {spent:.3f} s, {spent / each:.1f} times longer, error {error:.6f}", flush=True
                    )
                except Exception as failure:
                    print(f"{name}, {who}: {type(failure).__name__} {failure!s:.100}", flush=True)


def procs(data: Path) -> None:
    for name, ranks in (DENSE | dict.fromkeys(SPARSE, RANK)).items():
        x = real.read(data, name)
        one, *others = (ours(x, ranks, procs=count) for count in (1, 2, 3))
        cells = x.coords[:, ::101] if name in SPARSE else np.indices(x.shape).reshape(x.ndim, -1)[:, ::101]
        values = one.values_at(cells)
        apart = max(np.linalg.norm(model.values_at(cells) - values) / np.linalg.norm(values) for model in others)
        print(f"{name}: errors differ by {max(abs(m.error - one.error) for m in others):.0e}, values by {apart:.0e}")


if __name__ == "__main__":
    real.run_parts(__doc__, dense, sparse, procs)
