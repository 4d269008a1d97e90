"""This module holds the table of methods."""

from shmbridge.solvers.methods.als.method import ALS
from shmbridge.solvers.methods.apr.method import APR
from shmbridge.solvers.methods.gcp.method import GCP
from shmbridge.solvers.methods.newton.method import NEWTON
from shmbridge.solvers.methods.stream.method import STREAM
from shmbridge.solvers.methods.tucker.ht_method import HT
from shmbridge.solvers.methods.tucker.method import TUCKER

# The order is that of preference, for a fit that names no method. Least squares goes to the first. Any other loss
# goes to the first that takes both the loss and the other settings.
METHODS = {method.name: method for method in (ALS, APR, NEWTON, GCP, TUCKER, HT, STREAM)}
