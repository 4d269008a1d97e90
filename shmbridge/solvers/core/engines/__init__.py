"""Where a fit runs. All that differs between the CPU and a GPU is behind `Engine`, which is chosen here."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from shmbridge import on_demand
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.engines.cpu import Engine


@contextmanager
def open_engine(device: str, team: Team, threads: Threads) -> Iterator[Engine]:
    """If any proc lacks the device, all fail."""
    if device == "cpu":
        yield Engine(team, threads)
        return
    with closing(on_demand.gpu_engine.GpuEngine(team, threads)) as engine:
        yield engine
