"""Arrays in, arrays out. No MPI and no shared memory."""
