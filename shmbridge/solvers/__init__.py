"""The decomposition methods, each written once for any number of procs."""
