"""This module makes the imports that wait until they are needed, and lists those of the package's own modules.

Use a late module as ``on_demand.survey.check_contents(...)``. mypy sees the real modules, and `pyproject.toml` lists
them for import-linter. A library that is heavy or optional is named where it is used, by `OnDemand` or `library`.
The solvers load late in another way: a method's record names its solver as a string.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

from shmbridge.errors import InputError

# The extra of shmbridge that installs each optional package.
EXTRAS = {
    **dict.fromkeys(["xarray", "pandas", "netCDF4", "h5py", "zarr"], "arrays"),
    "python_calamine": "excel",
    "matplotlib": "plot",
}


def library(name: str) -> ModuleType:
    """Import a module of another package, or raise an InputError that says how to install that package."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        how = f"; install it, or shmbridge[{EXTRAS[package]}]" if package in EXTRAS else ""
        raise InputError(f"this needs the package {package.replace('_', '-')} ({error}){how}") from None


class OnDemand:
    """An OnDemand stands for a module, and imports it when one of its names is first used."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        is_ours = self._module.startswith("shmbridge.")
        module = importlib.import_module(self._module) if is_ours else library(self._module)
        return getattr(module, name)


if TYPE_CHECKING:
    from shmbridge.formats.models import labelled
    from shmbridge.formats.tables import mode_columns
    from shmbridge.jobs import comparison, explain, summary, transform
    from shmbridge.jobs.consumer import searching
    from shmbridge.jobs.stream import following
    from shmbridge.kernels.cpu.updates import unimodal
    from shmbridge.kernels.gpu import device as gpu_device
    from shmbridge.parallel import mpi
    from shmbridge.solvers.core import engines, survey
    from shmbridge.solvers.core.engines import gpu as gpu_engine
    from shmbridge.solvers.core.mttkrp import gpu as gpu_mttkrp
    from shmbridge.solvers.core.mttkrp import plan
    from shmbridge.solvers.methods.gcp.gpu import epochs as gpu_epochs
else:
    # These load Numba and LLVM, which take a second, and which a producer does not need.
    searching = OnDemand("shmbridge.jobs.consumer.searching")  # a fit of a whole tensor
    following = OnDemand("shmbridge.jobs.stream.following")  # a fit step by step
    comparison = OnDemand("shmbridge.jobs.comparison")  # a finished model against data
    engines = OnDemand("shmbridge.solvers.core.engines")  # which launched procs load while they wait for the tensor
    survey = OnDemand("shmbridge.solvers.core.survey")  # a consumer's check of the parts
    plan = OnDemand("shmbridge.solvers.core.mttkrp.plan")  # the order in which to sort for launched procs
    unimodal = OnDemand("shmbridge.kernels.cpu.updates.unimodal")  # of a constraint that a producer checks
    gpu_device = OnDemand("shmbridge.kernels.gpu.device")  # the check for a GPU, before any data are read

    # A fit on the CPU does not need these. The last two load CUDA.
    gpu_engine = OnDemand("shmbridge.solvers.core.engines.gpu")
    gpu_mttkrp = OnDemand("shmbridge.solvers.core.mttkrp.gpu")
    gpu_epochs = OnDemand("shmbridge.solvers.methods.gcp.gpu.epochs")

    # Importing this starts MPI, which a process on its own must not do.
    mpi = OnDemand("shmbridge.parallel.mpi")

    # Models are plain data at the bottom of the package, but some of their methods need the layers above.
    mode_columns = OnDemand("shmbridge.formats.tables.mode_columns")  # predict
    labelled = OnDemand("shmbridge.formats.models.labelled")  # to_pandas and to_xarray
    explain = OnDemand("shmbridge.jobs.explain")  # plot
    summary = OnDemand("shmbridge.jobs.summary")  # the display in a notebook
    transform = OnDemand("shmbridge.jobs.transform")  # which also loads Numba
