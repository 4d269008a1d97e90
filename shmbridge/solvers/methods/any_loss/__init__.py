"""These modules hold what the two methods for any loss share: the beginning of a fit, and the learned priors."""
