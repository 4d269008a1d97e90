"""These modules learn a prior between the steps of a fit under any loss, for a tensor with missing cells."""
