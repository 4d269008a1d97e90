"""These modules centre and scale the data before a fit, and undo the scaling in its model."""
