"""These modules hold all that differs between a fit on the CPU and one on a GPU, behind the class `Engine`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from shmbridge import on_demand
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.team import Team
from shmbridge.solvers.core.engines.cpu import Engine


@contextmanager
def open_engine(device: str, team: Team, threads: Threads) -> Iterator[Engine]:
    """Open the engine for the named device, and release it afterwards. If any proc lacks the device, all fail."""
    if device == "cpu":
        yield Engine(team, threads)
    else:
        with closing(on_demand.gpu_engine.GpuEngine(team, threads)) as engine:
            yield engine
