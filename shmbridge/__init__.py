"""Hand a tensor to MPI procs through shared memory, decompose it, and get the model back."""

from shmbridge.errors import InputError, PeerError, ShmBridgeError, WaitTimeoutError
from shmbridge.formats.factor_tables import save_factors
from shmbridge.formats.interop import as_tensor, to_pydata, to_pyttb, to_scipy, to_tensorly
from shmbridge.formats.model_file import as_model, load_model, save_model
from shmbridge.formats.plot import save_plot
from shmbridge.formats.table import from_table
from shmbridge.formats.writers import write
from shmbridge.jobs.attach import Attachment, attach
from shmbridge.jobs.decompose import decompose
from shmbridge.jobs.explain import worst_cells
from shmbridge.jobs.publication import Publication
from shmbridge.jobs.publish import allocate, publish
from shmbridge.jobs.read import read
from shmbridge.kernels.losses import Loss
from shmbridge.tensor.agreement import match_score
from shmbridge.tensor.box import Box
from shmbridge.tensor.dense import DenseTensor
from shmbridge.tensor.labels import Labels
from shmbridge.tensor.missing import Missing
from shmbridge.tensor.model import Model
from shmbridge.tensor.part import DensePart, Part
from shmbridge.tensor.sparse import SparseTensor
from shmbridge.tensor.tucker import HtModel

__all__ = [
    "Attachment",
    "Box",
    "DensePart",
    "DenseTensor",
    "HtModel",
    "InputError",
    "Labels",
    "Loss",
    "Missing",
    "Model",
    "Part",
    "PeerError",
    "Publication",
    "ShmBridgeError",
    "SparseTensor",
    "WaitTimeoutError",
    "allocate",
    "as_model",
    "as_tensor",
    "attach",
    "decompose",
    "from_table",
    "load_model",
    "match_score",
    "publish",
    "read",
    "save_factors",
    "save_model",
    "save_plot",
    "to_pydata",
    "to_pyttb",
    "to_scipy",
    "to_tensorly",
    "worst_cells",
    "write",
]
