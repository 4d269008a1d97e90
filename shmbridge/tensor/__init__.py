"""This package holds plain data: tensors, labels, boxes and models. Other layers import the common types from here."""

from shmbridge.tensor.boxes.box import Box, Shape
from shmbridge.tensor.dense import DenseTensor, Stored, Tensor
from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.missing import Coords, Mask, Missing
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted, Matrix
from shmbridge.tensor.models.hierarchical import HtModel
from shmbridge.tensor.models.tucker import TuckerModel
from shmbridge.tensor.part import DensePart, Part
from shmbridge.tensor.sparse import SparseTensor
