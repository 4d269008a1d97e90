"""A job is a request that has been resolved."""

from collections.abc import Mapping
from typing import NamedTuple

from shmbridge.jobs.consumer.output import Output
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.task.options import Options
from shmbridge.solvers.request.refusals import check_suits
from shmbridge.tensor import Fitted, Labels, Stored, Tensor
from shmbridge.tensor.missing import Unlisted


class Job(NamedTuple):
    """A request, resolved: every way to a model makes one, and hands it to `supervise`."""

    options: Options
    output: Output | None = None
    seconds: Mapping[str, float] = {}  # spent before the fit, by phase
    guess: Fitted | None = None  # in stripes, or on proc 0
    labels: Labels | None = None  # on proc 0
    stored: Stored | None = None  # if set, the parts are empty, and the consumers read the file
    keeps: bool = False  # its model for the caller, after Ctrl-C
    unlisted: Unlisted = Unlisted.ZEROS  # as the tensor has them

    def check_suits(self, tensor: Tensor | DistributedTensor) -> None:
        check_suits(self.options, tensor, self.guess, bool(self.output and self.output.every))
