"""These modules learn a prior between GCP's epochs, for a tensor with missing cells."""
