"""The table of methods."""

from shmbridge.solvers.cp.als import ALS
from shmbridge.solvers.cp.apr import APR
from shmbridge.solvers.gcp.gcp import GCP
from shmbridge.solvers.stream.options import STREAM
from shmbridge.solvers.tucker.ht import HT
from shmbridge.solvers.tucker.tucker import TUCKER

# In order of preference, for a fit that names none. Least squares goes to the first, and any other loss to the
# first that takes it and the other settings.
METHODS = {method.name: method for method in (ALS, APR, GCP, TUCKER, HT, STREAM)}
