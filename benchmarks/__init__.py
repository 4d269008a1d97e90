"""These are the benchmarks behind the figures in the docs. `python -m benchmarks` lists them."""
