"""Choose the MPI launcher, the arguments and the environment with which to start consumer procs on this node."""

import importlib.metadata
import os
import shlex
import shutil
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.parallel.launchers import without_launcher_variables
from shmbridge.parallel.world import NO_MPI

MAX_PROCS = 4096  # more than any one node has cores, so a larger number is a mistake

_WORKER = [sys.executable, "-P", "-m", "shmbridge.jobs.processes.worker_main"]
_GFORKER = "mpiexec.gforker"  # MPICH's launcher for one node

# These stand for Open MPI's options --oversubscribe, --allow-run-as-root and --bind-to none, in its versions 4 and 5.
# Without the last, all threads of a proc would share one core. Other launchers ignore these variables.
_OPEN_MPI_DEFAULTS = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}

# Launchers find a batch job's other nodes through variables that begin like this. Those are removed, because the procs
# must stay on this node, where the parts are.
_BATCH_PREFIXES = ("SLURM_", "PBS_", "LSB_", "LSF_", "PE_HOSTFILE", "SGE_ROOT", "LOADL_", "COBALT_", "FLUX_URI")


class Command(NamedTuple):
    """A Command is a command line that starts consumer procs, and the environment to run it in."""

    words: list[str]
    env: dict[str, str]

    @property
    def has_launcher(self) -> bool:
        """Tell whether the procs are started by an MPI launcher. A single proc needs none."""
        return self.words != _WORKER

    @property
    def lingers(self) -> bool:
        """Tell whether the launcher is gforker, which often spins for up to two seconds after its procs have ended."""
        return os.path.basename(self.words[0]) == _GFORKER


def consumer_command(procs: int) -> Command:
    """Return the command that starts so many consumer procs, or raise an InputError if they cannot be started.

    The launcher is the one that SHMBRIDGE_MPIEXEC names, or else the mpich wheel's gforker, or else any `mpiexec`.
    """
    if not (isinstance(procs, int | np.integer) and 1 <= procs <= MAX_PROCS):
        raise InputError(f"`procs` is a whole number from 1 to {MAX_PROCS:,}, found {procs}")
    env = without_launcher_variables(os.environ) | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # A user's loss may be in their own module.
        "OPENBLAS_NUM_THREADS": "1",
    }
    if procs == 1:
        return Command(list(_WORKER), env)

    workers = ["-n", str(procs), *_WORKER]
    users_launcher = shlex.split(os.environ.get("SHMBRIDGE_MPIEXEC", ""))
    if users_launcher and os.path.basename(users_launcher[0]) == "srun":  # which needs the batch job's variables
        return Command([*users_launcher, *_srun_options_for_this_node(), *workers], env)

    env = {name: value for name, value in env.items() if not name.startswith(_BATCH_PREFIXES)}
    if users_launcher:
        return Command([*users_launcher, *workers], _OPEN_MPI_DEFAULTS | env)
    if gforker := _gforker_of_mpich_wheel():
        return Command([gforker, *workers], env | {"UCX_TLS": "self,sm"})  # These transports open no network port.
    folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
    if mpiexec := shutil.which("mpiexec", path=os.pathsep.join(folders)):
        return Command([mpiexec, *workers], _OPEN_MPI_DEFAULTS | env)
    raise InputError(NO_MPI)


def _srun_options_for_this_node() -> list[str]:
    options = ["--nodes=1"]
    if node := os.environ.get("SLURMD_NODENAME"):
        options.append(f"--nodelist={node}")
    return options


def _gforker_of_mpich_wheel() -> str | None:
    """Return the path of gforker if the Python package mpich is installed."""
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("mpich") or ():
            if file.name == _GFORKER:
                return os.path.normpath(str(file.locate()))
    return None
