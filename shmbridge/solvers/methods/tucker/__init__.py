"""These modules fit Tucker models to any tensor, and hierarchical Tucker models to a dense one."""
