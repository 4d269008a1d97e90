"""The table of methods."""

from shmbridge.solvers.cp.als import ALS
from shmbridge.solvers.cp.apr import APR
from shmbridge.solvers.gcp.gcp import GCP
from shmbridge.solvers.tucker.ht import HT

# In order of preference, for a fit that names none. The first is the default for every loss that it takes.
METHODS = {method.name: method for method in (ALS, APR, GCP, HT)}
