"""One node's segments, leases, states and metadata, as docs/protocol.md states them. No MPI and no Numba."""
