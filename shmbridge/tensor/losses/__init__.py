"""A loss is one record, which says all that fits, predictions and diagnostics need to know of it.

Nothing here loads Numba. To add a loss, write its function in definitions.py and name it in table.py.
"""

from shmbridge.tensor.losses.closed_form import ClosedForm
from shmbridge.tensor.losses.definitions import EPS
from shmbridge.tensor.losses.mean import Mean
from shmbridge.tensor.losses.noise import Noise
from shmbridge.tensor.losses.record import BINARY, FREE, NONNEGATIVE, REAL, Loss
from shmbridge.tensor.losses.table import GAUSSIAN, LOSSES, loss_in_report, loss_named, spellings, takes_parameter
