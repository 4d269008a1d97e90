"""Who holds which part, and the exchange of factor rows. The only importer of mpi4py."""
