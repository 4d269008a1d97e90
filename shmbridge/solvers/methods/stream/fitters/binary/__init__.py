"""Fit streams of zeros and ones under the Bernoulli losses."""
