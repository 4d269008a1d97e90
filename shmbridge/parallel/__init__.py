"""This package lets procs work together: it knows who holds which part, and exchanges factor rows between them.

It is the only importer of mpi4py.
"""
