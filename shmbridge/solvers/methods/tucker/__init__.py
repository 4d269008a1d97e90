"""Tucker forms: the plain one of any tensor, and the hierarchical one of a dense tensor."""
