"""The table of methods."""

from shmbridge.solvers.methods.als.method import ALS
from shmbridge.solvers.methods.apr.method import APR
from shmbridge.solvers.methods.gcp.method import GCP
from shmbridge.solvers.methods.stream.options import STREAM
from shmbridge.solvers.methods.tucker.ht_method import HT
from shmbridge.solvers.methods.tucker.method import TUCKER

# In order of preference, for a fit that names none. Least squares goes to the first, and any other loss to the
# first that takes it and the other settings.
METHODS = {method.name: method for method in (ALS, APR, GCP, TUCKER, HT, STREAM)}
