"""One fit of any method: its iterations, their history, and the report."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from shmbridge.kernels.runtime.compiler import Kernel
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.cp.als import Als
from shmbridge.solvers.cp.apr import Apr
from shmbridge.solvers.devices import own_device
from shmbridge.solvers.gcp.gcp import Gcp
from shmbridge.solvers.options import Options
from shmbridge.solvers.tucker.ht import Ht
from shmbridge.tensor.models.cp import Model

log = logging.getLogger(__name__)

REPORT_VERSION = 1
SOLVERS: dict[str, Any] = {"als": Als, "apr": Apr, "gcp": Gcp, "ht": Ht}


class Solver(Protocol):
    figures: dict[str, Any]  # the fit or loss of `model()`
    resolved: dict[str, Any]  # the defaults that depended on the data
    plan: list[str]  # the kernels that this proc chose, in words

    def iterations(self) -> Iterator[dict[str, Any] | None]:
        """A history entry after each iteration, or None at a pause inside one. Ends on convergence."""

    def model(self) -> Any: ...


class Pause(NamedTuple):
    seconds: float  # of solving, since the last one
    ends_iteration: bool


class Fit:
    """Every call is collective. `init` is read on proc 0 only."""

    def __init__(
        self,
        tensor: DistributedTensor,
        options: Options,
        init: Model | None,
        threads: Threads,
        stage: Sequence[str] = (),
    ) -> None:
        """`stage` tells this fit from others in its progress."""
        self._stage = "".join(f"{part}, " for part in stage)
        self._began = time.perf_counter()
        self._tensor, self._options, self._threads = tensor, options, threads
        self._history: list[dict[str, Any]] = []
        self._solving = self._talking = 0.0
        self.stop_reason = "max_iters"
        self._device = own_device(tensor.team, options.device).name
        has_init = tensor.team.broadcast(init is not None)
        init = init if tensor.team.proc == 0 else None
        self._solver: Solver = SOLVERS[options.method](tensor, options, init, has_init, threads)

    def pauses(self) -> Iterator[Pause]:
        """Solve, pausing wherever `model` may be called."""
        iterations, limit = self._solver.iterations(), self._options.max_iters
        while len(self._history) < limit:
            began, talked = time.perf_counter() - Kernel.seconds_compiling, self._tensor.team.seconds_talking
            try:
                entry = next(iterations)
            except StopIteration:
                self.stop_reason = "converged"
                return
            seconds = max(time.perf_counter() - Kernel.seconds_compiling - began, 0)  # another thread may compile too
            self._solving += seconds
            self._talking += self._tensor.team.seconds_talking - talked
            if entry is not None:
                self._history.append(entry | {"seconds": self._solving})
            yield Pause(seconds, entry is not None)
            if entry is not None:  # after the pause, so that an iteration that is shown can be saved
                _announce(self._stage, self._options, len(self._history), self._history[-1])

    def model(self, stop_reason: str | None = None) -> Any:
        model, tensor, options = self._solver.model(), self._tensor, self._options
        model.report.update(
            shmbridge=REPORT_VERSION,
            kind="dense" if tensor.is_dense else "sparse",
            shape=list(tensor.shape),
            nnz=tensor.nnz,
            procs=tensor.team.size,
            device=self._device,
            method=options.method,
            rank=options.settings()["rank"],
            seed=options.seed,
            iterations=len(self._history),
            stop_reason=stop_reason or self.stop_reason,
            **self._solver.figures,
            plan=self._solver.plan,
            history=list(self._history),
            seconds={"prepare": time.perf_counter() - self._began - self._solving, "solve": self._solving},
            communication=self._talking,
            settings=options.settings() | self._solver.resolved | {"threads": self._threads.count},
        )
        return model


def _announce(stage: str, options: Options, number: int, entry: dict[str, Any]) -> None:
    if options.method == "ht":
        return
    unit, figure = "epoch" if options.method == "gcp" else "iteration", "fit" if "fit" in entry else "loss"
    note = ", rolled back" if entry.get("rolled_back") else ""
    extra = {"transient": True, "done": number, "total": options.max_iters}
    log.info(
        "%s %d: %s %.8g (%.2f s%s)", stage + unit, number, figure, entry[figure], entry["seconds"], note, extra=extra
    )
