"""Hand a tensor to MPI procs through shared memory, decompose it, and get the model back."""

from shmbridge.errors import InputError, PeerError, ShmBridgeError, WaitTimeoutError
from shmbridge.formats.interop import as_tensor, to_pydata, to_pyttb, to_scipy, to_tensorly
from shmbridge.formats.models.factor_tables import save_factors
from shmbridge.formats.models.model_file import as_model, load_model, save_model
from shmbridge.formats.tables.table import from_table
from shmbridge.formats.writers import write
from shmbridge.jobs.consumer.attach import Attachment, attach
from shmbridge.jobs.decompose import decompose
from shmbridge.jobs.explain import diagnose, save_plot, worst_cells
from shmbridge.jobs.interactive import interrupted_model
from shmbridge.jobs.producer.publication import Publication
from shmbridge.jobs.producer.publish import allocate, publish
from shmbridge.jobs.read import read
from shmbridge.tensor import (
    Box,
    DensePart,
    DenseTensor,
    Fitted,
    HtModel,
    Labels,
    Missing,
    Model,
    Part,
    SparseTensor,
    TuckerModel,
)
from shmbridge.tensor.losses import Loss
from shmbridge.tensor.models.agreement import match_score

__all__ = [
    "Attachment",
    "Box",
    "DensePart",
    "DenseTensor",
    "Fitted",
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
    "TuckerModel",
    "WaitTimeoutError",
    "allocate",
    "as_model",
    "as_tensor",
    "attach",
    "decompose",
    "diagnose",
    "from_table",
    "interrupted_model",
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
