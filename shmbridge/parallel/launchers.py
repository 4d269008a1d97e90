"""What a launcher's environment variables say of this process, before MPI has started."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    """A process's place among those that one launcher started."""

    proc: int
    procs: int | None  # None if only MPI can tell
    local_procs: int  # on this node, or 1 if the launcher does not say

    @property
    def least_procs(self) -> int:
        """Return how many procs there are known to be."""
        return self.procs or max(self.proc + 1, self.local_procs)

    @property
    def may_have_peers(self) -> bool:
        return self.procs != 1


class _Variables(NamedTuple):
    """The names under which one kind of launcher gives the fields of a `Launch`. Those that it lacks are empty."""

    proc: str
    procs: str = ""
    local_procs: str = ""


ALONE = Launch(proc=0, procs=1, local_procs=1)

_PMI = _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_PMIX = _Variables("PMIX_RANK", local_procs="PALS_LOCAL_SIZE")
_SLURM = _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")

# The first that is present counts. A launcher starts its daemons through srun, so its procs inherit Slurm's variables.
_LAUNCHERS = (
    _Variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),  # Open MPI's mpiexec
    _Variables("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),  # MVAPICH's mpirun_rsh
    _PMI,  # MPICH's and Intel's mpiexec, and Flux
    _Variables("PMI_ID", local_procs="MPI_LOCALNRANKS"),  # mpiexec -pmi-port
    _PMIX,  # prterun, and any other PMIx server
    _SLURM,
    _Variables("PALS_RANKID", local_procs="PALS_LOCAL_SIZE"),  # HPE's mpiexec
    _Variables("ALPS_APP_PE"),  # Cray's aprun
)

# These begin the names of the other variables by which MPI finds its launcher.
_CONNECTIONS = (
    *("PMI_", "PMIX_", "PRTE_LAUNCHED", "MPI_LOCAL", "MV2_COMM_"),
    *("OMPI_COMM_", "OMPI_MCA_ess", "OMPI_MCA_orte", "OMPI_UNIVERSE"),
    *("PALS_APID", "PALS_APINFO", "PALS_LOCAL_", "PALS_NODEID", "PALS_SPOOL_DIR"),
)


def launch() -> Launch:
    """Return this process's place in its launch, which is `ALONE` if no launcher started it."""
    variables = next(filter(_is_present, _LAUNCHERS), None)
    if variables is None:
        return ALONE
    procs = _number(variables.procs)
    if procs is None and _is_child_of_a_proc(variables.proc):
        return ALONE
    if procs == 1:
        return ALONE
    is_forked = variables is _PMI and "PMI_FD" in os.environ and _SLURM.procs not in os.environ  # all on this node
    local_procs = _number(variables.local_procs) or (procs if is_forked else None)
    return Launch(_number(variables.proc) or 0, procs, local_procs or 1)


def without_launcher_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` for a child that must not take itself for one of this job's procs."""
    names = {name for variables in _LAUNCHERS for name in variables}
    return {name: value for name, value in env.items() if name not in names and not name.startswith(_CONNECTIONS)}


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _is_present(variables: _Variables) -> bool:
    if variables is _SLURM:  # a batch script has a SLURM_PROCID too
        return _number(variables.procs) is not None and not _is_slurm_terminal()
    if variables is _PMIX and os.environ.get("PMIX_NAMESPACE", "").startswith("slurm."):  # Slurm's own say more
        return False
    return _number(variables.proc) is not None or _number(variables.procs) is not None


def _is_slurm_terminal() -> bool:
    """Return whether this is the step of `srun --pty` or `salloc`, whose one shell stands for all of its tasks.

    Steps that are started from that shell inherit its variable, but their tasks read from a pipe.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(OSError):
        return not Path(f"/proc/{_number('SLURM_TASK_PID')}/fd/0").is_fifo()
    return True


@cache
def _is_child_of_a_proc(variable: str) -> bool:
    """Return whether an MPI program passed `variable` down, and so has taken the place that it names.

    A wrapper such as a shell passes it down too, but loads no MPI library.
    """
    ancestor = Path(f"/proc/{os.getppid()}")
    with suppress(OSError):  # another user's process, such as a launcher's daemon
        while not re.search(rb"/libmpi(ch|_\w+)?\.so", (ancestor / "maps").read_bytes()):
            if f"\0{variable}=".encode() not in b"\0" + (ancestor / "environ").read_bytes():
                return False
            parent = (ancestor / "stat").read_bytes().rpartition(b")")[2].split()[1]
            ancestor = Path(f"/proc/{int(parent)}")
        return True
    return False
