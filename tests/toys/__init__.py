"""Two methods, a family and a reader from outside the package. Each is one file, which ends by entering its table."""
