"""The GPU against the CPU, a plain kernel and plain SVDs. It needs a GPU with 24 GiB, and the gpu extra.

python -m benchmarks gpu [--shrink N]
"""

import argparse
import statistics
import time

import numpy as np
from numba import cuda

import shmbridge as sb
from shmbridge.kernels.gpu.device import open_gpu
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.resources import usable_cores
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.engines.cpu import Engine
from shmbridge.solvers.core.engines.gpu import GpuEngine
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.methods.als.recipes import published
from shmbridge.solvers.request.requests import options_for

NELL_2, RANK, RUNS = ((12092, 9184, 28818), 76_879_419), 16, 5
GPU = open_gpu()
xp = GPU.xp


def timed(call) -> float:
    """The median, after a run to warm up."""
    times = []
    for _ in range(RUNS + 1):
        cuda.synchronize()
        began = time.perf_counter()
        call()
        cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def skewed_counts(shape: tuple[int, ...], nnz: int) -> sb.SparseTensor:
    random = np.random.default_rng(0)
    cells = np.unique(np.ravel_multi_index([(n * random.random(nnz) ** 2).astype(int) for n in shape], shape))
    return sb.SparseTensor(np.unravel_index(cells, shape), 1.0 + random.poisson(1, cells.size), shape)


def plain_mttkrp(out, stack, rows, values, mode, first_row):
    """A thread for each nonzero, and an atomic for each entry of its row."""
    for n in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        for r in range(out.shape[1]):
            term = values[n]
            for k in range(3):
                if k != mode:
                    term *= stack[rows[k, n], r]
            cuda.atomic.add(out, (rows[mode, n] - first_row, r), term)


def agreement(x: sb.SparseTensor, array: np.ndarray, steps: int) -> None:
    for name, tensor, method in ("als", x, "als"), ("apr", x, "apr"), ("dense als", array, "als"):
        for dtype in "float64", "float32":
            settings = {"method": method, "max_iters": 5, "tol": 0, "dtype": dtype}
            cpu, gpu = (sb.decompose(tensor, RANK, device=device, **settings) for device in ("cpu", "gpu"))
            gap = abs(gpu.fit - cpu.fit) if cpu.loss is None else abs(gpu.loss / cpu.loss - 1)
            print(f"{name}, {dtype}: the GPU's figure differs from the CPU's by {gap:.1e}")
    for device in "cpu", "gpu":
        settings = {"method": "gcp", "loss": "poisson", "max_iters": 10, "epoch_iters": steps, "device": device}
        losses = [sb.decompose(x, RANK, seed=seed, samples=steps, **settings).loss for seed in range(5)]
        print(f"gcp on the {device}, five seeds: losses from {min(losses):.6g} to {max(losses):.6g}")


def sparse_speed(x: sb.SparseTensor, shrink: int) -> None:
    source = xp.ones(2**28 // shrink**3 + 1)
    bandwidth = 2 * source.nbytes / timed(source.copy)
    print(f"synthetic {x}; a copy on the card moves {bandwidth / 1e9:,.0f} GB/s")
    with Threads(usable_cores()) as threads:
        tensor, options = DistributedTensor.alone(x), options_for({"method": "als", "tol": 0})
        solvers = [published(Task(tensor, options, engine(tensor.team, threads))) for engine in (Engine, GpuEngine)]
        ours, factors = solvers[1].work.mttkrp, solvers[1].work.factors
        for mode, first_row in enumerate(factors.offsets):
            operands = [(ours.sums[mode][0], factors.stack, *chunk, mode, first_row) for chunk in ours.entries.resident]
            launches = [GPU.bind(plain_mttkrp, GPU.blocks_for(each[3].size), *each) for each in operands]
            plain = timed(lambda launches=launches: [launch() for launch in launches])
            tuned = timed(lambda mode=mode: ours(mode))
            ours.sums[mode][:] = 0
            streamed, gathered = (x.nnz * size / tuned / bandwidth for size in (20, 2 * RANK * 8))
            print(
                f"MTTKRP {mode}: plain {1e3 * plain:.2f} ms, shmbridge {1e3 * tuned:.2f} ms, {plain / tuned:.1f}x; "
                f"the nonzeros take {streamed:.0%} of the bandwidth, and factor rows, cached or not, {gathered:.0%}"
            )
        cpu, gpu = (timed(solver.iterations().__next__) for solver in solvers)
    print(f"ALS iteration: {threads.count} cores {1e3 * cpu:.1f} ms, GPU {1e3 * gpu:.1f} ms, {cpu / gpu:.1f}x")


def plain_tucker(array, rank: int):
    """An SVD of the whole tensor's unfolding at each node. The long side goes down the rows, as cuSOLVER wants."""
    length = len(array)
    leaves = [
        xp.linalg.svd(xp.moveaxis(array, mode, -1).reshape(-1, length), full_matrices=False)[2][:rank].T
        for mode in range(3)
    ]
    frame = xp.linalg.svd(array.reshape(-1, length), full_matrices=False)[0][:, :rank]
    transfer = leaves[1].T @ (leaves[0].T @ frame.reshape(length, -1)).reshape(rank, length, rank)
    return leaves, transfer, frame.T @ array.reshape(-1, length) @ leaves[2]


def tucker_speed(length: int) -> None:
    random, rank = np.random.default_rng(0), length // 5
    leaves = {(mode,): np.linalg.qr(random.normal(size=(length, rank)))[0] for mode in range(3)}
    inner = {(0, 1): random.normal(size=(rank, rank, rank)), (0, 1, 2): random.normal(size=(rank, rank, 1))}
    planted = sb.HtModel(leaves | inner)
    array = np.stack([planted[i].astype(np.float32) for i in range(length)])
    upload = timed(lambda: GPU.upload(array))
    models = [sb.decompose(array, rank, method="ht", dtype="float32", device="gpu") for _ in range(RUNS + 1)]
    ours = statistics.median(model.report["seconds"]["solve"] for model in models[1:])
    error = np.sqrt(sum(((models[-1][i] - array[i]) ** 2).sum() for i in range(length))) / sb.DenseTensor(array).norm
    print(f"HT of {length}^3 at ranks {rank}: upload {upload:.3f} s, then {ours:.3f} s; error {error:.2e}", flush=True)
    resident = GPU.upload(array)
    plain = timed(lambda: plain_tucker(resident, rank))
    print(f"plain SVDs: {plain:.3f} s, {plain / ours:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shrink", type=int, default=1, help="divide the lengths by this, to try the script out")
    shrink = parser.parse_args().shrink
    print(GPU.name)
    small = skewed_counts((300 // shrink + 2, 200 // shrink + 2, 40), 200_000 // shrink**2 + 10)
    agreement(small, np.random.default_rng(0).random([200 // shrink + 17] * 3), 1000 // shrink + 1)
    sparse_speed(skewed_counts(tuple(n // shrink + 2 for n in NELL_2[0]), NELL_2[1] // shrink**2 + 10), shrink)
    tucker_speed(max(1000 // shrink, 10))


if __name__ == "__main__":
    main()
