"""These kernels draw GCP's samples and take its stochastic steps."""
