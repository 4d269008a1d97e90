"""Updates in which each factor row has a problem of its own: with bounds, missing cells or a prior."""
