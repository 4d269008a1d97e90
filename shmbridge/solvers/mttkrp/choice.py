"""Which MTTKRP serves a tensor and a device."""

from typing import Any, Protocol

from shmbridge.kernels.cpu.matrices import Rows
from shmbridge.kernels.gpu.device import Gpu
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.factors import Factors
from shmbridge.solvers.mttkrp.dense import DenseMttkrp
from shmbridge.solvers.mttkrp.sparse import Mttkrp
from shmbridge.solvers.options import Options
from shmbridge.solvers.survey import Survey


class AnyMttkrp(Protocol):
    """As `Mttkrp` describes it."""

    sums: list[Any]
    weights: Any
    logs: Any
    words: list[str]

    def __call__(self, mode: int) -> Rows: ...

    def refresh(self) -> None: ...


def mttkrp_for(
    tensor: DistributedTensor, factors: Factors, data: Survey, options: Options, threads: Threads
) -> AnyMttkrp:
    ratios = options.method == "apr"
    if tensor.is_dense:
        return DenseMttkrp(tensor, factors, data, ratios, threads)
    if isinstance(factors.device, Gpu):
        from shmbridge.solvers.mttkrp.gpu import GpuMttkrp  # loads CUDA

        return GpuMttkrp(factors.device, tensor, factors, data, ratios)
    return Mttkrp(tensor.shares, factors, data, options.memory is not None, ratios, threads)
