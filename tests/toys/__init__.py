"""A method, a family and a reader from outside the package. Each is one file, and one line here for its table."""

from shmbridge.formats.models.families import FAMILIES
from shmbridge.solvers.methods import METHODS
from toys.family import Margins
from toys.method import SUMS

METHODS[SUMS.name] = SUMS
FAMILIES.append(Margins())
