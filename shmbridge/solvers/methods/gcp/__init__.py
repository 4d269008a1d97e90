"""These modules fit a CP model under any loss, by stochastic gradient steps on sampled cells (GCP)."""
