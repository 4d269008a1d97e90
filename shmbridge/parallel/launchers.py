"""Read what a launcher's environment variables say of this process, before MPI has started."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    """A Launch is the place of one process among those that a launcher started."""

    proc: int  # its number
    procs: int | None  # how many there are, or None if only MPI can tell
    local_procs: int  # how many are on this node, or 1 if the launcher does not say

    @property
    def least_procs(self) -> int:
        """Return how many procs there are known to be."""
        return self.procs or max(self.proc + 1, self.local_procs)

    @property
    def may_have_peers(self) -> bool:
        """Return whether there are other procs, or only MPI can tell."""
        return self.procs != 1


class _Variables(NamedTuple):
    """A _Variables has the names under which one kind of launcher gives the fields of a `Launch`, or empty names."""

    proc: str
    procs: str = ""
    local_procs: str = ""


ALONE = Launch(proc=0, procs=1, local_procs=1)  # the place of a process that no launcher started

# These three have names because each needs a rule of its own below.
_PMI = _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
_PMIX = _Variables("PMIX_RANK", local_procs="PALS_LOCAL_SIZE")
_SLURM = _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")

# The first launcher whose variables are present counts. Slurm comes late, since other launchers start their daemons
# through srun, and their procs then inherit Slurm's variables.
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
_CONNECTION_PREFIXES = (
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
    local_procs = _number(variables.local_procs)
    if not local_procs and _are_all_on_this_node(variables):
        local_procs = procs
    return Launch(_number(variables.proc) or 0, procs, local_procs or 1)


def without_launcher_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` for a child that must not take itself for one of this job's procs."""
    names = {name for variables in _LAUNCHERS for name in variables}
    return {
        name: value for name, value in env.items() if name not in names and not name.startswith(_CONNECTION_PREFIXES)
    }


def _number(variable: str) -> int | None:
    """Return the value of an environment variable, or None if it is not set to a whole number."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _are_all_on_this_node(variables: _Variables) -> bool:
    """Return whether the launcher forked all procs on this node. Outside Slurm, an inherited `PMI_FD` shows that."""
    return variables is _PMI and "PMI_FD" in os.environ and _SLURM.procs not in os.environ


def _is_present(variables: _Variables) -> bool:
    """Return whether the environment shows that the launcher with these `variables` started this process."""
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
        while not _has_loaded_mpi(ancestor):
            if not _has_variable(ancestor, variable):
                return False
            ancestor = _parent_of(ancestor)
        return True
    return False


def _has_loaded_mpi(process: Path) -> bool:
    """Return whether the process with this folder in /proc has mapped an MPI library."""
    return bool(re.search(rb"/libmpi(ch|_\w+)?\.so", (process / "maps").read_bytes()))


def _has_variable(process: Path, variable: str) -> bool:
    """Return whether the process with this folder in /proc was started with the environment variable."""
    entries = (process / "environ").read_bytes().split(b"\0")
    return any(entry.startswith(f"{variable}=".encode()) for entry in entries)


def _parent_of(process: Path) -> Path:
    """Return the folder in /proc of the parent of the process with this folder."""
    _, _, after_name = (process / "stat").read_bytes().rpartition(b")")  # the name may itself hold blanks and brackets
    _state, parent, *_ = after_name.split()
    return Path(f"/proc/{int(parent)}")
