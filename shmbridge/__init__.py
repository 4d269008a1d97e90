"""Hand a tensor to MPI procs through shared memory, decompose it, and get the model back."""

from shmbridge.errors import InputError, PeerError, ShmBridgeError, WaitTimeoutError
from shmbridge.formats.model_file import load_model, save_model
from shmbridge.jobs.attach import Attachment, attach
from shmbridge.jobs.decompose import decompose
from shmbridge.jobs.publication import Publication
from shmbridge.jobs.publish import allocate, publish
from shmbridge.jobs.read import read
from shmbridge.kernels.losses import Loss
from shmbridge.tensor.box import Box
from shmbridge.tensor.model import Model
from shmbridge.tensor.part import Part
from shmbridge.tensor.sparse import SparseTensor

__all__ = [
    "Attachment",
    "Box",
    "InputError",
    "Loss",
    "Model",
    "Part",
    "PeerError",
    "Publication",
    "ShmBridgeError",
    "SparseTensor",
    "WaitTimeoutError",
    "allocate",
    "attach",
    "decompose",
    "load_model",
    "publish",
    "read",
    "save_model",
]
